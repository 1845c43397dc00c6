"""Benchmarks in a run file."""

from typing import Literal

from gate.engine.records.base import Outcome, Record

Verdict = Literal["slower", "faster", "same", "inconclusive", "not_comparable"]
DECIDED: frozenset[Verdict] = frozenset({"slower", "faster", "same"})
Direction = Literal["lower", "higher"]  # the way in which a value gets better
Range = tuple[float, float]
CONTROL = "control/"  # begins the name of a control that gate itself supplies
STEADY_CLOCK = 0.95  # the lower of two clocks over the higher, below which the clock has moved


class Pair(Record):
    """The samples of two neighbouring processes. A side that lacks the cell has none."""

    stage: Literal["screen", "confirm", "void"]
    base: list[float] = []
    head: list[float] = []


class Benchmark(Record):
    """One cell. A figure that someone reported has a value, but no verdict."""

    name: str
    device: str
    unit: str = ""
    better: Direction = "lower"
    value: float | None = None  # at this run's commit
    spread: Range | None = None  # the least and the most that were reported
    verdict: Verdict | None = None
    reason: str = ""
    outcome: Outcome = "pass"  # whether measuring it worked
    base_value: float | None = None
    change: float | None = None  # value / base_value - 1, from the pairs that decided
    interval: Range | None = None  # of the change
    confidence: float | None = None  # of each end of the interval
    margin: float | None = None  # the slowdown that noise between builds may explain
    blocking: bool = False
    control: bool = False
    note: str = ""
    method: str = ""  # such as "CUDA graph"
    clock_mhz: tuple[int, int] | None = None  # its card's, as in Conditions
    sweep: str = ""  # cells of one sweep differ only in their axes
    axes: dict[str, str] = {}
    pairs: list[Pair] = []

    @property
    def loss(self) -> float:
        """The change, signed so that worse is positive."""
        return (self.change or 0.0) * (1 if self.better == "lower" else -1)


class Sweep(Record):
    name: str
    verdict: Verdict | Literal["mixed"]
    worst: str  # a cell's name


class Ratio(Record):
    """One cell over another, both at the head, against the band in which it is expected."""

    name: str
    cell: str = ""
    to: str = ""
    min: float | None = None
    max: float | None = None
    value: float | None = None
    interval: Range | None = None
    base_value: float | None = None
    verdict: Literal["inside", "outside", "already_outside", "inconclusive", "not_comparable"]
    reason: str = ""
    blocking: bool = False


class Conditions(Record):
    """The state of a card, or of the processor, while it was being timed."""

    card: str
    uuid: str = ""
    clock_mhz: tuple[int, int] | None = None  # the lowest and the highest of each process's peak
    rated_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None  # the highest
    throttling: list[str] = []
    other_processes: int | None = None  # the most that were seen at once
    other_cores: float | None = None  # the processor time that other programs took
    flags: list[str] = []
