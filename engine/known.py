"""A failure that the project knows of. It excuses itself and nothing else."""

import re
from dataclasses import dataclass

from gate.engine.cases import Case
from gate.engine.conditions import Condition
from gate.engine.faults import FindingKind
from gate.engine.judge import Finding
from gate.engine.problems import Series


@dataclass(frozen=True)
class Known:
    reason: str
    pinned: Series
    kind: FindingKind
    where: Condition | None = None
    message: str | None = None  # a regular expression

    def reaches(self, case: Case) -> bool:
        """Without `where`, only the pinned case's shape and layout. A compile error spoils every case."""
        if self.where:
            return self.where.holds(case)
        own = self.pinned.problems[-1].case
        return self.kind == "compile_error" or (case.shape, case.layout) == (own.shape, own.layout)

    def is_like(self, finding: Finding) -> bool:
        return finding.kind == self.kind and re.search(self.message or "", finding.message) is not None
