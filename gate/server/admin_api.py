"""Sending work to a card that the maintainer does not own."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from sqlalchemy import Connection

from gate.checks.commands import BisectCommand
from gate.db.rows import load_in
from gate.db.server import jobs, tables, targets, tasks
from gate.db.server.jobs import JobRow
from gate.db.server.runners import Token
from gate.db.server.targets import Target
from gate.engine.bisect.records import CommitBisection
from gate.engine.errors import UsageError
from gate.engine.gating.decide import RunnerStatus, decide
from gate.engine.gating.jobs import HardwareConfig
from gate.engine.gating.policy import Policy
from gate.engine.records import ExitCode
from gate.reports.pull_request import report
from gate.server import auth, scheduler
from gate.server.client import JobStatus, Rerun
from gate.server.context import Service
from gate.server.scheduler import Planner, accepted, publication


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["admin"], dependencies=[Depends(auth.BEARER)])

    def admin(request: Request) -> Token:
        return auth.require(service, request, "admin")

    def allowed(token: Token, spelling: str) -> str:
        if not ((name := service.served(spelling)) and token.covers(name)):
            raise HTTPException(404, f"the server does not serve {spelling}, or the token does not cover it")
        return name

    @routes.post("/repositories/{owner}/{name}/reruns")
    def rerun(
        owner: str, name: str, asked: Rerun, token: Annotated[Token, Depends(admin)]
    ) -> list[JobStatus]:
        """Test a pull request's head again, or else main."""
        repository = allowed(token, f"{owner}/{name}")
        with service.database.writing() as connection:
            target, reason = _target(connection, repository, asked.pr), f"{token.name} asked for it"
            numbers = Planner(service, connection, repository).rerun(target, asked.card, reason=reason)
            queued = jobs.where(connection, tables.jobs.c.number.in_(numbers))
            return [_status(service, connection, job) for job in queued]

    @routes.post("/repositories/{owner}/{name}/bisections")
    def bisect(
        owner: str, name: str, asked: BisectCommand, token: Annotated[Token, Depends(admin)]
    ) -> JobStatus:
        """Queue a commit bisection."""
        repository = allowed(token, f"{owner}/{name}")
        with service.database.reading() as connection:
            pull = _target(connection, repository, asked.pr) if asked.pr else None
            if not service.github or tasks.is_paused(connection):
                raise HTTPException(503, "GitHub cannot be asked about the commits now; try again later")
        order = scheduler.order_for(service, service.github, repository, asked, pull)
        with service.database.writing() as connection:
            planner = Planner(service, connection, repository)
            number = scheduler.queue(planner, order, asked.card, reason=f"{token.name} asked for it")
            [job] = jobs.where(connection, tables.jobs.c.number == number)
            tasks.add(connection, publication(job))
            return _status(service, connection, job)

    @routes.get("/jobs/{number}")
    def job(
        number: Annotated[int, Path(ge=1, lt=2**31)], token: Annotated[Token, Depends(admin)]
    ) -> JobStatus:
        """How a job stands, and what it found."""
        with service.database.reading() as connection:
            found = jobs.where(connection, tables.jobs.c.number == number)
            if not (found and token.covers(found[0].repository)):
                raise HTTPException(404, f"there is no job {number}")
            return _status(service, connection, found[0])

    return routes


def _target(connection: Connection, repository: str, pr: int | None) -> Target:
    if pr:
        found = targets.newest_of_pull(connection, repository, pr)
    else:
        found = targets.current(connection, repository, event="main")
    if not found:
        raise UsageError(f"the server has not seen {f'pull request {pr}' if pr else 'main'} of {repository}")
    return found[0]


def _status(service: Service, connection: Connection, job: JobRow) -> JobStatus:
    status = JobStatus(
        number=job.number, card=HardwareConfig.of(job.stacks).label or job.card, state=job.state
    )
    if job.state in jobs.OPEN:
        return status
    if job.bisection:
        found = CommitBisection.model_validate(job.bisection)
        return status.model_copy(update={"bisection": found, "exit_code": found.exit_code})
    run, target = job.run and load_in(connection, job.run), targets.find(connection, job.target)
    if not (run and target):
        why = "the base has been rewritten since" if run else job.error
        return status.model_copy(update={"summary": f"No answer: {why}", "exit_code": ExitCode.NO_ANSWER})
    # It answers for one job, so it owes no card, and no backend that its machine lacks.
    elsewhere = [one.backend for one in run.untested]
    policy = Policy(folder=run.folder, optional_backends=elsewhere, settings_digest=None)
    runner = RunnerStatus(status.card, "listed", [run])
    decision = decide(job.head, policy, [runner], accepted=accepted(connection, target))
    title, url = report(decision).title, service.settings.page(job.repository, "runs", run.id)
    return status.model_copy(update={"summary": title, "exit_code": decision.exit_code, "url": url})
