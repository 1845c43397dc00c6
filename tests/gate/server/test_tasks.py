"""Runners that go silent, and a GitHub that fails."""

import time

import pytest

from gate.db.server.jobs import WHY_STOPPED
from gate.engine.gating.jobs import JobResult
from gate.server.context import LeadershipLost
from tests.support.server import on_postgresql
from tests.support.simulated_runner import AMPERE, answer

LAPSE_S = 121


@on_postgresql
def test_a_silent_runners_job_goes_to_another_until_the_attempts_are_spent(start):
    world = start(attempts=2)
    first, second = world.runner("first"), world.runner("second")
    number, head = world.open()
    lost = first.claim()
    world.pass_time(100)
    assert first.beat(lost).json() == {"cancelled": False}
    world.pass_time(100)
    assert second.claim() is None

    world.pass_time(LAPSE_S)
    last = second.claim()
    assert (
        first.beat(lost).status_code == first.send(lost, answer(lost.order, first.offer)).status_code == 409
    )
    world.pass_time(LAPSE_S)
    assert first.claim() is None
    assert world.hosted.verdict(head) == "action_required"
    assert WHY_STOPPED["runner_silent"] in world.report(number)

    second.finish(last)  # it had kept its result all the while
    world.settle()
    assert world.hosted.verdict(head) == "success"


@pytest.mark.slow
def test_a_lapsed_lease_revives_if_nobody_took_it_but_not_past_its_deadline(start):
    world = start(job_s=200)
    runner, other = world.runner(), world.runner("other")
    number, _ = world.open()
    lease = runner.claim()
    world.pass_time(LAPSE_S)
    assert runner.beat(lease).json() == {"cancelled": False}
    assert other.claim() is None

    world.pass_time(100)

    assert runner.beat(lease).json() == {"cancelled": True}
    assert WHY_STOPPED["too_slow"] in world.report(number)


@pytest.mark.slow
def test_a_runners_error_is_no_answer_and_its_words_are_shown(world):
    runner = world.runner()
    number, head = world.open()
    assert runner.send(runner.claim(), JobResult(error="the disk\0is full")).status_code == 204
    world.settle()

    assert world.hosted.verdict(head) == "action_required"
    assert "the disk is full" in world.report(number)


@pytest.mark.slow
def test_after_our_own_outage_runners_get_time_to_report(start):
    world = start()
    required, optional = world.runner(), world.runner("optional", AMPERE)
    _, head = world.open()
    lease = required.claim()
    world.move_times(1000)
    restarted = start()
    restarted.settle()
    assert [job.state for job in world.jobs(head=head)] == ["leased", "queued"]

    required.finish(lease)
    restarted.settle()
    assert world.hosted.verdict(head) == "in_progress"
    assert optional.claim()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "check"), [("app", "checks/create"), ("personal", "repos/create-commit-status")]
)
def test_writes_whose_replies_are_lost_are_not_doubled(start, mode, check):
    world = start(mode=mode)
    runner, github = world.runner(), world.github
    before = github.writes.count(check)
    github.fail(check, 502, after_write=True)
    github.fail("issues/create-comment", 502, after_write=True)
    github.fail("issues/update-comment", 0, after_write=True)
    number, head = world.open()
    world.pass_time(5)
    world.pass_time(5)
    assert github.writes.count(check) == before + 1

    github.expire_tokens()
    runner.work()
    world.pass_time(5)

    assert [fault.times for fault in github.faults] == [0, 0, 0]
    assert world.hosted.verdict(head) == "success"
    assert world.reported(number) == "success"


@pytest.mark.slow
@pytest.mark.parametrize("status", [403, 429])
def test_a_rate_limit_silences_every_replica_and_the_news_meanwhile_is_merged(start, status):
    world = start()
    runner, github = world.runner(), world.github
    number, head = world.open()
    spent = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) + 600}
    github.fail("checks/update", status, headers=spent if status == 403 else {"retry-after": 600})
    lease = runner.claim()
    world.settle()
    asked, writes = len(github.requests), len(github.writes)
    runner.finish(lease)
    world.background.leader.give_up()
    other = start()
    other.poll()
    other.pass_time(500)
    assert len(github.requests) == asked

    other.pass_time(110)

    assert github.writes[writes:] == ["checks/update", "issues/update-comment"]
    assert world.hosted.verdict(head) == world.reported(number) == "success"


@pytest.mark.slow
def test_a_refused_write_is_kept_until_it_is_allowed_and_holds_up_no_other(world):
    runner = world.runner()
    (first, _), (second, _) = world.open(), world.open()
    leases = [runner.claim(), runner.claim()]
    world.settle()
    world.github.fail("issues/update-comment", 403, message="Resource not accessible by integration")
    for lease in leases:
        runner.finish(lease)
    world.settle()
    assert world.reported(second) == "success"

    world.pass_time(5)

    assert world.reported(first) == "success"


@pytest.mark.slow
def test_a_result_is_not_posted_over_a_push_of_which_we_have_not_heard(world):
    runner = world.runner()
    number, old = world.open()
    lease = runner.claim()
    world.settle()
    world.hosted.push(number, new := world.commit(old))
    edits = world.github.writes.count("issues/update-comment")
    runner.finish(lease)
    world.settle()

    assert world.github.writes.count("issues/update-comment") == edits + 1
    assert new[:7] in world.report(number) and world.reported(number) == "pending"


@on_postgresql
def test_one_replica_talks_to_github_and_one_that_was_away_may_write_no_more(start):
    first, second = start(), start()
    first.settle()
    number, head = second.open()
    assert first.hosted.verdict(head) is None

    second.move_times(LAPSE_S)
    second.settle()

    assert head[:7] in second.report(number)
    assert not first.background.step()
    for guard in (first.background.leader.posting, first.background.leader.transaction):
        with pytest.raises(LeadershipLost), guard():
            pass
