"""Paired timings, and what can be said of their mean. Everything here is in log ratios."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from gate.engine.records.benchmark import Direction, Range


@dataclass(frozen=True)
class PairedTiming:
    """One cell in two neighbouring processes: the median of each side that has it."""

    base: float | None
    head: float | None
    better: Direction = "lower"

    @property
    def loss(self) -> float | None:
        """Positive where the head is worse."""
        if not (self.base and self.head):
            return None
        return math.log(self.head / self.base) * (1 if self.better == "lower" else -1)


Round = Mapping[str, PairedTiming]  # one pair of processes, by cell


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error of the mean
    count: int

    def reach(self, alpha: float) -> float:
        """How far Student's t lets the truth lie from the mean, with chance `alpha` on each side."""
        return _t_quantile(self.count - 1, alpha) * self.error

    def interval(self, alpha: float) -> Range:
        return self.mean - self.reach(alpha), self.mean + self.reach(alpha)


def estimate(values: Iterable[float | None]) -> Estimate | None:
    """None for fewer than two values, which say nothing about their noise."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    mean = math.fsum(known) / len(known)
    variance = math.fsum((value - mean) ** 2 for value in known) / (len(known) - 1)
    return Estimate(mean, math.sqrt(variance / len(known)), len(known))


def loss_of(cell: str, rounds: Sequence[Round]) -> Estimate | None:
    return estimate(one[cell].loss for one in rounds if cell in one)


@lru_cache(maxsize=4096)
def _t_quantile(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, alpha))
