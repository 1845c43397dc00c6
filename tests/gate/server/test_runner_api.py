"""What runners may report, and that each result is stored exactly once."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from gate.db import tables
from gate.db.connection import DatabaseError
from gate.db.server import jobs, runners
from gate.engine.gating.jobs import MAX_CASE_BYTES, HardwareConfig, JobResult, JobSpec
from gate.engine.records.comparison import Comparison
from gate.server import runner_api
from gate.server.context import Service
from tests.support.page_data import CASE, failed
from tests.support.records import on
from tests.support.server import SETTINGS, on_postgresql, runs_at
from tests.support.simulated_runner import AMPERE, NAME, answer, offer_of

JOBS, RUNNERS = 40, 8


@on_postgresql
def test_runners_that_claim_and_report_at_once_record_each_job_once(database):
    """Only PostgreSQL can show that a claim locks its row: SQLite has one writer anyway."""
    service, offer = Service.open(SETTINGS, database), offer_of()
    with database.writing() as connection:
        known = [
            runners.find_token(connection, runners.create_token(connection, f"r{n}", "runner"))
            for n in range(RUNNERS)
        ]
        for n in range(JOBS):
            spec = JobSpec(kind="run", repository=NAME, head=f"{n:040x}", event="main")
            jobs.add(connection, spec, HardwareConfig(tuple(offer.slots[0].stacks)), target=None, queue_s=60)

    def claim_all(token):
        batches = iter(lambda: runner_api.claim_jobs(service, token, offer).leases, [])
        return [(token, lease) for leases in batches for lease in leases]

    def report(leased):
        token, lease = leased
        runner_api.take_result(service, token, lease.id, answer(lease.order, offer))

    with ThreadPoolExecutor(RUNNERS) as pool:
        leased = [one for own in pool.map(claim_all, known) for one in own]
        assert len(leased) == len({lease.order.head for _, lease in leased}) == JOBS
        list(pool.map(report, [one for one in leased for _ in range(2)]))

    with database.reading() as connection:
        assert {(job.state, job.attempts) for job in jobs.where(connection)} == {("done", 1)}
        assert connection.scalar(select(func.count()).select_from(tables.runs)) == JOBS


@pytest.mark.slow
def test_a_runner_reports_only_on_its_own_lease_and_only_what_the_job_asked_for(world, snapshot):
    runner, other = world.runner(), world.runner("other")
    _, head = world.open()
    lease = runner.claim()
    good, base = answer(lease.order, runner.offer), lease.order.base
    assert (other.beat(lease).status_code, other.send(lease, good).status_code) == (409, 409)

    wrong = {
        "repository": {"repository": "team/other"},
        "commit": {"commit": base},
        "no base": {"comparison": None},
        "another base": {"comparison": Comparison(base_commit=head)},
        "base's repository": {"base": good.run.base.model_copy(update={"repository": "team/other"})},
        "event": {"event": "main"},
        "calibration": {"comparison": Comparison(base_commit=base, calibration=True)},
        "card": {"devices": on(AMPERE)},
        "another job's run": {"id": world.jobs(kind="run", state="done")[0].run},
        "long id": {"id": "x" * 65},
    }
    results = {why: answer(lease.order, runner.offer, **fields) for why, fields in wrong.items()}
    large = base64.b64encode(bytes(MAX_CASE_BYTES + 1)).decode()
    results["empty"] = JobResult()
    results["base64"] = good.model_copy(update={"cases": {"a.npz": "?"}})
    results["large case"] = good.model_copy(update={"cases": {"a.npz": large}})
    replies = {fault: runner.send(lease, result) for fault, result in results.items()}
    assert {reply.status_code for reply in replies.values()} == {422}
    varying = re.compile("|".join([head, base, wrong["another job's run"]["id"]]))
    assert {fault: varying.sub("ID", reply.json()["detail"]) for fault, reply in replies.items()} == snapshot

    assert [runner.send(lease, good).status_code for _ in range(2)] == [204, 204]
    runner.finish(lease, "fail")
    assert [job.run for job in world.jobs(head=head)] == [good.run.id]


@pytest.mark.slow
def test_a_result_that_cannot_be_stored_whole_leaves_nothing_and_is_taken_later(world, monkeypatch):
    runner = world.runner()
    _, head = world.open()
    lease = runner.claim()
    result = answer(lease.order, runner.offer)

    def dies(*_):
        raise DatabaseError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(runner_api, "publish_task", dies)  # the last step
        assert runner.send(lease, result).status_code == 503
    assert (world.jobs(head=head)[0].state, runs_at(world.database, head)) == ("leased", 0)
    assert runner.send(lease, result).status_code == 204
    assert (world.jobs(head=head)[0].state, runs_at(world.database, head)) == ("done", 1)


def test_two_pull_requests_that_fail_on_one_input_each_keep_their_own_case(world):
    runner, links = world.runner(), {}
    for content in (b"first", b"second"):
        number, _ = world.open()
        lease = runner.claim()
        result = answer(lease.order, runner.offer, "fail")
        run = result.run.model_copy(update={"results": [failed("convert[F16]", CASE)]})
        cases = {CASE: base64.b64encode(content).decode()}
        runner.send(lease, result.model_copy(update={"run": run, "cases": cases})).raise_for_status()
        world.settle()
        links[content] = re.search(r"https://gate.test(\S+\.npz)", world.report(number))[1]

    assert {content: world.http.get(link).content for content, link in links.items()} == {c: c for c in links}
