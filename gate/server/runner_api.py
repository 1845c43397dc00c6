"""The server's end of the runner protocol in engine/gating/jobs.py.

A request's token is checked before its body is read, and the body is parsed in a thread.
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

from gate.checks.commit_status import job_decision
from gate.db.rows import store_in
from gate.db.server import jobs, repositories, runners, tasks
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
from gate.engine.records.drift import DRIFT_ID
from gate.server import auth
from gate.server.context import Service
from gate.server.scheduler import publish_task

BODIES = (Offer, JobResult)  # the request bodies, for the OpenAPI description
Body = TypeVar("Body", bound=Record)


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["runners"], dependencies=[Depends(auth.BEARER)])
    # Results are stored one at a time, and those that wait must leave threads for heartbeats and webhooks.
    quick, storing = CapacityLimiter(4), CapacityLimiter(2)

    async def runner(request: Request) -> Token:
        return await run_sync(auth.require, service, request, "runner", limiter=quick)

    @routes.post("/runner/claim", openapi_extra=_body_schema(Offer))
    async def claim(request: Request, token: Annotated[Token, Depends(runner)]) -> LeaseReply:
        """Say which cards there are, and take a job for each that is free."""
        body = await request.body()
        return await run_sync(lambda: claim_jobs(service, token, _parsed(Offer, body)), limiter=quick)

    @routes.post("/runner/check", openapi_extra=_body_schema(Offer))
    async def check(request: Request, token: Annotated[Token, Depends(runner)]) -> LeaseReply:
        """Learn which repositories would get no jobs. Nothing is recorded."""
        body = await request.body()
        return await run_sync(lambda: check_offer(service, token, _parsed(Offer, body)), limiter=quick)

    @routes.post("/leases/{lease}/heartbeat")
    async def heartbeat(lease: str, token: Annotated[Token, Depends(runner)]) -> Heartbeat:
        """Renew a lease. 409 means that this runner does not hold it, or no longer does."""
        return await run_sync(renew_lease, service, token, lease, limiter=quick)

    @routes.post("/leases/{lease}/result", status_code=204, openapi_extra=_body_schema(JobResult))
    async def result(lease: str, request: Request, token: Annotated[Token, Depends(runner)]) -> None:
        """Finish a job. Sending it again changes nothing. 422 means that it does not match the job."""
        body = await request.body()
        await run_sync(lambda: take_result(service, token, lease, _parsed(JobResult, body)), limiter=storing)

    return routes


def check_offer(service: Service, token: Token, offer: Offer) -> LeaseReply:
    offered = dict.fromkeys(offer.repositories)
    return LeaseReply(unserved=[name for name in offered if not service.served(name, token)])


def claim_jobs(service: Service, token: Token, offer: Offer) -> LeaseReply:
    if len({slot.name for slot in offer.slots}) < len(offer.slots):
        raise UsageError("two slots have the same name")
    allowed = sorted({name for offered in offer.repositories if (name := service.served(offered, token))})
    all_free = [slot.model_copy(update={"free": True}) for slot in offer.slots]
    recorded = offer.model_copy(update={"repositories": allowed, "slots": all_free})
    with service.database.writing_concurrently() as connection:
        if runners.record_contact(connection, token.number) != recorded.digest:
            _record_offer(connection, token, recorded)
        taken = [_lease(service, connection, token, recorded, slot) for slot in offer.slots if slot.free]
    unserved = check_offer(service, token, offer).unserved
    return LeaseReply(leases=[lease for lease in taken if lease], unserved=unserved)


def _record_offer(connection: Connection, token: Token, offer: Offer) -> None:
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
        hardware=HardwareConfig(tuple(slot.stacks)),
        repositories=offer.repositories,
        forks=offer.takes_forks,
        lease_s=settings.lease_s,
        job_s=settings.job_s,
    )
    if not (job and job.lease):
        return None
    tasks.add(connection, publish_task(job))
    spec = JobSpec.model_validate(job.order)
    return Lease(id=job.lease, slot=slot.name, lease_s=settings.lease_s, order=spec)


def renew_lease(service: Service, token: Token, lease: str) -> Heartbeat:
    with service.database.writing_concurrently() as connection:
        runners.record_contact(connection, token.number)
        job = _leased_job(connection, token, lease)
        if job.state in jobs.OPEN:
            jobs.extend(connection, job, lease_s=service.settings.lease_s, job_s=service.settings.job_s)
        if job.state == "queued":
            tasks.add(connection, publish_task(job))
    return Heartbeat(cancelled=job.state in ("cancelled", "expired"))


def take_result(service: Service, token: Token, lease: str, result: JobResult) -> None:
    """Store the run, its cases, the job's end and the task that publishes it, all in one transaction."""
    cases = _decode_cases(result)
    with service.database.writing() as connection:
        job = _leased_job(connection, token, lease)
        is_complete = result.bisection or (result.run and result.run.complete)
        if job.state in ("done", "error") or (job.state not in jobs.OPEN and not is_complete):
            return
        spec = JobSpec.model_validate(job.order)
        _validate_result(result, spec, job.hardware)
        run = _store(connection, accepting(result.run, spec.accepted)) if result.run else None
        repositories.store_cases(connection, job.repository, cases, run or "")
        exit_code = None
        if result.run:
            exit_code = (
                result.run if result.run.drift else job_decision(connection, job, result.run)
            ).exit_code
        jobs.finish(
            connection, job, run=run, bisection=result.bisection, error=result.error, exit_code=exit_code
        )
        tasks.add(connection, publish_task(job))


