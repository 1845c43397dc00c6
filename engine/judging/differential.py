"""Comparing two kernels case by case: the head with the base, or a kernel with its bit-exact match."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from gate.engine.case import NAN_VALUES, Case
from gate.engine.cases.guarded_buffers import Frame
from gate.engine.cases.vectors import TestVector
from gate.engine.errors import NO_OUTPUT, FindingKind, InfrastructureError
from gate.engine.judging.judge import Finding, element_name
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.judging.same_failure import SeenFailures
from gate.reference.dtypes import SPELLINGS
from gate.reference.floats import Array

Blame = Literal[
    "both",  # the other side has the same failure
    "alone",  # the other side passes
    "differs",  # the other side fails in another way
    "unclear",  # the other side fails, but it is unclear whether in the same way
    "too_rare",  # this side fails too rarely to tell
    "more_often",  # the other side has the same failure at times, and this one always
    "only_later",  # the other side passed until this one had been built, and has had the same failure since
]

# How many failures of one side, with none of the other, put the blame on it. If both fail at one rate, the
# chance that one does so n times before the other does is 2^-n, whatever that rate is.
FAILURES = 20
FAILURES_WHEN_OUT_OF_TIME = 6
FAILURES_WHILE_SHRINKING = 2
# A crash costs a process and a hang its whole time limit, so they get fewer.
_FAILURES_BY_KIND: dict[FindingKind, int] = {"compile_error": 1, "timeout": 3, "crash": 8, "sanitizer": 8}
MAX_RERUN_S = 60
MAX_ROUNDS = 5000
QUIET_ROUNDS = 200  # then both restart, in case only a new process fails


def can_run(subject: KernelUnderTest, vectors: list[TestVector]) -> bool:
    return not subject.missing_features() and all(subject.can_run(vector.case) for vector in vectors)


def blame(
    suspect: KernelUnderTest,
    other: KernelUnderTest,
    vectors: list[TestVector],
    finding: Finding,
    *,
    max_failures: int = FAILURES,
) -> Blame:
    """Decide whose failure the suspect's finding is, by running both kernels in turn."""
    if not can_run(other, vectors):
        return "alone"
    seen = SeenFailures(suspect.allowed(vectors[-1]))
    enough = min(max_failures, _FAILURES_BY_KIND.get(finding.kind, FAILURES))
    deadline, failures, quiet = time.monotonic() + MAX_RERUN_S, 1, 0
    for rounds in range(1, MAX_ROUNDS + 1):
        if other_result := other.attempt_in_order(vectors):
            if other_result.kind == "unsupported":
                return "alone"
            seen.add(other_result)
            if seen.similarity(finding) == "same":
                is_new = _is_wrong_behind_a_race(
                    suspect, other, vectors, finding, processes=max_failures // 2
                )
                return "differs" if is_new else "both"
        if failures >= enough:
            break
        if time.monotonic() > deadline or rounds == MAX_ROUNDS:
            if failures < min(rounds, FAILURES_WHEN_OUT_OF_TIME):
                return "too_rare"
            break
        again = suspect.attempt_in_order(vectors)
        is_unshared = again and seen.similarity(again) != "same"
        failures, quiet = (failures + 1, 0) if is_unshared else (failures, quiet + 1)
        if quiet and not quiet % QUIET_ROUNDS:
            _restart(suspect, other)
    if not seen.messages:
        return "alone"
    if seen.similarity(finding) == "unsure":
        return "unclear"
    may_be_stale = max_failures == FAILURES and finding.got is not None
    return "both" if may_be_stale and _both_read_stale_memory(suspect, other, vectors, seen) else "differs"


def _is_wrong_behind_a_race(
    suspect: KernelUnderTest,
    other: KernelUnderTest,
    vectors: list[TestVector],
    finding: Finding,
    *,
    processes: int,
) -> bool:
    """Whether an element that an overrun races with is never right, while on the other side it always is.

    Which write wins may hold for a while in one process. So that must be seen in several new ones too.
    """
    if (elements := finding.raced) is None:
        return False
    for is_fresh in [False] * FAILURES + [True] * processes:
        if not elements.any():
            return False
        if is_fresh:
            _restart(suspect, other)
        mine, others = (side.attempt_in_order(vectors) for side in (suspect, other))
        if mine is None or mine.all_wrong is None:
            return False
        elements = elements & mine.all_wrong
        if others and others.all_wrong is not None:
            elements &= ~others.all_wrong
    return bool(elements.any())


def _both_read_stale_memory(
    suspect: KernelUnderTest, other: KernelUnderTest, vectors: list[TestVector], seen: SeenFailures
) -> bool:
    """Whether the outputs differed only because the two processes had run different cases before.

    If so, the outputs change in new processes, and then agree.
    """
    _restart(suspect, other)
    result, other_result = suspect.attempt_in_order(vectors), other.attempt_in_order(vectors)
    if other_result and seen.similarity(other_result) == "same":
        return False
    if result is None:
        return True
    fresh = SeenFailures(seen.allowed)
    if other_result:
        fresh.add(other_result)
    return fresh.similarity(result) == "same"


