"""Whether a failure belongs to one commit alone, case by case."""

import time
from dataclasses import dataclass, field
from typing import Literal

from gate.engine.attempts import Subject
from gate.engine.cases import Case
from gate.engine.errors import Outage
from gate.engine.faults import FindingKind
from gate.engine.frames import Frame
from gate.engine.judge import Finding
from gate.engine.problems import Problem
from gate.reference.floats import Array

Blame = Literal["alone", "both", "unsure"]

# If both fail at one rate, the chance that one does so n times before the other does is 2^-n, whatever
# that rate is. A crash costs a process and a hang its whole time limit, so they get fewer.
_FAILURES: dict[FindingKind, int] = {"compile_error": 1, "timeout": 3, "crash": 8, "sanitizer": 8}
FAILURES = 20
FAILURES_WHEN_OUT_OF_TIME = 6
FAILURES_WHILE_SHRINKING = 2
LONGEST_S = 60
MOST_ROUNDS = 5000
QUIET_ROUNDS = 200  # then both start afresh, in case only a new process fails


def can_run(subject: Subject, problems: list[Problem]) -> bool:
    cases = (problem.case for problem in problems)
    return not subject.missing_features() and all(subject.accepts(c) and subject.has_room(c) for c in cases)


def blame(
    suspect: Subject, other: Subject, problems: list[Problem], kind: FindingKind, *, most: int = FAILURES
) -> Blame:
    """The suspect has failed once. Run the two in turn, until the other fails or the suspect has enough."""
    if not can_run(other, problems):
        return "alone"
    deadline, failures, quiet = time.monotonic() + LONGEST_S, 1, 0
    for rounds in range(1, MOST_ROUNDS):
        if theirs := other.attempt_in_order(problems):
            return "alone" if theirs.kind == "unsupported" else "both"
        if failures >= min(most, _FAILURES.get(kind, FAILURES)):
            return "alone"
        if time.monotonic() > deadline:
            return "alone" if failures >= min(rounds, FAILURES_WHEN_OUT_OF_TIME) else "unsure"
        failures, quiet = (failures + 1, 0) if suspect.attempt_in_order(problems) else (failures, quiet + 1)
        if quiet and not quiet % QUIET_ROUNDS:
            suspect.backend.restart()
            other.backend.restart()
    return "alone" if failures >= FAILURES_WHEN_OUT_OF_TIME else "unsure"


@dataclass
class Against(Subject):
    """The head's kernel, without the failures that the base shares, so that a trial looks past them."""

    head: Subject = field(kw_only=True)
    base: Subject = field(kw_only=True)
    patience_s: float = field(kw_only=True)  # for shared crashes and hangs
    shared: int = 0
    unsure: int = 0
    convicted: bool = False

    @property
    def test_id(self) -> str:
        return self.head.test_id

    @property
    def gave_up(self) -> bool:
        return self.patience_s < 0

    def missing_features(self) -> list[str]:
        return self.head.missing_features()

    def fit(self, case: Case) -> Case | None:
        return self.head.fit(case)

    def has_room(self, case: Case) -> bool:
        return self.head.has_room(case)

    def run(self, case: Case, frame: Frame) -> Array | Finding:
        return self.head.run(case, frame)

    def expect(self, problems: list[Problem]) -> None:
        """Shared failures are common here, and each is followed by reruns."""

    def attempt(self, problem: Problem) -> Finding | None:
        return self.attempt_in_order([problem])

    def attempt_in_order(self, problems: list[Problem]) -> Finding | None:
        if self.gave_up and not self.convicted:
            raise Outage("too many cases crash or hang on both sides")
        began = time.monotonic()
        finding = self.head.attempt_in_order(problems)
        if not finding or finding.kind == "unsupported":
            return finding
        most = FAILURES_WHILE_SHRINKING if self.convicted else FAILURES
        blamed = blame(self.head, self.base, problems, finding.kind, most=most)
        if blamed == "alone":
            self.convicted = True
            return finding
        self.shared += blamed == "both"
        self.unsure += blamed == "unsure"
        if finding.kind in _FAILURES or blamed == "unsure":
            self.patience_s -= time.monotonic() - began
        return None
