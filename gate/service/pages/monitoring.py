"""/healthz and /metrics. Figures come from the database, so every replica gives the same."""

from collections.abc import Sequence
from typing import get_args

from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest
from sqlalchemy import Connection, func, select

from gate.db.service import turns
from gate.db.service.jobs import JobRowState
from gate.db.service.repositories import RepositoryRow
from gate.db.service.sql import Now
from gate.db.service.tables import jobs, tasks
from gate.service import access
from gate.service.context import Service
from gate.service.pages import queue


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
        if (secret := access.bearer(request)) and not access.reader_of(service, secret):
            raise HTTPException(
                401, "the token is unknown, revoked or a runner's", {"WWW-Authenticate": "Bearer"}
            )
        shown = access.visible(service, request)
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
    for card in queue.serving(connection, service.settings, [one.name for one in shown]):
        up.labels(card.runner_name).set(card.silent_s < service.settings.lease_s)
    gauge("github_paused", "Whether a rate limit holds up requests to GitHub.").set(
        turns.is_paused(connection)
    )
    return registry
