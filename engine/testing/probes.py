"""Running a failing kernel on further cases for the diagnosis, within a time limit."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gate.engine.case import Case
from gate.engine.cases.vectors import TestVector
from gate.engine.judging.judge import Finding
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.judging.same_failure import WRONG_OUTPUT
from gate.reference.floats import Array


@dataclass(frozen=True)
class Clue:
    """One line of a diagnosis."""

    sentence: str
    cause: str = ""  # the same for every type that fails for this reason
    condition: str = ""  # in the language of cases/filter.py


@dataclass(frozen=True)
class Prober:
    subject: KernelUnderTest
    vector: TestVector  # the smallest that fails
    finding: Finding
    deadline: float
    is_known: Callable[[Case, Finding], bool]

    def fails(self, case: Case) -> bool | None:
        """None if the kernel declines the case or fails it for another cause, or the bound is too loose."""
        if finding := self.finding_on(case):
            kinds = {finding.kind, self.finding.kind}
            is_alike = len(kinds) == 1 or kinds == set(WRONG_OUTPUT)
            return True if is_alike and not self.is_known(case, finding) else None
        is_judged = (
            self.subject.can_run(case) and self.subject.allowed(self.subject.vectors.of(case)).tightness
        )
        return False if is_judged else None

    def finding_on(self, case: Case) -> Finding | None:
        self._check_clock()
        if not self.subject.can_run(case):
            return None
        return self.subject.attempt_in_order([self.subject.vectors.of(case)])

    def output(self, vector: TestVector) -> Array | None:
        """The values that the kernel gives, whether right or wrong."""
        self._check_clock()
        with self.subject.room_for([vector]):
            frame = vector.frame()
            after = self.subject.run(vector.case, frame)
            if isinstance(after, Finding):
                return None
            return vector.output_values([buffer.view(after).copy() for buffer in frame.outputs])

    def _check_clock(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError
