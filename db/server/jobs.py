"""The job queue. Only the runner that holds a job's newest lease can renew the lease or finish the job."""

import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sqlalchemy import ColumnElement, Connection, and_, false, func, insert, or_, select, true, update

from gate.db.server.tables import Now, jobs, storable_text, tokens
from gate.engine.gating.jobs import HardwareConfig, JobSpec
from gate.engine.text import masked_within

JobRowState = Literal["queued", "leased", "done", "error", "expired", "cancelled"]
STATES: tuple[JobRowState, ...] = get_args(JobRowState)
QUEUED: tuple[JobRowState, ...] = ("queued",)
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
    order: dict[str, Any]  # the JobSpec
    rig: str  # HardwareConfig.key
    card: str
    driver: str
    stacks: list[dict[str, Any]]
    reason: str
    pinned: bool
    state: JobRowState
    attempts: int
    lease: str | None  # a secret that only its runner knows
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
    exit_code: int | None
    runner_name: str | None

    @property
    def identity(self) -> str:
        """The same as `HardwareConfig.identity`."""
        return self.rig or self.card

    @property
    def hardware(self) -> HardwareConfig:
        return HardwareConfig.of(self.stacks)


def where(connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None) -> list[JobRow]:
    """The matching jobs, oldest first. A `limit` keeps the newest."""
    query = select(jobs, tokens.c.name).outerjoin(tokens).where(*conditions)
    rows = connection.execute(query.order_by(jobs.c.number.desc()).limit(limit)).all()
    return [JobRow(*map(masked_within, row)) for row in reversed(rows)]


def find(connection: Connection, number: int) -> JobRow | None:
    return next(iter(where(connection, jobs.c.number == number)), None)


def of_run(connection: Connection, run_id: str) -> JobRow | None:
    return next(iter(where(connection, jobs.c.run == run_id)), None)


def of_target(connection: Connection, target: int) -> list[JobRow]:
    return where(connection, jobs.c.target == target)


def of_commit(connection: Connection, repository: str, commit: str, *, limit: int) -> list[JobRow]:
    return where(connection, jobs.c.repository == repository, jobs.c.head == commit, limit=limit)


def bisections(connection: Connection, repository: str, pr: int, *, limit: int) -> list[JobRow]:
    of_pull = jobs.c.repository == repository, jobs.c.pr == pr
    return where(connection, *of_pull, jobs.c.kind == "bisect", limit=limit)


def last_queued_s(connection: Connection, repository: str, kind: str) -> dict[str, float]:
    """When each hardware config was last given a job of this kind."""
    query = select(jobs.c.rig, func.max(jobs.c.created_s)).group_by(jobs.c.rig)
    return dict(connection.execute(query.where(jobs.c.repository == repository, jobs.c.kind == kind)).all())


def in_state(connection: Connection, repositories: Collection[str], state: str, limit: int) -> list[JobRow]:
    return where(connection, jobs.c.repository.in_(repositories), jobs.c.state == state, limit=limit)


def last_finished(connection: Connection, repositories: Collection[str], limit: int) -> list[JobRow]:
    """The most recent first."""
    ended = select(jobs.c.number).where(jobs.c.repository.in_(repositories), jobs.c.state.not_in(OPEN))
    newest = ended.order_by(jobs.c.finished_s.desc(), jobs.c.number.desc()).limit(limit)
    return sorted(where(connection, jobs.c.number.in_(newest)), key=lambda job: -(job.finished_s or 0))


def count_by_state(
    connection: Connection, repositories: Collection[str], states: Collection[str] = STATES
) -> Counter[str]:
    query = select(jobs.c.state, func.count()).group_by(jobs.c.state)
    rows = connection.execute(query.where(jobs.c.repository.in_(repositories), jobs.c.state.in_(states)))
    return Counter(dict(rows.all()))


def longest_wait_s(connection: Connection, repository: str) -> float:
    """The age of the oldest queued job, or 0."""
    age_s = select(Now() - func.min(jobs.c.created_s))
    return connection.scalar(age_s.where(jobs.c.repository == repository, jobs.c.state == "queued")) or 0


def detach_from(connection: Connection, target: int) -> None:
    """Make a target's jobs no longer count for it."""
    connection.execute(update(jobs).where(jobs.c.target == target).values(target=None))


