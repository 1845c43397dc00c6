"""From an event on GitHub to the check and the comment."""

import base64

import pytest

from gate.db import runs
from gate.engine.case import Case
from gate.engine.records import Failure
from gate.engine.records.comparison import Change, Comparison
from tests.support.records import run_of, timing
from tests.support.server import on_postgresql
from tests.support.simulated_runner import AMPERE, NAME, TURING, answer, offer_of

pytestmark = pytest.mark.slow

LOST = [Change(test=test, device="vulkan:0", kind="vanished", reason="gone") for test in ("gelu", "rope")]


def lines_about(subject, report):
    lines = [line for line in report.splitlines() if subject in line]
    assert lines, report
    return lines


@on_postgresql
def test_a_failure_on_one_driver_goes_red_and_its_fix_turns_the_same_comment_green(world, snapshot):
    old, must_match, new = (
        world.runner("old", driver="535.1"),
        world.runner("twin", driver="535.1"),
        world.runner("new"),
    )
    number, head = world.open()
    assert world.hosted.verdict(head) == "in_progress"

    [spec] = old.work("fail")
    assert (spec.kind, spec.head, spec.base, spec.cards) == (
        "compare",
        head,
        world.hosted.resolve("main"),
        2,
    )
    assert must_match.claim() is None
    new.work()
    assert world.hosted.verdict(head) == "failure"
    assert world.hosted.check(head)["output"]["title"] == snapshot
    assert world.reported(number) == "failure" and "535.1" in world.report(number)
    assert world.hosted.check(head)["details_url"] == f"https://gate.test/r/{NAME}/commits/{head}"
    assert world.http.get(f"/r/{NAME}/commits/{head}").status_code == 200

    fix = world.push(number)
    must_match.work()
    assert world.hosted.verdict(fix) == "in_progress"
    new.work()
    assert (world.hosted.verdict(head), world.hosted.verdict(fix)) == ("failure", "success")
    assert world.reported(number) == "success"
    assert world.github.writes.count("issues/create-comment") == 1


def test_polling_alone_finds_pull_requests_comments_pushes_and_closings(start):
    world = start(mode="personal", webhook_secret="")
    runner = world.runner()
    number = world.hosted.open_pull(head := world.commit(), fork=True)
    world.poll()
    world.poll()  # it finds the trace of our own comment
    world.pass_time(10)
    world.poll()
    reads = world.github.requests.count(("pulls/get", 200))
    world.poll()
    assert world.github.requests.count(("pulls/get", 200)) == reads  # nothing changed

    world.hosted.comment(number, f"/gate ok {head}")
    world.poll()
    runner.work()
    assert world.hosted.verdict(head) == "success"

    world.hosted.comment(number, "/gate rerun")
    world.project.git("update-ref", "refs/heads/main", tip := world.commit())
    world.poll()
    world.hosted.edit(number, state="closed")
    world.poll()
    assert [job.state for job in world.jobs(head=head)] == ["done", "cancelled"]
    assert runner.claim().order.head == tip


def test_a_required_card_that_never_comes_never_passes_and_an_optional_one_never_blocks(world, snapshot):
    optional = world.runner("optional", AMPERE)
    number, head = world.open()
    optional.work()
    assert world.hosted.verdict(head) == "in_progress"
    assert lines_about(TURING, world.report(number)) == snapshot

    world.pass_time(world.service.settings.queue_s + 1)
    assert world.hosted.verdict(head) == "action_required"

    required = world.runner("required")
    required.work()
    assert world.hosted.verdict(head) == "success"

    head = world.push(number)  # the optional card has been silent for a day
    required.work()
    assert world.hosted.verdict(head) == "success"
    assert lines_about(AMPERE, world.report(number)) == snapshot


def test_a_required_card_that_ran_nothing_gives_no_answer_until_a_rerun_passes(world):
    runner = world.runner()
    _, head = world.open()
    runner.work(results=[])
    assert world.hosted.verdict(head) == "action_required"

    world.tell(world.hosted.check_run_event(head), world.hosted.check_suite_event(head))
    assert world.hosted.verdict(head) == "in_progress"
    assert len(runner.work()) == 1
    assert world.hosted.verdict(head) == "success"


def test_neither_a_rerun_nor_reopening_nor_pushing_back_erases_a_failure(world):
    runner = world.runner()
    number, head = world.open()
    runner.work("fail")
    world.say(number, "/gate rerun 2080ti")
    assert len(runner.work()) == 1
    for state, action in (("closed", "closed"), ("open", "reopened")):
        world.hosted.edit(number, state=state)
        world.tell(world.hosted.pull_request_event(number, action))
    world.push(number)
    world.hosted.push(number, head)
    world.poll()

    assert runner.work() == []
    assert world.hosted.verdict(head) == "failure"
    assert head[:7] in world.report(number)