def _restart(*subjects: KernelUnderTest) -> None:
    for subject in subjects:
        subject.backend.restart()


@dataclass
class DifferentialKernel(KernelUnderTest):
    """The head's kernel, without the failures that the base shares, so that a trial looks past them."""

    head: KernelUnderTest = field(kw_only=True)
    base: KernelUnderTest = field(kw_only=True)
    shared_fault_budget_s: float = field(kw_only=True)  # time left to spend on shared crashes and hangs
    wanted: Callable[[Case], bool] = field(kw_only=True)  # the cases to compare
    in_step: bool = False  # the base runs every case too, so that both have the same stale memory
    blames: Counter[Blame] = field(default_factory=Counter)
    head_blame: Blame | None = None  # of the latest failure that is the head's own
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

    def may_compare(self, planned: Case) -> bool:
        """If not, it needs no reference. A case with a loose bound is also tried with other values."""
        if not (case := self.fit(planned)):
            return False
        tight = replace(case, profile=self.vectors.op.tight_distribution or case.profile)
        return self.wanted(case) or self.wanted(tight)

    def run(self, case: Case, frame: Frame) -> Array | Finding:
        return self.head.run(case, frame)

    def expect(self, vectors: list[TestVector]) -> None:
        """Send nothing ahead: shared failures are common here, and each is followed by reruns."""

    def attempt(self, vector: TestVector) -> Finding | None:
        return self.attempt_in_order([vector])

    def attempt_in_order(self, vectors: list[TestVector]) -> Finding | None:
        if not (self.head_blame or self.wanted(vectors[-1].case)):
            return None
        if self.shared_fault_budget_s < 0 and not self.head_blame:
            self.gave_up = True
            raise InfrastructureError("too many cases crash or hang on both sides")
        began = time.monotonic()
        finding = self.head.attempt_in_order(vectors)
        if finding and finding.kind == "unsupported":
            return finding
        if vectors[-1].case.profile != NAN_VALUES:
            self.had_an_output |= not (finding and finding.kind in NO_OUTPUT)
        if not finding:
            if self.in_step and can_run(self.base, vectors):
                other_result = self.base.attempt_in_order(vectors)
                self.in_step = not (other_result and other_result.is_costly)  # then its memory is gone anyway
            return None
        max_failures = FAILURES_WHILE_SHRINKING if self.head_blame else FAILURES
        blamed = blame(self.head, self.base, vectors, finding, max_failures=max_failures)
        if blamed in ("alone", "differs"):
            self.head_blame = blamed
            return finding
        self.blames[blamed] += 1
        if finding.is_costly or blamed != "both":
            self.shared_fault_budget_s -= time.monotonic() - began
        return None


@dataclass
class BitExactKernel(KernelUnderTest):
    """Checks that two kernels give the same bits. Each one's own test checks that it is correct."""

    other: KernelUnderTest = field(kw_only=True)

    @property
    def test_id(self) -> str:
        return self.kernel.match_id(self.vectors.fmt.name, self.other.kernel)

    def missing_features(self) -> list[str]:
        of_other = [f"{need} for {self.other.kernel.id}" for need in self.other.missing_features()]
        return super().missing_features() + of_other

    def fit(self, case: Case) -> Case | None:
        fitted = super().fit(case)
        shared = fitted and self.other.fit(fitted)
        return shared if shared and super().fit(shared) == shared else None

    def has_room(self, case: Case) -> bool:
        return super().has_room(case) and self.other.has_room(case)

    def expect(self, vectors: list[TestVector]) -> None:
        """Send nothing ahead: the two kernels may alternate on one device."""

    def attempt(self, vector: TestVector) -> Finding | None:
        if vector.case.profile == NAN_VALUES:
            return None
        frame, other_id = vector.frame(), self.other.kernel.id
        if isinstance(result := self.run(vector.case, frame), Finding):
            return result
        if isinstance(other_result := self.other.run(vector.case, frame), Finding):
            if other_result.kind == "unsupported":
                return other_result
            raise InfrastructureError(f"{other_id} gave nothing to compare with: {other_result.message}")
        for buffer in frame.outputs:
            got, wanted = (buffer.view(data).view(f"u{buffer.itemsize}") for data in (result, other_result))
            if (differs := np.asarray(got != wanted)).any():
                at = tuple(int(i) for i in np.unravel_index(np.argmax(differs), differs.shape))
                numbers = (SPELLINGS[buffer.dtype].decode(buffer.view(d))[at] for d in (result, other_result))
                values = [
                    f"{number:.9g} ({bits[at]:#x})"
                    for number, bits in zip(numbers, (got, wanted), strict=True)
                ]
                message = f"{element_name(buffer.name, at)} is {values[0]}, and {other_id} gives {values[1]}"
                return Finding("mismatch", message)
        return None
