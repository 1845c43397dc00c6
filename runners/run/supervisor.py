"""Running tests on their devices. The supervisor never imports a suite: it sees declarations and bytes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

from gate.engine.benchmark.sweeps import Sweeps
from gate.engine.cases.generate import PlannedCase
from gate.engine.cases.vectors import ReferenceProvider, VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.ops.registry import Catalog
from gate.engine.records import Outcome, Result
from gate.engine.testing.reproduce import Reproducer, outcome_of
from gate.engine.testing.trial import Trial, TrialResult
from gate.runners.job import Job, Observer
from gate.runners.run.case_store import CaseStore
from gate.runners.run.plan import Test
from gate.runners.run.slices import Slice, Slicer
from gate.runners.system import stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend


@dataclass(frozen=True)
class Supervisor:
    job: Job
    catalog: Catalog
    case_store: CaseStore
    observer: Observer
    context: WorkerContext
    reference: ReferenceProvider  # for the suite's own ops and formats

    def run(self, tests: Sequence[Test]) -> Iterator[Result]:
        """Yield each result. After an interruption, the tests that had finished still come out.

        Devices work side by side on one slice of cases at a time, so that they share its references.
        """
        job, backends = self.job, list(dict.fromkeys(test.backend for test in tests))
        slices = Slicer(self.catalog, job.profile, job.seed, self.reference, self.context).slices(tests)
        trials: dict[Test, Trial] = {}
        verdicts: dict[Test, TrialResult] = {}
        with ThreadPoolExecutor(max(1, len(backends))) as pool, closing(slices):
            starting = [pool.submit(_start, backend) for backend in backends]
            for part in slices:
                wait(starting)
                if (group := part.group).ended:
                    continue
                group.vectors.keep_only(part.solved)
                advance = partial(self._advance, part, trials, verdicts)
                waiting = [test for test in group.tests if test not in verdicts]
                by_device = _by_device(test for test in waiting if not test.must_match)
                complete = all(list(pool.map(advance, by_device)))
                # A bit-for-bit test may need two devices, so it waits until they are all free.
                complete = advance([test for test in waiting if test.must_match]) and complete
                group.ended = not complete or len(verdicts) == len(group.tests)
                if group.ended:
                    done = _in_order(group.tests, verdicts)
                    for test, verdict in done:
                        yield self._with_other_devices(test, verdict, done, group.vectors)
                    trials, verdicts = {}, {}
                    group.vectors.keep_only([])
                if not complete:
                    return

    def _advance(
        self, part: Slice, trials: dict[Test, Trial], verdicts: dict[Test, TrialResult], tests: list[Test]
    ) -> bool:
        """Take these tests through a slice. False if that was interrupted."""
        group, vectors = part.group, part.group.vectors
        with suppress(Interrupted):
            for test in tests:
                self.observer.began(test.backend.device.id, test.id)
                subject = trials[test].subject if test in trials else self._subject(test, vectors)
                timed = [] if test.must_match else timed_cases(self.job, subject)
                verdict = None
                if test not in trials:
                    trials[test] = self._trial(test, subject)
                    saved = self.case_store.series_for(test.kernel, vectors)
                    verdict = trials[test].begin(saved, [*group.planned, *timed])
                verdict = verdict or trials[test].advance(part.planned)
                if part.is_last:
                    verdict = verdict or trials[test].advance(timed) or trials[test].conclude()
                if verdict:
                    verdicts[test] = self.case_store.keep(verdict, test.backend.device)
                    self.observer.finished(verdicts[test].result)
            return True
        return False

    def _trial(self, test: Test, subject: KernelUnderTest) -> Trial:
        stack = stacks.identify(test.backend.device, card_name=self.job.card).stack
        known = self.case_store.known_failures(subject, stack)
        return Trial(subject, shrink_s=self.job.profile.shrink_s, known=known)

    def _subject(self, test: Test, vectors: VectorFactory) -> KernelUnderTest:
        return test.subject(vectors, self.job.limits.case_s)

    def _with_other_devices(
        self, test: Test, verdict: TrialResult, done: list[tuple[Test, TrialResult]], vectors: VectorFactory
    ) -> Result:
        """Add the failing case's outcome on each other device, preferring a kernel of the same name."""
        result, evidence = verdict.result, verdict.evidence
        if not (evidence and result.failure) or evidence.finding.kind in ("compile_error", "mismatch"):
            return result
        results = {other: trial.result for other, trial in done if not other.must_match}
        ran = [other for other in results if results[other].cases and results[other].outcome != "timeout"]
        elsewhere: dict[str, Outcome] = {}
        for others in _by_device(other for other in ran if other.backend is not test.backend):
            for other in sorted(others, key=lambda other: other.kernel.name != test.kernel.name):
                if outcome := _outcome_on(self._subject(other, vectors), evidence):
                    elsewhere[f"{other.backend.device.id} {other.kernel.name}"] = outcome
                    break
        failure = result.failure.model_copy(update={"elsewhere": elsewhere})
        return result.model_copy(update={"failure": failure})


def timed_cases(job: Job, subject: KernelUnderTest) -> list[PlannedCase]:
    """The cases that will be benchmarked. They are judged too, or a kernel could be fast by being wrong."""
    sweeps = job.sweeps
    if not sweeps and subject.vectors.op.name in job.model_shapes:
        sweeps = Sweeps([], job.profile.full, model=job.model_shapes)
    if not sweeps:
        return []
    cases = sweeps.cases(subject.kernel, subject.vectors, subject.backend.device.kind)
    return list(map(PlannedCase, cases))


def _start(backend: WorkerBackend) -> None:
    """Open a device while the first references are computed. If that fails, its first test says so."""
    with suppress(Interrupted, InfrastructureError):
        backend.start()


def _in_order(tests: list[Test], verdicts: dict[Test, TrialResult]) -> list[tuple[Test, TrialResult]]:
    """Device by device, and bit-for-bit tests last, whichever ended first."""
    ordered = list(chain.from_iterable(_by_device(test for test in tests if not test.must_match)))
    ordered += [test for test in tests if test.must_match]
    return [(test, verdicts[test]) for test in ordered if test in verdicts]


def _by_device(tests: Iterable[Test]) -> list[list[Test]]:
    grouped: dict[WorkerBackend, list[Test]] = {}
    for test in tests:
        grouped.setdefault(test.backend, []).append(test)
    return list(grouped.values())


def _outcome_on(subject: KernelUnderTest, evidence: Reproducer) -> Outcome | None:
    """None if this kernel cannot take the case, or cannot be judged on it."""
    if not all(subject.accepts(vector.case) and subject.has_room(vector.case) for vector in evidence.vectors):
        return None
    with suppress(Interrupted, InfrastructureError):
        if finding := subject.attempt_in_order(evidence.vectors):
            return None if finding.kind == "unsupported" else outcome_of(finding.kind)
        return "pass" if subject.is_bounded(evidence.vectors[-1]) else None
    return None
