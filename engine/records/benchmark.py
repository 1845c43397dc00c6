"""Benchmarks in a run file."""

import math
import re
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


def is_bundled_control(name: str) -> bool:
    """Whether gate supplies this cell, which is named for its device. A [[bench]] may be called "control"."""
    return bool(re.match(rf"{CONTROL}[\w-]+:\d+(/|$)", name))


def looks_like_a_clear_loss(estimate: float, least: float, margin: float) -> bool:
    """`estimate` and `least`, the best end of its interval, are slowdowns: 0.05 takes 5% longer."""
    return estimate >= max(CLEAR_LOSS, margin) or least > margin + CLEARED_WITHIN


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
        if self.verdict != "inconclusive" or self.change is None or is_bundled_control(self.name):
            return False
        least = min(map(self._slowdown, self.interval or (0.0,)))
        return looks_like_a_clear_loss(self._slowdown(self.change), least, self.margin or 0.0)

    def _slowdown(self, change: float) -> float:
        """A rate that halves is the same loss as a time that doubles."""
        if self.better == "lower":
            return change
        return 1 / (1 + change) - 1 if change > -1 else math.inf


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
