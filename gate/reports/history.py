"""Benchmark trends as tables and plots.

The recorded ratios of every card, as one table.

A card's report as a document.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import TypeVar

from gate.engine.history.card import CardFailure, CardReport, StackSpan
from gate.engine.history.status import ConfigStatus
from gate.engine.history.summary import shortened
from gate.engine.history.trends import RecordedRatio, Trend, TrendPoint
from gate.engine.records import Record
from gate.engine.text import SOFTWARE_NOTE
from gate.reports import benchmarks, text
from gate.reports.document import Link, Mark, Plot, Section, Table, figure
from gate.reports.matrix import variants_table

MAX_VALUES = 5
MAX_PLOTS = 100
_TITLES = {"measured": "Benchmarks", "reported": "Reported benchmarks, which get no verdict"}


_COLUMNS = ["Ratio", "Card", "Backend", "Value", "Band", "Position", "Code", "Date", "Source", "Note"]
_NOTE = "Both cells of a ratio come from one run. A position is no verdict: gate compare gives those."


MAX_STACKS = 30


def trend_tables(trends: Sequence[Trend], today: date) -> list[Table]:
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
    for driver in sorted(current, key=text.natural):
        yield [reading for reading in trend.readings if reading.driver not in current - {driver}]


def _row(trend: Trend, readings: Sequence[TrendPoint], today: date) -> list[str]:
    last = readings[-1]
    scale, unit = benchmarks.scale_for(last.value, trend.unit)
    values = ", ".join(figure(reading.value / scale) for reading in readings[-MAX_VALUES:])
    clocks = [benchmarks.clock(reading.clock_mhz).removesuffix(" MHz") for reading in readings[-MAX_VALUES:]]
    return [
        *(trend.name, trend.backend, last.driver, f"{values} {unit}".strip()),
        f"{', '.join(clock or 'unknown' for clock in clocks)} MHz" if any(clocks) else "",
        *(benchmarks.percent(last.change), last.since),
        *(last.verdict or "", text.code_label(last.code), text.with_age(last.run_at, today)),
        "; ".join(filter(None, _notes(trend, readings))),
    ]


def _notes(trend: Trend, readings: Sequence[TrendPoint]) -> Iterator[str]:
    last = readings[-1]
    yield last.note
    if last.accepted:
        yield "accepted for this commit"
    if last.differences:
        if last.drift is not None:
            yield f"{benchmarks.percent(last.drift)} from an earlier value"
        yield f"also changed: {', '.join(last.differences)}"
    if slower := [reading.code.label for reading in readings[:-1] if reading.verdict == "slower"]:
        yield f"judged slower at {', '.join(slower)}"
    yield benchmarks.direction(trend.unit, trend.better)


def trend_plots(trends: Sequence[Trend]) -> list[Plot]:
    return [_plot(trend) for trend in trends if len(trend.readings) > 1][:MAX_PLOTS]


def _plot(trend: Trend) -> Plot:
    lines: dict[str, list[Mark]] = {}
    for step, reading in enumerate(trend.readings):
        hint = (
            f"{reading.code.label}: {figure(reading.value)} {trend.unit} {benchmarks.percent(reading.change)}"
        )
        mark = Mark(step, reading.value, f"{hint} {reading.verdict or ''}", reading.verdict == "slower")
        lines.setdefault(reading.driver, []).append(mark)
    caption = ", ".join(filter(None, [trend.backend, trend.unit, f"{trend.better} is better", trend.source]))
    return Plot(trend.name, caption, [reading.code.label for reading in trend.readings], lines)


def ratio_sections(ratios: Sequence[RecordedRatio], today: date) -> list[Section]:
    rows = [
        [
            *(one.name, text.card_label(one), one.stack.backend),
            *(
                benchmarks.ratio_figure(one.value) or "none",
                benchmarks.band(one.min, one.max),
                one.position or "",
            ),
            *(text.code_label(one.code), text.with_age(one.run_at, today)),
            one.source + f" ({one.reporter})" * bool(one.reporter),
            "; ".join(filter(None, [one.reason, one.note])),
        ]
        for one in ratios
    ]
    return [Section("Ratios", [_NOTE], [Table("", _COLUMNS, rows).trimmed()])] if rows else []


Scoped = TypeVar("Scoped", ConfigStatus, CardFailure, Trend)


class CardsReport(Record):
    cards: list[CardReport]
    ratios: list[RecordedRatio] = []


def card_document(reports: Sequence[CardReport], today: date) -> list[Section]:
    return [section for report in reports for section in _sections(report, today)]


def _sections(report: CardReport, today: date) -> list[Section]:
    """One for each project, then one for gate's own kernels, then what they share."""
    newest = max(report.drivers, key=lambda row: (bool(row.architecture), row.last_run_at))
    label = text.card_label(newest)
    scopes = sorted({(row.bundled, row.project != report.project, row.project) for row in report.drivers})
    sections = [_scope(report, label, bundled, project, today) for bundled, _, project in scopes]
    names = sorted({span.stack.card for span in report.stacks} - {report.card})
    notes = [f"The same card has also been recorded as {', '.join(names)}."] if names else []
    return [*sections, Section(f"{label}: driver history", notes, [_stacks(report.stacks)])]


