"""What a timer measures in one process, and the log of a base and a head timer's measurements."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, Protocol

from gate.engine.benchmark.verdicts import PairedTiming, Stage
from gate.engine.hardware.devices import Device
from gate.engine.records import Outcome
from gate.engine.records.benchmark import Direction, Pair
from gate.runners.benchmark.telemetry import CardTelemetry

Side = Literal["base", "head"]
SIDES: tuple[Side, ...] = ("base", "head")
MAX_TRIES = 2  # for a process or a benchmark that has never given a value


@dataclass(frozen=True)
class MeasurementError:
    outcome: Outcome
    reason: str


@dataclass(frozen=True, kw_only=True)
class Samples:
    """One benchmark in one process."""

    device: Device
    samples: tuple[float, ...] = ()  # empty only if there was an error
    error: MeasurementError | None = None
    unit: str = "s"
    better: Direction = "lower"
    method: str = ""
    sweep: str = ""
    axes: dict[str, str] = field(default_factory=dict)
    cost_s: float = 0.0  # the time that leaving it out would have saved


@dataclass(frozen=True)
class Measurement:
    """All the benchmarks of one process."""

    benchmarks: dict[str, Samples]
    environment: dict[str, str] = field(default_factory=dict)  # card, driver and build: must match the base's
    error: MeasurementError | None = None  # of the whole process, which then gives no value
    printed: CardTelemetry | None = None  # what the process printed about its card


class Timer(Protocol):
    """Times some of one revision's benchmarks. The caller holds the locks."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> Device:
        """The device, as far as it is known before anything has run."""

    @property
    def locks(self) -> list[str]: ...

    def measure(self, names: Collection[str] | None, /, *, without_graphs: Collection[str]) -> Measurement:
        """Time these benchmarks, or all, in a fresh process. A command always gives all of its own."""


@dataclass
class SideStats:
    """How often one side gave a value, and its errors when it did not."""

    values: int = 0
    errors: list[MeasurementError] = field(default_factory=list)

    @property
    def gave_up(self) -> bool:
        return not self.values and len(self.errors) >= MAX_TRIES


def _stats_by_side() -> dict[Side, SideStats]:
    return {side: SideStats() for side in SIDES}


@dataclass
class BenchmarkLog:
    """Everything measured so far for one benchmark."""

    latest: Samples
    stats: dict[Side, SideStats] = field(default_factory=_stats_by_side)
    pairs: list[Pair] = field(default_factory=list)
    mismatch: str = ""  # why base and head cannot be compared


@dataclass
class TimerPair:
    """The same timer on the base and on the head, with everything that they have measured."""

    base: Timer | None
    head: Timer
    selected: Callable[[str], bool] = lambda name: True
    is_new: bool = False  # the base has no command of this name, so it runs the head's
    control: "TimerPair | None" = None  # its processes run in between
    logs: dict[str, BenchmarkLog] = field(default_factory=dict)
    processes: dict[Side, SideStats] = field(default_factory=_stats_by_side)
    without_graphs: set[str] = field(default_factory=set)
    overhead_s: float = 0.0  # of a pair of processes, beyond the benchmarks that can be left out
    mismatch: str = ""

    def active_timers(self) -> dict[Side, Timer]:
        """The timers that are still worth running."""
        nothing_selected = self.processes["head"].values and not self.logs
        if self.mismatch or self.processes["head"].gave_up or nothing_selected:
            return {}
        if self.base and not self.processes["base"].gave_up:
            return {"base": self.base, "head": self.head}
        return {"head": self.head}

    def to_measure(self, names: Collection[str] | None, side: Side) -> Collection[str] | None:
        """Those of `names` that this side may still give a value for. None stands for all."""
        if not self.logs:
            return None
        alive = {name for name, log in self.logs.items() if not log.stats[side].gave_up}
        return alive if names is None else alive.intersection(names)

    def record(self, measurements: dict[Side, Measurement], stage: Stage) -> dict[str, PairedTiming]:
        """Log a pair of processes, and return the timings that can be compared."""
        by_name: dict[str, dict[Side, Samples]] = {}
        for side, measurement in measurements.items():
            if measurement.error:
                self.processes[side].errors.append(measurement.error)
            else:
                self.processes[side].values += 1
            for name in filter(self.selected, measurement.benchmarks):
                by_name.setdefault(name, {})[side] = measurement.benchmarks[name]
        timings = {name: self._record_one(name, by_side, stage) for name, by_side in by_name.items()}
        return {name: timing for name, timing in timings.items() if timing}

    def _record_one(self, name: str, by_side: dict[Side, Samples], stage: Stage) -> PairedTiming | None:
        log = self.logs.setdefault(name, BenchmarkLog(by_side.get("base") or by_side["head"]))
        valid = {}
        for side, samples in by_side.items():
            if samples.samples:
                valid[side] = samples
                log.stats[side].values += 1
            if samples.error:
                log.stats[side].errors.append(samples.error)
        if not valid:
            return None
        base, head = valid.get("base"), valid.get("head")
        log.latest = head or valid["base"]
        if base and head and (base.unit, base.better) != (head.unit, head.better):
            units = (f"{side.unit} ({side.better} is better)" for side in (base, head))
            log.mismatch = describe_mismatch("units", *units)
        if base and head and base.method != head.method:
            # Perhaps only one side can be captured in a CUDA graph, so both try again without one.
            if name not in self.without_graphs:
                self.without_graphs.add(name)
                return PairedTiming(None, None)
            log.mismatch = describe_mismatch("timing methods", base.method, head.method)
        log.pairs.append(Pair(stage=stage, **{side: list(valid[side].samples) for side in valid}))
        baseline = median(base.samples) if base and not log.mismatch else None
        return PairedTiming(baseline, median(head.samples) if head else None, log.latest.better)


def describe_mismatch(what: str, base: str, head: str) -> str:
    return f"mismatch in {what}: {base} on the base, {head} on the head"
