"""The admin API behind `gate remote`: reruns, bisections, and the status of a job."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from sqlalchemy import Connection

from gate.checks.commands import BisectCommand
from gate.checks.commit_status import job_decision
from gate.db.rows import load_in
from gate.db.server import jobs, targets, tasks
from gate.db.server.jobs import JobRow
from gate.db.server.runners import Token
from gate.db.server.targets import Target
from gate.engine.bisect.records import CommitBisection
from gate.engine.errors import UsageError
from gate.engine.records import ExitCode
from gate.reports import drift
from gate.reports.pull_request import title_of
from gate.server import auth
from gate.server.client import JobStatus, Rerun
from gate.server.context import Service
from gate.server.scheduler import Planner, bisection_spec, publish_task


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/api", tags=["admin"], dependencies=[Depends(auth.BEARER)])

    def admin(request: Request) -> Token:
        return auth.require(service, request, "admin")

    def allowed(token: Token, spelling: str) -> str:
        if not (name := service.served(spelling, token)):
            raise HTTPException(404, f"the server does not serve {spelling}, or the token does not cover it")
        return name

    @routes.post("/repositories/{owner}/{name}/reruns")
    def rerun(owner: str, name: str, body: Rerun, token: Annotated[Token, Depends(admin)]) -> list[JobStatus]:
        """Test a pull request's head again, or else main."""
        repository = allowed(token, f"{owner}/{name}")
        with service.database.writing() as connection:
            target, reason = _target(connection, repository, body.pr), f"{token.name} asked for it"
            queued = Planner(service, connection, repository).rerun(target, body.card, reason=reason)
            return [_status(service, connection, job) for job in queued]

    @routes.post("/repositories/{owner}/{name}/bisections")
    def bisect(
        owner: str, name: str, body: BisectCommand, token: Annotated[Token, Depends(admin)]
    ) -> JobStatus:
        """Queue a commit bisection."""
        repository = allowed(token, f"{owner}/{name}")
        with service.database.reading() as connection:
            pull = _target(connection, repository, body.pr) if body.pr else None
            if not service.github or tasks.is_paused(connection):
                raise HTTPException(503, "the server cannot ask GitHub about commits now; try again later")
        spec = bisection_spec(service, service.github, repository, body, pull)
        with service.database.writing() as connection:
            planner = Planner(service, connection, repository)
            job = planner.queue_bisection(spec, body.card, reason=f"{token.name} asked for it")
            tasks.add(connection, publish_task(job))
            return _status(service, connection, job)

    @routes.get("/jobs/{number}")
    def job(
        number: Annotated[int, Path(ge=1, lt=2**31)], token: Annotated[Token, Depends(admin)]
    ) -> JobStatus:
        """A job's state, and its result once it has ended."""
        with service.database.reading() as connection:
            row = jobs.find(connection, number)
            if not (row and token.covers(row.repository)):
                raise HTTPException(404, f"there is no job {number}")
            return _status(service, connection, row)

    return routes


def _target(connection: Connection, repository: str, pr: int | None) -> Target:
    if pr:
        matching = targets.newest_of_pull(connection, repository, pr)
    else:
        matching = targets.current(connection, repository, event="main")
    if not matching:
        raise UsageError(f"the server has not seen {f'pull request {pr}' if pr else 'main'} of {repository}")
    return matching[0]


def _status(service: Service, connection: Connection, job: JobRow) -> JobStatus:
    status = JobStatus(number=job.number, card=job.hardware.label or job.card, state=job.state)
    if job.state in jobs.OPEN:
        return status
    if job.bisection:
        bisection = CommitBisection.model_validate(job.bisection)
        return status.model_copy(update={"bisection": bisection, "exit_code": bisection.exit_code})
    run, target = job.run and load_in(connection, job.run), targets.find(connection, job.target)
    if run and run.drift:
        return status.model_copy(update={"summary": drift.headline(run), "exit_code": run.exit_code})
    if not (run and target):
        why = "the base has been rewritten since" if run else job.error
        return status.model_copy(update={"summary": f"No answer: {why}", "exit_code": ExitCode.NO_ANSWER})
    decision = job_decision(connection, job, run)
    title, url = title_of(decision), service.settings.page(job.repository, "runs", run.id)
    return status.model_copy(update={"summary": title, "exit_code": decision.exit_code, "url": url})
