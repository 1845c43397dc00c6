"""The server's end of the protocol in engine/leases.py."""

import re

from fastapi import HTTPException
from sqlalchemy import Connection

from gate.db.runs import store_in
from gate.db.service import jobs, leases, offers, repositories, tables, tasks
from gate.db.service.jobs import JobRow
from gate.db.service.tasks import Task
from gate.db.service.tokens import Token
from gate.engine.acceptance import accepting
from gate.engine.errors import UsageError
from gate.engine.leases import Heartbeat, JobResult, JobSpec, Lease, LeaseReply, Offer, Slot
from gate.engine.records import Run
from gate.engine.rigs import HardwareConfig
from gate.service import results
from gate.service.context import Service
from gate.service.planning import publication


def check(service: Service, token: Token, offer: Offer) -> LeaseReply:
    served = {given: service.served(given) for given in offer.repositories}
    return LeaseReply(unserved=[given for given, name in served.items() if not (name and token.covers(name))])


def claim(service: Service, token: Token, offer: Offer) -> LeaseReply:
    if len({slot.name for slot in offer.slots}) < len(offer.slots):
        raise UsageError("two slots have the same name")
    allowed = sorted(
        {name for name in map(service.served, offer.repositories) if name and token.covers(name)}
    )
    all_free = [slot.model_copy(update={"free": True}) for slot in offer.slots]
    standing = offer.model_copy(update={"repositories": allowed, "slots": all_free})
    with service.database.changing() as connection:
        if offers.greet(connection, token.number) != standing.digest:
            _record(connection, token, standing)
        taken = (_lease(service, connection, token, standing, slot) for slot in offer.slots if slot.free)
        return LeaseReply(leases=list(filter(None, taken)), unserved=check(service, token, offer).unserved)


def _record(connection: Connection, token: Token, offer: Offer) -> None:
    changed = offers.record(connection, token.number, offer)
    for name in offer.repositories:
        retests = (Task(name, "retest", f"{token.number}/{slot}") for slot in changed)
        tasks.add(connection, *retests, Task(name, "plan"))


def _lease(service: Service, connection: Connection, token: Token, offer: Offer, slot: Slot) -> Lease | None:
    settings = service.settings
    job = leases.take(
        connection,
        token.number,
        slot.name,
        rig=HardwareConfig(tuple(slot.stacks)),
        repositories=offer.repositories,
        forks=offer.takes_forks,
        lease_s=settings.lease_s,
        job_s=settings.job_s,
    )
    if not (job and job.lease):
        return None
    tasks.add(connection, publication(job))
    return Lease(
        id=job.lease, slot=slot.name, lease_s=settings.lease_s, order=JobSpec.model_validate(job.order)
    )


def heartbeat(service: Service, token: Token, lease: str) -> Heartbeat:
    with service.database.changing() as connection:
        offers.greet(connection, token.number)
        job = _held(connection, token, lease)
        if job.state in jobs.OPEN:
            leases.extend(connection, job, lease_s=service.settings.lease_s, job_s=service.settings.job_s)
        if job.state == "queued":
            tasks.add(connection, publication(job))
    return Heartbeat(cancelled=job.state in ("cancelled", "expired"))


def report(service: Service, token: Token, lease: str, result: JobResult) -> None:
    """The run, its cases, the job's end and the news for GitHub are stored together or not at all."""
    cases = results.cases_of(result)
    with service.database.writing() as connection:
        job = _held(connection, token, lease)
        whole = result.bisection or (result.run and result.run.complete)
        if job.state in ("done", "error") or (job.state not in jobs.OPEN and not whole):
            return
        order = JobSpec.model_validate(job.order)
        results.check(result, order, HardwareConfig.of(job.stacks))
        run = _store(connection, accepting(result.run, order.accepted)) if result.run else None
        repositories.keep_cases(connection, job.repository, cases)
        leases.finish(connection, job, run=run, bisection=result.bisection, error=result.error)
        tasks.add(connection, publication(job))


def _store(connection: Connection, run: Run) -> str:
    if not all(re.fullmatch(r"[\w.-]{1,64}", one.id, re.ASCII) for one in (run, run.base or run)):
        raise UsageError("a run's id must be at most 64 letters, digits and dashes")
    if jobs.where(connection, tables.jobs.c.run == run.id):
        raise UsageError(f"run {run.id} was the result of another job")
    store_in(connection, run)
    return run.id


def _held(connection: Connection, token: Token, lease: str) -> JobRow:
    if not (lease.isalnum() and (job := leases.held(connection, token.number, lease))):
        raise HTTPException(409, "the lease is not, or is no longer, this runner's")
    return job
