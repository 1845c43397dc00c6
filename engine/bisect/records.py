"""The JSON that `gate bisect commits` and `gate bisect drivers` write, and how a failure is recognised."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from gate.engine.errors import FindingKind
from gate.engine.records import FAILING, ExitCode, Outcome, Record, Result, Stack
from gate.engine.records.benchmark import Range

SearchStatus = Literal[
    "found",
    "hidden",  # commits that cannot be tested leave several suspects
    "unfinished",  # the budget ran out, or the search was interrupted
    "unreproduced",  # the bad commit does not show the fault
    "older",  # the good commit shows it too, or one behind that
    "untestable",  # one of the two ends cannot be tested
]

# These vary between runs and commits: paths, and whatever holds a digit or stands for a number.
_INCIDENTAL = re.compile(r"\S*[/\\]\S*|\w+\.\w+:\d+|\w*\d\w*|\b(?:nan|inf)\b", re.I)


class Probe(Record):
    """One run of a test, or one timed pair of processes."""

    commit: str
    against: str | None = None
    failed: bool = False
    loss: float = 0.0  # the log of the pair's ratio; worse is positive
    absent: bool = False  # the test does not exist yet, which counts as not failing
    skip: str = ""  # why the commit could not be tested for the fault
    error: bool = False  # the skip may be the machine's doing, so a resumed search tries again

    @property
    def description(self) -> str:
        if self.skip:
            return f"skipped: {self.skip}"
        if self.against:
            way = "worse" if self.loss > 0 else "better"
            return f"is {math.expm1(abs(self.loss)):.1%} {way} than {self.against[:10]}"
        if self.failed:
            return "fails"
        return "does not have the test" if self.absent else "passes"


class Signature(Record):
    """What tells the failure that is being bisected from any other."""

    test: str
    device: str
    stack: Stack
    outcome: Outcome
    reason: str
    command: str = ""  # the [[test]] that reported it
    kind: FindingKind | None = None  # of a declared kernel's failure
    case: str | None = None  # its saved case

    @classmethod
    def of(cls, result: Result, stack: Stack, command: str = "") -> "Signature":
        return cls(
            test=result.test,
            device=result.device,
            stack=stack,
            outcome=result.outcome,
            reason=result.reason or "",
            command=command,
            kind=result.failure.kind if result.failure else None,
            case=result.failure.file if result.failure else None,
        )

    def probe_of(self, commit: str, results: Sequence[Result]) -> Probe:
        """Whether a run's results show this failure."""
        on_device = [result for result in results if result.device == self.device] or results
        tested = next((result for result in on_device if result.test == self.test), None)
        if tested is None:
            return self._without_the_test(commit, on_device)
        if tested.failure:
            return probe_from(
                commit, tested.outcome, tested.reason, same_failure=tested.failure.kind == self.kind
            )
        same_failure = tested.outcome == self.outcome and gist(tested.reason or "") == gist(self.reason)
        return probe_from(commit, tested.outcome, tested.reason, same_failure=same_failure)

    def _without_the_test(self, commit: str, results: Sequence[Result]) -> Probe:
        whole_command = self.test.lower() == f"{self.stack.backend}/{self.command}".lower()
        # Another failure may have kept the test from running.
        obstacles = {"error"} if whole_command else {"error", *FAILING}
        if other := next((result for result in results if result.outcome in obstacles), None):
            return probe_from(commit, other.outcome, f"{other.test}: {other.reason}", same_failure=False)
        return Probe(commit=commit, absent=not whole_command)


def probe_from(commit: str, outcome: Outcome, reason: str | None, *, same_failure: bool) -> Probe:
    """A pass or the same failure is an answer. Any other outcome skips the commit."""
    if outcome == "pass" or (same_failure and outcome in FAILING):
        return Probe(commit=commit, failed=outcome != "pass")
    what = "another failure" if outcome in FAILING else outcome
    return Probe(commit=commit, skip=f"{what}: {headline(reason or '')}", error=outcome == "error")


