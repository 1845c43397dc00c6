"""The page of a benchmark, and the list of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from gate.engine.history.entries import History
from gate.engine.history.trends import trends
from gate.engine.text import counted
from gate.pages import lookups
from gate.pages.dashboard import Dashboard
from gate.pages.page import Answer, Page, PageNotFound, commit_link, nonempty
from gate.reports import benchmarks, drift, text
from gate.reports.document import Link, Section, Table
from gate.reports.plots import Plot
from gate.reports.trends import Line, lines_on, plot_of, step_cause, step_size, steps_table

MAX_POINTS = 1500  # on a page, shared by its cards and backends
MIN_RUNS, MAX_RUNS = 30, 300  # of each card and backend
LINES_IN_A_PLOT = 10
MAX_GRIDS = 6
NEWEST_RUNS = 3  # of each card and backend, for the list


def _lines(history: History, name: str | None, most: int) -> list[Line]:
    own = {key: entries for key, entries in history.configs.items() if not key.bundled}
    lines = []
    for card in sorted({key.card for key in own}, key=text.natural):
        configs = {key: entries for key, entries in own.items() if key.card == card}
        label = Link.to(
            f"{card} (software device)" if any(k.kind == "software" for k in configs) else card, "cards", card
        )
        for trend in trends(replace(history, configs=configs), name=name, most=most):
            lines += lines_on(label, trend)
    return lines


def list_page(dashboard: Dashboard) -> Page:
    lines = sorted(_lines(dashboard.history, None, NEWEST_RUNS), key=lambda line: line.trend.name)
    drifting = {
        benchmark.name for run in dashboard.drifts for benchmark in run.benchmarks if benchmark.blocking
    }
    rows = []
    for name, group in groupby(lines, lambda line: line.trend.name):
        own = list(group)
        newest = max((line.points[-1] for line in own), key=lambda point: point.code.rank)
        trend, cards = own[0].trend, counted(len({line.card for line in own}), "device")
        values = [line.points[-1].value for line in own if line.trend.unit == trend.unit]
        span = " to ".join(dict.fromkeys(benchmarks.amount(end(values), trend.unit) for end in (min, max)))
        alarm = Link.to("slower", "drift") if name in drifting else ""
        rows.append([benchmarks.link(name), span, cards, text.code_label(newest.code), alarm])
    rows.sort(key=lambda row: (not row[-1], text.natural(row[0])))
    columns = ["Benchmark", "Newest values", "On", "Commit", "Drift"]
    table = Table("", columns, rows, "Nothing has been timed on the main branch yet.").trimmed()
    line = f"{counted(len(rows), 'benchmark')} on the main branch."
    verdict: Answer = ("red", f"{line} Drifted: {len(drifting):,}.") if drifting else ("plain", line)
    return Page("Benchmarks", [Section("", tables=[table])], [verdict] if rows else [])


def benchmark_page(dashboard: Dashboard, name: str) -> Page:
    if not (timings := lookups.newest_timings(dashboard, name)):
        raise PageNotFound("This repository has no such benchmark.")
    history = dashboard.history
    series = len(
        {(key.card, key.backend) for key, entries in history.configs.items() if entries[-1].summary.timed}
    )
    lines = _lines(history, name, min(max(MAX_POINTS // (series or 1), MIN_RUNS), MAX_RUNS))
    tables = nonempty(steps_table(lines).without([0]), _newest(lines))
    sections = [
        Section("", plots=list(_plots(lines))),
        Section("", tables=tables),
        *_sweeps(dashboard, name, timings),
    ]
    return Page(name, sections, [*_drifted(dashboard, name), _answer(lines)])


def _drifted(dashboard: Dashboard, name: str) -> Iterator[Answer]:
    for run in dashboard.drifts:
        for benchmark in (b for b in run.benchmarks if b.blocking and b.name == name):
            since = f"{benchmark.slowdown:.1%} slower than {run.drift and run.drift.anchor_name}"
            yield "red", Link.to(f"{drift.title(run)}: {since}.", "drift")


def _answer(lines: Sequence[Line]) -> Answer:
    if not lines:
        return "plain", "It has no value on the main branch yet."
    newest = max(lines, key=lambda line: (line.points[-1].code.rank, line.points[-1].run_at))
    last = newest.points[-1]
    now = f"{benchmarks.amount(last.value, newest.trend.unit)} on {newest.card} at {last.code.label}."
    if not (stepped := [line for line in lines if line.steps]):
        return (
            "plain",
            f"{now} No step in {counted(sum(len(line.points) for line in lines), 'recorded value')}.",
        )
    line = max(stepped, key=lambda line: (line.steps[-1].is_slower, line.steps[-1].after.code.rank))
    step = line.steps[-1]
    told = f"{now} Last step on {line.card}: {step_size(step)}, at {step.after.code.label}."
    told += f" It came with {step_cause(step)}."
    return ("yellow" if step.is_slower else "plain"), told


def _plots(lines: Sequence[Line]) -> Iterator[Plot]:
    """A line is named for whatever tells it from the others."""
    backends = {line.trend.backend for line in lines}
    alike = Counter((line.card, line.trend.backend, line.trend.source) for line in lines)
    by_unit: dict[tuple[str, str], dict[str, Line]] = {}
    for line in lines:
        trend = line.trend
        words = [line.card, trend.backend if len(backends) > 1 else ""]
        words.append(line.driver if alike[line.card, trend.backend, trend.source] > 1 else "")
        words.append("reported" if trend.source != "measured" else "")
        by_unit.setdefault((trend.unit, trend.better), {})[", ".join(filter(None, words))] = line
    for named in by_unit.values():
        items = list(named.items())
        for start in range(0, len(items), LINES_IN_A_PLOT):
            yield plot_of(
                "", "On the main branch, by the commit's date", dict(items[start : start + LINES_IN_A_PLOT])
            )


def _newest(lines: Sequence[Line]) -> Table:
    rows = []
    for line in lines:
        trend, last = line.trend, line.points[-1]
        interval = " to ".join(benchmarks.amount(end, trend.unit) for end in last.interval or ())
        rows.append(
            [
                *(line.card, benchmarks.amount(last.value, trend.unit), interval, trend.backend, line.driver),
                *(text.code_label(last.code), text.day(last.run_at), trend.source),
            ]
        )
    columns = ["Card", "Value", "Interval", "Backend", "Driver", "Commit", "Timed", "Source"]
    return Table("The newest value on each card", columns, rows)


def _sweeps(dashboard: Dashboard, name: str, timings: Sequence[lookups.Timing]) -> Iterator[Section]:
    """The benchmark's sweep, from the last comparison on each card."""
    for timing in timings[:MAX_GRIDS]:
        timed = lookups.benchmarks_on(dashboard.connection, timing.device)
        sweep = next((benchmark.sweep for benchmark in timed if benchmark.name == name), "")
        if grids := list(benchmarks.grid([b for b in timed if sweep and b.sweep == sweep])):
            pr = lookups.pull_request_of(dashboard.connection, timing.run)
            code = f"{commit_link(timing.commit)} (PR {pr})" if pr else commit_link(timing.commit)
            note = Link.to(f"{sweep}: {code} against its baseline.", "runs", timing.run)
            yield Section(f"Its sweep on {text.place(timing.stack)}", [note], grids)
