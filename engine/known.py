"""A failure that the project knows of. It excuses itself and nothing else."""

import re
from dataclasses import dataclass

from gate.engine.cases import Case
from gate.engine.conditions import CaseFilter
from gate.engine.error_messages import compare_messages, error_names, exception_in
from gate.engine.faults import FindingKind
from gate.engine.judge import Finding, outside
from gate.engine.problems import VectorSeries
from gate.engine.same_failure import compare_outputs
from gate.engine.saved import Symptom
from gate.reference.floats import Array, Interval


@dataclass(frozen=True)
class PinnedFailure:
    reason: str
    pinned: VectorSeries
    kind: FindingKind
    where: CaseFilter | None = None
    message: str | None = None  # a regular expression
    # What the pinned case holds of its failure, if it holds that and is this kernel's
    symptom: Symptom | None = None
    output: Array | None = None

    def reaches(self, case: Case) -> bool:
        """Without `where`, only the pinned case's shape and layout. A compile error spoils every case."""
        if self.where:
            return self.where.holds(case)
        own = self.pinned.vectors[-1].case
        return self.kind == "compile_error" or (case.shape, case.layout) == (own.shape, own.layout)

    def is_like(self, finding: Finding) -> bool:
        """Whether a failure on any case may be this one."""
        return (
            finding.kind == self.kind
            and (not self.symptom or self.symptom.error_names == error_names(finding.message))
            and re.search(self.message or "", finding.message) is not None
        )

    def is_unchanged(self, finding: Finding, allowed: Interval) -> bool:
        """Whether the pinned case fails as it did when it was saved."""
        if not self.is_like(finding):
            return False
        exception = exception_in(finding.message)
        if self.symptom and compare_messages(exception, [self.symptom.exception]) == "different":
            return False
        if self.output is None or finding.got is None:
            return True
        then = Finding(self.kind, "", self.output, outside(allowed, self.output))
        return compare_outputs(finding, then, allowed) == "same"
