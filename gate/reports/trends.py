"""A benchmark's recorded values as a plot, and its steps as a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from gate.engine.history.steps import Step, lines_of, steps_in
from gate.engine.history.trends import Trend, TrendPoint
from gate.reports import benchmarks, text
from gate.reports.document import Coloured, Link, Table
from gate.reports.plots import LINE_COLOURS, Event, Mark, Plot, Ring


@dataclass(frozen=True)
class Line:
    """One benchmark's values on one card, through its changes of driver."""

    card: str
    trend: Trend
    points: list[TrendPoint]

    @cached_property
    def steps(self) -> list[Step]:
        return list(steps_in(self.points, self.trend.better))

    @property
    def driver(self) -> str:
        """The newest, with the variables that were set."""
        return " ".join([self.points[-1].driver, *self.points[-1].setting])


def lines_on(card: str, trend: Trend) -> list[Line]:
    return [Line(card, trend, points) for points in lines_of(trend)]


def plot_of(title: str, caption: str, lines: Mapping[str, Line]) -> Plot:
    """The lines must share their unit."""
    lines = dict(list(lines.items())[: len(LINE_COLOURS)])
    trend = next(iter(lines.values())).trend
    scale, unit = benchmarks.scale_for(min(line.points[-1].value for line in lines.values()), trend.unit)
    events = [
        Event(new.code.made_at, new.driver, name)
        for name, line in lines.items()
        for old, new in pairwise(line.points)
        if old.driver != new.driver
    ]
    marks = {name: list(_marks(line, scale)) for name, line in lines.items()}
    return Plot(title, ", ".join(filter(None, [caption, f"{trend.better} is better"])), unit, marks, events)


def _marks(line: Line, scale: float) -> Iterator[Mark]:
    steps = {id(step.after): step for step in line.steps}
    for point in line.points:
        value = benchmarks.amount(point.value, line.trend.unit)
        hint = f"{point.code.label}, {text.day(point.code.made_at)}: {value} with {point.driver}"
        if point.verdict:
            hint += f"; {point.verdict} against its base, {benchmarks.percent(point.change)}"
        yield Mark(
            at=point.code.made_at,
            value=point.value / scale,
            hint=Link.to(hint, "commits", point.code.commit) if point.code.commit else hint,
            interval=point.interval and (point.interval[0] / scale, point.interval[1] / scale),
            ring=_ring(point, steps.get(id(point))),
        )


def _ring(point: TrendPoint, step: Step | None) -> Ring:
    if point.verdict in ("slower", "faster"):
        return "slower" if point.verdict == "slower" else "faster"
    if not step:
        return ""
    if step.cause != "commit":
        return "driver"
    return "slower" if step.is_slower else "faster"


def steps_table(lines: Sequence[Line]) -> Table:
    steps = sorted(
        ((line, step) for line in lines for step in line.steps), key=lambda s: -s[1].after.code.rank
    )
    rows = [
        [
            *(
                benchmarks.link(line.trend.name),
                line.card,
                line.trend.backend,
                step_size(step),
                step_cause(step),
            ),
            *(text.code_label(step.before.code), text.code_label(step.after.code)),
            text.day(step.after.code.made_at),
        ]
        for line, step in steps
    ]
    columns = ["Benchmark", "Card", "Backend", "Step", "Came with", "Before", "After", "Date"]
    return Table("Steps in the recorded values", columns, rows)


def step_size(step: Step) -> str:
    word = "slower" if step.is_slower else "faster"
    return Coloured.like(word, f"{benchmarks.percent(step.change)}, {word}")


def step_cause(step: Step) -> str:
    before, after = step.before, step.after
    if step.cause == "commit":
        return "new commits, on the same driver"
    stack = f"the driver ({before.driver} to {after.driver})"
    if before.driver == after.driver:
        stack = f"the stack ({', '.join(after.differences)})" if after.differences else "the machine"
    return f"{stack}, and no commit" if step.cause == "stack" else f"both {stack} and new commits"
