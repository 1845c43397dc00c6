"""Paired timings, and confidence intervals for their mean. Everything here is in log ratios."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from gate.engine.records.benchmark import Direction, Range


@dataclass(frozen=True)
class PairedTiming:
    """One benchmark in two consecutive processes: the median of each side that has it."""

    base: float | None
    head: float | None
    better: Direction = "lower"

    @property
    def loss(self) -> float | None:
        """The log ratio of the two sides, positive if the head is worse."""
        if not (self.base and self.head):
            return None
        return math.log(self.head / self.base) * (1 if self.better == "lower" else -1)


Round = Mapping[str, PairedTiming]  # one pair of processes, by benchmark


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error of the mean
    count: int

    def half_width(self, alpha: float) -> float:
        """Half of the Student's t interval that the true mean exceeds with chance `alpha` on each side."""
        return _t_quantile(self.count - 1, alpha) * self.error

    def interval(self, alpha: float) -> Range:
        return self.mean - self.half_width(alpha), self.mean + self.half_width(alpha)


def estimate(values: Iterable[float | None]) -> Estimate | None:
    """The mean of the values. None for fewer than two, which say nothing about their noise."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    mean = math.fsum(known) / len(known)
    variance = math.fsum((value - mean) ** 2 for value in known) / (len(known) - 1)
    return Estimate(mean, math.sqrt(variance / len(known)), len(known))


def loss_of(name: str, rounds: Sequence[Round]) -> Estimate | None:
    return estimate(pair[name].loss for pair in rounds if name in pair)


@lru_cache(maxsize=4096)
def _t_quantile(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, alpha))