def add(
    connection: Connection,
    spec: JobSpec,
    hardware: HardwareConfig,
    *,
    target: int | None,
    queue_s: float,
    reason: str = "",
    pin: tuple[int, str] | None = None,
) -> JobRow:
    """Queue a job. `pin` is the runner and the slot that must take it."""
    runner, slot = pin or (None, None)
    row = insert(jobs).values(
        **spec.model_dump(include={"repository", "pr", "kind", "head", "fork"}),
        **hardware_columns(hardware),
        target=target,
        order=spec.model_dump(mode="json"),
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
    return JobRow(**connection.execute(row.returning(jobs)).one()._mapping, runner_name=None)


def hardware_columns(hardware: HardwareConfig) -> dict[str, Any]:
    stacks = [stack.model_dump(mode="json", exclude_defaults=True) for stack in hardware.stacks]
    return {"rig": hardware.key, "card": hardware.card, "driver": hardware.driver, "stacks": stacks}


def take(
    connection: Connection,
    runner: int,
    slot: str,
    *,
    hardware: HardwareConfig,
    repositories: Collection[str],
    forks: bool,
    lease_s: float,
    job_s: float,
) -> JobRow | None:
    """Lease the oldest queued job that this slot may run."""
    wanted = select(jobs.c.number).where(
        jobs.c.state == "queued",
        jobs.c.rig == hardware.key,
        jobs.c.repository.in_(repositories),
        true() if forks else jobs.c.fork == false(),
        or_(jobs.c.pinned == false(), and_(jobs.c.runner == runner, jobs.c.slot == slot)),
    )
    oldest = wanted.order_by(jobs.c.number).limit(1).with_for_update(skip_locked=True).scalar_subquery()
    taken = update(jobs).where(jobs.c.number == oldest)
    taken = taken.values(state="leased", lease=secrets.token_hex(16), runner=runner, slot=slot)
    taken = taken.values(attempts=jobs.c.attempts + 1, started_s=Now(), **hardware_columns(hardware))
    taken = taken.values(lease_until_s=Now() + lease_s, deadline_s=Now() + job_s)
    row = connection.execute(taken.returning(jobs)).first()
    return JobRow(**row._mapping, runner_name=None) if row else None


def lock_leased(connection: Connection, runner: int, lease: str) -> JobRow | None:
    """The job of this runner's lease. Its row stays locked until the transaction ends."""
    leased = select(jobs.c.number).where(jobs.c.lease == lease, jobs.c.runner == runner)
    number = connection.scalar(leased.with_for_update())
    return None if number is None else find(connection, number)


def extend(connection: Connection, job: JobRow, *, lease_s: float, job_s: float) -> None:
    """Renew the job's lease. This also revives an expired one, since nobody else has taken the job."""
    row = update(jobs).where(jobs.c.number == job.number).values(state="leased")
    connection.execute(row.values(lease_until_s=Now() + lease_s, deadline_s=jobs.c.started_s + job_s))


def finish(
    connection: Connection,
    job: JobRow,
    *,
    run: str | None = None,
    bisection: dict[str, Any] | None = None,
    error: str = "",
    exit_code: int | None = None,
) -> None:
    state = "done" if run or bisection else "error"
    row = update(jobs).where(jobs.c.number == job.number)
    row = row.values(state=state, finished_s=Now(), exit_code=exit_code)
    connection.execute(row.values(run=run, bisection=bisection, error=storable_text(error), stop_reason=None))


def cancel(
    connection: Connection, chosen: Iterable[JobRow], why: StopReason, states: Collection[JobRowState] = OPEN
) -> None:
    """Cancel those of the chosen jobs that are still in one of these states."""
    if numbers := [job.number for job in chosen]:
        _stop(connection, "cancelled", why, jobs.c.number.in_(numbers), jobs.c.state.in_(states))


def expire(connection: Connection, *, attempts: int, queue_s: float) -> list[JobRow]:
    """Stop jobs that are overdue, and requeue those of silent runners. Returns the jobs that changed."""
    queued, leased = jobs.c.state == "queued", jobs.c.state == "leased"
    late, silent = jobs.c.deadline_s < Now(), jobs.c.lease_until_s < Now()
    spent = jobs.c.attempts >= attempts
    return [
        *_stop(connection, "expired", "not_taken", queued, late),
        *_stop(connection, "expired", "too_slow", leased, late),
        *_stop(connection, "expired", "runner_silent", leased, silent, spent),
        *_change(connection, leased, silent, state="queued", deadline_s=Now() + queue_s),
    ]


def _stop(
    connection: Connection, state: JobRowState, why: StopReason, *conditions: ColumnElement[bool]
) -> list[JobRow]:
    values = {"state": state, "stop_reason": why, "error": WHY_STOPPED[why], "finished_s": Now()}
    return _change(connection, *conditions, **values)


def _change(connection: Connection, *conditions: ColumnElement[bool], **values: Any) -> list[JobRow]:
    rows = connection.execute(update(jobs).where(*conditions).values(values).returning(jobs))
    return [JobRow(**row._mapping, runner_name=None) for row in rows]
