"""/healthz and /metrics. Values come from the database, so every replica gives the same."""

from collections.abc import Sequence

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from sqlalchemy import Connection

from gate.db import queries
from gate.db.server import jobs, tasks
from gate.db.server.repositories import RepositoryRow
from gate.pages.jobs import slots_serving
from gate.server import auth
from gate.server.context import Service


def router(service: Service) -> APIRouter:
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
    drifting = gauge("drifting_benchmarks", "Those that the last check found slower on main.", "repository")
    for row in visible:
        drifts = queries.latest_drifts(connection, queries.of_repository(row.name))
        drifting.labels(row.name).set(len({b.name for run in drifts for b in run.benchmarks if b.blocking}))
        counts = jobs.count_by_state(connection, [row.name])
        for state in jobs.STATES:
            by_state.labels(row.name, state).set(counts[state])
        oldest.labels(row.name).set(jobs.longest_wait_s(connection, row.name))
        pending.labels(row.name).set(tasks.count(connection, row.name))
        failing.labels(row.name).set(tasks.count(connection, row.name, min_failures=1))
        polled.labels(row.name).set(row.polled_s or 0)
    up = gauge("runner_up", "Whether a runner has made contact within the length of a lease.", "runner")
    for slot in slots_serving(connection, service.settings.runner_limits, [row.name for row in visible]):
        up.labels(slot.runner_name).set(slot.silent_s < service.settings.lease_s)
    gauge("github_paused", "Whether a rate limit delays requests to GitHub.").set(tasks.is_paused(connection))
    return registry
