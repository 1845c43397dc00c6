"""A job from the queue to its end. Only the runner of the newest attempt can keep it or finish it."""

import secrets
from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, false, or_, select, true, update

from gate.db.service.jobs import WHY_STOPPED, JobRow, JobRowState, StopReason, rig_columns, where
from gate.db.service.sql import Now, message
from gate.db.service.tables import jobs
from gate.engine.rigs import HardwareConfig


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
