"""Running pairs of processes on real devices."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from gate.engine.devices import Device
from gate.engine.records.timings import is_bundled_control
from gate.engine.timing.estimates import Timed
from gate.engine.timing.verdicts import Stage
from gate.runners import hardware, locks
from gate.runners.timing.conditions import Monitor
from gate.runners.timing.couples import SIDES, CellLog, Couple, SideName
from gate.runners.timing.shots import Shot, Timer
from gate.runners.timing.surroundings import Facts


@dataclass
class RealStopwatch:
    couples: Sequence[Couple]
    unlike: Callable[[Facts, Facts], str]
    monitor: Monitor
    announce: Callable[[Stage, int], None]  # with the number of cells, or zero before they are known

    @property
    def every_couple(self) -> list[Couple]:
        controls = {id(couple.control): couple.control for couple in self.couples if couple.control}
        return [*self.couples, *controls.values()]

    @property
    def cells(self) -> dict[str, CellLog]:
        return {name: cell for couple in self.every_couple for name, cell in couple.cells.items()}

    def log_of(self, cell: str) -> CellLog:
        return next(couple.cells[cell] for couple in self.every_couple if cell in couple.cells)

    def pair(self, cells: Collection[str] | None, *, head_first: bool, stage: Stage) -> dict[str, Timed]:
        self.announce(stage, len(self.cells if cells is None else cells))
        timed: dict[str, Timed] = {}
        for group in self._groups(cells):
            shots: list[dict[SideName, Shot]] = [{} for _ in group]
            timers, spent_s = [couple.sides() for couple in group], [0.0] * len(group)
            for side, (index, couple) in product(SIDES[:: -1 if head_first else 1], enumerate(group)):
                if timer := timers[index].get(side):
                    began = time.monotonic()
                    shots[index][side] = self._shoot(timer, couple.wanted(cells, side), couple.without_graphs)
                    spent_s[index] += time.monotonic() - began
            for couple, own, seconds in zip(group, shots, spent_s, strict=True):
                timed |= self._enter(couple, own, seconds, stage)
        return timed

    def _shoot(self, timer: Timer, cells: Collection[str] | None, without_graphs: Collection[str]) -> Shot:
        with self.monitor.watching(_cards_of(timer)):
            shot = timer.shoot(cells, without_graphs=without_graphs)
        if shot.printed and shot.cells:
            self.monitor.take(next(iter(shot.cells.values())).device, shot.printed)
        return shot

    def _groups(self, cells: Collection[str] | None) -> Iterator[list[Couple]]:
        """Each couple with a cell to time. A control goes with the first couple that it serves."""
        served: set[int] = set()
        for couple in self.couples:
            names = couple.cells.keys() & (cells or ())
            if couple.sides() and (cells is None or not all(map(is_bundled_control, names))):
                yield (
                    [couple.control, couple]
                    if couple.control and id(couple.control) not in served
                    else [couple]
                )
                served.add(id(couple.control))

    def _enter(
        self, couple: Couple, shots: dict[SideName, Shot], spent_s: float, stage: Stage
    ) -> dict[str, Timed]:
        couple.overhead_s = spent_s - sum(
            cell.cost_s for shot in shots.values() for cell in shot.cells.values()
        )
        if len(shots) == len(SIDES) and not any(shot.trouble for shot in shots.values()):
            couple.unlike = self.unlike(shots["base"].surroundings, shots["head"].surroundings)
        timed = couple.enter(shots, stage)
        return {} if couple.unlike else timed

    def cost_s(self, cells: Collection[str]) -> float:
        return sum(
            couple.overhead_s
            + sum(len(SIDES) * couple.cells[name].latest.cost_s for name in couple.cells.keys() & cells)
            for group in self._groups(cells)
            for couple in group
        )

    def now_s(self) -> float:
        return time.monotonic()

    def void(self) -> None:
        """Mark what has been measured so far as not counting."""
        for cell in self.cells.values():
            cell.pairs[:] = [pair.model_copy(update={"stage": "void"}) for pair in cell.pairs]


def _cards_of(timer: Timer) -> list[Device]:
    return [card for card in hardware.installed() if locks.key_of(card) in timer.locks]
