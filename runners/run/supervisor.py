"""Running tests on their devices. The supervisor never imports a suite: it sees declarations and bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, filterfalse, takewhile

from gate.engine.benchmark.sweeps import Sweeps
from gate.engine.cases.generate import PlannedCase, edges, plan
from gate.engine.cases.guarded_buffers import lay_out
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.judging.kernel_under_test import HOST_COPIES, KernelUnderTest, Memory
from gate.engine.ops.registry import Catalog
from gate.engine.records import FAILING, Outcome, Result
from gate.engine.testing.reproduce import Reproducer, outcome_of
from gate.engine.testing.trial import Trial, TrialResult
from gate.runners.job import Job, Observer, Quiet
from gate.runners.run.case_store import CaseStore
from gate.runners.run.parallel import (
    LARGE_SHARE,
    Finished,
    Group,
    Schedule,
    in_copies,
    may_be_from_sharing,
    worker_count,
)
from gate.runners.run.plan import Test, backends_of
from gate.runners.run.slices import cut, groups_of
from gate.runners.system import stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend


@dataclass(frozen=True)
class _Slice:
    vectors: VectorFactory
    whole_plan: list[PlannedCase]
    planned: list[PlannedCase]
    is_last: bool


@dataclass(frozen=True)
class Supervisor:
    job: Job
    catalog: Catalog
    case_store: CaseStore
    observer: Observer
    context: WorkerContext
    vectors_for: Callable[[str, str], VectorFactory]  # given an op and a type
    memory: Memory = field(default_factory=Memory)
    _latest: dict[tuple[str, str], VectorFactory] = field(default_factory=dict, init=False)

    def run(self, tests: Sequence[Test]) -> list[Result]:
        """After an interruption, the tests that had finished still have their results."""
        groups, results = groups_of(tests), dict[tuple[str, str], Result]()
        devices = [backend.device for backend in backends_of(tests)]
        count = worker_count(len(groups), devices, self.job.wanted_workers, full=self.job.profile.full)
        if count > 1:
            self._run_in_copies(groups, count, results)
        else:
            for group in groups:
                results |= _by_key(finished := self._run_group(group))
                if len(finished) < len(group):
                    break
        return [results[test.key] for group in groups for test in _in_order(group) if test.key in results]

    def _run_in_copies(
        self, groups: list[list[Test]], count: int, results: dict[tuple[str, str], Result]
    ) -> None:
        """What sharing the devices may have caused is then tried again alone."""
        tests, stop = list(chain.from_iterable(groups)), self.context.stop

        def work(numbers: Iterator[int], observer: Observer, memory: Memory) -> Iterator[Finished]:
            store = self.case_store.warning_to(observer.warn)
            copy = replace(self, case_store=store, observer=observer, memory=memory)
            try:
                yield from (Finished(copy._run_group(groups[number])) for number in numbers)
            finally:
                for backend in backends_of(tests):
                    backend.finish()

        longest_first = sorted(enumerate(groups), key=lambda entry: -_work_in(entry[1], self.catalog))
        schedule = Schedule([self._scheduled(number, group[0]) for number, group in longest_first])
        for finished, _ in in_copies(work, schedule, count, stop, self.observer):
            results |= _by_key(finished)
            for result in filterfalse(may_be_from_sharing, finished):
                self.observer.finished(result)
        doubted = [
            test for test in tests if test.key not in results or may_be_from_sharing(results[test.key])
        ]
        for backend in backends_of(doubted):
            backend.doubt()
        alone = replace(self, observer=Quiet(self.observer.warn))
        with suppress(Interrupted):
            for test in takewhile(lambda _: not stop.is_set(), doubted):
                self.observer.began(test.backend.device.id, test.id)
                results[test.key] = alone._settled(test, results.get(test.key))
                self.observer.finished(results[test.key])

    def _scheduled(self, number: int, test: Test) -> Group:
        op, fmt, profile = self.catalog.op(test.kernel.op), self.catalog.format(test.type), self.job.profile
        cases = (
            (edge.case for edge in edges(op, fmt, profile, seed=0)) if profile.full and not op.is_node else ()
        )
        nbytes = max((lay_out(op, fmt, case)[-1].end for case in cases), default=0)
        is_large = HOST_COPIES * nbytes > LARGE_SHARE * self.memory.available_bytes()
        return Group(number, fmt.name if fmt.block > 1 else "", is_large)

    def _settled(self, test: Test, shared: Result | None) -> Result:
        """A test's result, given the one that it got beside other workers. A pass never erases a fault."""
        if shared and shared.failure:
            vectors = self._vectors(test)
            with suppress(InfrastructureError, UsageError):
                if self._subject(test, vectors).attempt_in_order(
                    self.case_store.vectors_of(shared.failure, vectors)
                ):
                    return shared
        if not (finished := self._run_group([test])):
            raise Interrupted
        if finished[0].outcome in FAILING or not (shared and shared.failure):
            return finished[0]
        reason = (
            f"it failed beside other workers, and not alone ({shared.failure.case}): {shared.reason}\n"
            "Either it fails rarely, or it needs the device to itself: for that, set workers = 1 in gate.toml"
        )
        return finished[0].model_copy(update={"outcome": "error", "reason": reason})

    def _run_group(self, group: list[Test]) -> list[Result]:
        """Devices work side by side on one slice of cases at a time, so that they share its references."""
        trials: dict[Test, Trial] = {}
        verdicts: dict[Test, TrialResult] = {}
        vectors, backends = self._vectors(group[0]), backends_of(group)
        with ThreadPoolExecutor(len(backends)) as pool:
            starting = [pool.submit(_start, backend) for backend in backends]
            planned = plan(vectors.op, vectors.fmt, self.job.profile, self.job.seed)
            slices = cut(planned, group, vectors)
            wait(starting)
            for part in slices:
                if part is not slices[0]:
                    vectors.forget()
                advance = partial(
                    self._advance, _Slice(vectors, planned, part, part is slices[-1]), trials, verdicts
                )
                waiting = [test for test in group if test not in verdicts]
                by_device = _by_device(test for test in waiting if not test.must_match)
                complete = all(list((pool.map if len(by_device) > 1 else map)(advance, by_device)))
                # A bit-for-bit test may need two devices, so it waits until they are all free.
                complete = advance([test for test in waiting if test.must_match]) and complete
                if not complete or len(verdicts) == len(group):
                    break
        done = [(test, verdicts[test]) for test in _in_order(group) if test in verdicts]
        return [self._with_other_devices(test, verdict, done, vectors) for test, verdict in done]

    def _advance(
        self, part: _Slice, trials: dict[Test, Trial], verdicts: dict[Test, TrialResult], tests: list[Test]
    ) -> bool:
        """Take these tests through a slice. False if that was interrupted."""
        with suppress(Interrupted):
            for test in tests:
                self.observer.began(test.backend.device.id, test.id)
                subject = trials[test].subject if test in trials else self._subject(test, part.vectors)
                timed = [] if test.must_match else timed_cases(self.job, subject)
                verdict = None
                if test not in trials:
                    trials[test] = self._trial(test, subject)
                    saved = self.case_store.series_for(test.kernel, part.vectors)
                    verdict = trials[test].begin(saved, [*part.whole_plan, *timed])
                verdict = verdict or trials[test].advance(part.planned)
                if part.is_last:
                    verdict = verdict or trials[test].advance(timed) or trials[test].conclude()
                if verdict:
                    verdicts[test] = self.case_store.keep(verdict, test.backend.device)
                    self.observer.finished(verdicts[test].result)
            return True
        return False

    def _vectors(self, test: Test) -> VectorFactory:
        """The latest are kept, since pytest asks for a group's tests one at a time."""
        if (key := (test.kernel.op, test.type)) not in self._latest:
            self._latest.clear()
            self._latest[key] = self.vectors_for(*key)
        return self._latest[key]

    def _trial(self, test: Test, subject: KernelUnderTest) -> Trial:
        stack = stacks.identify(test.backend.device, card_name=self.job.card).stack
        known = self.case_store.known_failures(subject, stack)
        return Trial(subject, shrink_s=self.job.profile.shrink_s, known=known)

    def _subject(self, test: Test, vectors: VectorFactory) -> KernelUnderTest:
        return test.subject(vectors, self.job.limits.case_s, self.memory)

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


def _work_in(group: list[Test], catalog: Catalog) -> int:
    """A rough measure. More dimensions and parameters give more cases, and more kernels to compile."""
    op = catalog.op(group[0].kernel.op)
    return len(group) * (len(op.dims) + len(op.params))


def _by_key(results: list[Result]) -> dict[tuple[str, str], Result]:
    return {(result.test, result.device): result for result in results}


def _in_order(tests: list[Test]) -> list[Test]:
    """Device by device, and bit-for-bit tests last, whichever ended first."""
    ordered = list(chain.from_iterable(_by_device(test for test in tests if not test.must_match)))
    return ordered + [test for test in tests if test.must_match]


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
