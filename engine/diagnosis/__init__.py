"""What the evidence shows beyond the smallest case. A guess is tested on the kernel before it is stated."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from gate.engine.attempts import KernelUnderTest
from gate.engine.cases import Case
from gate.engine.diagnosis import outputs, regions
from gate.engine.diagnosis.probing import Clue, Prober
from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.investigation import Reproducer


@dataclass
class Diagnosis:
    sentences: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    cause: str = ""

    def add(self, clue: Clue) -> None:
        self.sentences.append(clue.sentence)
        self.conditions += filter(None, [clue.condition])
        self.cause = self.cause or clue.cause


def diagnose(
    subject: KernelUnderTest, evidence: Reproducer, *, others: Sequence[Case], budget_s: float
) -> Diagnosis:
    """`others` are the test's planned cases, on which a claim of "only when" is checked."""
    diagnosis = Diagnosis()
    if evidence.repeated < evidence.reruns or evidence.varies:
        diagnosis.add(Clue("differs between identical runs, as a race or uninitialised memory would"))
    elif len(evidence.vectors) > 1:
        diagnosis.add(Clue("depends on what an earlier case left behind, such as stale scratch memory"))
    elif evidence.reruns:
        prober = Prober(subject, evidence.vectors[0], evidence.finding, time.monotonic() + budget_s)
        with suppress(TimeoutError, Interrupted, InfrastructureError):
            for clues in (outputs.clues(prober), regions.clues(prober, others)):
                for clue in clues:
                    diagnosis.add(clue)
    return diagnosis
