"""The queue page, /healthz and /metrics. Values come from the database, so every replica gives the same."""

from collections.abc import Sequence

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from sqlalchemy import Connection

from gate.db.server import jobs, runners, tasks
from gate.db.server.jobs import OPEN, JobRow
from gate.db.server.repositories import RepositoryRow
from gate.db.server.runners import OfferedSlot
from gate.db.server.tables import now
from gate.engine.gating.jobs import HardwareConfig
from gate.reports.document import Section, Table
from gate.server import auth
from gate.server.context import ServerSettings, Service
from gate.server.pages.page import Page, commit_link, duration, in_repository, timestamp
from gate.server.pages.runs import run_link

MAX_OPEN, MAX_FINISHED = 1000, 50


def queue_page(connection: Connection, settings: ServerSettings, repositories: Sequence[str]) -> Page:
    slots, now_s = _slots_serving(connection, settings, repositories), now(connection)
    counts, tables = jobs.count_by_state(connection, repositories, OPEN), []
    for state, title in (("leased", "Running"), ("queued", "Waiting")):
        if counts[state] > MAX_OPEN:
            title += f" (the newest {MAX_OPEN:,})"
        tables.append(job_table(title, jobs.in_state(connection, repositories, state, MAX_OPEN), now_s))
    finished = jobs.last_finished(connection, repositories, MAX_FINISHED)
    tables += [_runners_table(slots, settings), job_table("Recently finished", finished, now_s)]
    notes = ["Checks are delayed by GitHub's rate limit."] if tasks.is_paused(connection) else []
    summary = {
        "Running": f"{counts['leased']:,}",
        "Waiting": f"{counts['queued']:,}",
        "Cards up": f"{sum(slot.silent_s < settings.lease_s for slot in slots):,} of {len(slots):,}",
    }
    return Page("Queue", [Section("", notes, tables)], summary=summary)


def job_table(title: str, listed: Sequence[JobRow], now_s: float) -> Table:
    rows = [
        [
            *(str(job.number), in_repository(job.repository, job.repository)),
            *(f"#{job.pr}" if job.pr else "", commit_link(job.repository, job.head), job.kind),
            *(job.card, job.driver, "running" if job.state == "leased" else job.state),
            *(_time(job, now_s), job.runner_name or ""),
            in_repository(job.repository, run_link(job.run), "runs", job.run) if job.run else "",
            _note(job),
        ]
        for job in listed
    ]
    columns = ["Job", "Repository", "PR", "Commit", "Kind", "Card", "Driver", "State", "When", "Runner"]
    return Table(title, [*columns, "Run", "Note"], rows).trimmed()


def _note(job: JobRow) -> str:
    attempt = f"attempt {job.attempts}" if job.attempts > 1 else ""
    return "; ".join(part for part in (job.error, job.reason, attempt) if part)


def _time(job: JobRow, now_s: float) -> str:
    if job.state not in OPEN:
        return timestamp(job.finished_s)
    since_s = job.started_s if job.state == "leased" and job.started_s else job.created_s
    return f"for {duration(now_s - since_s)}"


def _slots_serving(
    connection: Connection, settings: ServerSettings, repositories: Sequence[str]
) -> list[OfferedSlot]:
    """The slots that serve these repositories. The others may belong to a private one, so stay hidden."""
    offered = runners.offered_slots(connection, within_s=settings.forget_s)
    return [slot for slot in offered if set(repositories) & set(slot.repositories)]


def _runners_table(slots: Sequence[OfferedSlot], settings: ServerSettings) -> Table:
    rows = []
    for slot in slots:
        hardware, forks = HardwareConfig.of(slot.stacks), "yes" if slot.takes_forks else "no"
        backends = ", ".join(dict.fromkeys(stack.backend for stack in hardware.stacks))
        state = "up" if slot.silent_s < settings.lease_s else f"offline for {duration(slot.silent_s)}"
        rows.append([slot.runner_name, hardware.card, hardware.driver, backends, state, forks])
    columns = ["Runner", "Card", "Driver", "Backends", "State", "Takes forks"]
    return Table("Runners", columns, rows, "None has connected yet.")


def monitoring_router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["monitoring"])

    @routes.head("/healthz", include_in_schema=False)
    @routes.get("/healthz", responses={503: {"description": "The database does not answer"}})
    def health() -> dict[str, str]:
        """Whether this replica can read its database."""
        with service.database.reading() as connection:
            jobs.find(connection, 1)
        return {"status": "ok"}

    @routes.get("/metrics", response_class=Response, responses={401: {"description": "A bad token"}})
    def metrics(request: Request) -> Response:
        """In Prometheus's text format. A private repository is left out unless a reader's token covers it."""
        # Otherwise a revoked token would make the metrics vanish, and with them their alerts.
        if (secret := auth.bearer(request)) and not auth.reader_of(service, secret):
            why = "the token is unknown, revoked or a runner's"
            raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})
        visible = auth.visible(service, request)
        with service.database.reading() as connection:
            registry = _metrics(connection, service, visible)
        return Response(generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return routes


def _metrics(connection: Connection, service: Service, visible: Sequence[RepositoryRow]) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"gate_{name}", meaning, labels, registry=registry)

    by_state = gauge("jobs", "Jobs in each state.", "repository", "state")
    oldest = gauge("oldest_queued_seconds", "The age of the oldest job that waits.", "repository")
    pending = gauge("github_tasks", "Pending reads from and writes to GitHub.", "repository")
    failing = gauge("github_tasks_failing", "Pending tasks that failed and will be retried.", "repository")
    polled = gauge("last_poll_timestamp_seconds", "When GitHub last answered a poll, or 0.", "repository")
    for row in visible:
        counts = jobs.count_by_state(connection, [row.name])
        for state in jobs.STATES:
            by_state.labels(row.name, state).set(counts[state])
        oldest.labels(row.name).set(jobs.longest_wait_s(connection, row.name))
        pending.labels(row.name).set(tasks.count(connection, row.name))
        failing.labels(row.name).set(tasks.count(connection, row.name, min_failures=1))
        polled.labels(row.name).set(row.polled_s or 0)
    up = gauge("runner_up", "Whether a runner has made contact within the length of a lease.", "runner")
    for slot in _slots_serving(connection, service.settings, [row.name for row in visible]):
        up.labels(slot.runner_name).set(slot.silent_s < service.settings.lease_s)
    gauge("github_paused", "Whether a rate limit delays requests to GitHub.").set(tasks.is_paused(connection))
    return registry
