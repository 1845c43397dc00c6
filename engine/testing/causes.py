"""The failures that a test has found, and the later cases that they explain.

A test goes on after a failure, so that an old fault hides neither a second one nor the shapes that are right.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gate.engine.case import Case
from gate.engine.cases.filter import MAX_CONDITION_CHARS, CaseFilter, parse
from gate.engine.judging.error_messages import error_names
from gate.engine.judging.judge import Finding
from gate.engine.testing.diagnosis import Diagnosis
from gate.engine.testing.reproduce import Reproducer

MAX_CAUSES = 3
MAX_UNPLACED_FAILURES = 16  # past this many, a fault that hits most cases ends the test


@dataclass
class Cause:
    reproducer: Reproducer
    diagnosis: Diagnosis
    found: Case  # the case that failed first, before it was shrunk
    failing: list[Case] = field(default_factory=list)  # the cases that it has explained
    passes_before: int = 0  # how many cases had passed when it was found

    def __post_init__(self) -> None:
        self.where: CaseFilter | None = parse(self.diagnosis.where) if self.diagnosis.where else None

    def covers(self, case: Case) -> bool:
        return self.where is not None and self.where.holds(case)

    def explains(self, case: Case, finding: Finding) -> bool:
        """If the diagnosis found no region, nothing tells a second fault of the same kind from this one."""
        first = self.reproducer.finding
        is_alike = (finding.kind, error_names(finding.message)) == (first.kind, error_names(first.message))
        return is_alike and (self.where is None or self.where.holds(case))

    def ends_the_test(self, passes: int) -> bool:
        """Whether further cases would cost much, or could show little."""
        reproducer = self.reproducer
        if reproducer.outcome in ("flaky", "timeout") or not reproducer.reruns or len(reproducer.vectors) > 1:
            return True
        if self.where:
            return False
        return reproducer.finding.is_costly or self._hits_most_cases(passes)

    def _hits_most_cases(self, passes: int) -> bool:
        return len(self.failing) > max(MAX_UNPLACED_FAILURES, passes - self.passes_before)

    def region(self, passed: Sequence[Case]) -> str:
        """A condition that holds on each case that failed this way.

        It is empty if only one case failed and shrinking kept its shape and layout, or if it is too long.
        """
        case = self.reproducer.vectors[-1].case
        if self.where:
            return self.diagnosis.where
        if not self.failing:
            smallest, found = _exactly(case), _exactly(self.found)
            both = f"({smallest}) or ({found})"
            return "" if smallest == found or len(both) > MAX_CONDITION_CHARS else both
        everywhere = f"type == {json.dumps(case.type)}"
        if self._hits_most_cases(len(passed)):
            return everywhere
        return " and ".join(_narrowing([case, self.found, *self.failing], passed)) or everywhere


def _exactly(case: Case) -> str:
    sizes = (f"{dim} == {size}" for dim, size in case.shape.items())
    return " and ".join([*sizes, f"layout == {json.dumps(case.layout)}"])


def _narrowing(failing: Sequence[Case], passed: Sequence[Case]) -> Iterator[str]:
    """Conditions that every failing case meets, and that each rule out a good part of the passing ones."""

    def choices(case: Case) -> dict[str, object]:
        return {"values": case.profile, "layout": case.layout, **case.params}

    for name in choices(failing[0]):
        seen = list(dict.fromkeys(choices(case)[name] for case in failing))
        if 3 * sum(choices(case)[name] not in seen for case in passed) > len(passed):
            yield f"{name} in [{', '.join(json.dumps(v) if isinstance(v, str) else repr(v) for v in seen)}]"
    for dim in failing[0].shape:
        least = min(case.shape[dim] for case in failing)
        if 3 * sum(case.shape[dim] < least for case in passed) > len(passed):
            yield f"{dim} >= {least}"
