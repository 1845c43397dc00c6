"""Where a plot's marks go. The HTML template turns them into inline SVG."""

from dataclasses import dataclass

WIDTH, HEIGHT = 360, 150
LEFT, RIGHT, TOP, BOTTOM = 52, 350, 10, 126
MIN_SPAN = 0.1  # of the values' size, so that noise does not look like a cliff


@dataclass(frozen=True)
class Mark:
    step: int  # an index into the plot's steps
    value: float
    hint: str
    alarming: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    steps: list[str]  # evenly spaced along the x axis
    lines: dict[str, list[Mark]]


@dataclass(frozen=True)
class Drawing:
    ticks: list[tuple[float, str]]  # each height, with its value
    lines: dict[str, list[tuple[float, float, Mark]]]
    size: tuple[int, int] = (WIDTH, HEIGHT)
    left: int = LEFT
    right: int = RIGHT


def draw(plot: Plot) -> Drawing:
    values = [mark.value for marks in plot.lines.values() for mark in marks]
    middle = min(values) / 2 + max(values) / 2
    reach = max(max(values) - middle, abs(middle) * MIN_SPAN / 2) or 1.0

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(1, len(plot.steps) - 1), 1)

    def y(value: float) -> float:
        return round((TOP + BOTTOM) / 2 - (BOTTOM - TOP) / 2 * ((value - middle) / reach), 1)

    return Drawing(
        [(y(value), figure(value, digits=3)) for value in (middle - reach, middle, middle + reach)],
        {name: [(x(m.step), y(m.value), m) for m in marks] for name, marks in plot.lines.items()},
    )


def figure(value: float, *, digits: int = 5) -> str:
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:.{digits}g}"
