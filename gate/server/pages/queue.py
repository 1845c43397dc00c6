"""The queue: jobs, and the cards that can take them.

/healthz and /metrics. Figures come from the database, so every replica gives the same.
"""

from collections.abc import Sequence
from typing import get_args

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from sqlalchemy import Connection, func, select

from gate.db.server import runners, tables
from gate.db.server.jobs import OPEN, JobRow, JobRowState, where
from gate.db.server.repositories import RepositoryRow
from gate.db.server.runners import OfferedSlot
from gate.db.server.tables import Now, jobs, now, tasks
from gate.db.server.tasks import is_paused
from gate.engine.gating.jobs import HardwareConfig
from gate.reports.document import Section, Table
from gate.server import auth
from gate.server.context import ServerSettings, Service
from gate.server.pages.page import Page, commit_link, duration, in_repository, minute
from gate.server.pages.runs import run_link

MAX_OPEN, MAX_FINISHED = 1000, 50
_STATES = {"leased": "running"}


def queue_page(connection: Connection, settings: ServerSettings, repositories: Sequence[str]) -> Page:
    own, state = tables.jobs.c.repository.in_(repositories), tables.jobs.c.state
    running = where(connection, own, state == "leased", most=MAX_OPEN)
    queued = where(connection, own, state == "queued", most=MAX_OPEN)
    last = select(tables.jobs.c.number).where(own, state.not_in(OPEN))
    last = last.order_by(tables.jobs.c.finished_s.desc(), tables.jobs.c.number.desc()).limit(MAX_FINISHED)
    finished = sorted(where(connection, tables.jobs.c.number.in_(last)), key=lambda j: -(j.finished_s or 0))
    offered, now_s = serving(connection, settings, repositories), now(connection)
    totals = dict(connection.execute(select(state, func.count()).where(own).group_by(state)).all())
    groups = (("Running", running), ("Waiting", queued), ("Finished lately", finished))
    shown = [
        job_table(title + f" (the newest {MAX_OPEN:,})" * (len(listed) == MAX_OPEN), listed, now_s)
        for title, listed in groups
    ]
    notes = ["GitHub has asked us to slow down, so checks will be late."] * is_paused(connection)
    facts = {
        "Running": f"{totals.get('leased', 0):,}",
        "Waiting": f"{totals.get('queued', 0):,}",
        "Cards up": f"{sum(card.silent_s < settings.lease_s for card in offered):,} of {len(offered):,}",
    }
    return Page("Queue", [Section("", notes, [*shown[:2], _cards(offered, settings), shown[2]])], facts=facts)


def job_table(title: str, listed: Sequence[JobRow], now_s: float) -> Table:
    rows = [
        [
            *(str(job.number), in_repository(job.repository, job.repository)),
            *(f"#{job.pr}" if job.pr else "", commit_link(job.repository, job.head), job.kind),
            *(job.card, job.driver, _STATES.get(job.state, job.state), _time(job, now_s)),
            job.runner_name or "",
            in_repository(job.repository, run_link(job.run), "runs", job.run) if job.run else "",
            "; ".join(filter(None, [job.error, job.reason, f"attempt {job.attempts}" * (job.attempts > 1)])),
        ]
        for job in listed
    ]
    columns = ["Job", "Repository", "PR", "Commit", "Kind", "Card", "Driver", "State", "When", "Runner"]
    return Table(title, [*columns, "Run", "Note"], rows).trimmed()


def _time(job: JobRow, now_s: float) -> str:
    if job.state not in OPEN:
        return minute(job.finished_s)
    since_s = job.started_s if job.state == "leased" and job.started_s else job.created_s
    return f"for {duration(now_s - since_s)}"


def serving(
    connection: Connection, settings: ServerSettings, repositories: Sequence[str]
) -> list[OfferedSlot]:
    """A runner that serves none of these may belong to a private repository."""
    offered = runners.offered_slots(connection, within_s=settings.forget_s)
    return [one for one in offered if set(repositories) & set(one.repositories)]


def _cards(offered: Sequence[OfferedSlot], settings: ServerSettings) -> Table:
    rows = [
        [
            *(one.runner_name, rig.card, rig.driver, ", ".join(dict.fromkeys(s.backend for s in rig.stacks))),
            "up" if one.silent_s < settings.lease_s else f"offline for {duration(one.silent_s)}",
            "yes" if one.takes_forks else "no",
        ]
        for one in offered
        for rig in [HardwareConfig.of(one.stacks)]
    ]
    columns = ["Runner", "Card", "Driver", "Backends", "State", "Takes forks"]
    return Table("Runners", columns, rows, "None has connected yet.")


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["monitoring"])

    @routes.head("/healthz", include_in_schema=False)
    @routes.get("/healthz", responses={503: {"description": "The database does not answer"}})
    def health() -> dict[str, str]:
        """Whether this replica can read its database."""
        with service.database.reading() as connection:
            connection.execute(select(jobs.c.number).limit(1))
        return {"status": "ok"}

    @routes.get("/metrics", response_class=Response, responses={401: {"description": "A bad token"}})
    def metrics(request: Request) -> Response:
        """In Prometheus's text format. A private repository is left out unless a reader's token covers it."""
        # Otherwise a revoked token would make the figures vanish, and with them their alerts.
        if (secret := auth.bearer(request)) and not auth.reader_of(service, secret):
            raise HTTPException(
                401, "the token is unknown, revoked or a runner's", {"WWW-Authenticate": "Bearer"}
            )
        shown = auth.visible(service, request)
        with service.database.reading() as connection:
            registry = _measure(connection, service, shown)
        return Response(generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return routes


def _measure(connection: Connection, service: Service, shown: Sequence[RepositoryRow]) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"gate_{name}", meaning, labels, registry=registry)

    by_state = gauge("jobs", "Jobs in each state.", "repository", "state")
    oldest = gauge("oldest_queued_seconds", "The age of the oldest job that waits.", "repository")
    owed = gauge("github_tasks", "Reads and writes that GitHub is owed.", "repository")
    failing = gauge(
        "github_tasks_failing", "Those of them that failed and will be tried again.", "repository"
    )
    polled = gauge("last_poll_timestamp_seconds", "When GitHub last answered a poll, or 0.", "repository")
    for one in shown:
        own = jobs.c.repository == one.name
        counts = dict(
            connection.execute(select(jobs.c.state, func.count()).where(own).group_by(jobs.c.state)).all()
        )
        for state in get_args(JobRowState):
            by_state.labels(one.name, state).set(counts.get(state, 0))
        age_s = connection.scalar(
            select(Now() - func.min(jobs.c.created_s)).where(own, jobs.c.state == "queued")
        )
        oldest.labels(one.name).set(age_s or 0)
        waiting = select(func.count()).where(tasks.c.repository == one.name)
        owed.labels(one.name).set(connection.scalar(waiting) or 0)
        failing.labels(one.name).set(connection.scalar(waiting.where(tasks.c.failures > 0)) or 0)
        polled.labels(one.name).set(one.polled_s or 0)
    up = gauge("runner_up", "Whether a runner has been heard within the time of a lease.", "runner")
    for card in serving(connection, service.settings, [one.name for one in shown]):
        up.labels(card.runner_name).set(card.silent_s < service.settings.lease_s)
    gauge("github_paused", "Whether a rate limit holds up requests to GitHub.").set(is_paused(connection))
    return registry
