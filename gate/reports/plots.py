"""Plots of values over dates, and where their marks go. parts.html.j2 turns them into inline SVG.

Horizontal positions are percentages, so that a plot fits any width and its text keeps its size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from gate.engine.records.benchmark import Range

TOP, BOTTOM, HEIGHT = 26, 216, 240  # in pixels
MIN_SPAN = 0.1  # of the values' size, so that noise does not look like a cliff
LOGARITHMIC_FROM = 8  # the highest value over the lowest
LABEL_ROOM = 34  # the percentage of the width that an event's label needs
DATE_TICKS = 5
# Hues. Red and green come late, since they mean slower and faster. Those a golden angle apart never repeat.
LINE_COLOURS = [
    212,
    30,
    280,
    175,
    322,
    56,
    245,
    95,
    0,
    140,
    *(round(137.508 * n % 360, 1) for n in range(1, 51)),
]

Ring = Literal["", "slower", "faster", "driver"]


@dataclass(frozen=True)
class Mark:
    at: datetime
    value: float
    hint: str  # a Link makes the mark one
    interval: Range | None = None
    ring: Ring = ""


@dataclass(frozen=True)
class Event:
    """A vertical line, such as a change of driver."""

    at: datetime
    label: str
    line: str


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    unit: str
    lines: dict[str, list[Mark]]
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class PlacedMark:
    x: float
    y: float
    ends: Range | None  # the heights of its interval
    mark: Mark


@dataclass(frozen=True)
class PlacedEvent:
    x: float
    colour: int
    event: Event
    is_labelled: bool


@dataclass(frozen=True)
class Drawing:
    values: list[tuple[float, str]]  # each height, with its label
    dates: list[tuple[float, str]]
    lines: list[list[PlacedMark]]
    events: list[PlacedEvent]
    is_logarithmic: bool
    top: int = TOP
    bottom: int = BOTTOM
    height: int = HEIGHT


def draw(plot: Plot) -> Drawing:
    marks = [mark for line in plot.lines.values() for mark in line]
    first, last = min(mark.at for mark in marks), max(mark.at for mark in marks)
    low, high = _limits(marks)
    is_logarithmic = 0 < LOGARITHMIC_FROM * low < high
    scale: Callable[[float], float] = math.log if is_logarithmic else float

    def x(moment: datetime) -> float:
        return round(1.5 + 97 * ((moment - first) / (last - first)), 2) if last > first else 50

    def y(value: float) -> float:
        share = (scale(min(max(value, low), high)) - scale(low)) / (scale(high) - scale(low))
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    def placed(mark: Mark) -> PlacedMark:
        ends = mark.interval and (y(mark.interval[0]), y(mark.interval[1]))
        return PlacedMark(x(mark.at), y(mark.value), ends, mark)

    ticks = _powers(low, high) if is_logarithmic else _round_values(low, high)
    return Drawing(
        values=[(y(value), f"{value:,.6g}") for value in ticks],
        dates=[(x(moment), label) for moment, label in _dates(first, last)],
        lines=[list(map(placed, line)) for line in plot.lines.values()],
        events=list(_events(plot, x)),
        is_logarithmic=is_logarithmic,
    )


def _limits(marks: Sequence[Mark]) -> Range:
    """An interval may widen the axis by a quarter. Beyond that it is cut, or it would flatten the line."""
    values = [min(max(mark.value, -1e300), 1e300) for mark in marks]
    low, high = min(values), max(values)
    ends = [end for mark in marks for end in mark.interval or ()]
    low = max(min([low, *ends]), low - abs(low) / 4)
    high = min(max([high, *ends]), high + abs(high) / 4)
    spare = max(abs(low / 2 + high / 2) * MIN_SPAN - (high - low), 0) / 2
    return (low - spare, high + spare) if high - low + spare > 1e-290 else (low - 1, high + 1)


def _round_values(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 7))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * power) <= 7)
    return [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _powers(low: float, high: float) -> list[float]:
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 2, 5) if len(exponents) <= 4 else (1,)
    values = (
        factor * 10.0**exponent for exponent in exponents[:: 1 + len(exponents) // 8] for factor in factors
    )
    return [value for value in values if low <= value <= high]


def _dates(first: datetime, last: datetime) -> list[tuple[datetime, str]]:
    form = "%Y-%m-%d" if last - first >= timedelta(days=DATE_TICKS - 1) else "%b %d %H:%M"
    if f"{first:{form}}" == f"{last:{form}}":
        return [(first + (last - first) / 2, f"{first:%Y-%m-%d}")]
    moments = (first + (last - first) * (number / (DATE_TICKS - 1)) for number in range(DATE_TICKS))
    return [(moment, f"{moment:{form}}") for moment in moments]


def _events(plot: Plot, x: Callable[[datetime], float]) -> Iterator[PlacedEvent]:
    colours, labelled_at = {name: number for number, name in enumerate(plot.lines)}, -math.inf
    for event in sorted(plot.events, key=lambda event: event.at):
        if has_room := x(event.at) - labelled_at >= LABEL_ROOM:
            labelled_at = x(event.at)
        yield PlacedEvent(x(event.at), colours[event.line], event, has_room)
