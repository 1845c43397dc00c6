"""What `gate bisect drivers` writes."""

from typing import Literal

from gate.engine.records import ExitCode, Record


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
    """Neighbouring versions of one driver family that fail on one card."""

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
        contrast = any(len({row.outcome for row in one.stacks}) > 1 for one in self.findings)
        finished = self.search.finished if self.search else contrast
        return ExitCode.GOOD if finished else ExitCode.NO_ANSWER