def test_a_new_commit_cancels_the_old_job_whose_late_result_overwrites_nothing(world):
    runner = world.runner()
    number, old = world.open()
    lease = runner.claim()
    new = world.push(number)
    assert runner.beat(lease).json() == {"cancelled": True}
    assert world.hosted.verdict(old) == "action_required"
    runner.work()

    runner.finish(lease, "fail")
    world.settle()

    assert world.jobs(head=old)[0].run
    assert world.hosted.verdict(new) == "success"
    assert new[:7] in world.report(number) and world.reported(number) == "success"


def test_a_draft_waits_and_another_base_needs_another_comparison(world):
    runner = world.runner()
    number, head = world.open(draft=True)
    assert (runner.claim(), world.hosted.verdict(head), world.hosted.reports(number)) == (None, None, [])
    world.hosted.edit(number, draft=False)
    world.tell(world.hosted.pull_request_event(number, "ready_for_review"))
    runner.work()

    world.project.git("branch", "release", release := world.commit())
    world.hosted.edit(number, base="release")
    changes = {"base": {"ref": {"from": "main"}, "sha": {"from": world.hosted.resolve("main")}}}
    world.tell(world.hosted.pull_request_event(number, "edited", changes=changes))

    assert world.hosted.verdict(head) == "in_progress"
    lease = runner.claim()
    assert lease.order.base == release
    world.hosted.edit(number, draft=True)
    world.tell(world.hosted.pull_request_event(number, "converted_to_draft"))
    assert runner.beat(lease).json() == {"cancelled": True}
    assert world.hosted.verdict(head) == "action_required"


def test_a_commit_that_heads_two_pull_requests_gets_the_worse_check(world):
    runner = world.runner()
    first, head = world.open()
    runner.work("fail")
    world.open(head)
    runner.work()
    assert world.hosted.verdict(head) == "failure"

    world.hosted.edit(first, state="closed")
    world.poll()
    assert world.hosted.verdict(head) == "failure"

    _, good = world.open()
    runner.work()
    world.open(good, fork=True)  # a stranger cannot take the check away

    assert world.hosted.verdict(good) == "success"


def test_a_forks_pass_for_one_branch_is_no_pass_for_another(world):
    runner = world.runner()
    world.project.git("branch", "release")
    number, head = world.open(fork=True, base="release")
    world.say(number, f"/gate ok {head}")
    runner.work()
    assert world.hosted.verdict(head) == "success"

    world.open(head, fork=True)

    assert world.hosted.verdict(head) == "action_required"


def test_open_pull_requests_follow_their_base_branch(world):
    runner = world.runner()
    world.project.git("branch", "stack", below := world.commit())
    _, plain = world.open()
    _, stacked = world.open(world.commit(below), base="stack")
    runner.work()
    for _ in range(2):  # until polling has no other reason to read them
        world.pass_time(10)
        world.poll()

    world.project.commit()
    world.project.git("update-ref", "refs/heads/stack", world.commit())
    world.poll()
    assert [world.hosted.verdict(head) for head in (plain, stacked)] == ["success", "in_progress"]
    assert [spec.head for spec in runner.work()] == [stacked]

    world.project.write("gate.toml", '[cards]\nrequired = ["V100"]\n')
    world.project.commit()
    world.poll()
    assert [world.hosted.verdict(head) for head in (plain, stacked)] == ["in_progress", "success"]


def test_a_job_whose_base_was_rewritten_since_gives_whoever_waits_for_it_no_answer(world, snapshot):
    runner, admin = world.runner(), world.token("admin", "admin")
    world.project.git("branch", "stack", below := world.commit())
    number, _ = world.open(world.commit(below), base="stack")
    runner.work()
    [job] = world.jobs(pr=number)
    assert world.http.get(f"/api/jobs/{job.number}", headers=admin).json()["exit_code"] == 0

    world.project.git("update-ref", "refs/heads/stack", world.commit())
    world.poll()

    status = world.http.get(f"/api/jobs/{job.number}", headers=admin).json()
    assert status["exit_code"] == 3
    assert status["summary"] == snapshot


def test_an_optional_card_that_is_off_does_not_spoil_a_passed_commit_of_main(world):
    runner, _ = world.runner(), world.runner("off", AMPERE)
    world.pass_time(300)
    first = world.project.commit()
    world.poll()
    lease = runner.claim()
    world.project.commit()
    world.poll()

    runner.finish(lease)
    world.settle()

    assert world.hosted.verdict(first) == "success"


def test_approving_an_older_commit_is_answered(world, snapshot):
    number, old = world.open(fork=True)
    new = world.push(number)

    world.say(number, f"/gate ok {old}")

    (reply,) = lines_about(old[:7], world.report(number))
    assert reply.replace(old[:7], "OLD").replace(new, "NEW") == snapshot


