"""The test that one kernel's output is another's, bit for bit."""

from dataclasses import dataclass, field

import numpy as np

from gate.engine.attempts import KernelUnderTest
from gate.engine.cases import Case
from gate.engine.errors import InfrastructureError
from gate.engine.judge import Finding, element_name
from gate.engine.problems import TestVector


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
