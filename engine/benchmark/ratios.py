"""The ratio of one benchmark to another in the same run, judged against its expected range."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from gate.engine.benchmark.verdicts import (
    CHECKPOINTS,
    EXTRA_CHECKPOINTS,
    SAME_ALPHA,
    Estimate,
    Round,
    TimingAttempt,
    estimate,
)
from gate.engine.errors import UsageError
from gate.engine.records.benchmark import Ratio
from gate.engine.selection import matcher

ALPHA = 0.005  # the false alarm rate of all of a change's ratios together


@dataclass(frozen=True)
class RatioRange:
    """A `[[ratio]]`. `cell` and `to` are each a benchmark's name, or a -k expression that selects one."""

    name: str
    cell: str
    to: str
    min: float | None = None
    max: float | None = None

    @property
    def log_limits(self) -> tuple[float, float]:
        return math.log(self.min) if self.min else -math.inf, math.log(self.max) if self.max else math.inf

    def contains(self, low: float, high: float) -> bool:
        return self.log_limits[0] <= low and high <= self.log_limits[1]

    def side_outside(self, low: float, high: float) -> Literal["below", "above"] | None:
        """Where an interval of log ratios lies, if it is wholly outside the range."""
        if high < self.log_limits[0]:
            return "below"
        return "above" if low > self.log_limits[1] else None


def undecided_benchmarks(ranges: Sequence[RatioRange], attempt: TimingAttempt) -> set[str]:
    """The benchmarks of the ratios that need more pairs."""
    undecided = (ratio for ratio in judge_ratios(ranges, attempt) if ratio.verdict == "inconclusive")
    return {name for ratio in undecided for name in (ratio.cell, ratio.to)}


def suspect_benchmarks(ranges: Sequence[RatioRange], attempt: TimingAttempt) -> set[str]:
    """The benchmarks of the undecided ratios that look well outside their ranges."""
    undecided = (ratio for ratio in judge_ratios(ranges, attempt) if ratio.verdict == "inconclusive")
    return {name for ratio in undecided if ratio.looks_outside for name in (ratio.cell, ratio.to)}


def judge_ratios(ranges: Sequence[RatioRange], attempt: TimingAttempt, *, cards: int = 1) -> list[Ratio]:
    alpha = ALPHA / len(CHECKPOINTS + EXTRA_CHECKPOINTS) / cards / max(len(ranges), 1)
    return [_judge(expected, attempt, alpha) for expected in ranges]


def _judge(expected: RatioRange, attempt: TimingAttempt, alpha: float) -> Ratio:
    ratio = Ratio(name=expected.name, min=expected.min, max=expected.max, verdict="not_comparable")
    timed = dict.fromkeys(name for pair in attempt.first_pass for name in pair if pair[name].head)
    try:
        names = one_benchmark(expected.cell, timed), one_benchmark(expected.to, timed)
    except UsageError as error:
        return ratio.model_copy(update={"reason": str(error)})
    head, base = (_log_ratio(names, side, attempt.rounds) for side in ("head", "base"))
    if head is None:
        return ratio.model_copy(update={"reason": "its two benchmarks were not timed together"})
    verdict, interval = "inconclusive", head.interval(SAME_ALPHA)
    confirmed = _log_ratio(names, "head", attempt.confirmation)  # the first pass alone never fails a change
    if expected.contains(*interval):
        verdict = "inside"
    elif confirmed and (side := expected.side_outside(*confirmed.interval(alpha))):
        already = base and expected.side_outside(base.mean, base.mean) == side
        verdict = "already_outside" if already else "outside"
        head, interval = confirmed, confirmed.interval(alpha)
    fields = {
        "cell": names[0],
        "to": names[1],
        "value": math.exp(head.mean),
        "interval": tuple(math.exp(min(end, 700)) for end in interval),
        "base_value": base and math.exp(base.mean),
    }
    return ratio.model_copy(update=fields | {"verdict": verdict, "blocking": verdict == "outside"})


def selected_benchmarks(selector: str, names: Collection[str]) -> list[str]:
    """The benchmarks that a name or a -k expression selects. A name need not be a valid expression."""
    try:
        return [selector] if selector in names else list(filter(matcher(selector), names))
    except UsageError:
        return []


def one_benchmark(selector: str, names: Collection[str]) -> str:
    """The one benchmark that is selected. Raises UsageError if there are several, or none."""
    selected = selected_benchmarks(selector, names)
    if not selected:
        raise UsageError(f"{selector!r} selects no benchmark that was timed")
    if len(selected) > 1:
        examples = " and ".join(selected[:2])
        raise UsageError(
            f"{selector!r} must select one benchmark, but selects {len(selected)}, such as {examples}"
        )
    return selected[0]


def _log_ratio(names: tuple[str, str], side: str, rounds: Sequence[Round]) -> Estimate | None:
    values = ([getattr(pair.get(name), side, None) for name in names] for pair in rounds)
    return estimate(math.log(above / below) for above, below in values if above and below)
