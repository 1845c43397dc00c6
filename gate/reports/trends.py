"""Benchmark trends as tables and plots."""

from collections.abc import Iterator, Sequence
from datetime import date

from gate.engine.history.trends import Trend, TrendPoint
from gate.reports import phrases, speeds
from gate.reports.documents import Table
from gate.reports.plots import Mark, Plot, figure

MAX_VALUES = 5
MAX_PLOTS = 100
_TITLES = {"measured": "Benchmarks", "reported": "Reported benchmarks, which get no verdict"}


def tables(trends: Sequence[Trend], today: date) -> list[Table]:
    columns = ["Benchmark", "Backend", "Driver", "Values, oldest first", "Clock", "Change", "Since"]
    return [
        Table(
            title,
            [*columns, "Verdict", "Code", "Date", "Note"],
            [_row(one, own, today) for one in trends if one.source == source for own in _by_driver(one)],
        )
        for source, title in _TITLES.items()
    ]


def _by_driver(trend: Trend) -> Iterator[list[TrendPoint]]:
    """Each driver that ran the newest code has a row, which takes in the drivers that no longer run."""
    current = {reading.driver for reading in trend.readings if reading.code == trend.readings[-1].code}
    for driver in sorted(current, key=phrases.natural):
        yield [reading for reading in trend.readings if reading.driver not in current - {driver}]


def _row(trend: Trend, readings: Sequence[TrendPoint], today: date) -> list[str]:
    last = readings[-1]
    scale, unit = speeds.scale_for(last.value, trend.unit)
    values = ", ".join(figure(reading.value / scale) for reading in readings[-MAX_VALUES:])
    clocks = [speeds.clock(reading.clock_mhz).removesuffix(" MHz") for reading in readings[-MAX_VALUES:]]
    return [
        *(trend.name, trend.backend, last.driver, f"{values} {unit}".strip()),
        f"{', '.join(clock or 'unknown' for clock in clocks)} MHz" if any(clocks) else "",
        *(speeds.percent(last.change), last.since),
        *(last.verdict or "", phrases.code_label(last.code), phrases.with_age(last.run_at, today)),
        "; ".join(filter(None, _notes(trend, readings))),
    ]


def _notes(trend: Trend, readings: Sequence[TrendPoint]) -> Iterator[str]:
    last = readings[-1]
    yield last.note
    if last.accepted:
        yield "accepted for this commit"
    if last.differences:
        if last.drift is not None:
            yield f"{speeds.percent(last.drift)} from an earlier value"
        yield f"also changed: {', '.join(last.differences)}"
    if slower := [reading.code.label for reading in readings[:-1] if reading.verdict == "slower"]:
        yield f"judged slower at {', '.join(slower)}"
    yield speeds.direction(trend.unit, trend.better)


def plots(trends: Sequence[Trend]) -> list[Plot]:
    return [_plot(trend) for trend in trends if len(trend.readings) > 1][:MAX_PLOTS]


def _plot(trend: Trend) -> Plot:
    lines: dict[str, list[Mark]] = {}
    for step, reading in enumerate(trend.readings):
        hint = f"{reading.code.label}: {figure(reading.value)} {trend.unit} {speeds.percent(reading.change)}"
        mark = Mark(step, reading.value, f"{hint} {reading.verdict or ''}", reading.verdict == "slower")
        lines.setdefault(reading.driver, []).append(mark)
    caption = ", ".join(filter(None, [trend.backend, trend.unit, f"{trend.better} is better", trend.source]))
    return Plot(trend.name, caption, [reading.code.label for reading in trend.readings], lines)
