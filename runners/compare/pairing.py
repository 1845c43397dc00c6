"""Which benchmarks a comparison times: the head's timers paired with the base's, minus incorrect kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gate.engine.benchmark.sweeps import Sweeps
from gate.engine.hardware.devices import Device, api_of
from gate.engine.records import FAILING, JUDGED
from gate.engine.records.comparison import Change, ChangeKind
from gate.engine.selection import matcher
from gate.runners.benchmark import kernels
from gate.runners.benchmark.commands import CommandTimer
from gate.runners.benchmark.kernels import KernelBenchmark, KernelTimer
from gate.runners.benchmark.measurements import TimerPair
from gate.runners.benchmark.session import TimingSetup
from gate.runners.compare.baseline import References, ResultKey, TestedRevision
from gate.runners.run.plan import Test
from gate.runners.worker.backend import WorkerBackend


@dataclass
class Pairing:
    setup: TimingSetup
    base: TestedRevision
    head: TestedRevision
    references: References
    changes: Sequence[Change]  # in correctness
    pairs: list[TimerPair] = field(default_factory=list)
    withheld: list[tuple[str, Device]] = field(default_factory=list)  # not timed, since a test failed
    already_failing: set[str] = field(default_factory=set)  # benchmarks of kernels wrong on both sides
    tests: dict[str, ResultKey] = field(default_factory=dict)  # the test of each kernel benchmark

    def add_kernels(self, sweeps: Sweeps) -> None:
        head, wrong_on_both = self.head, self._wrong_on_both()
        outcomes = {(result.test, result.device): result.outcome for result in head.run.results}
        judged = [test for key, test in head.tests.items() if outcomes.get(key) in JUDGED]
        by_test = kernels.benchmarks_of(judged, sweeps, lambda test: self.references.vectors(head, test))
        by_backend: dict[WorkerBackend, dict[Test, list[KernelBenchmark]]] = {}
        for test, benchmarks in by_test.items():
            key, names = (test.id, test.backend.device.id), [benchmark.name for benchmark in benchmarks]
            self.tests |= dict.fromkeys(names, key)
            if key in wrong_on_both:
                self.already_failing.update(names)
            if outcomes[key] in FAILING and key not in wrong_on_both:
                self.withheld += [(name, test.backend.device) for name in names]
            elif benchmarks:
                by_backend.setdefault(test.backend, {})[test] = benchmarks
        for backend, by_test in by_backend.items():
            benchmarks = [benchmark for of_test in by_test.values() for benchmark in of_test]
            timer, on_base = (
                self.setup.kernel_timer(head.side, backend, benchmarks),
                self._base_timer(by_test),
            )
            self.pairs.append(TimerPair(on_base, timer if on_base else replace(timer, control=None)))

    def add_commands(self) -> None:
        base, selected = self.base, matcher(self.head.job.selection)
        on_base = {} if base.failed_build else self.setup.command_timers(base.side)
        for name, timer in self.setup.command_timers(self.head.side).items():
            if self._backend_has(timer, "new_failure"):
                self.withheld.append((name, timer.device))
            elif name in on_base:
                self.pairs.append(TimerPair(on_base[name], timer, selected))
            else:
                borrowed = replace(timer, context=self.setup.timed_context(base.side.context))
                self.pairs.append(
                    TimerPair(None if base.failed_build else borrowed, timer, selected, is_new=True)
                )

    def is_fixed(self, name: str, pair: TimerPair) -> bool:
        """Whether the change fixes a test of this benchmark's kernel, or of its command's backend."""
        if isinstance(pair.head, CommandTimer):
            return self._backend_has(pair.head, "fixed")
        return self.tests.get(name) in self._changed("fixed")

    def _changed(self, kind: ChangeKind) -> set[ResultKey]:
        return {(change.test, change.device) for change in self.changes if change.kind == kind}

    def _wrong_on_both(self) -> set[ResultKey]:
        """The tests whose old failure must not hide a new regression. One that crashes cannot be timed."""
        results = self.head.run.results
        working = {result.device for result in results if result.outcome == "pass"}  # others have no answer
        wrong = {(result.test, result.device) for result in results if result.outcome in ("fail", "flaky")}
        return {
            (test, device) for test, device in wrong & self._changed("already_failing") if device in working
        }

    def _base_timer(self, by_test: dict[Test, list[KernelBenchmark]]) -> KernelTimer | None:
        """A timer for those of the head's benchmarks that the base accepts too."""
        base, head = self.base, self.head
        supported = {(r.test, r.device) for r in base.run.results if r.outcome != "unsupported"}
        tests, backend, shared = base.tests, None, []
        for test, benchmarks in by_test.items():
            key = (test.id, test.backend.device.id)
            if key in supported and self.references.agree(head.plan.declarations, test.kernel.op, test.type):
                backend = tests[key].backend
                kernel = tests[key].subject(self.references.vectors(head, test), 0)
                shared += [benchmark for benchmark in benchmarks if kernel.accepts(benchmark.vector.case)]
        return self.setup.kernel_timer(base.side, backend, shared) if backend else None

    def _backend_has(self, timer: CommandTimer, kind: ChangeKind) -> bool:
        """Whether a test on the command's backend has such a change. With no backend named, any counts."""
        backends = {api_of(device.partition(":")[0]) for _, device in self._changed(kind) if device}
        return api_of(timer.bench.backend) in backends if timer.bench.backend else bool(backends)
