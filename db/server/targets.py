"""Targets: the commits that need a verdict."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, func, insert, select, true, update

from gate.db.server.tables import Now, targets

TargetEvent = Literal["pr", "main", "branch"]  # "branch" is a commit in a merge queue
Retired = Literal["draft", "closed", "superseded"]
TargetState = Literal["current"] | Retired


@dataclass(frozen=True)
class Target:
    number: int
    repository: str
    event: TargetEvent
    pr: int | None
    head: str
    branch: str
    base: str
    fork: bool
    state: TargetState
    policy: dict[str, Any]
    check: dict[str, Any]
    created_s: float


def _where(connection: Connection, *conditions: ColumnElement[bool]) -> list[Target]:
    """Oldest first."""
    query = select(targets).where(*conditions).order_by(targets.c.number)
    return [Target(*row) for row in connection.execute(query)]


def find(connection: Connection, number: int | None) -> Target | None:
    return next(iter(_where(connection, targets.c.number == number)), None)


def current(connection: Connection, repository: str, *, event: TargetEvent | None = None) -> list[Target]:
    is_current = targets.c.repository == repository, targets.c.state == "current"
    return _where(connection, *is_current, targets.c.event == event if event else true())


def at(connection: Connection, repository: str, head: str) -> list[Target]:
    return _where(connection, targets.c.repository == repository, targets.c.head == head)


def of_pull(connection: Connection, repository: str, pr: int) -> list[Target]:
    return _where(connection, targets.c.repository == repository, targets.c.pr == pr)


def newest_of_pull(connection: Connection, repository: str, pr: int) -> list[Target]:
    """The pull request's target that is not superseded. The list has one or none."""
    return [target for target in of_pull(connection, repository, pr) if target.state != "superseded"]


def newest_of_pulls(connection: Connection, repository: str, *, limit: int) -> list[Target]:
    """One for each of the newest pull requests."""
    numbers = select(targets.c.number).where(
        targets.c.repository == repository, targets.c.pr.is_not(None), targets.c.state != "superseded"
    )
    open_first = numbers.order_by(targets.c.state == "closed", targets.c.pr.desc())
    return _where(connection, targets.c.number.in_(open_first.limit(limit)))


def first_seen_s(connection: Connection, repository: str) -> float | None:
    query = select(func.min(targets.c.created_s)).where(targets.c.repository == repository)
    first_s: float | None = connection.scalar(query)
    return first_s


def put(
    connection: Connection,
    repository: str,
    event: TargetEvent,
    head: str,
    *,
    pr: int | None,
    branch: str,
    **values: Any,
) -> Target:
    """Insert or update a target. A commit that comes back keeps its row, and with it any failure."""
    key = {"repository": repository, "event": event, "head": head, "pr": pr, "branch": branch}
    same = [targets.c[name] == value for name, value in key.items()]
    if not connection.execute(update(targets).where(*same).values(values)).rowcount:
        connection.execute(insert(targets).values(**key, **values, check={}, created_s=Now()))
    return _where(connection, *same)[0]


def change(connection: Connection, target: Target, **values: Any) -> None:
    connection.execute(update(targets).where(targets.c.number == target.number).values(values))
