"""Pairing the head's timers with the base's, and leaving out what is wrong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from gate.engine.devices import Device, api_of
from gate.engine.records import FAILING, JUDGED
from gate.engine.records.changes import Change, ChangeKind
from gate.engine.selection import matcher
from gate.runners.commands.running import reachable_from
from gate.runners.comparing.references import References
from gate.runners.comparing.testing import TestedRevision
from gate.runners.planning import Test
from gate.runners.process import WorkerContext
from gate.runners.remote import WorkerBackend
from gate.runners.timing import planning
from gate.runners.timing.commands import CommandTimer
from gate.runners.timing.couples import TimerPair
from gate.runners.timing.kernels import Effort, KernelBenchmark, KernelTimer

WRONG = "the head is wrong here, so it gets no speed figure"


@dataclass
class Pairing:
    base: TestedRevision
    head: TestedRevision
    references: References
    changes: Sequence[Change]
    effort: Effort
    private: Callable[[WorkerContext], WorkerContext]  # for processes that run under this job's locks
    timer_pairs: list[TimerPair] = field(default_factory=list)
    withheld: list[tuple[str, Device]] = field(default_factory=list)
    already_failing: set[str] = field(default_factory=set)  # the cells of kernels wrong on both sides
    tests: dict[str, tuple[str, str]] = field(default_factory=dict)  # each kernel cell's test and device

    def add_kernels(self) -> None:
        if self.head.job.sweeps is None:
            return
        outcomes = {(result.test, result.device): result.outcome for result in self.head.run.results}
        ran = [t for key, t in self.head.tests.items() if outcomes.get(key) in JUDGED]
        cells = planning.benchmarks_of(
            ran, self.head.job.sweeps, lambda test: self.references.maker(self.head, test)
        )
        wrong_alike = self._wrong_alike()
        by_backend: dict[WorkerBackend, dict[Test, list[KernelBenchmark]]] = {}
        for test, own in cells.items():
            key = (test.id, test.backend.device.id)
            self.tests |= dict.fromkeys((cell.name for cell in own), key)
            if key in wrong_alike:
                self.already_failing |= {cell.name for cell in own}
            if outcomes[key] in FAILING and key not in wrong_alike:
                self.withheld += [(cell.name, test.backend.device) for cell in own]
            elif own:
                by_backend.setdefault(test.backend, {})[test] = own
        for backend, own_cells in by_backend.items():
            head = self._timer(self.head, backend, [cell for own in own_cells.values() for cell in own])
            base = self._base_timer(own_cells)
            self.timer_pairs.append(TimerPair(base, head if base else replace(head, control=None)))

    def _wrong_alike(self) -> set[tuple[str, str]]:
        """The tests whose old failure must not hide a new slowdown. One that crashes cannot be timed."""
        results = self.head.run.results
        working = {result.device for result in results if result.outcome == "pass"}  # others have no answer
        wrong = {
            (r.test, r.device) for r in results if r.outcome in ("fail", "flaky") and r.device in working
        }
        return wrong & {(c.test, c.device) for c in self.changes if c.kind == "already_failing"}

    def _timer(
        self, tested: TestedRevision, backend: WorkerBackend, cells: list[KernelBenchmark]
    ) -> KernelTimer:
        return planning.kernel_timer(
            tested.job, self.private(tested.side.context), backend, cells, self.effort
        )

    def _base_timer(self, cells: dict[Test, list[KernelBenchmark]]) -> KernelTimer | None:
        """With the head's cells that the base takes too."""
        tests, backend, shared = self.base.tests, None, []
        supported = {(r.test, r.device) for r in self.base.run.results if r.outcome != "unsupported"}
        for test, own in cells.items():
            key = (test.id, test.backend.device.id)
            if key in supported and self.references.agree(
                self.head.plan.declarations, test.kernel.op, test.type
            ):
                backend, subject = (
                    tests[key].backend,
                    tests[key].subject(self.references.maker(self.head, test), 0),
                )
                shared += [cell for cell in own if subject.accepts(cell.vector.case)]
        return self._timer(self.base, backend, shared) if backend else None

    def add_commands(self) -> None:
        heads = {timer.name: timer for timer in self._commands(self.head)}
        bases = {} if self.base.failed_build else {timer.name: timer for timer in self._commands(self.base)}
        selected = matcher(self.head.job.selection)
        for name, head in heads.items():
            if self._touches(head, "new_failure"):
                self.withheld.append((name, head.device))
                continue
            borrowed = (
                None
                if self.base.failed_build
                else replace(head, context=self.private(self.base.side.context))
            )
            self.timer_pairs.append(
                TimerPair(bases.get(name) or borrowed, head, selected, is_new=name not in bases)
            )

    def _commands(self, tested: TestedRevision) -> Iterator[CommandTimer]:
        context = self.private(tested.side.context)
        return planning.command_timers(
            tested.job, tested.job.project.config.bench, context, reachable_from(context)
        )

    def is_fixed(self, cell: str, timer_pair: TimerPair) -> bool:
        if isinstance(timer_pair.head, CommandTimer):
            return self._touches(timer_pair.head, "fixed")
        return any((c.test, c.device) == self.tests.get(cell) for c in self.changes if c.kind == "fixed")

    def _touches(self, timer: CommandTimer, kind: ChangeKind) -> bool:
        """Whether a test on the command's backend has changed so. One that names none may use any."""
        devices = (change.device for change in self.changes if change.kind == kind and change.device)
        backends = {api_of(device.partition(":")[0]) for device in devices}
        return api_of(timer.bench.backend) in backends if timer.bench.backend else bool(backends)

    def add_controls(self, context: WorkerContext, owned: ExitStack) -> None:
        """gate's own workers time one already. Every other timer gets one in a process apart."""
        by_place: dict[tuple[str, ...], TimerPair] = {}
        by_name: dict[str, TimerPair] = {}
        for timer_pair in self.timer_pairs:
            if timer_pair.base and not (isinstance(timer_pair.head, KernelTimer) and timer_pair.head.control):
                device = timer_pair.head.device
                if (place := (device.backend, device.name, device.uuid)) not in by_place:
                    timer = planning.control_for(device, self.private(context), self.effort, owned)
                    by_place[place] = by_name.setdefault(timer.name, TimerPair(timer, timer))
                timer_pair.control = by_place[place]
