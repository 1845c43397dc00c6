"""Running the processes of each pair: which start together, who measures when, and what that costs."""

import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

from gate.engine.benchmark.verdicts import PairedTiming, Round, Stage
from gate.engine.errors import InfrastructureError
from gate.engine.hardware.devices import Device
from gate.engine.records.benchmark import is_bundled_control
from gate.engine.text import counted
from gate.runners.benchmark import kernels
from gate.runners.benchmark.comparability import ComparabilityCheck
from gate.runners.benchmark.kernels import KernelTimer
from gate.runners.benchmark.measurements import SIDES, BenchmarkLog, Measurement, Side, Timer, TimerPair
from gate.runners.benchmark.telemetry import Monitor
from gate.runners.job import Observer
from gate.runners.system import hardware, locks
from gate.runners.worker.backend import WorkerBackend

Turn = tuple[Side, int]  # a side of one of a group's pairs


@dataclass
class ProcessStopwatch:
    """The Stopwatch that runs real processes. Its caller holds the locks."""

    pairs: Sequence[TimerPair]
    check: ComparabilityCheck
    monitor: Monitor
    observer: Observer
    starts_together: bool = True
    _count: int = 0

    @property
    def all_pairs(self) -> list[TimerPair]:
        """The pairs, and then their controls."""
        controls = {id(pair.control): pair.control for pair in self.pairs if pair.control}
        return [*self.pairs, *controls.values()]

    @property
    def logs(self) -> dict[str, BenchmarkLog]:
        return {name: log for pair in self.all_pairs for name, log in pair.logs.items()}

    def pair(self, names: Collection[str] | None, *, head_first: bool, stage: Stage) -> Round:
        self._count += 1
        step = "first pass" if names is None else f"re-measuring {counted(len(names), 'benchmark')}"
        self.observer.note(f"timing: pair {self._count}, {step}", transient=True)
        timings: dict[str, PairedTiming] = {}
        for group in self._groups(names):
            timings |= self._time_group(group, names, SIDES[::-1] if head_first else SIDES, stage)
        return timings

    def _time_group(
        self, group: list[TimerPair], names: Collection[str] | None, order: Sequence[Side], stage: Stage
    ) -> Round:
        turns = product(order, enumerate(group))
        timers = {
            (side, at): timer for side, (at, pair) in turns if (timer := pair.active_timers().get(side))
        }
        self.monitor.look_for_others(_cards_of(list(timers.values())))
        measurements: list[dict[Side, Measurement]] = [{} for _ in group]
        began = time.monotonic()
        with self._started(timers) as started:
            spent_s = [(time.monotonic() - began) / len(group)] * len(group)
            for (side, index), timer in (timers | started).items():
                if side not in measurements[index]:
                    began, pair = time.monotonic(), group[index]
                    measurements[index] |= self._in_turns(pair, names, order) or {
                        side: self._measure(timer, pair.to_measure(names, side), pair)
                    }
                    if (ended := started.get((side, index))) and ended.resident:
                        ended.resident.finish()
                    spent_s[index] += time.monotonic() - began
        timings: dict[str, PairedTiming] = {}
        for pair, by_side, seconds in zip(group, measurements, spent_s, strict=True):
            timings |= self._record(pair, by_side, seconds, stage)
        return timings

    @contextmanager
    def _started(self, timers: dict[Turn, Timer]) -> Iterator[dict[Turn, KernelTimer]]:
        """Open the card in all of their processes at once, since that takes longer than most timing does.

        Each is then idle until its turn. If the card refuses one, they start one by one from then on.
        """
        on_card = {
            turn: timer
            for turn, timer in timers.items()
            if isinstance(timer, KernelTimer) and timer.device.kind == "gpu" and self.starts_together
        }
        backends = {turn: timer.backend() for turn, timer in on_card.items()}
        try:
            try:
                with ThreadPoolExecutor() as pool:
                    list(pool.map(WorkerBackend.start, backends.values()))
            except InfrastructureError:
                self.starts_together, on_card = False, {}
                for backend in backends.values():
                    backend.finish()
            after_a_control = {(side, at + 1) for side, at in on_card}  # a control is first in its group
            yield {
                turn: replace(timer, resident=backends[turn], is_card_warm=turn in after_a_control)
                for turn, timer in on_card.items()
            }
        finally:
            for backend in backends.values():
                backend.finish()

    def cost_s(self, names: Collection[str]) -> float:
        pairs = [pair for group in self._groups(names) for pair in group]
        timed_s = sum(pair.logs[name].latest.cost_s for pair in pairs for name in pair.logs.keys() & names)
        return len(SIDES) * timed_s + sum(pair.overhead_s for pair in pairs)

    def now_s(self) -> float:
        return time.monotonic()

    def discard(self) -> None:
        """Mark everything measured so far as not counting."""
        for log in self.logs.values():
            log.pairs[:] = [pair.model_copy(update={"stage": "void"}) for pair in log.pairs]

    def _groups(self, names: Collection[str] | None) -> Iterator[list[TimerPair]]:
        """Each pair that has a benchmark to time. A control runs with the first pair that uses it."""
        used: set[int] = set()
        for pair in self.pairs:
            wanted = names is None or not all(map(is_bundled_control, pair.logs.keys() & names))
            if wanted and pair.active_timers():
                yield [pair.control, pair] if pair.control and id(pair.control) not in used else [pair]
                used.add(id(pair.control))

    def _in_turns(
        self, pair: TimerPair, names: Collection[str] | None, order: Sequence[Side]
    ) -> dict[Side, Measurement]:
        """Empty unless both sides are kernels that run on the CPU."""
        active = pair.active_timers()
        timers = [
            (timer, pair.to_measure(names, side))
            for side in order
            if isinstance(timer := active.get(side), KernelTimer)
            and timer.device.kind != "gpu"
            and not timer.resident
        ]
        if len(timers) < len(order):
            return {}
        with self.monitor.watching([]):
            return dict(zip(order, kernels.measure_in_turns(timers, pair.without_graphs), strict=True))

    def _measure(self, timer: Timer, names: Collection[str] | None, pair: TimerPair) -> Measurement:
        with self.monitor.watching(_cards_of([timer])):
            measurement = timer.measure(names, without_graphs=pair.without_graphs)
        if measurement.printed and measurement.benchmarks:
            self.monitor.add_printed(next(iter(measurement.benchmarks.values())).device, measurement.printed)
        return measurement

    def _record(
        self, pair: TimerPair, by_side: dict[Side, Measurement], spent_s: float, stage: Stage
    ) -> Round:
        timed_s = sum(
            samples.cost_s for process in by_side.values() for samples in process.benchmarks.values()
        )
        pair.overhead_s = spent_s - timed_s
        if len(by_side) == len(SIDES) and not any(process.error for process in by_side.values()):
            pair.mismatch = self.check.mismatch(by_side["base"].environment, by_side["head"].environment)
        timings = pair.record(by_side, stage)
        return {} if pair.mismatch else timings


def _cards_of(timers: Sequence[Timer]) -> list[Device]:
    return [card for card in hardware.installed() if any(locks.key_of(card) in t.locks for t in timers)]
