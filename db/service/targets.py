"""The commits that are owed a verdict."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, select

from gate.db.service.tables import targets

Event = Literal["pr", "main", "branch"]  # a merge queue's commit is a branch's
State = Literal["current", "draft", "closed", "superseded"]


@dataclass(frozen=True)
class Target:
    number: int
    repository: str
    event: Event
    pr: int | None
    head: str
    branch: str
    base: str
    fork: bool
    state: State
    policy: dict[str, Any]
    check: dict[str, Any]
    created_s: float


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[Target]:
    """Oldest first."""
    query = select(targets).where(*conditions).order_by(targets.c.number)
    return [Target(*row) for row in connection.execute(query)]


def current(connection: Connection, repository: str) -> list[Target]:
    return where(connection, targets.c.repository == repository, targets.c.state == "current")


def at(connection: Connection, repository: str, head: str) -> list[Target]:
    return where(connection, targets.c.repository == repository, targets.c.head == head)
