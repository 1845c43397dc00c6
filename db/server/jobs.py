"""The job table: what each commit is owed, and who has it.

A job from the queue to its end. Only the runner of the newest attempt can keep it or finish it.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, and_, false, insert, or_, select, true, update

from gate.db.server.tables import Now, jobs, message, tokens
from gate.engine.gating.jobs import HardwareConfig, JobSpec
from gate.engine.text import masked_within

JobRowState = Literal["queued", "leased", "done", "error", "expired", "cancelled"]
OPEN: tuple[JobRowState, ...] = ("queued", "leased")
StopReason = Literal[
    "superseded",
    "draft",
    "closed",
    "unapproved",
    "policy_changed",
    "cards_changed",
    "stack_changed",
    "not_taken",
    "too_slow",
    "runner_silent",
]
WHY_STOPPED: dict[StopReason, str] = {
    "superseded": "a newer commit or base came before the tests had finished",
    "draft": "the pull request is a draft, and its tests did not finish",
    "closed": "it was closed before the tests had finished",
    "unapproved": "its approval was withdrawn",
    "policy_changed": "the base branch's policy changed",
    "cards_changed": "the cards on offer changed",
    "stack_changed": "the stack changed again",
    "not_taken": "no runner took the job in time",
    "too_slow": "the job did not finish in time",
    "runner_silent": "the runner went silent in every attempt",
}


@dataclass(frozen=True)
class JobRow:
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
    stacks: list[dict[str, Any]]
    reason: str
    pinned: bool
    state: JobRowState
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
    error: str  # for people
    stop_reason: StopReason | None
    runner_name: str | None

    @property
    def identity(self) -> str:
        """That of its rig."""
        return self.rig or self.card


def where(connection: Connection, *conditions: ColumnElement[bool], most: int | None = None) -> list[JobRow]:
    """Oldest first. With `most`, the newest so many."""
    query = select(jobs, tokens.c.name).outerjoin(tokens).where(*conditions)
    rows = connection.execute(query.order_by(jobs.c.number.desc()).limit(most)).all()
    return [JobRow(*map(masked_within, row)) for row in reversed(rows)]


def of_target(connection: Connection, target: int) -> list[JobRow]:
    return where(connection, jobs.c.target == target)


def disown(connection: Connection, target: int) -> None:
    connection.execute(update(jobs).where(jobs.c.target == target).values(target=None))


def add(
    connection: Connection,
    order: JobSpec,
    rig: HardwareConfig,
    *,
    target: int | None,
    queue_s: float,
    reason: str = "",
    pin: tuple[int, str] | None = None,
) -> int:
    """`pin` is a runner and the one of its slots that must do it."""
    runner, slot = pin or (None, None)
    row = insert(jobs).values(
        **order.model_dump(include={"repository", "pr", "kind", "head", "fork"}),
        **rig_columns(rig),
        target=target,
        order=order.model_dump(mode="json"),
        reason=reason,
        pinned=pin is not None,
        runner=runner,
        slot=slot,
        state="queued",
        attempts=0,
        created_s=Now(),
        deadline_s=Now() + queue_s,
        error="",
    )
    number: int = connection.execute(row.returning(jobs.c.number)).scalar_one()
    return number


def rig_columns(rig: HardwareConfig) -> dict[str, Any]:
    stacks = [stack.model_dump(mode="json", exclude_defaults=True) for stack in rig.stacks]
    return {"rig": rig.key, "card": rig.card, "driver": rig.driver, "stacks": stacks}


def take(
    connection: Connection,
    runner: int,
    slot: str,
    *,
    rig: HardwareConfig,
    repositories: Collection[str],
    forks: bool,
    lease_s: float,
    job_s: float,
) -> JobRow | None:
    """The oldest job that this slot may do."""
    wanted = select(jobs.c.number).where(
        jobs.c.state == "queued",
        jobs.c.rig == rig.key,
        jobs.c.repository.in_(repositories),
        true() if forks else jobs.c.fork == false(),
        or_(jobs.c.pinned == false(), and_(jobs.c.runner == runner, jobs.c.slot == slot)),
    )
    oldest = wanted.order_by(jobs.c.number).limit(1).with_for_update(skip_locked=True).scalar_subquery()
    taken = update(jobs).where(jobs.c.number == oldest)
    taken = taken.values(state="leased", lease=secrets.token_hex(16), runner=runner, slot=slot)
    taken = taken.values(attempts=jobs.c.attempts + 1, started_s=Now(), **rig_columns(rig))
    taken = taken.values(lease_until_s=Now() + lease_s, deadline_s=Now() + job_s)
    row = connection.execute(taken.returning(jobs)).first()
    return JobRow(**row._mapping, runner_name=None) if row else None


def held(connection: Connection, runner: int, lease: str) -> JobRow | None:
    """The job stays locked until the transaction ends."""
    own = select(jobs.c.number).where(jobs.c.lease == lease, jobs.c.runner == runner)
    number = connection.scalar(own.with_for_update())
    return None if number is None else where(connection, jobs.c.number == number)[0]


def extend(connection: Connection, job: JobRow, *, lease_s: float, job_s: float) -> None:
    """This also revives a lease that has lapsed, since nobody else has taken the job."""
    row = update(jobs).where(jobs.c.number == job.number)
    connection.execute(
        row.values(state="leased", lease_until_s=Now() + lease_s, deadline_s=jobs.c.started_s + job_s)
    )


def finish(
    connection: Connection,
    job: JobRow,
    *,
    run: str | None = None,
    bisection: dict[str, Any] | None = None,
    error: str = "",
) -> None:
    state = "done" if run or bisection else "error"
    row = update(jobs).where(jobs.c.number == job.number).values(state=state, finished_s=Now())
    connection.execute(row.values(run=run, bisection=bisection, error=message(error), stop_reason=None))


def end(
    connection: Connection, state: JobRowState, why: StopReason, *conditions: ColumnElement[bool]
) -> list[JobRow]:
    return _change(
        connection, *conditions, state=state, stop_reason=why, error=WHY_STOPPED[why], finished_s=Now()
    )


def expire(connection: Connection, *, attempts: int, queue_s: float) -> list[JobRow]:
    """Deal with deadlines and silent runners. Returns the jobs that changed."""
    queued, leased = jobs.c.state == "queued", jobs.c.state == "leased"
    late, silent = jobs.c.deadline_s < Now(), jobs.c.lease_until_s < Now()
    spent = jobs.c.attempts >= attempts
    return [
        *end(connection, "expired", "not_taken", queued, late),
        *end(connection, "expired", "too_slow", leased, late),
        *end(connection, "expired", "runner_silent", leased, silent, spent),
        *_change(connection, leased, silent, state="queued", deadline_s=Now() + queue_s),
    ]


def _change(connection: Connection, *conditions: ColumnElement[bool], **values: Any) -> list[JobRow]:
    rows = connection.execute(update(jobs).where(*conditions).values(values).returning(jobs))
    return [JobRow(**row._mapping, runner_name=None) for row in rows]
