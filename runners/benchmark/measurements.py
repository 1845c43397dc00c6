"""What one process gives, whichever way it is timed.

One timer on both sides, and all that its processes have given so far.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, Protocol

from gate.engine.benchmark.statistics import PairedTiming
from gate.engine.benchmark.verdicts import Stage
from gate.engine.hardware.devices import Device
from gate.engine.records import Outcome
from gate.engine.records.benchmark import Direction, Pair
from gate.runners.benchmark.telemetry import CardTelemetry

SideName = Literal["base", "head"]
SIDES: tuple[SideName, ...] = ("base", "head")
TRIES = 2  # what has never given a figure is given up after so many


@dataclass(frozen=True)
class MeasurementError:
    outcome: Outcome
    reason: str


@dataclass(frozen=True, kw_only=True)
class Samples:
    """One cell in one process."""

    device: Device
    samples: tuple[float, ...] = ()  # empty only with trouble
    trouble: MeasurementError | None = None
    unit: str = "s"
    better: Direction = "lower"
    method: str = ""
    sweep: str = ""
    axes: dict[str, str] = field(default_factory=dict)
    cost_s: float = 0.0  # what leaving it out would have saved


@dataclass(frozen=True)
class Measurement:
    cells: dict[str, Samples]
    surroundings: dict[str, str] = field(default_factory=dict)  # what must be alike on both sides
    trouble: MeasurementError | None = None  # of the whole process, which then gives no figure
    printed: CardTelemetry | None = None  # what it said of its card


class Timer(Protocol):
    """Times some of one side's cells. The caller holds the locks."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> Device:
        """As far as it is known before anything has run."""

    @property
    def locks(self) -> list[str]: ...

    def measure(self, cells: Collection[str] | None, *, without_graphs: Collection[str] = ()) -> Measurement:
        """Time these cells, or all, in a fresh process. A command gives all of its cells in any case."""


@dataclass
class SideStats:
    """One cell on one side."""

    figures: int = 0
    troubles: list[MeasurementError] = field(default_factory=list)

    @property
    def is_dead(self) -> bool:
        return not self.figures and len(self.troubles) >= TRIES


@dataclass
class BenchmarkLog:
    """One cell."""

    latest: Samples
    accounts: dict[SideName, SideStats] = field(default_factory=lambda: {side: SideStats() for side in SIDES})
    pairs: list[Pair] = field(default_factory=list)
    unlike: str = ""  # why its two sides cannot be compared


@dataclass
class TimerPair:
    base: Timer | None  # a side may lack it
    head: Timer
    selected: Callable[[str], bool] = lambda cell: True
    is_new: bool = False  # the base runs the head's command, having none of this name
    control: "TimerPair | None" = None  # its processes run in between
    cells: dict[str, BenchmarkLog] = field(default_factory=dict)
    processes: dict[SideName, SideStats] = field(
        default_factory=lambda: {side: SideStats() for side in SIDES}
    )
    without_graphs: set[str] = field(default_factory=set)
    overhead_s: float = 0.0  # of a pair, beyond the cells that can be left out
    unlike: str = ""

    def sides(self) -> dict[SideName, Timer]:
        """Those that are still worth running."""
        nothing_selected = self.processes["head"].figures and not self.cells
        if self.unlike or self.processes["head"].is_dead or nothing_selected:
            return {}
        alive = self.base and not self.processes["base"].is_dead
        return {"base": self.base, "head": self.head} if alive and self.base else {"head": self.head}

    def wanted(self, cells: Collection[str] | None, side: SideName) -> Collection[str] | None:
        if not self.cells:
            return None
        dead = {name for name, cell in self.cells.items() if cell.accounts[side].is_dead}
        return (self.cells.keys() if cells is None else self.cells.keys() & cells) - dead

    def enter(self, shots: dict[SideName, Measurement], stage: Stage) -> dict[str, PairedTiming]:
        """Keep a pair of processes, and return what can be compared in it."""
        for side, measurement in shots.items():
            self.processes[side].figures += not measurement.trouble
            self.processes[side].troubles += filter(None, [measurement.trouble])
        names = dict.fromkeys(
            name for measurement in shots.values() for name in measurement.cells if self.selected(name)
        )
        both = {
            n: {side: shots[side].cells[n] for side in SIDES if side in shots and n in shots[side].cells}
            for n in names
        }
        return {name: timed for name in names if (timed := self._enter_cell(name, both[name], stage))}

    def _enter_cell(self, name: str, sampled: dict[SideName, Samples], stage: Stage) -> PairedTiming | None:
        cell = self.cells.setdefault(name, BenchmarkLog(next(iter(sampled.values()))))
        good = {side: one for side, one in sampled.items() if one.samples}
        for side, one in sampled.items():
            cell.accounts[side].figures += side in good
            cell.accounts[side].troubles += filter(None, [one.trouble])
        if not good:
            return None
        cell.latest = good.get("head") or good["base"]
        if len(units := Counter(f"{one.unit} ({one.better} is better)" for one in good.values())) > 1:
            cell.unlike = f"unlike units: {' on the base, '.join(units)} on the head"
        methods = {one.method for one in good.values()}
        # It may be that only one side can be captured in a CUDA graph, so both try again without one.
        if len(methods) > 1 and name not in self.without_graphs:
            self.without_graphs.add(name)
            return None
        if len(methods) > 1:
            cell.unlike = (
                f"unlike timing methods: {good['base'].method} on the base, {good['head'].method} on the head"
            )
        cell.pairs.append(Pair(stage=stage, **{side: list(one.samples) for side, one in good.items()}))
        base, head = (median(good[side].samples) if side in good else None for side in SIDES)
        return PairedTiming(None if cell.unlike else base, head, cell.latest.better)
