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
LIKELY_REGRESSION = 0.05  # an undecided benchmark whose estimate is this much worse leaves no answer


def is_bundled_control(name: str) -> bool:
    """Whether gate supplies this control. Its name holds a device id, unlike a [[bench]] named "control"."""
    return bool(re.match(rf"{CONTROL}[\w-]+:\d+(/|$)", name))


def is_likely_regression(estimate: float, least: float, margin: float) -> bool:
    """`least` is the best end of the estimate's interval. All are slowdowns: 0.05 takes 5% longer."""
    return estimate >= max(LIKELY_REGRESSION, margin) or least > margin + CLEARED_WITHIN


class Pair(Record):
    """The samples of one base process and one head process that ran back to back."""

    stage: Literal["screen", "confirm", "void"]  # the first pass, a later pair, or a discarded one
    base: list[float] = []  # empty if the base lacks the benchmark
    head: list[float] = []  # empty if the head lacks it


class Benchmark(Record):
    """One thing that was timed on one device. An imported benchmark has a value, but no verdict."""

    name: str
    device: str  # the `id` of one of the run's `devices`
    unit: str = ""  # such as `s` or `tok/s`
    better: Direction = "lower"  # whether a lower or a higher value is better
    value: float | None = None  # at this run's commit
    spread: Range | None = None  # the lowest and the highest value that were reported
    verdict: Verdict | None = None  # the head against the base; `slower` is a regression
    reason: str = ""  # why it has no verdict or no value
    outcome: Outcome = "pass"  # whether measuring it worked
    base_value: float | None = None  # the baseline
    change: float | None = None  # `value / base_value - 1`, from the pairs that decided the verdict
    interval: Range | None = None  # the confidence interval of `change`
    confidence: float | None = None  # the confidence level of each end of `interval`
    margin: float | None = None  # the slowdown that noise between builds may explain: 0.005 is 0.5%
    blocking: bool = False  # it fails the comparison
    accepted: bool = False  # a maintainer accepted its slowdown for this commit
    control: bool = False  # the change cannot affect it, so it shows whether the machine was steady
    identical: bool = False  # it is `same` without being timed, since both sides run the same bytes
    note: str = ""  # a remark for people
    reporter: str = ""  # who measured it: the `source` column of an imported table
    method: str = ""  # how it was timed, such as `CUDA graph`
    peak: Literal["bandwidth", "arithmetic"] | None = None  # the card's measured limit that it is nearer to
    peak_share: float | None = None  # how much of that it reaches: 0.8 is 80%
    clock_mhz: tuple[int, int] | None = None  # its card's lowest and highest clock
    sweep: str = ""  # the benchmarks of one sweep differ only in their `axes`
    axes: dict[str, str] = {}  # its position in the sweep, such as the type and the batch size
    pairs: list[Pair] = []  # every sample

    @property
    def loss(self) -> float:
        """The change, signed so that worse is positive."""
        return (self.change or 0.0) * (1 if self.better == "lower" else -1)

    @property
    def slowdown(self) -> float:
        """How much longer the same work takes: 0.05 is 5%."""
        return self._slowdown(self.change or 0.0)

    @property
    def is_new(self) -> bool:
        """Whether only the head has a value."""
        return self.value is not None and self.base_value is None

    @property
    def is_likely_regression(self) -> bool:
        """Whether it is undecided, with an estimate or an interval too bad to let through."""
        if self.verdict != "inconclusive" or self.change is None or is_bundled_control(self.name):
            return False
        least = min(map(self._slowdown, self.interval or (0.0,)))
        return is_likely_regression(self._slowdown(self.change), least, self.margin or 0.0)

    def _slowdown(self, change: float) -> float:
        """A rate that halves is the same loss as a time that doubles."""
        if self.better == "lower":
            return change
        return 1 / (1 + change) - 1 if change > -1 else math.inf


class Sweep(Record):
    """The overall verdict of the benchmarks in one sweep."""

    name: str
    verdict: Verdict | Literal["mixed"]  # `mixed` if some are faster and some slower
    worst: str  # the name of the benchmark that did worst


class Ratio(Record):
    """One benchmark divided by another, both at the head, against the range of its `[[ratio]]`."""

    name: str
    cell: str = ""  # the name of the benchmark that is the numerator
    to: str = ""  # the name of the benchmark that is the denominator
    min: float | None = None  # the lower end of the expected range
    max: float | None = None  # the upper end of the expected range
    value: float | None = None  # at the head
    interval: Range | None = None  # the confidence interval of `value`
    base_value: float | None = None  # the same ratio at the base
    verdict: Literal["inside", "outside", "already_outside", "inconclusive", "not_comparable"]
    """Where it lies against the range. With `already_outside`, the base is outside on that side too."""
    reason: str = ""  # why it has no verdict or no value
    blocking: bool = False  # it fails the comparison
    accepted: bool = False  # a maintainer accepted it for this commit

    @property
    def looks_outside(self) -> bool:
        """Whether it is outside its range, or is undecided and well beyond both the range and the base."""
        if self.verdict != "inconclusive" or self.value is None:
            return self.verdict == "outside"
        if self.min and self.value < min(self.min, self.base_value or self.min) * (1 - LIKELY_REGRESSION):
            return True
        return bool(
            self.max and self.value > max(self.max, self.base_value or self.max) * (1 + LIKELY_REGRESSION)
        )


class Conditions(Record):
    """The state of a card, or of the CPU, while it was being timed. It changes no verdict."""

    card: str
    uuid: str = ""
    clock_mhz: tuple[int, int] | None = None  # the lowest and the highest of the processes' peak clocks
    rated_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None  # the highest that was seen
    throttling: list[str] = []  # the reasons that the driver gave for slowing the card
    other_processes: int | None = None  # the most other programs that used the card at once
    other_cores: float | None = None  # the CPU time that other programs took, in cores
    flags: list[str] = []  # what may have disturbed the timings, in words
