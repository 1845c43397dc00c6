"""A trial runs one test (a kernel and a type on one device) over its cases, and excuses known failures."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import median

from gate.engine.case import NAN_VALUES, Case, CaseError, op_label
from gate.engine.cases.filter import CaseFilter
from gate.engine.cases.generate import PlannedCase
from gate.engine.cases.saved import Symptom
from gate.engine.cases.vectors import TestVector, VectorSeries
from gate.engine.errors import NO_OUTPUT, FindingKind, InfrastructureError, Interrupted
from gate.engine.judging.error_messages import compare_messages, error_names, exception_in
from gate.engine.judging.judge import Finding, outside
from gate.engine.judging.kernel_under_test import KernelUnderTest, SlowCompile, sent_ahead
from gate.engine.judging.same_failure import compare_outputs
from gate.engine.records import Accuracy, Failure, Outcome, Result
from gate.engine.testing.causes import MAX_CAUSES, Cause
from gate.engine.testing.diagnosis import Diagnosis, diagnose
from gate.engine.testing.reproduce import (
    RERUNS,
    RERUNS_OF_A_RARE_FAILURE,
    Investigation,
    Reproducer,
    rerun_after_a_timeout,
)
from gate.engine.text import counted
from gate.reference.floats import Array, Interval


@dataclass(frozen=True)
class PinnedFailure:
    """A `[[known_failure]]` with its saved case. It excuses only failures like that case's."""

    reason: str
    pinned: VectorSeries
    kind: FindingKind
    where: CaseFilter | None = None
    message: str | None = None  # a regular expression
    # How the pinned case failed when it was saved, if its file records that for this kernel
    symptom: Symptom | None = None
    output: Array | None = None

    def reaches(self, case: Case) -> bool:
        """Without `where`, it covers the pinned case's shape and layout, or any case if a compile error."""
        if self.where:
            return self.where.holds(case)
        pinned = self.pinned.vectors[-1].case
        return self.kind == "compile_error" or (case.shape, case.layout) == (pinned.shape, pinned.layout)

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
        was_wrong = outside(allowed, self.output)
        if finding.raced is not None and (finding.raced & ~was_wrong).any():
            return False  # compare_outputs leaves these out, but they were right when the case was saved
        return compare_outputs(finding, Finding(self.kind, "", self.output, was_wrong), allowed) == "same"


@dataclass(frozen=True)
class TrialResult:
    result: Result
    evidence: Reproducer | None = None
    further: Sequence["TrialResult"] = ()  # those of `result.further`


def now_passes(reason: str) -> str:
    return f"a known failure no longer fails here ({reason}); narrow or remove its entry"


