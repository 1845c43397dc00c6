"""What `gate bisect commits` writes."""

from typing import Literal

from gate.engine.bisection.probes import Probe, SearchStatus
from gate.engine.bisection.signatures import Signature, headline
from gate.engine.records import ExitCode, Record
from gate.engine.records.timings import Range


class Slowdown(Record):
    """The benchmark that got slower."""

    name: str
    timer: str  # the [[bench]] command, or the device of a declared kernel


class BisectTarget(Record):
    """A failure or a slowdown, as the bad commit showed it."""

    failure: Signature | None = None
    slowdown: Slowdown | None = None
    others: list[str] = []  # that the bad commit shows too, and that may have another cause

    @property
    def description(self) -> str:
        if failure := self.failure:
            return f"the failure of {failure.test} on {failure.stack.label}: {headline(failure.reason)}"
        return f"the slowdown of {self.slowdown.name}" if self.slowdown else "a fault"


class Suspect(Record):
    commit: str
    subject: str
    belief: float


class SlowdownStep(Record):
    """How much worse a benchmark is at one commit than at another: 0.03 is 3%."""

    against: str
    commit: str
    loss: float
    interval: Range
    pairs: int


class CommitBisection(BisectTarget):
    format: Literal[1] = 1
    culprit: str | None = None
    parents: list[str] = []  # the culprit's
    status: SearchStatus
    good: str
    bad: str
    commits: int
    suspects: list[Suspect] = []
    steps: list[SlowdownStep] = []
    skipped: dict[str, str] = {}
    probes: list[Probe] = []
    resumed: int = 0  # how many of the probes an earlier search made
    builds: int = 0
    notes: list[str] = []

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.GOOD if self.status in ("found", "hidden") else ExitCode.NO_ANSWER
