"""A kind of card with its drivers. A commit is owed one job on each, whichever runner has it.

What a runner and the server say to each other. Every request carries the runner's token.

    POST /api/runner/claim            Offer      -> Claim
    POST /api/runner/check            Offer      -> Claim, with no lease; nothing is recorded
    POST /api/leases/{id}/heartbeat   (nothing)  -> Heartbeat
    POST /api/leases/{id}/result      JobResult  -> 204, also when it is sent again

401 means that the token is unknown or revoked. 409 means that the lease is not, or is no longer, this
runner's, and 413 or 422 that the result can never be taken. After anything else the runner tries again.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from gate.engine.errors import UsageError
from gate.engine.gating.policy import CardRequirement
from gate.engine.hardware import cards
from gate.engine.records import Record, Run, Stack
from gate.engine.text import listed

MAX_RESULT_BYTES = 64 << 20  # as JSON
MAX_CASE_BYTES = 4 << 20
MAX_CASES = 50

FULL_HASH = r"(?:[0-9a-f]{40}|[0-9a-f]{64})"
OWNER_AND_NAME = r"\w[\w.-]*/[\w.-]+"
FOLDER = r"(?:\.?\w[\w.+-]*(?:/\.?\w[\w.+-]*)*)?"

Folder = Annotated[str, Field(pattern=f"^{FOLDER}$", max_length=1000)]
CommitHash = Annotated[str, Field(pattern=f"^{FULL_HASH}$")]
RepositoryName = Annotated[str, Field(pattern=f"^{OWNER_AND_NAME}$", max_length=201)]
SlotName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=255)]


@dataclass(frozen=True)
class HardwareConfig:
    stacks: tuple[Stack, ...] = ()  # one for each backend
    wanted: str = ""  # with no stacks: the required card that no runner offers

    @classmethod
    def of(cls, stacks: Iterable[Mapping[str, Any]]) -> Self:
        return cls(tuple(map(Stack.model_validate, stacks)))

    @cached_property
    def _own(self) -> list[Stack]:
        """The processor beside a card makes no other kind of it."""
        return [stack for stack in self.stacks if stack.kind != "cpu"] or list(self.stacks)

    @cached_property
    def key(self) -> str:
        parts = sorted({(stack.card, stack.kind, stack.backend, stack.driver) for stack in self._own})
        return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else ""

    @property
    def identity(self) -> str:
        """Unlike the key, this also tells apart the cards that no runner offers."""
        return self.key or self.card

    @property
    def card(self) -> str:
        return self._own[0].label if self.stacks else self.wanted

    @property
    def driver(self) -> str:
        return ", ".join(dict.fromkeys(stack.driver for stack in self._own if stack.kind != "cpu"))

    @property
    def label(self) -> str:
        return self.card + f" with {self.driver}" * bool(self.driver)

    def meets(self, required: CardRequirement) -> bool:
        return any(map(required.met_by, self.stacks))


def named(spelling: str, rigs: list[HardwareConfig]) -> list[HardwareConfig]:
    """Those that "CARD" or "CARD with DRIVER" names. With no name, all."""
    card, _, driver = " ".join(spelling.split()).lower().partition(" with ")
    names = cards.matching(card, [rig._own[0].card for rig in rigs])
    chosen = [rig for rig in rigs if not card or rig._own[0].card in names or rig.card.lower() == card]
    if chosen := [rig for rig in chosen if driver in rig.driver.lower()]:
        return chosen
    offered = f"; they offer {listed([rig.label for rig in rigs])}" * bool(rigs)
    raise UsageError(f"no runner that may take this job offers {spelling or 'a card'}{offered}")


class Slot(Record):
    """One card of a runner, which takes one job at a time."""

    name: SlotName  # unique in its runner, and the same after a restart
    stacks: list[Stack] = Field(min_length=1, max_length=32)  # one for each backend that reaches it
    free: bool = True


class Offer(Record):
    """A runner sends it with every claim, so the server always knows its cards and that it is up."""

    gate_version: str = Field(max_length=100)
    repositories: list[RepositoryName] = Field(max_length=1000)  # that its owner allows
    takes_forks: bool  # it has a sandbox or a separate user, or its owner has opted out
    slots: list[Slot] = Field(max_length=256)


class JobSpec(Record):
    """A job's description. `gate job` turns it into a result, on a runner, under Slurm or by hand."""

    kind: Literal["compare", "run", "bisect"]
    repository: RepositoryName
    folder: Folder = ""  # the project's, from the top of the repository
    head: CommitHash  # the commit to test; for a bisection, the bad one
    base: CommitHash | None = None  # the tip of the base branch; for a bisection, the good one
    event: Literal["pr", "main", "branch"] = "pr"  # a merge queue's commit is a branch's
    pr: int | None = None
    fork: bool = False
    profile: Literal["smoke", "full"] = "smoke"
    selection: str = ""
    backends: list[str] = []  # those that must run, besides whatever else is usable
    cards: int = Field(default=1, ge=1)  # how many jobs share the change's error rate
    policy_digest: str = ""  # of the base's settings, by which the server tells a job that is out of date
    accepted: list[str] = []
    margins: dict[str, dict[str, float]] = {}  # by card and cell


class Lease(Record):
    id: SlotName  # new for each attempt, and not guessable
    slot: SlotName
    lease_s: float  # it lapses this long after the last heartbeat
    order: JobSpec


class LeaseReply(Record):
    leases: list[Lease] = []  # at most one for each free slot
    unserved: list[str] = []  # repositories of the offer that the server lacks, or the token does not cover


class Heartbeat(Record):
    cancelled: bool = False  # stop the job; no result is wanted


class JobResult(Record):
    """A run, a bisection's JSON, or why there is neither."""

    run: Run | None = None
    bisection: dict[str, Any] | None = None
    error: str = Field(default="", max_length=10_000)
    cases: dict[SlotName, str] = Field(
        default={}, max_length=MAX_CASES
    )  # saved cases in base64, by file name
