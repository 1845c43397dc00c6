"""Whether a result is the answer to its order. A lease lets a runner speak of that and nothing else.

The server's end of the protocol in engine/leases.py.

The runners' addresses. A token is checked before its body is read, which is parsed in a thread.
"""

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import ValidationError
from sqlalchemy import Connection

from gate.db.rows import store_in
from gate.db.server import jobs, repositories, runners, tables, tasks
from gate.db.server.jobs import JobRow
from gate.db.server.runners import Token
from gate.db.server.tasks import Task
from gate.engine.bisect.records import CommitBisection
from gate.engine.errors import UsageError
from gate.engine.gating.jobs import (
    MAX_CASE_BYTES,
    HardwareConfig,
    Heartbeat,
    JobResult,
    JobSpec,
    Lease,
    LeaseReply,
    Offer,
    Slot,
)
from gate.engine.gating.policy import accepting
from gate.engine.hardware import cards
from gate.engine.hardware.devices import UNIDENTIFIED
from gate.engine.records import Record, Run
from gate.server import auth
from gate.server.context import Service
from gate.server.scheduler import publication


def validate_result(result: JobResult, order: JobSpec, rig: HardwareConfig) -> None:
    given = {"run": result.run, "bisection": result.bisection, "error": result.error}
    wanted = "bisection" if order.kind == "bisect" else "run"
    if [name for name, part in given.items() if part] not in ([wanted], ["error"]):
        raise UsageError(f"the result must hold either a {wanted} or an error")
    if result.run:
        _require(_fields(result.run, order))
        _check_cards(result.run, rig)
    elif result.bisection:
        try:
            found = CommitBisection.model_validate(result.bisection)
        except ValidationError as error:
            raise UsageError(f"the bisection cannot be read: {error.errors()[0]['msg']}") from None
        _require({"good commit": (found.good, order.base), "bad commit": (found.bad, order.head)})


def _require(fields: Mapping[str, tuple[object, object]]) -> None:
    for name, (found, ordered) in fields.items():
        if found != ordered:
            raise UsageError(f"the result's {name} is {found!r}, and the order's is {ordered!r}")


def _fields(run: Run, order: JobSpec) -> dict[str, tuple[object, object]]:
    compared, base = run.comparison, run.base
    fields: dict[str, tuple[object, object]] = {
        "repository": (run.repository, order.repository),
        "commit": (run.commit, order.head),
        "base": (compared and (compared.policy_commit or compared.base_commit), order.base),
        "event": (run.event, order.event),
        "pull request": (run.pr, order.pr),
        "profile": (run.profile, order.profile),
        "selection": (run.selection, order.selection),
    }
    if compared:
        fields["calibration"] = (compared.calibration, False)
    if base:
        fields["base's repository"] = (base.repository, order.repository)
        fields["base's commit"] = (base.commit, compared and compared.base_commit)
        fields["base's own comparison"] = (bool(base.comparison or base.base), False)
    return fields


def _check_cards(run: Run, rig: HardwareConfig) -> None:
    """A Slurm slot may know its card only by family, such as V100."""
    offered = {stack.card for stack in rig.stacks if stack.kind == "gpu"}
    for stack in (device.stack for device in (*run.devices, *(run.base.devices if run.base else ()))):
        known = stack.card in (*offered, UNIDENTIFIED) or any(
            cards.matching(one, [stack.card]) for one in offered
        )
        if stack.kind == "gpu" and not known:
            raise UsageError(f"the result names the card {stack.card}, and the lease is for {rig.card}")


def cases_of(result: JobResult) -> dict[str, bytes]:
    try:
        files = {name: base64.b64decode(text, validate=True) for name, text in result.cases.items()}
    except ValueError:
        raise UsageError("a saved case is not in base64") from None
    if large := [name for name, content in files.items() if len(content) > MAX_CASE_BYTES]:
        raise UsageError(f"the saved case {large[0]} is larger than {MAX_CASE_BYTES >> 20} MiB")
    return files


def check_offer(service: Service, token: Token, offer: Offer) -> LeaseReply:
    served = {given: service.served(given) for given in offer.repositories}
    return LeaseReply(unserved=[given for given, name in served.items() if not (name and token.covers(name))])


def claim_jobs(service: Service, token: Token, offer: Offer) -> LeaseReply:
    if len({slot.name for slot in offer.slots}) < len(offer.slots):
        raise UsageError("two slots have the same name")
    allowed = sorted(
        {name for name in map(service.served, offer.repositories) if name and token.covers(name)}
    )
    all_free = [slot.model_copy(update={"free": True}) for slot in offer.slots]
    standing = offer.model_copy(update={"repositories": allowed, "slots": all_free})
    with service.database.changing() as connection:
        if runners.greet(connection, token.number) != standing.digest:
            _record(connection, token, standing)
        taken = (_lease(service, connection, token, standing, slot) for slot in offer.slots if slot.free)
        return LeaseReply(
            leases=list(filter(None, taken)), unserved=check_offer(service, token, offer).unserved
        )


