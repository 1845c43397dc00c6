"""One test: a kernel and a type on one device, over its whole list of cases."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gate.engine.attempts import Subject
from gate.engine.cases import Case
from gate.engine.errors import Outage
from gate.engine.investigation import Evidence, Investigation
from gate.engine.problems import Problem
from gate.engine.records import Failure, Outcome, Result
from gate.engine.search import Planned

SHARP_ENOUGH = 0.5


@dataclass(frozen=True)
class Series:
    """Problems that run in order, so many times over."""

    problems: list[Problem]
    repeats: int


@dataclass(frozen=True)
class Verdict:
    result: Result
    evidence: Evidence | None = None


class Trial:
    def __init__(self, subject: Subject, *, shrink_s: float) -> None:
        self.subject = subject
        self._shrink_s = shrink_s
        self._started = time.monotonic()
        self._passed: list[Case] = []
        self._judged = 0
        self._left_out = 0
        self._declined: str | None = None

    def run(self, first: Sequence[Series], planned: Sequence[Planned]) -> Verdict:
        """Try the saved cases in `first`, then the plan, and stop at the first failure."""
        try:
            if missing := self.subject.backend.missing_features(self.subject.kernel):
                return self._verdict("unsupported", f"needs {', '.join(missing)}")
            for series in self._all_series(first, planned):
                if evidence := self._try(series):
                    return self._investigate(evidence)
        except Outage as outage:
            return self._verdict("error", str(outage))
        if self._judged:
            return self._verdict("pass", None)
        if self._declined:
            return self._verdict("unsupported", self._declined)
        return self._verdict("error", self._why_nothing_was_judged())

    def _all_series(self, first: Sequence[Series], planned: Sequence[Planned]) -> Iterator[Series]:
        subject, problems = self.subject, self.subject.problems
        for series in first:
            if all(subject.accepts(p.case) and self._has_room(p.case) for p in series.problems):
                yield series
        for plan in planned:
            case = problems.fit(subject.kernel, plan.case)
            if case is None or not self._has_room(case):
                continue
            problem = problems.of(case)
            if subject.is_bounded(problem):
                yield Series([problem], plan.repeats)
            sharp = problems.op.sharp_profile
            if sharp and case.profile != sharp and subject.sharpness(problem) < SHARP_ENOUGH:
                yield Series([problems.of(replace(case, profile=sharp))], plan.repeats)

    def _has_room(self, case: Case) -> bool:
        has_room = self.subject.has_room(case)
        self._left_out += not has_room
        return has_room

    def _try(self, series: Series) -> Evidence | None:
        last = series.problems[-1]
        for _ in range(series.repeats):
            finding = self.subject.attempt_in_order(series.problems)
            if finding and finding.kind == "unsupported":
                self._declined = finding.message
                return None
            if finding:
                self._judged += finding.kind != "compile_error"
                return Evidence(series.problems, finding)
        self._passed.append(last.case)
        # A bound that accepts an all-zero output has judged nothing.
        self._judged += self.subject.sharpness(last) > 0
        return None

    def _investigate(self, first: Evidence) -> Verdict:
        variants = self.subject.variants.copy()  # the reruns are not cases
        evidence = Investigation(self.subject, first, earlier=self._passed, shrink_s=self._shrink_s).run()
        self.subject.variants = variants
        return self._verdict(evidence.outcome, evidence.finding.message, evidence)

    def _why_nothing_was_judged(self) -> str:
        if self._passed:
            return "at the declared precision and limits, every bound would accept an output of zeros"
        if self._left_out:
            return "no case fits in the device's memory"
        return f"the declared limits admit no whole {self.subject.problems.fmt.name} block"

    def _verdict(self, outcome: Outcome, reason: str | None, evidence: Evidence | None = None) -> Verdict:
        kernel, type = self.subject.kernel, self.subject.problems.fmt.name
        result = Result(
            test=kernel.test_id(type),
            backend=kernel.backend,
            device=self.subject.backend.device.id,
            outcome=outcome,
            cases=self._judged,
            reason=reason,
            kernel=kernel.name,
            op=kernel.op,
            type=type,
            left_out=self._left_out,
            variants=dict(self.subject.variants),
            duration_s=round(time.monotonic() - self._started, 3),
            failure=_failure(evidence) if evidence else None,
        )
        return Verdict(result, evidence)


def _failure(evidence: Evidence) -> Failure:
    *earlier, last = evidence.problems
    return Failure(
        kind=evidence.finding.kind,
        case=last.case,
        after=earlier[-1].case if earlier else None,
        shrunk=evidence.shrunk,
        repeated=evidence.repeated,
        reruns=evidence.reruns,
    )
