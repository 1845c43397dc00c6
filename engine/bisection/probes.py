"""What a search asks for, and what it is told."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from gate.engine.bisection.graph import CommitGraph
from gate.engine.records import Record
from gate.reference.floats import Array

SearchStatus = Literal[
    "found",
    "hidden",  # commits that cannot be tested leave several suspects
    "unfinished",  # the budget ended, or the search was interrupted
    "unreproduced",  # the bad commit does not show the fault
    "older",  # the good commit shows it too, or one behind that
    "untestable",  # one of the two ends cannot be tested
]


@dataclass(frozen=True)
class ProbeRequest:
    commit: str
    against: str | None = None  # the other side of a timed pair


class Probe(Record):
    """One run of a test, or one timed pair of processes."""

    commit: str
    against: str | None = None
    failed: bool = False
    loss: float = 0.0  # the log of the pair's ratio; worse is positive
    absent: bool = False  # the test does not exist yet, which counts as not failing
    skip: str = ""  # why the commit says nothing of the fault
    error: bool = False  # the skip may be the machine's doing, so a resumed search tries again

    @property
    def description(self) -> str:
        if self.skip:
            return f"skipped: {self.skip}"
        if self.against:
            way = "worse" if self.loss > 0 else "better"
            return f"is {math.expm1(abs(self.loss)):.1%} {way} than {self.against[:10]}"
        return "fails" if self.failed else "does not have the test" if self.absent else "passes"


class FaultModel(Protocol):
    """How a fault shows. Arrays of beliefs have a row for each suspect, and a column for each strength."""

    @property
    def elsewhere(self) -> SearchStatus:
        """What it means if no commit of the range is to blame."""

    @property
    def prior(self) -> Array:
        """Over the strengths."""

    def log_likelihood(self, graph: CommitGraph, probe: Probe) -> Array: ...

    def gains(self, graph: CommitGraph, posterior: Array) -> Array:
        """For each commit, the information to be expected of probing it."""

    def question(self, graph: CommitGraph, commit: str) -> ProbeRequest: ...

    def opening(self, graph: CommitGraph, probes: Sequence[Probe]) -> ProbeRequest | SearchStatus | None:
        """What it still takes to reproduce both ends."""

    def confirmation(
        self, culprit: str, parents: Sequence[str], probes: Sequence[Probe]
    ) -> ProbeRequest | None:
        """What it still takes to see the culprit differ from each of these parents."""
