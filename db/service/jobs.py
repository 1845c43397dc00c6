"""The job table: what each commit is owed, and who has it."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, select

from gate.db.service.tables import jobs, tokens

State = Literal["queued", "leased", "done", "error", "expired", "cancelled"]
OPEN: tuple[State, ...] = ("queued", "leased")


@dataclass(frozen=True)
class Job:
    """A row of `jobs`, with its runner's name."""

    number: int
    repository: str
    target: int | None
    pr: int | None
    kind: str
    head: str
    fork: bool
    order: dict[str, Any]
    rig: str
    card: str
    driver: str
    reason: str
    pinned: bool
    state: State
    attempts: int
    lease: str | None  # a secret of the runner's
    runner: int | None
    slot: str | None
    lease_until_s: float | None
    deadline_s: float
    created_s: float
    started_s: float | None
    finished_s: float | None
    run: str | None
    bisection: dict[str, Any] | None
    error: str
    runner_name: str | None


def where(connection: Connection, *conditions: ColumnElement[bool], most: int | None = None) -> list[Job]:
    """Oldest first. With `most`, the newest so many."""
    query = select(jobs, tokens.c.name).outerjoin(tokens).where(*conditions)
    return [Job(*row) for row in connection.execute(query.order_by(jobs.c.number.desc()).limit(most))][::-1]


def of_target(connection: Connection, target: int) -> list[Job]:
    return where(connection, jobs.c.target == target)