def _store(connection: Connection, run: Run) -> str:
    if not all(re.fullmatch(r"[\w.-]{1,64}", side.id, re.ASCII) for side in (run, run.base or run)):
        raise UsageError("a run's id must be at most 64 letters, digits and dashes")
    if jobs.of_run(connection, run.id):
        raise UsageError(f"run {run.id} was the result of another job")
    store_in(connection, run)
    return run.id


def _leased_job(connection: Connection, token: Token, lease: str) -> JobRow:
    if not (lease.isalnum() and (job := jobs.lock_leased(connection, token.number, lease))):
        raise HTTPException(409, "this runner does not hold the lease")
    return job


def _validate_result(result: JobResult, spec: JobSpec, hardware: HardwareConfig) -> None:
    """Raise UsageError unless the result answers this job. A lease lets a runner report on nothing else."""
    parts = {"run": result.run, "bisection": result.bisection, "error": result.error}
    wanted = "bisection" if spec.kind == "bisect" else "run"
    if [name for name, part in parts.items() if part] not in ([wanted], ["error"]):
        raise UsageError(f"the result must hold either a {wanted} or an error")
    if result.run:
        _require_equal(_actual_and_expected(result.run, spec))
        _check_cards(result.run, hardware)
    elif result.bisection:
        try:
            bisection = CommitBisection.model_validate(result.bisection)
        except ValidationError as error:
            raise UsageError(f"the bisection cannot be read: {error.errors()[0]['msg']}") from None
        _require_equal({"good commit": (bisection.good, spec.base), "bad commit": (bisection.bad, spec.head)})


def _require_equal(fields: Mapping[str, tuple[object, object]]) -> None:
    for name, (actual, expected) in fields.items():
        if actual != expected:
            raise UsageError(f"the result's {name} is {actual!r}, but the job asked for {expected!r}")


def _actual_and_expected(run: Run, spec: JobSpec) -> dict[str, tuple[object, object]]:
    compared, base = run.comparison, run.base
    fields: dict[str, tuple[object, object]] = {
        "repository": (run.repository, spec.repository),
        "commit": (run.commit, spec.head),
        "base": (compared and (compared.policy_commit or compared.base_commit), spec.base),
        "drift": ((run.drift is not None, run.id.startswith(DRIFT_ID)), (spec.kind == "drift",) * 2),
        "event": (run.event, spec.event),
        "pull request": (run.pr, spec.pr),
        "profile": (run.profile, spec.profile),
        "selection": (run.selection, spec.selection),
    }
    if compared:
        fields["calibration"] = (compared.calibration, False)
    if base:
        fields["base's repository"] = (base.repository, spec.repository)
        fields["base's commit"] = (base.commit, compared and compared.base_commit)
        fields["base's own comparison"] = (bool(base.comparison or base.base), False)
    return fields


def _check_cards(run: Run, hardware: HardwareConfig) -> None:
    """The run's GPUs must be those of the lease. A Slurm slot may know its card only by family, as V100."""
    offered = {stack.card for stack in hardware.stacks if stack.kind == "gpu"}
    for stack in (device.stack for device in (*run.devices, *(run.base.devices if run.base else ()))):
        in_family = any(cards.matching(name, [stack.card]) for name in offered)
        if stack.kind == "gpu" and stack.card not in (*offered, UNIDENTIFIED) and not in_family:
            raise UsageError(f"the result names the card {stack.card}, and the lease is for {hardware.card}")


def _decode_cases(result: JobResult) -> dict[str, bytes]:
    try:
        files = {name: base64.b64decode(text, validate=True) for name, text in result.cases.items()}
    except ValueError:
        raise UsageError("a saved case is not in base64") from None
    if large := [name for name, content in files.items() if len(content) > MAX_CASE_BYTES]:
        raise UsageError(f"the saved case {large[0]} is larger than {MAX_CASE_BYTES >> 20} MiB")
    return files


def _body_schema(model: type[Record]) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _parsed(model: type[Body], body: bytes) -> Body:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise UsageError(f"{'.'.join(map(str, problem['loc'])) or 'the body'}: {problem['msg']}") from None
