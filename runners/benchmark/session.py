"""Whether two sides were built and run alike. Flags that the change itself sets are part of it.

Running pairs of processes on real devices.
"""

import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

from gate.engine.benchmark.statistics import PairedTiming
from gate.engine.benchmark.verdicts import Stage
from gate.engine.hardware.devices import Device
from gate.engine.records.benchmark import is_bundled_control
from gate.runners.benchmark.measurements import SIDES, BenchmarkLog, Measurement, SideName, Timer, TimerPair
from gate.runners.benchmark.telemetry import Monitor
from gate.runners.system import hardware, locks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git

_MAY_BE_THE_CHANGE = ("build flags", "toolchain")
_CACHES = ("CMakeCache.txt", "*/CMakeCache.txt", "*/*/CMakeCache.txt")
_ENTRY = re.compile(r"^(\w+):(\w+)=(.*)", re.M)
_FLAGS = re.compile(r"CMAKE_(BUILD_TYPE|\w+_ARCHITECTURES|(C|CXX|CUDA|HIP)_FLAGS(_\w+)?)|(AMD)?GPU_TARGETS")
_COMPILERS = re.compile(r"CMAKE_(C|CXX|CUDA|HIP)_COMPILER")

BuildEnvironment = Mapping[str, str]


def of_build(context: WorkerContext) -> dict[str, str]:
    """What CMake recorded in a checkout: its compilers, its flags and its switches."""
    facts = {}
    for path in (path for pattern in _CACHES for path in sorted(context.root.glob(pattern))):
        with suppress(OSError):
            for key, type, value in _ENTRY.findall(path.read_text("utf-8", "replace")):
                if _COMPILERS.fullmatch(key):
                    facts[f"toolchain ({key})"] = Path(value).resolve().name
                elif _FLAGS.fullmatch(key) or (type == "BOOL" and not key.startswith("CMAKE_")):
                    facts[f"build flags ({key})"] = context.clean(value)
    return facts


@dataclass(frozen=True)
class ComparabilityCheck:
    repository: Path
    base: str
    head: str

    def unlike(self, base: BuildEnvironment, head: BuildEnvironment) -> str:
        """The first difference that the change does not explain, in words; else nothing."""
        for field in (field for field in base if head.get(field, base[field]) != base[field]):
            before, after = base[field], head[field]
            unseen = field == "card UUID" and not (before and after)  # a short process can be missed
            if not unseen and not (field.startswith(_MAY_BE_THE_CHANGE) and self._sets(field, before, after)):
                return f"unlike {field}: {before or 'none'!r} on the base, {after or 'none'!r} on the head"
        return ""

    def _sets(self, field: str, before: str, after: str) -> bool:
        """Whether the changed lines name the setting, or each flag that is new."""
        old, new = (set(re.split(r"[\s;,]+", flags)) - {""} for flags in (before, after))
        flags = new - old or old - new
        return any(map(self._names, re.findall(r"\((\w+)\)", field))) or all(
            any(map(self._names, _telling_parts(flag))) for flag in flags
        )

    def _names(self, word: str) -> bool:
        pattern = rf"(?:(?<![A-Za-z0-9])|(?<=-D)){re.escape(word)}(?![A-Za-z0-9])"
        return re.search(pattern, self._changed_lines, re.I) is not None

    @cached_property
    def _changed_lines(self) -> str:
        diff = git(
            self.repository, "diff", "--no-ext-diff", "--no-color", "--unified=0", self.base, self.head
        )
        return "\n".join(line[1:] for line in (diff or "").split("\n") if re.match(r"[+-](?![+-]{2} )", line))


def _telling_parts(flag: str) -> list[str]:
    """A value such as ON or 1 stands in almost any diff."""
    parts = flag.removeprefix("-D").split("=")
    return [part for part in parts if len(part) > 2 and part.upper() not in ("OFF", "TRUE", "FALSE")]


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
