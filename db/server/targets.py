"""The commits that are owed a verdict."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, insert, select, true, update

from gate.db.server.tables import Now, targets

TargetEvent = Literal["pr", "main", "branch"]  # a merge queue's commit is a branch's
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


def where(connection: Connection, *conditions: ColumnElement[bool]) -> list[Target]:
    """Oldest first."""
    query = select(targets).where(*conditions).order_by(targets.c.number)
    return [Target(*row) for row in connection.execute(query)]


def find(connection: Connection, number: int | None) -> Target | None:
    return next(iter(where(connection, targets.c.number == number)), None)


def current(connection: Connection, repository: str, *, event: TargetEvent | None = None) -> list[Target]:
    own = targets.c.repository == repository, targets.c.state == "current"
    return where(connection, *own, targets.c.event == event if event else true())


def at(connection: Connection, repository: str, head: str) -> list[Target]:
    return where(connection, targets.c.repository == repository, targets.c.head == head)


def of_pull(connection: Connection, repository: str, pr: int) -> list[Target]:
    return where(connection, targets.c.repository == repository, targets.c.pr == pr)


def newest_of_pull(connection: Connection, repository: str, pr: int) -> list[Target]:
    """The one that is not superseded, if there is one."""
    return [one for one in of_pull(connection, repository, pr) if one.state != "superseded"]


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
    """A commit that comes back keeps its row, and with it any failure."""
    key = {"repository": repository, "event": event, "head": head, "pr": pr, "branch": branch}
    same = [targets.c[name] == value for name, value in key.items()]
    if not connection.execute(update(targets).where(*same).values(values)).rowcount:
        connection.execute(insert(targets).values(**key, **values, check={}, created_s=Now()))
    return where(connection, *same)[0]


def change(connection: Connection, target: Target, **values: Any) -> None:
    connection.execute(update(targets).where(targets.c.number == target.number).values(values))