def _scope(report: CardReport, label: str, bundled: bool, project: str, today: date) -> Section:
    def own(rows: Sequence[Scoped]) -> list[Scoped]:
        return [row for row in rows if (row.bundled, row.project) == (bundled, project)]

    rows = own(report.drivers)
    timed = sorted(own(report.benchmarks), key=lambda trend: (text.natural(trend.name), trend.backend))
    notes = [text.BUNDLED_NOTE] if bundled else []
    if rows[0].kind == "software":
        notes.append(SOFTWARE_NOTE)
    optional = [
        _failures(_title("Fixed failures", report.older_fixed_failures), own(report.fixed_failures)),
        _standings("Not on the main branch", [row for row in rows if row.code.line], today),
        _failures("Failures that are not on the main branch", own(report.unmerged_failures)),
        variants_table(rows),
        _commits(_title("Commits", report.older_commits), own(report.commits)),
        *trend_tables(timed, today),
    ]
    tables = [
        _standings("Status", [row for row in rows if not row.code.line], today),
        _failures("Open failures", own(report.open_failures)),
        *(table for table in optional if table.rows),
    ]
    subject = "hardware check" if bundled else project
    title = f"{label}: {subject}" if subject else label
    return Section(title, notes, [table.trimmed() for table in tables], trend_plots(timed))


def _title(title: str, older: int) -> str:
    return f"{title} (without {older:,} older)" if older else title


def _standings(title: str, rows: Sequence[ConfigStatus], today: date) -> Table:
    columns = ["Backend", "Driver", "Status", "Tests", "Code", "Date", "Source", "Setting", "Reason"]
    body = [
        [
            *(
                row.backend,
                row.driver,
                text.status_of(row),
                text.tests_of(row),
                text.code_label(row.code),
            ),
            *(text.with_age(row.last_run_at, today), row.source, text.setting_of(row), row.reason),
        ]
        for row in rows
    ]
    return Table(title, columns, body, "Nothing is recorded for the main branch.")


def _failures(title: str, spans: Sequence[CardFailure]) -> Table:
    columns = ["Test", "Outcome", "Backend", "Driver", "Last good", "First bad", "Fixed in", "Source"]
    body = [
        [
            Link.to(span.result.test, "failures", span.run, span.result.device, span.result.test),
            *(span.result.outcome, span.stack.backend, span.stack.driver),
            *map(text.code_label, (span.last_good, span.first_bad, span.fixed_in)),
            *(span.source, " ".join(span.setting)),
            _reason(span),
            (span.result.failure and span.result.failure.file) or "",
        ]
        for span in spans
    ]
    return Table(title, [*columns, "Setting", "Reason", "Saved case"], body)


def _reason(span: CardFailure) -> str:
    notes = [f"passes only {how}" for how in span.passes_only]
    if span.state == "no longer runs":
        notes.append(f"no longer runs, and last failed at {span.last_bad.label}")
    if span.fixed_in and span.result.outcome == "flaky":
        notes.append("a pass does not prove that a race is gone")
    return "; ".join([shortened(span.result.reason or ""), *notes])


def _commits(title: str, rows: Sequence[ConfigStatus]) -> Table:
    columns = ["Code", "Backend", "Driver", "Status", "Tests", "Runs", "Date", "Source", "Setting"]
    body = [
        [
            *(
                text.code_label(row.code),
                row.backend,
                row.driver,
                text.status_of(row),
                text.tests_of(row),
                str(len(row.runs)),
            ),
            *(text.day(row.last_run_at), row.source, text.setting_of(row)),
        ]
        for row in rows
    ]
    return Table(title, columns, body)


def _stacks(spans: Sequence[StackSpan]) -> Table:
    columns = [
        "Backend",
        "Driver",
        "Compiler",
        "First run",
        "Last run",
        "Runs",
        "Failing",
        "Source",
        "Changed",
    ]
    body = [
        [
            *(span.stack.backend, span.stack.driver, span.stack.compiler),
            *(text.day(span.first_run_at), text.day(span.last_run_at)),
            *(str(span.runs), str(span.failing_runs), span.source, "; ".join(span.changes)),
        ]
        for span in spans[-MAX_STACKS:]
    ]
    return Table(_title("Stacks", len(spans) - len(body)), columns, body).trimmed()
