"""Running pairs of processes on real devices."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from gate.engine.devices import Device
from gate.engine.records.timings import is_bundled_control
from gate.engine.timing.estimates import PairedTiming
from gate.engine.timing.verdicts import Stage
from gate.runners import hardware, locks
from gate.runners.timing.conditions import Monitor
from gate.runners.timing.couples import SIDES, BenchmarkLog, SideName, TimerPair
from gate.runners.timing.shots import Measurement, Timer
from gate.runners.timing.surroundings import BuildEnvironment


@dataclass
class RealStopwatch:
    timer_pairs: Sequence[TimerPair]
    unlike: Callable[[BuildEnvironment, BuildEnvironment], str]
    monitor: Monitor
    announce: Callable[[Stage, int], None]  # with the number of cells, or zero before they are known

    @property
    def every_timer_pair(self) -> list[TimerPair]:
        controls = {
            id(timer_pair.control): timer_pair.control
            for timer_pair in self.timer_pairs
            if timer_pair.control
        }
        return [*self.timer_pairs, *controls.values()]

    @property
    def cells(self) -> dict[str, BenchmarkLog]:
        return {name: cell for timer_pair in self.every_timer_pair for name, cell in timer_pair.cells.items()}

    def log_of(self, cell: str) -> BenchmarkLog:
        return next(
            timer_pair.cells[cell] for timer_pair in self.every_timer_pair if cell in timer_pair.cells
        )

    def pair(
        self, cells: Collection[str] | None, *, head_first: bool, stage: Stage
    ) -> dict[str, PairedTiming]:
        self.announce(stage, len(self.cells if cells is None else cells))
        timed: dict[str, PairedTiming] = {}
        for group in self._groups(cells):
            shots: list[dict[SideName, Measurement]] = [{} for _ in group]
            timers, spent_s = [timer_pair.sides() for timer_pair in group], [0.0] * len(group)
            for side, (index, timer_pair) in product(SIDES[:: -1 if head_first else 1], enumerate(group)):
                if timer := timers[index].get(side):
                    began = time.monotonic()
                    shots[index][side] = self._shoot(
                        timer, timer_pair.wanted(cells, side), timer_pair.without_graphs
                    )
                    spent_s[index] += time.monotonic() - began
            for timer_pair, own, seconds in zip(group, shots, spent_s, strict=True):
                timed |= self._enter(timer_pair, own, seconds, stage)
        return timed

    def _shoot(
        self, timer: Timer, cells: Collection[str] | None, without_graphs: Collection[str]
    ) -> Measurement:
        with self.monitor.watching(_cards_of(timer)):
            measurement = timer.measure(cells, without_graphs=without_graphs)
        if measurement.printed and measurement.cells:
            self.monitor.take(next(iter(measurement.cells.values())).device, measurement.printed)
        return measurement

    def _groups(self, cells: Collection[str] | None) -> Iterator[list[TimerPair]]:
        """Each couple with a cell to time. A control goes with the first couple that it serves."""
        served: set[int] = set()
        for timer_pair in self.timer_pairs:
            names = timer_pair.cells.keys() & (cells or ())
            if timer_pair.sides() and (cells is None or not all(map(is_bundled_control, names))):
                yield (
                    [timer_pair.control, timer_pair]
                    if timer_pair.control and id(timer_pair.control) not in served
                    else [timer_pair]
                )
                served.add(id(timer_pair.control))

    def _enter(
        self, timer_pair: TimerPair, shots: dict[SideName, Measurement], spent_s: float, stage: Stage
    ) -> dict[str, PairedTiming]:
        timer_pair.overhead_s = spent_s - sum(
            cell.cost_s for measurement in shots.values() for cell in measurement.cells.values()
        )
        if len(shots) == len(SIDES) and not any(measurement.trouble for measurement in shots.values()):
            timer_pair.unlike = self.unlike(shots["base"].surroundings, shots["head"].surroundings)
        timed = timer_pair.enter(shots, stage)
        return {} if timer_pair.unlike else timed

    def cost_s(self, cells: Collection[str]) -> float:
        return sum(
            timer_pair.overhead_s
            + sum(
                len(SIDES) * timer_pair.cells[name].latest.cost_s for name in timer_pair.cells.keys() & cells
            )
            for group in self._groups(cells)
            for timer_pair in group
        )

    def now_s(self) -> float:
        return time.monotonic()

    def void(self) -> None:
        """Mark what has been measured so far as not counting."""
        for cell in self.cells.values():
            cell.pairs[:] = [pair.model_copy(update={"stage": "void"}) for pair in cell.pairs]


def _cards_of(timer: Timer) -> list[Device]:
    return [card for card in hardware.installed() if locks.key_of(card) in timer.locks]
