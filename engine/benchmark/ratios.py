"""Ratios of one cell to another in the same run, against the band in which each is expected."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from gate.engine.benchmark.statistics import Estimate, Round, estimate
from gate.engine.benchmark.verdicts import CLEARING_ALPHA, EXTRA_LOOKS, LOOKS
from gate.engine.errors import UsageError
from gate.engine.records.benchmark import Ratio
from gate.engine.selection import matcher

ALPHA = 0.005  # for all of a change's bands together


@dataclass(frozen=True)
class RatioRange:
    """`cell` and `to` are each a cell's name, or a -k expression that selects one cell."""

    name: str
    cell: str
    to: str
    min: float | None = None
    max: float | None = None

    @property
    def limits(self) -> tuple[float, float]:
        return math.log(self.min) if self.min else -math.inf, math.log(self.max) if self.max else math.inf

    def holds(self, low: float, high: float) -> bool:
        return self.limits[0] <= low and high <= self.limits[1]


def unsettled(bands: Sequence[RatioRange], screen: Sequence[Round], further: Sequence[Round]) -> set[str]:
    """The cells of the ratios that need more pairs."""
    ratios = [one for one in judge_ratios(bands, screen, further) if one.verdict == "inconclusive"]
    return {cell for ratio in ratios for cell in (ratio.cell, ratio.to)}


def doubtful(bands: Sequence[RatioRange], screen: Sequence[Round], further: Sequence[Round]) -> set[str]:
    """The cells of the undecided ratios that look well outside their bands."""
    ratios = [one for one in judge_ratios(bands, screen, further) if one.verdict == "inconclusive"]
    return {cell for ratio in ratios if ratio.looks_outside for cell in (ratio.cell, ratio.to)}


def judge_ratios(
    bands: Sequence[RatioRange], screen: Sequence[Round], further: Sequence[Round], *, cards: int = 1
) -> list[Ratio]:
    alpha = ALPHA / len(LOOKS + EXTRA_LOOKS) / cards / max(len(bands), 1)
    return [_judge(band, screen, further, alpha) for band in bands]


def _judge(band: RatioRange, screen: Sequence[Round], further: Sequence[Round], alpha: float) -> Ratio:
    ratio = Ratio(name=band.name, min=band.min, max=band.max, verdict="not_comparable")
    timed = dict.fromkeys(cell for one in screen for cell in one if one[cell].head)
    try:
        cells = one_cell(band.cell, timed), one_cell(band.to, timed)
    except UsageError as error:
        return ratio.model_copy(update={"reason": str(error)})
    head, base = (_ratio(cells, side, [*screen, *further]) for side in ("head", "base"))
    if head is None:
        return ratio.model_copy(update={"reason": "its two cells were not timed together"})
    verdict, interval = "inconclusive", head.interval(CLEARING_ALPHA)
    confirmed = _ratio(cells, "head", further)  # as with a cell, the screen never convicts
    if band.holds(*interval):
        verdict = "inside"
    elif confirmed and (edge := _side_left(band, *confirmed.interval(alpha))):
        already = base and _side_left(band, base.mean, base.mean) == edge
        verdict = "already_outside" if already else "outside"
        head, interval = confirmed, confirmed.interval(alpha)
    found = {
        "cell": cells[0],
        "to": cells[1],
        "value": math.exp(head.mean),
        "interval": tuple(math.exp(min(end, 700)) for end in interval),
        "base_value": base and math.exp(base.mean),
    }
    return ratio.model_copy(update=found | {"verdict": verdict, "blocking": verdict == "outside"})


def _side_left(band: RatioRange, low: float, high: float) -> Literal["below", "above"] | None:
    return "below" if high < band.limits[0] else "above" if low > band.limits[1] else None


def selected_cells(spelling: str, cells: Collection[str]) -> list[str]:
    """A name with a space in it is no -k expression, and selects nothing where that cell is absent."""
    try:
        return [spelling] if spelling in cells else list(filter(matcher(spelling), cells))
    except UsageError:
        return []


def one_cell(spelling: str, cells: Collection[str]) -> str:
    found = selected_cells(spelling, cells)
    if len(found) != 1:
        among = (
            f"{len(found)} cells, such as {found[0]} and {found[1]}" if found else "no cell that was timed"
        )
        raise UsageError(f"{spelling!r} selects {among}")
    return found[0]


def _ratio(cells: tuple[str, str], side: str, rounds: Sequence[Round]) -> Estimate | None:
    values = ([getattr(one.get(cell), side, None) for cell in cells] for one in rounds)
    return estimate(math.log(above / below) for above, below in values if above and below)
