"""A maintainer sends work to a card that they do not own."""

import pytest

from gate.checks import commands
from gate.checks.commands import BisectCommand, SlashCommand
from gate.engine.bisect.records import CommitBisection, Suspect
from gate.engine.errors import UsageError
from gate.engine.gating import jobs
from gate.engine.gating.jobs import JobResult
from tests.support.simulated_runner import AMPERE, NAME, TURING, offer_of

SHA = "ab" * 20


def culprit_of(order):
    suspects = [Suspect(commit=order.head, subject="Truncate", belief=1)]
    found = CommitBisection(
        culprit=order.head, status="found", good=order.base, bad=order.head, commits=2, suspects=suspects
    )
    return JobResult(bisection=found.model_dump(mode="json"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"Thanks!\r\n/Gate  OK\u00a0{SHA.upper()} \r\n", [SlashCommand("ok", SHA)]),
        (f'/gate accept {SHA} -k "matvec and Q4_0"', [SlashCommand("accept", SHA, "matvec and Q4_0")]),
        (
            "/gate rerun `RTX 2080 Ti`\n/gate rerun",
            [SlashCommand("rerun", text=TURING), SlashCommand("rerun")],
        ),
        (
            "/gate bisect RTX 3090 \u2014good=v1.2 -k \u201ca or b\u201d",
            [SlashCommand("bisect", bisection=BisectCommand(card=AMPERE, good="v1.2", selection="a or b"))],
        ),
        (f"Say /gate ok {SHA}\n> /gate rerun\n    /gate rerun\n/gateway", []),
        ("```\n/gate rerun\n```\n<!--\n/gate rerun\n-->", []),
    ],
)
def test_commands_are_read_as_people_type_them(body, expected):
    assert list(map(commands.parse, commands.lines(body))) == expected


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("rerurn", "did you mean 'rerun'"),
        (f"accept {SHA[:7]}", "all 40 digits"),
        (f"accept {SHA} a and", "cannot read -k"),
        ("bisect --good", "needs a value"),
        ("bisect --god x", "did you mean '--good'"),
        ("bisect --bad stranger:main", "give a hash"),
        ("bisect --bad a/../../b", "give a hash"),
        ("bisect 'V100", "not closed"),
    ],
)
def test_a_command_that_cannot_be_read_says_why(line, why):
    with pytest.raises(UsageError, match=why):
        commands.parse(line)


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
    with pytest.raises(UsageError, match="they offer V100 SXM2 16GB with"):
        jobs.named(AMPERE, known)


def test_story_1_a_bisection_goes_to_the_card_that_failed_and_its_answer_comes_back(world):
    turing, ampere = world.runner(), world.runner("ampere", AMPERE)
    main = world.hosted.resolve("main")
    number, head = world.open(world.commit(world.commit()), fork=True)
    world.say(number, f"/gate ok {head}")
    turing.work("fail")
    ampere.work()
    world.project.git("update-ref", "refs/heads/main", world.commit())
    world.say(number, "/gate bisect -k convert\n/gate rerun H100")
    assert f"on {TURING} with NVIDIA 615.71.09 is queued" in world.report(number)
    assert "offers H100; they offer" in world.report(number)
    assert ampere.claim() is None

    lease = turing.claim()
    order = lease.order
    assert (order.kind, order.base, order.head, order.fork, order.selection) == (
        "bisect",
        main,
        head,
        True,
        "convert",
    )
    assert turing.send(lease, culprit_of(order.model_copy(update={"head": main}))).status_code == 422
    assert turing.send(lease, culprit_of(order)).status_code == 204
    world.poll()

    assert f"The first bad commit is {head}" in world.report(number).replace("`", "")
    assert len(world.jobs(kind="bisect")) == 1


def test_an_admin_bisects_main_but_no_commit_that_nobody_vouches_for(world):
    runner, admin = world.runner(), world.token("admin", "admin")
    world.project.git("tag", "v1")
    world.project.git("update-ref", "refs/heads/main", tip := world.commit(inner := world.commit()))

    def ask(**asked):
        return world.http.post(f"/api/repositories/{NAME}/bisections", json=asked, headers=admin).json()

    assert "neither on the main branch" in ask(good="v1", bad=world.commit(tip))["detail"]
    assert "no history" in ask(good="v0", bad="main")["detail"]
    assert "must come before" in ask(good="main", bad="v1")["detail"]
    assert "needs --good and --bad" in ask(bad="main")["detail"]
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
