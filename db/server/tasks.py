"""The queue of background tasks, and the leader lease, which decides which replica talks to GitHub.

A task says what to look at and never what was seen, so their order does not matter.

The lease is a row with an expiry. An advisory lock would pass on the moment that the database restarts,
while its holder may still be in the middle of a request.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import ColumnElement, Connection, and_, delete, func, insert, or_, select, update

from gate.db.server.tables import Now, deliveries, insert_new, storable_text, tasks, turns

TaskKind = Literal["poll", "pull", "main", "history", "queue", "rerun", "plan", "retest", "publish"]
REMEMBER_DELIVERIES_S = 8 * 24 * 3600  # GitHub can send one again for 7 days at most
MAX_MERGED = 10_000


@dataclass(frozen=True)
class Task:
    repository: str
    kind: TaskKind
    subject: str = ""


@dataclass(frozen=True)
class TaskBatch:
    """The rows of one task that existed before work on it began. A later row asks for it once more."""

    task: Task
    numbers: list[int]
    failures: int


def add(connection: Connection, *added: Task) -> None:
    if added:
        rows = [vars(task) for task in dict.fromkeys(added)]
        connection.execute(insert(tasks).values(due_s=Now(), failures=0, error=""), rows)


def add_unless_waiting(connection: Connection, *added: Task) -> None:
    any_row = select(tasks.c.number).limit(1)
    add(connection, *(task for task in added if not connection.execute(any_row.where(_same(task))).first()))


def record_delivery(connection: Connection, delivery: str, work: Collection[Task]) -> bool:
    """Queue a webhook's tasks. Returns False, and queues none, for a repeated delivery."""
    if new := insert_new(connection, deliveries, id=delivery, received_s=Now()):
        add(connection, *work)
    return new


def forget_old_deliveries(connection: Connection) -> None:
    connection.execute(delete(deliveries).where(deliveries.c.received_s < Now() - REMEMBER_DELIVERIES_S))


def next_due(
    connection: Connection, kinds: Collection[TaskKind], repositories: Collection[str]
) -> TaskBatch | None:
    due = select(*tasks.c["repository", "kind", "subject"]).where(tasks.c.due_s <= Now())
    due = due.where(tasks.c.kind.in_(kinds), tasks.c.repository.in_(repositories))
    if not (first := connection.execute(due.order_by(tasks.c.due_s, tasks.c.number).limit(1)).first()):
        return None
    equal = select(tasks.c.number, tasks.c.failures).where(_same(task := Task(*first)))
    rows = connection.execute(equal.order_by(tasks.c.number).limit(MAX_MERGED)).all()
    return TaskBatch(task, [row.number for row in rows], max(row.failures for row in rows))


def count(connection: Connection, repository: str, *, min_failures: int = 0) -> int:
    query = select(func.count()).where(tasks.c.repository == repository, tasks.c.failures >= min_failures)
    return connection.scalar(query) or 0


def finish(connection: Connection, batch: TaskBatch) -> None:
    connection.execute(delete(tasks).where(tasks.c.number.in_(batch.numbers)))


def postpone(connection: Connection, batch: TaskBatch, wait_s: float, error: str) -> None:
    first, *merged = batch.numbers
    connection.execute(delete(tasks).where(tasks.c.number.in_(merged)))
    row = update(tasks).where(tasks.c.number == first).values(error=storable_text(error))
    connection.execute(row.values(due_s=Now() + wait_s, failures=batch.failures + 1))


def _same(task: Task) -> ColumnElement[bool]:
    return and_(*(tasks.c[name] == value for name, value in vars(task).items()))


def take_leadership(connection: Connection, holder: str, lease_s: float) -> bool:
    """Take the leader lease if it is free, or already ours."""
    free = update(turns).where(or_(turns.c.holder == holder, turns.c.until_s <= Now()))
    if connection.execute(free.values(holder=holder, until_s=Now() + lease_s)).rowcount:
        return True
    row = {"name": "github", "holder": holder, "until_s": Now() + lease_s, "paused_until_s": 0}
    return insert_new(connection, turns, **row)


def renew_leadership(connection: Connection, holder: str, lease_s: float) -> bool:
    """Returns False if another replica has held the lease since we took it."""
    ours = update(turns).where(turns.c.holder == holder)
    return bool(connection.execute(ours.values(until_s=Now() + lease_s)).rowcount)


def give_up_leadership(connection: Connection, holder: str) -> None:
    connection.execute(update(turns).where(turns.c.holder == holder).values(until_s=0))


def pause(connection: Connection, wait_s: float) -> None:
    connection.execute(update(turns).values(paused_until_s=Now() + wait_s))


def is_paused(connection: Connection) -> bool:
    return bool(connection.scalar(select(turns.c.paused_until_s > Now())))