class Trial:
    """Call `run`, or else `begin`, `advance` for each slice of the plan, and `conclude`."""

    def __init__(
        self,
        subject: KernelUnderTest,
        *,
        shrink_s: float,
        known: Sequence[PinnedFailure] = (),
        max_causes: int = MAX_CAUSES,
    ) -> None:
        self._max_causes = max_causes
        self._causes: list[Cause] = []
        self.subject = subject
        self._shrink_s = shrink_s
        self._known = known
        self._all_cases: list[Case] = []
        self._spent_s, self._step_began = 0.0, 0.0
        self._still_failing: list[PinnedFailure] = []
        self._costly_failures: list[PinnedFailure] = []  # crashes or hangs, whose other cases are not run
        self._passed: list[Case] = []
        self._declined: list[tuple[Case, str]] = []  # with the kernel's reason
        self._notes: list[str] = []
        self._judged = 0
        self._judged_shapes: list[dict[str, int]] = []
        # An output that is in both was never judged. One whose answer is always zero is only in the first.
        self._unjudged_outputs, self._loose_outputs = set(subject.vectors.op.outputs), set[str]()
        self._left_out = 0
        self._largest_share = 1.0
        self._not_run = 0
        self._had_an_output = False
        self._has_timed_out = False
        self.stall = ""  # describes a time limit that was exceeded only once

    def run(self, first: Sequence[VectorSeries], planned: Sequence[PlannedCase]) -> TrialResult:
        """Try the pinned and saved cases, and then the plan."""
        return self.begin(first, planned) or self.advance(planned) or self.conclude()

    def begin(self, first: Sequence[VectorSeries], planned: Sequence[PlannedCase]) -> TrialResult | None:
        """Try the pinned and saved cases. A result from this or from `advance` ends the trial."""
        self._all_cases = [plan.case for plan in planned]

        def step() -> TrialResult | None:
            if missing := self.subject.missing_features():
                return self._result("unsupported", f"needs {', '.join(missing)}")
            if reproducer := self._try_pinned():
                self._investigate(reproducer)
            return self._try_all(filter(self._can_run, first))

        return self._timed(step)

    def advance(self, planned: Sequence[PlannedCase]) -> TrialResult | None:
        """Try the next slice of the plan."""
        return self._timed(lambda: self._try_all(self._series_of(planned)))

    def _timed(self, step: Callable[[], TrialResult | None]) -> TrialResult | None:
        """Run a step and count its time. Other tests run between the steps."""
        self._step_began = time.monotonic()
        try:
            return step()
        except (InfrastructureError, Interrupted) as error:
            if self._causes:
                return self._failed()
            if isinstance(error, Interrupted):
                raise
            return self._result("error", str(error))
        finally:
            self._spent_s += time.monotonic() - self._step_began

    def conclude(self) -> TrialResult:
        """The result once the whole plan has been tried."""
        self._step_began = time.monotonic()
        if self._causes:
            return self._failed()
        if self.stall:
            return self._result("error", self.stall)
        if self._still_failing:
            return self._excused()
        if unjudged := self._unjudged_outputs & self._loose_outputs:
            names = " and ".join(sorted(unjudged))
            return self._result(
                "error", f"at the declared precision, every bound would accept zeros for {names}"
            )
        if self._judged:
            self._notes += self._sizes_left_out()
            return self._result("pass", None)
        if self._declined:
            return self._result("unsupported", self._declined[0][1])
        return self._result("error", self._why_nothing_was_judged())

    def _sizes_left_out(self) -> list[str]:
        """Name each size in a suite's own `dims` that no judged case reached."""
        subject, op = self.subject, self.subject.vectors.op
        declared = self._all_cases and subject.fit(
            self._all_cases[0].resized(**{d.name: d.high for d in op.dims})
        )
        if op.is_node or not (op.is_own and declared and self._judged_shapes):
            return []
        reached = {dim: max(shape[dim] for shape in self._judged_shapes) for dim in declared.shape}
        short = [f"{dim} above {size:,}" for dim, size in reached.items() if size < declared.shape[dim]]
        self._largest_share = max(map(_work, self._judged_shapes)) / _work(declared.shape)
        return [f"no case with {' or '.join(short)} was judged"] if short else []

    def _excused(self) -> TrialResult:
        reasons = "; ".join(known.reason for known in self._still_failing)
        if not self._had_an_output:
            advice = "narrow its `where`, or say with `needs` or `limits` where the kernel cannot run"
            reason = f"a known failure ({reasons}) leaves no case with an output to judge; {advice}"
            return self._result("error", reason)
        if self._not_run:
            self._notes.append(f"{counted(self._not_run, 'case')} of a known failure did not run")
        return self._result("known_failure", reasons)

    def _try_pinned(self) -> Reproducer | None:
        """A known failure excuses other cases only while its pinned case still fails in the same way."""
        unexpected = []
        for known in (known for known in self._known if self._can_run(known.pinned)):
            if not (reproducer := self._try(known.pinned, expects_a_hang=known.kind == "timeout")):
                self._notes.append(now_passes(known.reason))
            elif self._fails_as_pinned(known, reproducer):
                self._still_failing.append(known)
                if reproducer.finding.is_costly:
                    self._costly_failures.append(known)
            else:
                self._notes.append(f"the case of a known failure ({known.reason}) now fails in another way")
                unexpected.append(reproducer)
        return next((r for r in unexpected if not self._is_known(r.vectors[-1].case, r.finding)), None)

    def _fails_as_pinned(self, known: PinnedFailure, reproducer: Reproducer) -> bool:
        """A race may have given one output each time that it was saved. It must still give that sometimes."""
        allowed, finding = self.subject.allowed(reproducer.vectors[-1]), reproducer.finding
        findings = chain([finding], self._reruns(reproducer) if known.is_like(finding) else ())
        return any(each and known.is_unchanged(each, allowed) for each in findings)

    def _reruns(self, reproducer: Reproducer) -> Iterator[Finding | None]:
        """An overrun may win its race for as long as one process lasts, so it gets new ones too."""
        finding = reproducer.finding
        for _ in range(RERUNS_OF_A_RARE_FAILURE if finding.got is not None else 0):
            yield self._attempt(reproducer.vectors)
        for _ in range(RERUNS if finding.raced is not None and finding.raced.any() else 0):
            self.subject.backend.restart()
            yield self._attempt(reproducer.vectors)

    def _try_all(self, all_series: Iterable[VectorSeries]) -> TrialResult | None:
        if self._is_over:
            return self._failed()
        for series in sent_ahead(self.subject, filter(self._is_affordable, all_series)):
            case = series.vectors[-1].case
            if self._is_diagnosed(case) or not (reproducer := self._try(series)):
                continue
            if cause := next((c for c in self._causes if c.explains(case, reproducer.finding)), None):
                cause.failing.append(case)
            elif not self._is_known(case, reproducer.finding):
                self._investigate(reproducer)
            if self._is_over:
                return self._failed()
        return None

    @property
    def _is_over(self) -> bool:
        ended = any(cause.ends_the_test(len(self._passed)) for cause in self._causes)
        return ended or len(self._causes) >= self._max_causes

    def _is_diagnosed(self, case: Case) -> bool:
        return any(cause.covers(case) for cause in self._causes)

    def _is_affordable(self, series: VectorSeries) -> bool:
        if any(known.reaches(series.vectors[-1].case) for known in self._costly_failures):
            self._not_run += 1
            return False
        return True

    def _is_known(self, case: Case, finding: Finding) -> bool:
        if any(cause.explains(case, finding) for cause in self._causes):
            return True
        return any(known.reaches(case) and known.is_like(finding) for known in self._still_failing)

    def _series_of(self, planned: Sequence[PlannedCase]) -> Iterator[VectorSeries]:
        subject = self.subject
        for plan in planned:
            if (case := subject.fit(plan.case)) and not self._is_diagnosed(case) and self._has_room(case):
                for vector in subject.vectors.judging(subject.kernel, case):
                    yield VectorSeries([vector], plan.repeats)

    def _can_run(self, series: VectorSeries) -> bool:
        return all(self.subject.accepts(v.case) and self._has_room(v.case) for v in series.vectors)

    def _has_room(self, case: Case) -> bool:
        has_room = self.subject.has_room(case)
        if not has_room:
            self._left_out += 1
        return has_room

    def _try(self, series: VectorSeries, *, expects_a_hang: bool = False) -> Reproducer | None:
        last = series.vectors[-1]
        for _ in range(series.repeats):
            if not (finding := self._attempt(series.vectors)):
                continue
            reproducer: Reproducer | None = Reproducer(series.vectors, finding)
            if finding.kind == "timeout" and not expects_a_hang:
                reproducer = self._after_a_timeout(series.vectors, finding)
            if reproducer and reproducer.finding.kind == "unsupported":
                self._declined.append((last.case, reproducer.finding.message))
                return None
            if reproducer:
                if reproducer.finding.kind != "compile_error":
                    self._judged += 1
                self._had_an_output |= reproducer.finding.kind not in NO_OUTPUT
                return reproducer
        self._passed.append(last.case)
        if last.case.profile != NAN_VALUES:
            self._had_an_output = True
            self._count(last)
        return None

    def _count(self, vector: TestVector) -> None:
        """A bound that accepts all zeros has judged nothing."""
        allowed = self.subject.allowed(vector)
        if not allowed.tightness:
            return
        self._judged += 1
        self._judged_shapes.append(vector.case.shape)
        for name, bounds in vector.bounds_by_output(allowed).items() if self._unjudged_outputs else ():
            if bounds.tightness:
                self._unjudged_outputs.discard(name)
            elif bounds.answer.any() or not bounds.is_bounded:
                self._loose_outputs.add(name)

    def _attempt(self, vectors: list[TestVector]) -> Finding | None:
        """A compile that is too slow gets one more try, in a new process."""
        try:
            return self.subject.attempt_in_order(vectors)
        except SlowCompile as slow:
            # Only a source file is compiled apart from its launch. Any other kernel may have hung.
            if not self.subject.kernel.source:
                self.stall = f"{slow}, but not on a retry ({vectors[-1].case})"
            return self.subject.attempt_in_order(vectors)

    def _after_a_timeout(self, vectors: list[TestVector], timeout: Finding) -> Reproducer | None:
        """A hang that repeats is the kernel's failure. One that does not makes the test an error."""
        again, reruns = rerun_after_a_timeout(self.subject, vectors)
        if again and again.kind == "timeout":
            return Reproducer(vectors, again, repeated=1, reruns=reruns)
        if self._has_timed_out:  # on an earlier case, so it does come back
            return Reproducer(vectors, timeout, repeated=0, reruns=reruns)
        self._has_timed_out = True
        self.stall = (
            f"it was {timeout.message} once, and not in {counted(reruns, 'rerun')} ({vectors[-1].case}): "
            "either the machine stalled, or the kernel hangs rarely"
        )
        return Reproducer(vectors, again) if again else None

    def _investigate(self, first: Reproducer) -> None:
        subject, budget_s = self.subject, self._shrink_s
        counts = subject.variants.copy(), subject.case_errors.copy()  # the reruns are not cases
        reproducer = Investigation(
            subject, first, earlier=self._passed, shrink_s=budget_s, is_known=self._is_known
        ).run()
        diagnosis = Diagnosis()
        if reproducer.outcome != "timeout":  # each probe would cost the whole time limit
            diagnosis = diagnose(
                subject, reproducer, others=self._all_cases, budget_s=budget_s / 2, is_known=self._is_known
            )
        subject.variants, subject.case_errors = counts
        found = first.vectors[-1].case
        self._causes.append(Cause(reproducer, diagnosis, found, passes_before=len(self._passed)))

    def _failed(self) -> TrialResult:
        """The first cause's result, with the others inside it."""
        results = []
        for cause in self._causes:
            found = cause.reproducer
            result = self._result(found.outcome, found.finding.message).result
            update = {"failure": _failure(cause, self._passed), "passed_cases": self._passed}
            results.append(TrialResult(result.model_copy(update=update), found))
        first, *further = results
        result = first.result.model_copy(update={"further": [each.result for each in further]})
        return TrialResult(result, first.evidence, further)

    def _why_nothing_was_judged(self) -> str:
        if self._had_an_output:
            return "at the declared precision and limits, every bound would accept an output of zeros"
        if self._left_out:
            return "no case fits in the device's memory"
        if any(self.subject.fit(case) for case in self._all_cases):
            return "no case has an answer that its dtype can hold and that the reference can afford"
        return f"the declared limits admit no {self.subject.vectors.fmt.name} case"

    def _result(self, outcome: Outcome, reason: str | None) -> TrialResult:
        kernel = self.subject.kernel
        result = Result(
            test=self.subject.test_id,
            backend=kernel.backend,
            device=self.subject.backend.device.id,
            outcome=outcome,
            cases=self._judged,
            reason=reason,
            kernel=kernel.name,
            op=op_label(kernel.op),
            type=kernel.type_label(self.subject.vectors.fmt.name),
            left_out=self._left_out,
            largest_share=self._largest_share,
            declined=len(self._declined),
            declined_cases=[case for case, _ in self._declined],
            note="; ".join(self._notes),
            variants=dict(self.subject.variants),
            duration_s=round(self._spent_s + time.monotonic() - self._step_began, 3),
            accuracy=_accuracy(list(self.subject.case_errors.values())),
            case_errors=self.subject.case_errors,
            is_stall=bool(self.stall),
        )
        return TrialResult(result)


def _accuracy(errors: list[CaseError]) -> Accuracy | None:
    if not errors:
        return None
    worst, typical = max(error.worst for error in errors), median(error.typical for error in errors)
    return Accuracy(worst=float(f"{worst:.3g}"), typical=float(f"{typical:.3g}"))


def _work(shape: dict[str, int]) -> int:
    return math.prod(shape.values())


def _failure(cause: Cause, passed: Sequence[Case]) -> Failure:
    reproducer, diagnosis = cause.reproducer, cause.diagnosis
    *earlier, last = reproducer.vectors
    return Failure(
        kind=reproducer.finding.kind,
        case=last.case,
        after=earlier[-1].case if earlier else None,
        shrunk=reproducer.shrunk,
        repeated=reproducer.repeated,
        reruns=reproducer.reruns,
        diagnosis=diagnosis.sentences,
        cause=diagnosis.cause,
        where=diagnosis.where,
        region=cause.region(passed),
    )
