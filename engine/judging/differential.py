"""Whether a failure belongs to one commit alone, case by case.

The test that one kernel's output is another's, bit for bit.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import Frame
from gate.engine.cases.vectors import TestVector
from gate.engine.errors import NO_OUTPUT, FindingKind, InfrastructureError
from gate.engine.judging.judge import Finding, element_name
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.judging.same_failure import SeenFailures
from gate.reference.floats import Array

Blame = Literal[
    "both",  # the other side has the same failure
    "alone",  # the other side passes
    "differs",  # the other side fails in another way
    "unclear",  # the other side fails, and neither clearly alike nor clearly otherwise
    "too_rare",
    "more_often",  # the other side has the same failure at times, and this one always
    "only_later",  # the other side passed until this one had been built, and has failed alike ever since
]
FAILURES = 20
FAILURES_WHEN_OUT_OF_TIME = 6
FAILURES_WHILE_SHRINKING = 2
MAX_RERUN_S = 60
MAX_ROUNDS = 5000
QUIET_ROUNDS = 200  # then both start afresh, in case only a new process fails


# If both fail at one rate, the chance that one does so n times before the other does is 2^-n, whatever
# that rate is. A crash costs a process and a hang its whole time limit, so they get fewer.
_FAILURES: dict[FindingKind, int] = {"compile_error": 1, "timeout": 3, "crash": 8, "sanitizer": 8}


def can_run(subject: KernelUnderTest, vectors: list[TestVector]) -> bool:
    cases = (vector.case for vector in vectors)
    return not subject.missing_features() and all(subject.accepts(c) and subject.has_room(c) for c in cases)


def blame(
    suspect: KernelUnderTest,
    other: KernelUnderTest,
    vectors: list[TestVector],
    finding: Finding,
    *,
    most: int = FAILURES,
) -> Blame:
    """The suspect has failed once. Run both in turn, until the other fails alike or that is unlikely."""
    if not can_run(other, vectors):
        return "alone"
    seen, enough = (
        SeenFailures(suspect.allowed(vectors[-1])),
        min(most, _FAILURES.get(finding.kind, FAILURES)),
    )
    deadline, failures, quiet = time.monotonic() + MAX_RERUN_S, 1, 0
    for rounds in range(1, MAX_ROUNDS + 1):
        if theirs := other.attempt_in_order(vectors):
            if theirs.kind == "unsupported":
                return "alone"
            seen.add(theirs)
            if seen.likeness(finding) == "same":
                return "both"
        if failures >= enough:
            break
        if time.monotonic() > deadline or rounds == MAX_ROUNDS:
            if failures < min(rounds, FAILURES_WHEN_OUT_OF_TIME):
                return "too_rare"
            break
        again = suspect.attempt_in_order(vectors)
        is_its_own = again and seen.likeness(again) != "same"
        failures, quiet = (failures + 1, 0) if is_its_own else (failures, quiet + 1)
        if quiet and not quiet % QUIET_ROUNDS:
            _restart(suspect, other)
    if not seen.messages:
        return "alone"
    if seen.likeness(finding) == "unsure":
        return "unclear"
    if (
        most == FAILURES
        and finding.got is not None
        and _both_read_stale_memory(suspect, other, vectors, seen)
    ):
        return "both"
    return "differs"


def _both_read_stale_memory(
    suspect: KernelUnderTest, other: KernelUnderTest, vectors: list[TestVector], seen: SeenFailures
) -> bool:
    """The two processes have run different cases. In new ones, such outputs change, and then agree."""
    _restart(suspect, other)
    ours, theirs = suspect.attempt_in_order(vectors), other.attempt_in_order(vectors)
    if theirs and seen.likeness(theirs) == "same":
        return False
    if ours is None:
        return True
    fresh = SeenFailures(seen.allowed)
    if theirs:
        fresh.add(theirs)
    return fresh.likeness(ours) == "same"


def _restart(*subjects: KernelUnderTest) -> None:
    for subject in subjects:
        subject.backend.restart()


@dataclass
class DifferentialKernel(KernelUnderTest):
    """The head's kernel, without the failures that the base shares, so that a trial looks past them."""

    head: KernelUnderTest = field(kw_only=True)
    base: KernelUnderTest = field(kw_only=True)
    patience_s: float = field(kw_only=True)  # for shared crashes and hangs
    wanted: Callable[[Case], bool] = field(kw_only=True)  # the cases to compare
    in_step: bool = False  # the base runs every case too, so that both have the same stale memory
    blames: Counter[Blame] = field(default_factory=Counter)
    conviction: Blame | None = None  # of the latest failure that is the head's own
    had_an_output: bool = False
    gave_up: bool = False

    def __post_init__(self) -> None:
        if self.in_step:
            _restart(self.head, self.base)

    @property
    def test_id(self) -> str:
        return self.head.test_id

    def missing_features(self) -> list[str]:
        return self.head.missing_features()

    def fit(self, case: Case) -> Case | None:
        return self.head.fit(case)

    def has_room(self, case: Case) -> bool:
        return self.head.has_room(case)

    def run(self, case: Case, frame: Frame) -> Array | Finding:
        return self.head.run(case, frame)

    def expect(self, vectors: list[TestVector]) -> None:
        """Shared failures are common here, and each is followed by reruns."""

    def attempt(self, vector: TestVector) -> Finding | None:
        return self.attempt_in_order([vector])

    def attempt_in_order(self, vectors: list[TestVector]) -> Finding | None:
        if not (self.conviction or self.wanted(vectors[-1].case)):
            return None
        if self.patience_s < 0 and not self.conviction:
            self.gave_up = True
            raise InfrastructureError("too many cases crash or hang on both sides")
        began = time.monotonic()
        finding = self.head.attempt_in_order(vectors)
        if finding and finding.kind == "unsupported":
            return finding
        self.had_an_output |= not (finding and finding.kind in NO_OUTPUT)
        if not finding:
            if self.in_step and can_run(self.base, vectors):
                theirs = self.base.attempt_in_order(vectors)
                self.in_step = not (theirs and theirs.is_costly)  # then its memory is gone anyway
            return None
        most = FAILURES_WHILE_SHRINKING if self.conviction else FAILURES
        blamed = blame(self.head, self.base, vectors, finding, most=most)
        if blamed in ("alone", "differs"):
            self.conviction = blamed
            return finding
        self.blames[blamed] += 1
        if finding.is_costly or blamed != "both":
            self.patience_s -= time.monotonic() - began
        return None


