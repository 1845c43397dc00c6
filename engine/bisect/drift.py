"""Slow drift: confirming that main is slower than an older commit, and finding where the time went.

`gate bisect` looks for one step. Here there may be many, so both halves of each stretch are timed.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from gate.engine.benchmark.verdicts import FIRST_PASS_PAIRS, SAME_ALPHA, Estimate, estimate
from gate.engine.records.drift import DriftCause, DriftPart

MAX_SPLITS = 20  # each needs a build
MAX_PAIRS = 20  # for one stretch
# These are shares of the whole loss.
PRECISION = 1 / 8  # half of a stretch's interval
WORTH_SPLITTING = 1 / 4
ONE_CAUSE = 2 / 3
SURELY_MOST, SURELY_NOT_ALL = 1 / 2, 0.85

TimePair = Callable[[str, str], float | None]  # the loss of the second commit; None if either cannot be timed


class HasVerdict(Protocol):
    @property
    def verdict(self) -> str | None: ...


Judged = TypeVar("Judged", bound=HasVerdict)


def confirmed(compare: Callable[[Collection[str] | None], Mapping[str, Judged]]) -> dict[str, Judged]:
    """Compare everything, and then once more whatever is slower. Only the second verdict raises an alarm.

    It runs every week on every card, with nobody's change to explain a false one.
    """
    first = dict(compare(None))
    if slower := [name for name in first if first[name].verdict == "slower"]:
        second = compare(slower)
        first = {name: first[name] for name in first if name not in slower}
        first |= {name: second[name] for name in slower if name in second}
    return first


@dataclass(frozen=True)
class _Stretch:
    start: int  # the positions of its two ends in the line of commits
    end: int
    loss: Estimate


def locate(line: Sequence[str], total: float, time_pair: TimePair) -> tuple[DriftCause, list[DriftPart]]:
    """`line` runs from the anchor to the head, and `total` is the log ratio between them."""
    if not (whole := _timed(line, 0, len(line) - 1, total, time_pair)):
        return "unknown", []
    stretches, stuck = [whole], []
    for _ in range(MAX_SPLITS):
        wide = [s for s in stretches if s.end - s.start > 1 and s not in stuck]
        heaviest = max(wide, key=lambda stretch: stretch.loss.mean, default=None)
        if not heaviest or heaviest.loss.mean < WORTH_SPLITTING * total:
            break
        if halves := _halves(line, heaviest, total, time_pair):
            position = stretches.index(heaviest)
            stretches[position : position + 1] = halves
        else:
            stuck.append(heaviest)
    return _cause(stretches, total), [_part(line, stretch) for stretch in stretches]


def _halves(line: Sequence[str], stretch: _Stretch, total: float, time_pair: TimePair) -> list[_Stretch]:
    """Split in the middle, or nearby if that commit cannot be timed."""
    start, end = stretch.start, stretch.end
    middles = dict.fromkeys(start + round((end - start) * share) for share in (1 / 2, 2 / 3, 1 / 3))
    for middle in (middle for middle in middles if start < middle < end):
        first = _timed(line, start, middle, total, time_pair)
        if first and (second := _timed(line, middle, end, total, time_pair)):
            return [first, second]
    return []


def _timed(line: Sequence[str], start: int, end: int, total: float, time_pair: TimePair) -> _Stretch | None:
    losses: list[float] = []
    while (pair := time_pair(line[start], line[end])) is not None:
        losses.append(pair)
        # An even number, so that each side has gone first equally often.
        loss = estimate(losses) if len(losses) >= FIRST_PASS_PAIRS and len(losses) % 2 == 0 else None
        if loss and (loss.count >= MAX_PAIRS or loss.half_width(SAME_ALPHA) <= PRECISION * total):
            return _Stretch(start, end, loss)
    return None


def _cause(stretches: Sequence[_Stretch], total: float) -> DriftCause:
    worst = max(stretches, key=lambda stretch: stretch.loss.mean)
    if worst.loss.mean >= ONE_CAUSE * total:
        is_sure = worst.loss.interval(SAME_ALPHA)[0] > SURELY_MOST * total
        return "one_commit" if is_sure and worst.end - worst.start == 1 else "unknown"
    is_found = sum(stretch.loss.mean for stretch in stretches) > ONE_CAUSE * total
    is_spread = all(stretch.loss.interval(SAME_ALPHA)[1] < SURELY_NOT_ALL * total for stretch in stretches)
    return "many_commits" if is_found and is_spread and len(stretches) > 1 else "unknown"


def _part(line: Sequence[str], stretch: _Stretch) -> DriftPart:
    loss, low, high = (
        math.expm1(min(x, 700)) for x in (stretch.loss.mean, *stretch.loss.interval(SAME_ALPHA))
    )
    return DriftPart(
        against=line[stretch.start],
        commit=line[stretch.end],
        commits=stretch.end - stretch.start,
        loss=loss,
        interval=(low, high),
    )
