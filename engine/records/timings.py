"""Benchmarks in a run file."""

from typing import Literal

from gate.engine.records.base import Outcome, Record

Verdict = Literal["slower", "faster", "same", "inconclusive", "not_comparable"]
DECIDED: frozenset[Verdict] = frozenset({"slower", "faster", "same"})
Direction = Literal["lower", "higher"]  # the way in which a value gets better
Range = tuple[float, float]
CONTROL = "control/"  # begins the name of a control that gate itself supplies
STEADY_CLOCK = 0.95  # the lower of two clocks over the higher, below which the clock has moved
CLEARED_WITHIN = 0.025  # how far beyond the margin the interval of a `same` benchmark may reach
CLEAR_LOSS = 0.05  # an undecided benchmark whose estimate is this much worse leaves no answer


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
    accepted: bool = False  # a maintainer accepted its loss for this commit
    control: bool = False
    note: str = ""
    reporter: str = ""  # an imported table's `source`: who measured it
    method: str = ""  # such as "CUDA graph"
    clock_mhz: tuple[int, int] | None = None  # its card's, as in Conditions
    sweep: str = ""  # cells of one sweep differ only in their axes
    axes: dict[str, str] = {}
    pairs: list[Pair] = []

    @property
    def loss(self) -> float:
        """The change, signed so that worse is positive."""
        return (self.change or 0.0) * (1 if self.better == "lower" else -1)

    @property
    def is_new(self) -> bool:
        """Whether only the head gave a figure."""
        return self.value is not None and self.base_value is None

    @property
    def is_clear_loss(self) -> bool:
        """Whether it is undecided, with an estimate or an interval too bad to let through."""
        if self.verdict != "inconclusive" or self.control:
            return False
        margin = self.margin or 0.0
        least = min(end if self.better == "lower" else -end for end in self.interval or (0.0,))
        return self.loss >= max(CLEAR_LOSS, margin) or least > margin + CLEARED_WITHIN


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
    accepted: bool = False

    @property
    def looks_outside(self) -> bool:
        """Whether it is outside its band, or is undecided and well beyond both the band and the base."""
        if self.verdict != "inconclusive" or self.value is None:
            return self.verdict == "outside"
        if self.min and self.value < min(self.min, self.base_value or self.min) * (1 - CLEAR_LOSS):
            return True
        return bool(self.max and self.value > max(self.max, self.base_value or self.max) * (1 + CLEAR_LOSS))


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