@dataclass
class BitExactKernel(KernelUnderTest):
    """Whether either is right is the business of its own test."""

    other: KernelUnderTest = field(kw_only=True)

    @property
    def test_id(self) -> str:
        return self.kernel.match_id(self.vectors.fmt.name, self.other.kernel)

    def missing_features(self) -> list[str]:
        theirs = [f"{need} for {self.other.kernel.id}" for need in self.other.missing_features()]
        return super().missing_features() + theirs

    def fit(self, case: Case) -> Case | None:
        ours = super().fit(case)
        theirs = ours and self.other.fit(ours)
        return theirs if theirs and super().fit(theirs) == theirs else None

    def has_room(self, case: Case) -> bool:
        return super().has_room(case) and self.other.has_room(case)

    def expect(self, vectors: list[TestVector]) -> None:
        """The two may take turns on one device."""

    def attempt(self, vector: TestVector) -> Finding | None:
        frame = vector.frame()
        if isinstance(ours := self.run(vector.case, frame), Finding):
            return ours
        if isinstance(theirs := self.other.run(vector.case, frame), Finding):
            if theirs.kind == "unsupported":
                return theirs
            raise InfrastructureError(
                f"{self.other.kernel.id} gave nothing to compare with: {theirs.message}"
            )
        got, wanted = frame.out.view(ours), frame.out.view(theirs)
        bits = f"u{got.itemsize}"
        differs = got.view(bits) != wanted.view(bits)
        if not differs.any():
            return None
        at = tuple(int(i) for i in np.unravel_index(np.argmax(differs), differs.shape))
        values = [f"{array[at]:.9g} ({array.view(bits)[at]:#x})" for array in (got, wanted)]
        return Finding(
            "mismatch",
            f"{element_name('out', at)} is {values[0]}, and {self.other.kernel.id} gives {values[1]}",
        )
