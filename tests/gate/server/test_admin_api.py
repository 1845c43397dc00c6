"""A maintainer sends work to a card that they do not own."""

import re

import pytest

from gate.engine.bisect.records import CommitBisection, Suspect
from gate.engine.errors import UsageError
from gate.engine.gating import jobs
from gate.engine.gating.jobs import JobResult
from tests.support.simulated_runner import AMPERE, NAME, TURING, offer_of


def culprit_of(spec):
    suspects = [Suspect(commit=spec.head, subject="Truncate", belief=1)]
    found = CommitBisection(
        culprit=spec.head, status="found", good=spec.base, bad=spec.head, commits=2, suspects=suspects
    )
    return JobResult(bisection=found.model_dump(mode="json"))


def test_a_card_is_named_by_any_spelling_and_narrowed_by_its_driver():
    offers = [
        offer_of("V100 SXM2 16GB", driver="580.1"),
        offer_of("V100 PCIe 32GB", driver="535.2"),
        offer_of(),
    ]
    known = [jobs.HardwareConfig(tuple(offer.slots[0].stacks)) for offer in offers]

    assert jobs.named("tesla v100", known) == known[:2]
    assert jobs.named("V100 with 535", known) == known[1:2]
    assert jobs.named(known[2].label, known) == known[2:]
    with pytest.raises(UsageError, match="V100 SXM2 16GB"):
        jobs.named(AMPERE, known)


@pytest.mark.slow
def test_story_1_a_bisection_goes_to_the_card_that_failed_and_its_answer_comes_back(world, snapshot):
    turing, ampere = world.runner(), world.runner("ampere", AMPERE)
    main = world.hosted.resolve("main")
    number, head = world.open(world.commit(world.commit()), fork=True)
    world.say(number, f"/gate ok {head}")
    turing.work("fail")
    ampere.work()
    world.project.git("update-ref", "refs/heads/main", world.commit())
    world.say(number, "/gate bisect -k convert\n/gate rerun H100")
    notes = [line for line in world.report(number).splitlines() if re.search("bisection|H100", line)]
    assert any("H100" in note for note in notes)
    assert any(TURING in note and head[:7] in note for note in notes)
    assert "\n".join(notes).replace(head[:7], "HEAD") == snapshot
    assert ampere.claim() is None

    lease = turing.claim()
    spec = lease.order
    assert (spec.kind, spec.base, spec.head, spec.fork, spec.selection) == (
        "bisect",
        main,
        head,
        True,
        "convert",
    )
    assert turing.send(lease, culprit_of(spec.model_copy(update={"head": main}))).status_code == 422
    assert turing.send(lease, culprit_of(spec)).status_code == 204
    world.poll()

    assert re.search(f"{head}.*Truncate", world.report(number))
    assert len(world.jobs(kind="bisect")) == 1


@pytest.mark.slow
def test_an_admin_bisects_main_but_no_commit_that_was_never_approved(world, snapshot):
    runner, admin = world.runner(), world.token("admin", "admin")
    world.project.git("tag", "v1")
    world.project.git("update-ref", "refs/heads/main", tip := world.commit(inner := world.commit()))

    def ask(**asked):
        return world.http.post(f"/api/repositories/{NAME}/bisections", json=asked, headers=admin).json()

    refusals = [
        ask(good="v1", bad=world.commit(tip)),
        ask(good="v0", bad="main"),
        ask(good="main", bad="v1"),
        ask(bad="main"),
    ]
    assert [re.sub(r"\b[0-9a-f]{7,40}\b", "HASH", reply["detail"]) for reply in refusals] == snapshot
    job = ask(good="v1", bad=inner[:8])
    lease = runner.claim()
    assert (job["exit_code"], lease.order.head, lease.order.fork) == (None, inner, False)
    runner.send(lease, culprit_of(lease.order))

    done = world.http.get(f"/api/jobs/{job['number']}", headers=admin).json()
    assert (done["exit_code"], done["bisection"]["culprit"]) == (0, inner)
    assert (
        world.http.get(f"/api/jobs/{job['number']}", headers=world.token("x", "admin", ["a/b"])).status_code
        == 404
    )
