"""Steps in a benchmark's recorded values, and whether a commit or a driver came with each.

The values come from different days, and not from pairs. So a step is a hint, and never a verdict.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Literal

from gate.engine.history.trends import Trend, TrendPoint

WINDOW, MIN_WINDOW = 3, 2  # the values on each side of a step
MIN_STEP = 0.02
MIN_STEP_IN_NOISE = 4  # times the usual difference between neighbours

StepCause = Literal["commit", "stack", "both"]  # "stack" is the driver, or anything else outside the code


@dataclass(frozen=True)
class Step:
    before: TrendPoint
    after: TrendPoint
    change: float  # of the value: 0.05 is 5% higher
    is_slower: bool
    cause: StepCause


def lines_of(trend: Trend) -> list[list[TrendPoint]]:
    """A driver that replaced another continues its line. Those that run side by side each have one."""
    by_driver: dict[tuple[str, ...], list[TrendPoint]] = {}
    for point in trend.readings:
        by_driver.setdefault((point.driver, *point.setting), []).append(point)
    lines: list[list[TrendPoint]] = []
    for points in by_driver.values():
        if earlier := next((line for line in lines if _is_replaced_by(line[-1], points[0])), None):
            earlier += points
        else:
            lines.append(points)
    return lines


def _is_replaced_by(last: TrendPoint, first: TrendPoint) -> bool:
    return last.setting == first.setting and (last.code.rank, last.run_at) <= (first.code.rank, first.run_at)


def steps_in(line: Sequence[TrendPoint], better: str) -> Iterator[Step]:
    """All values after a step lie well beyond all before it, which rules out a spike and a slow slope."""
    points = [point for point in line if point.value > 0]
    logs = [math.log(point.value) for point in points]
    if len(logs) < 2 * MIN_WINDOW:
        return
    least = max(MIN_STEP, MIN_STEP_IN_NOISE * median(abs(b - a) for a, b in pairwise(logs)))
    start = 0
    for at in range(MIN_WINDOW, len(logs) - MIN_WINDOW + 1):
        before, after = logs[max(start, at - WINDOW) : at], logs[at : at + WINDOW]
        gap = max(min(after) - max(before), min(before) - max(after))
        if gap < least / 2 or len(before) < MIN_WINDOW:
            continue
        size = median(after) - median(before)
        if least <= abs(size) <= 2 * gap:
            old, new, is_slower = points[at - 1], points[at], (size > 0) == (better == "lower")
            yield Step(old, new, math.expm1(min(size, 700)), is_slower, _cause(old, new))
            start = at


def _cause(before: TrendPoint, after: TrendPoint) -> StepCause:
    if before.code.rank == after.code.rank:
        return "stack"
    if before.driver == after.driver and not after.differences:
        return "commit"
    # The only commit between them was timed against its parent, on one stack.
    is_next = before.code.depth is not None and after.code.depth == before.code.depth + 1
    return "stack" if is_next and after.verdict == "same" else "both"