def headline(reason: str) -> str:
    """The first line, and the second where the first only leads up to it, as Rust's panics do."""
    lines = [line.strip() for line in reason.strip().split("\n")]
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300]


def gist(reason: str) -> set[str]:
    """The words of a message's headline, without its paths and numbers."""
    return set(re.findall(r"[^\W\d]+", _INCIDENTAL.sub(" ", headline(reason))))


class Slowdown(Record):
    """The benchmark that got slower."""

    name: str
    timer: str  # the [[bench]] command, or the device of a declared kernel


class BisectTarget(Record):
    """A failure or a regression, as the bad commit showed it."""

    failure: Signature | None = None
    slowdown: Slowdown | None = None
    others: list[str] = []  # that the bad commit shows too, and that may have another cause

    @property
    def description(self) -> str:
        if failure := self.failure:
            return f"the failure of {failure.test} on {failure.stack.label}: {headline(failure.reason)}"
        return f"the regression in {self.slowdown.name}" if self.slowdown else "a fault"


class Suspect(Record):
    commit: str
    subject: str
    belief: float  # the probability that it is the culprit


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


class Explanation(Record):
    """Attributes whose values tell the failing stacks from the passing ones."""

    attributes: list[str]
    failing: list[str]
    passing: list[str]
    shown_on: list[str] = []  # the cards that have both outcomes with nothing else changed


class RuledOut(Record):
    """One value of the attribute has both outcomes, so it cannot be the whole explanation."""

    attribute: str
    value: str
    fails_on: list[str]
    passes_on: list[str]


class Bracket(Record):
    """Consecutive versions of one driver family that fail on one card."""

    card: str
    family: str
    last_good: str | None
    first_bad: str
    last_bad: str
    fixed_in: str | None
    untested: list[str] = []  # versions that are recorded elsewhere, and lie in the gap on either side
    also_changed: list[str] = []  # beside the driver, between a passing version and its failing neighbour


class Difference(Record):
    attribute: str
    good: str
    bad: str


class Transition(Record):
    """All that changed between a card's last pass and the failure that followed it."""

    card: str
    last_good: str  # a date
    first_bad: str
    differences: list[Difference]


class StackRow(Record):
    outcome: Literal["pass", "fail", "flaky"]
    source: Literal["measured", "reported"]
    values: dict[str, str]


class FailureGroup(Record):
    """The tests that fail on the same stacks."""

    tests: list[str]
    backend: str
    commit: str
    reason: str
    causes: list[str]  # the attributes that are to blame; none while several explanations compete
    explanations: list[Explanation]
    workarounds: list[str]  # variables with which a failing stack passes
    ruled_out: list[RuledOut]
    brackets: list[Bracket]
    changes: list[Transition]
    unrecorded: list[str]
    next_run: str | None
    stacks: list[StackRow]


class DriverProbe(Record):
    """A driver that an active search could switch to."""

    name: str
    outcome: Literal["pass", "fail", "skipped", "untested"] = "untested"
    runs: int = 0
    failures: int = 0
    note: str = ""


class ActiveSearch(Record):
    """The result of testing with each --driver on this machine."""

    test: str | None = None
    finished: bool
    last_good: str | None = None
    first_bad: str | None = None
    last_bad: str | None = None
    fixed_in: str | None = None
    drivers: list[DriverProbe]
    notes: list[str] = []


class DriverBisection(Record):
    format: Literal[1] = 1
    findings: list[FailureGroup]
    search: ActiveSearch | None = None

    @property
    def exit_code(self) -> ExitCode:
        """There is an answer only if some test both fails and passes."""
        contrast = any(len({row.outcome for row in group.stacks}) > 1 for group in self.findings)
        finished = self.search.finished if self.search else contrast
        return ExitCode.GOOD if finished else ExitCode.NO_ANSWER
