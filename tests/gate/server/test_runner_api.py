"""Only PostgreSQL can show that a claim locks its row: SQLite has one writer anyway."""

from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import func, select

from gate.db import tables
from gate.db.server import jobs, runners
from gate.engine.gating.jobs import HardwareConfig, JobSpec
from gate.server import runner_api
from gate.server.context import Service
from tests.support.server import SETTINGS, on_postgresql
from tests.support.simulated_runner import NAME, answer, offer_of

JOBS, RUNNERS = 40, 8


@on_postgresql
def test_runners_that_claim_and_report_at_once_record_each_job_once(database):
    service, offer = Service.open(SETTINGS, database), offer_of()
    with database.writing() as connection:
        known = [
            runners.find_token(connection, runners.create_token(connection, f"r{n}", "runner"))
            for n in range(RUNNERS)
        ]
        for n in range(JOBS):
            order = JobSpec(kind="run", repository=NAME, head=f"{n:040x}", event="main")
            jobs.add(connection, order, HardwareConfig(tuple(offer.slots[0].stacks)), target=None, queue_s=60)

    def claim_all(token):
        batches = iter(lambda: runner_api.claim_jobs(service, token, offer).leases, [])
        return [(token, lease) for leases in batches for lease in leases]

    def report(held):
        token, lease = held
        runner_api.take_result(service, token, lease.id, answer(lease.order, offer))

    with ThreadPoolExecutor(RUNNERS) as pool:
        held = [one for own in pool.map(claim_all, known) for one in own]
        assert len(held) == len({lease.order.head for _, lease in held}) == JOBS
        list(pool.map(report, [one for one in held for _ in range(2)]))

    with database.reading() as connection:
        assert {(job.state, job.attempts) for job in jobs.where(connection)} == {("done", 1)}
        assert connection.scalar(select(func.count()).select_from(tables.runs)) == JOBS
