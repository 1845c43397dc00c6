"""The job table: what each commit is owed, and who has it."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, insert, select, update

from gate.db.service.sql import Now
from gate.db.service.tables import jobs, tokens
from gate.engine.leases import JobSpec
from gate.engine.masking import masked_within
from gate.engine.rigs import HardwareConfig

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
