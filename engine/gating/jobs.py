"""Jobs, the hardware configs that they run on, and the protocol between a runner and the server.

    POST /api/runner/claim            Offer      -> LeaseReply
    POST /api/runner/check            Offer      -> LeaseReply, with no lease; nothing is recorded
    POST /api/leases/{id}/heartbeat   (nothing)  -> Heartbeat
    POST /api/leases/{id}/result      JobResult  -> 204, also when it is sent again

Every request carries the runner's token, and 401 means that it is unknown or revoked. 409 means that the
lease is not, or is no longer, this runner's. 413 and 422 mean that the result can never be accepted.
After anything else the runner tries again.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from gate.engine.errors import UsageError
from gate.engine.gating.policy import CardRequirement, DriftPolicy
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
    """A model of card with its drivers. A commit gets one job on each, whichever runner has it."""

    stacks: tuple[Stack, ...] = ()  # one for each backend
    wanted: str = ""  # with no stacks: the required card that no runner offers

    @classmethod
    def of(cls, stacks: Iterable[Mapping[str, Any]]) -> Self:
        return cls(tuple(map(Stack.model_validate, stacks)))

    @cached_property
    def _card_stacks(self) -> list[Stack]:
        """The stacks that make up the key. The host CPU is left out, unless there is no card."""
        return [stack for stack in self.stacks if stack.kind != "cpu"] or list(self.stacks)

    @cached_property
    def key(self) -> str:
        parts = sorted({(stack.card, stack.kind, stack.backend, stack.driver) for stack in self._card_stacks})
        return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else ""

    @property
    def identity(self) -> str:
        """Unlike the key, this also tells apart the cards that no runner offers."""
        return self.key or self.card

    @property
    def card(self) -> str:
        return self._card_stacks[0].label if self.stacks else self.wanted

    @property
    def driver(self) -> str:
        return ", ".join(dict.fromkeys(stack.driver for stack in self._card_stacks if stack.kind != "cpu"))

    @property
    def label(self) -> str:
        return f"{self.card} with {self.driver}" if self.driver else self.card

    def meets(self, required: CardRequirement) -> bool:
        return any(map(required.met_by, self.stacks))


def named(spelling: str, configs: list[HardwareConfig]) -> list[HardwareConfig]:
    """The configs that "CARD" or "CARD with DRIVER" names. With no name, all."""
    card, _, driver = " ".join(spelling.split()).lower().partition(" with ")
    names = cards.matching(card, [config._card_stacks[0].card for config in configs])
    chosen = [c for c in configs if not card or c._card_stacks[0].card in names or c.card.lower() == card]
    if chosen := [config for config in chosen if driver in config.driver.lower()]:
        return chosen
    offered = f"; they offer {listed([config.label for config in configs])}" if configs else ""
    raise UsageError(f"no runner that may take this job offers {spelling or 'a card'}{offered}")


class Slot(Record):
    """One card of a runner, which takes one job at a time."""

    name: SlotName  # unique in its runner, and the same after a restart
    stacks: list[Stack] = Field(min_length=1, max_length=32)  # one for each backend that reaches it
    free: bool = True


class Offer(Record):
    """A runner's cards. It comes with every claim, so the server always knows them and that it is up."""

    gate_version: str = Field(max_length=100)
    repositories: list[RepositoryName] = Field(max_length=1000)  # those that its owner allows
    takes_forks: bool  # it has a sandbox or a separate user, or its owner has opted out
    slots: list[Slot] = Field(max_length=256)


class JobSpec(Record):
    """A job's description. `gate job` turns it into a result, on a runner, under Slurm or by hand."""

    kind: Literal["compare", "run", "bisect", "drift"]
    repository: RepositoryName
    folder: Folder = ""  # the project's folder, from the top of the repository
    head: CommitHash  # the commit to test; for a bisection, the bad one
    base: CommitHash | None = None  # the tip of the base branch; for a bisection, the good one
    drift: DriftPolicy = DriftPolicy()  # how a drift job chooses its base, if it has none
    event: Literal["pr", "main", "branch"] = "pr"  # a merge queue's commit is a branch's
    pr: int | None = None
    fork: bool = False
    profile: Literal["smoke", "full"] = "smoke"
    selection: str = ""
    backends: list[str] = []  # those that must run, besides whatever else is usable
    cards: int = Field(default=1, ge=1)  # how many jobs share the change's error rate
    policy_digest: str = ""  # a hash of the base's settings, which shows when a job is out of date
    accepted: list[str] = []
    margins: dict[str, dict[str, float]] = {}  # by card and benchmark


class Lease(Record):
    """A job that the server has given to one slot."""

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
    cases: dict[SlotName, str] = Field(default={}, max_length=MAX_CASES)  # in base64, by file name