def _record(connection: Connection, token: Token, offer: Offer) -> None:
    changed = runners.record_offer(connection, token.number, offer)
    for name in offer.repositories:
        retests = (Task(name, "retest", f"{token.number}/{slot}") for slot in changed)
        tasks.add(connection, *retests, Task(name, "plan"))


def _lease(service: Service, connection: Connection, token: Token, offer: Offer, slot: Slot) -> Lease | None:
    settings = service.settings
    job = jobs.take(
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


def renew_lease(service: Service, token: Token, lease: str) -> Heartbeat:
    with service.database.changing() as connection:
        runners.greet(connection, token.number)
        job = _held(connection, token, lease)
        if job.state in jobs.OPEN:
            jobs.extend(connection, job, lease_s=service.settings.lease_s, job_s=service.settings.job_s)
        if job.state == "queued":
            tasks.add(connection, publication(job))
    return Heartbeat(cancelled=job.state in ("cancelled", "expired"))


def take_result(service: Service, token: Token, lease: str, result: JobResult) -> None:
    """The run, its cases, the job's end and the news for GitHub are stored together or not at all."""
    cases = cases_of(result)
    with service.database.writing() as connection:
        job = _held(connection, token, lease)
        whole = result.bisection or (result.run and result.run.complete)
        if job.state in ("done", "error") or (job.state not in jobs.OPEN and not whole):
            return
        order = JobSpec.model_validate(job.order)
        validate_result(result, order, HardwareConfig.of(job.stacks))
        run = _store(connection, accepting(result.run, order.accepted)) if result.run else None
        repositories.keep_cases(connection, job.repository, cases)
        jobs.finish(connection, job, run=run, bisection=result.bisection, error=result.error)
        tasks.add(connection, publication(job))


def _store(connection: Connection, run: Run) -> str:
    if not all(re.fullmatch(r"[\w.-]{1,64}", one.id, re.ASCII) for one in (run, run.base or run)):
        raise UsageError("a run's id must be at most 64 letters, digits and dashes")
    if jobs.where(connection, tables.jobs.c.run == run.id):
        raise UsageError(f"run {run.id} was the result of another job")
    store_in(connection, run)
    return run.id


def _held(connection: Connection, token: Token, lease: str) -> JobRow:
    if not (lease.isalnum() and (job := jobs.held(connection, token.number, lease))):
        raise HTTPException(409, "the lease is not, or is no longer, this runner's")
    return job


BODIES = (Offer, JobResult)  # which the OpenAPI description must be told of
Body = TypeVar("Body", bound=Record)


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["runners"], dependencies=[Depends(auth.BEARER)])
    # Results take turns to be stored, and those that wait must leave threads for heartbeats and webhooks.
    brief, storing = CapacityLimiter(4), CapacityLimiter(2)

    async def runner(request: Request) -> Token:
        return await run_sync(auth.require, service, request, "runner", limiter=brief)

    @routes.post("/runner/claim", openapi_extra=_takes(Offer))
    async def claim(request: Request, token: Annotated[Token, Depends(runner)]) -> LeaseReply:
        """Say which cards there are, and take a job for each that is free."""
        body = await request.body()
        return await run_sync(lambda: claim_jobs(service, token, _parsed(Offer, body)), limiter=brief)

    @routes.post("/runner/check", openapi_extra=_takes(Offer))
    async def check(request: Request, token: Annotated[Token, Depends(runner)]) -> LeaseReply:
        """Learn which repositories would get no jobs. Nothing is recorded."""
        body = await request.body()
        return await run_sync(lambda: check_offer(service, token, _parsed(Offer, body)), limiter=brief)

    @routes.post("/leases/{lease}/heartbeat")
    async def heartbeat(lease: str, token: Annotated[Token, Depends(runner)]) -> Heartbeat:
        """Keep a lease. 409 means that it is not, or is no longer, this runner's."""
        return await run_sync(renew_lease, service, token, lease, limiter=brief)

    @routes.post("/leases/{lease}/result", status_code=204, openapi_extra=_takes(JobResult))
    async def result(lease: str, request: Request, token: Annotated[Token, Depends(runner)]) -> None:
        """Finish a job. Sending it again changes nothing. 422 means that it does not answer the order."""
        body = await request.body()
        await run_sync(lambda: take_result(service, token, lease, _parsed(JobResult, body)), limiter=storing)

    return routes


def _takes(model: type[Record]) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _parsed(model: type[Body], body: bytes) -> Body:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise UsageError(f"{'.'.join(map(str, problem['loc'])) or 'the body'}: {problem['msg']}") from None
