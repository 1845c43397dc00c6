"""From a first finding to a failure that anyone can replay: shrink it, then repeat it in a new process."""

import math
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from gate.engine.case import Case
from gate.engine.cases.shrink import shrink
from gate.engine.cases.vectors import TestVector
from gate.engine.errors import FindingKind, InfrastructureError, Interrupted
from gate.engine.judging.error_messages import compare_messages, error_names, exception_in
from gate.engine.judging.judge import Finding
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.judging.same_failure import SeenFailures
from gate.engine.records import Outcome

RERUNS = 5
RERUNS_OF_A_COSTLY_FAILURE = 2  # a crash costs a new process, and a huge case seconds and most of the memory
HUGE_BYTES = 1 << 30
RERUNS_OF_A_RARE_FAILURE = 30
TRIES_WHILE_SHRINKING_A_FLAKE = 8


@dataclass(frozen=True)
class Reproducer:
    """A failing case, and how reliably it fails."""

    vectors: list[TestVector]  # run in order; the last one fails
    finding: Finding
    shrunk: bool = False
    repeated: int = 0
    reruns: int = 0
    varies: bool = False  # the reruns that failed did not all give the same output
    is_steady: bool = False  # it failed the same way each time, and in two processes

    @property
    def outcome(self) -> Outcome:
        return "flaky" if self.repeated < self.reruns else outcome_of(self.finding.kind)


def outcome_of(kind: FindingKind) -> Outcome:
    return kind if kind in ("crash", "timeout", "unsupported") else "fail"


def rerun_after_a_timeout(subject: KernelUnderTest, vectors: list[TestVector]) -> tuple[Finding | None, int]:
    """The next finding on these cases, and how many reruns that took. A racy deadlock may need many."""
    deadline = time.monotonic() + subject.timeout_s
    for reruns in range(1, RERUNS_OF_A_RARE_FAILURE + 1):
        if (finding := subject.attempt_in_order(vectors)) or time.monotonic() > deadline:
            return finding, reruns
    return None, RERUNS_OF_A_RARE_FAILURE


class Investigation:
    """Improves `reproducer` step by step, so that an interruption or error keeps the progress."""

    def __init__(
        self,
        subject: KernelUnderTest,
        first: Reproducer,
        *,
        earlier: list[Case],
        shrink_s: float,
        is_known: Callable[[Case, Finding], bool],
    ) -> None:
        self.subject = subject
        self.reproducer = first
        self._first = first
        self._earlier = earlier
        self._is_known = is_known
        self._shrink_s = shrink_s

    def run(self) -> Reproducer:
        # A hang would cost its whole time limit at every try, and a compile error has no smaller case.
        if self._first.finding.kind not in ("timeout", "compile_error"):
            with suppress(Interrupted, InfrastructureError):
                self.subject.expect([])  # wait for cases sent ahead, before the shrinking clock starts
                if len(self._first.vectors) == 1:
                    self._shrink()
                self._confirm()
        return self.reproducer

    def _same_failure(self, vectors: list[TestVector], *, tries: int = 1) -> Finding | None:
        for _ in range(tries):
            finding = self.subject.attempt_in_order(vectors)
            if finding and outcome_of(finding.kind) == outcome_of(self._first.finding.kind):
                return None if self._is_known(vectors[-1].case, finding) else finding
        return None

    def _shrink(self) -> None:
        subject, vectors = self.subject, self.subject.vectors
        deadline = time.monotonic() + self._shrink_s
        steady = all(self._same_failure(self._first.vectors) for _ in range(self._reruns_of(self._first) - 1))
        tries = 1 if steady else TRIES_WHILE_SHRINKING_A_FLAKE

        def fails(case: Case) -> bool:
            if time.monotonic() > deadline:
                raise TimeoutError
            if not subject.can_run(case):
                return False
            vector = vectors.of(case)
            finding = self._same_failure([vector], tries=tries)
            if finding:
                self.reproducer = Reproducer([vector], finding)
            return finding is not None

        with suppress(TimeoutError):
            shrink(self._first.vectors[-1].case, vectors.op, subject.kernel, vectors.steps, fails)
            self.reproducer = replace(self.reproducer, shrunk=True)

    def _confirm(self) -> None:
        """Repeat the failure in a new process, as `gate replay` will."""
        smallest = self.reproducer
        candidates = [smallest] if smallest.vectors is self._first.vectors else [smallest, self._first]
        # If neither fails alone, an earlier case may have left something behind, such as stale scratch.
        preludes = [self.subject.vectors.of(case) for case in self._likely_preludes()]
        candidates += [
            replace(reproducer, vectors=[prelude, reproducer.vectors[-1]])
            for reproducer in candidates
            for prelude in preludes
        ]
        for reproducer in candidates:
            self.subject.backend.restart()
            if self._repeat(reproducer, self._reruns_of(reproducer)):
                return
        self._repeat(self._first, RERUNS if _is_huge(self._first) else RERUNS_OF_A_RARE_FAILURE)

    def _likely_preludes(self) -> list[Case]:
        if not self._earlier:
            return []
        largest = max(self._earlier, key=lambda case: math.prod(case.shape.values()))
        return list(dict.fromkeys([self._earlier[-1], largest, self._earlier[0]]))

    def _reruns_of(self, reproducer: Reproducer) -> int:
        is_costly = self._first.finding.kind == "crash" or _is_huge(reproducer)
        return RERUNS_OF_A_COSTLY_FAILURE if is_costly else RERUNS

    def _repeat(self, reproducer: Reproducer, reruns: int) -> bool:
        """Only the first rerun's output is kept, since each may take gigabytes."""
        seen = SeenFailures(self.subject.allowed(reproducer.vectors[-1]))
        seen.add(reproducer.finding)
        first, errors, outputs = None, [], set()
        for _ in range(reruns):
            if rerun := self._same_failure(reproducer.vectors):
                first = first or rerun
                seen.add(rerun)
                errors.append(Finding(rerun.kind, rerun.message))
                if rerun.got is not None:
                    outputs.add(zlib.crc32(np.ascontiguousarray(rerun.got).data))
            del rerun
        needs_prelude = len(reproducer.vectors) > len(self._first.vectors)
        if needs_prelude and len(errors) < reruns:  # so it was chance, and not what the prelude left
            return False
        self.reproducer = replace(
            reproducer,
            finding=first or reproducer.finding,
            repeated=len(errors),
            reruns=reruns,
            varies=len(outputs) > 1,
            is_steady=len(errors) == reruns and not seen.varies and _are_alike([reproducer.finding, *errors]),
        )
        return bool(errors)


def _is_huge(reproducer: Reproducer) -> bool:
    return any(vector.frame_bytes > HUGE_BYTES for vector in reproducer.vectors)


def _are_alike(findings: list[Finding]) -> bool:
    """Whether they have the same kind and error."""
    exceptions = [exception_in(finding.message) for finding in findings]
    kinds = {(finding.kind, *error_names(finding.message)) for finding in findings}
    return len(kinds) == 1 and all(
        compare_messages(each, exceptions[:1]) != "different" for each in exceptions
    )