def test_an_acceptance_holds_for_what_it_names_in_one_commit_and_its_merge_queue_entry(world):
    runner = world.runner()
    number, head = world.open()
    runner.work(changes=LOST)
    world.say(number, f"/gate accept {head} gelu")
    assert world.hosted.verdict(head) == "failure"
    world.say(number, f"Fine.\r\n/gate accept `{head}`\r\n")
    assert world.hosted.verdict(head) == "success"
    assert any("gelu" in line for line in lines_about("maintainer", world.report(number)))

    world.tell(world.hosted.merge_group_event(merged := world.commit(head), number=number))
    assert [spec.accepted for spec in runner.work(changes=LOST)] == [["gelu", ""]]
    assert world.hosted.verdict(merged) == "success"

    newer = world.push(number)
    runner.work(changes=LOST)
    assert world.hosted.verdict(newer) == "failure"


def test_a_merge_queue_entry_is_compared_with_the_branch_and_dropped_with_its_reference(world):
    runner, main = world.runner(), world.hosted.resolve("main")
    first, second = (world.open(draft=True, fork=fork)[0] for fork in (True, False))
    ahead = world.hosted.merge_group_event(one := world.commit(), number=first)
    world.hosted.merge_group_event(two := world.commit(one), number=second, base=one)
    world.poll()
    specs = runner.work("fail")
    assert {(o.head, o.base, o.event, o.fork) for o in specs} == {
        (h, main, "branch", True) for h in (one, two)
    }
    assert world.hosted.verdict(two) == "failure"

    world.tell(world.hosted.check_run_event(one))
    world.project.git("update-ref", "-d", ahead.payload["merge_group"]["head_ref"])
    world.tell(ahead)  # the request for checks arrives after the entry is gone

    assert runner.claim() is None


def test_main_is_tested_on_each_push_and_again_where_a_stack_changed(world):
    updated, other = world.runner("updated", os_kernel="6.18.14"), world.runner("other", os_kernel="6.18.14")
    world.project.git("update-ref", "refs/heads/main", tip := world.commit())
    world.tell(world.hosted.push_event())
    other.work()
    assert world.hosted.verdict(tip) == "success"

    updated.offer = offer_of(os_kernel="6.19.4")
    updated.announce()
    world.settle()

    assert other.claim() is None
    lease = updated.claim()
    assert (lease.order.kind, lease.order.head) == ("run", tip)
    updated.finish(lease, "fail")
    world.settle()
    assert world.hosted.verdict(tip) == "failure"


def test_a_queued_job_follows_its_card_to_a_new_driver(world):
    runner = world.runner()
    _, head = world.open()
    runner.offer = offer_of(driver="620.1")
    runner.announce()
    world.settle()
    runner.work()

    assert [(job.driver, job.state) for job in world.jobs(head=head)] == [
        ("NVIDIA 615.71.09", "cancelled"),
        ("NVIDIA 620.1", "done"),
    ]
    assert world.hosted.verdict(head) == "success"


@on_postgresql
def test_job_specs_carry_margins_and_a_failure_links_to_its_saved_case(world):
    calibrated = Comparison(base_commit="1" * 40, calibration=True)
    runs.store(world.database, run_of({"a": "pass"}, suite="with a \0 in it"))
    runs.store(
        world.database,
        run_of(
            {},
            id="calibration-1",
            comparison=calibrated,
            benchmarks=[timing(1.0, margin=0.04, verdict="same")],
        ),
    )
    runner = world.runner()
    number, _ = world.open()
    lease = runner.claim()
    assert lease.order.margins == {TURING: {"pp4096": 0.04}}

    result, name = answer(lease.order, runner.offer, "fail"), "convert-F16-12345678.npz"
    case = Case(op="convert", type="F16", shape={"n": 1}, seed=0)
    failure = Failure(kind="wrong_value", case=case, file=f".gate/cases/{name}")
    result.run.results[1] = result.run.results[1].model_copy(update={"failure": failure})
    result.cases[name] = base64.b64encode(b"the case").decode()
    assert runner.send(lease, result).status_code == 204
    world.settle()

    address = f"/r/{NAME}/runs/{result.run.id}/cases/{name}"
    assert f"https://gate.test{address}" in world.report(number)
    assert world.http.get(address).content == b"the case"


@pytest.mark.parametrize("limited", [{"limited": [NAME]}, {"repositories": [NAME.upper()]}])
def test_a_runner_gets_only_the_repositories_that_its_token_and_its_owner_allow(
    start, github, project, limited
):
    other = github.host("team/other", project.root, private=True)
    world = start(repositories=(NAME, other.name))
    narrow = world.runner("narrow", **{"repositories": [NAME, other.name]} | limited)
    wide = world.runner("wide", repositories=[NAME, other.name])
    world.tell(other.pull_request_event(other.open_pull(head := world.commit())))

    assert narrow.claim() is None
    assert [spec.repository for spec in wide.work()] == [other.name]
    assert (other.verdict(head), world.hosted.verdict(head)) == ("success", None)
