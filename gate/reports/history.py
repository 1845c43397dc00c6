"""`gate report --card`: one card's status, failures, benchmark trends and drivers. Also recorded ratios."""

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
from gate.reports.document import Link, Section, Table, rounded
from gate.reports.matrix import variants_table
from gate.reports.plots import Plot
from gate.reports.trends import Line, lines_on, plot_of, steps_table

MAX_VALUES = 5
MAX_PLOTS = 100
MAX_STACKS = 30
_TREND_TITLES = {"measured": "Benchmarks", "reported": "Reported benchmarks, which get no verdict"}
_RATIO_NOTE = "Both benchmarks of a ratio come from one run. Only gate compare gives a ratio a verdict."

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
    def in_scope(rows: Sequence[Scoped]) -> list[Scoped]:
        return [row for row in rows if (row.bundled, row.project) == (bundled, project)]

    rows = in_scope(report.drivers)
    timed = sorted(in_scope(report.benchmarks), key=lambda trend: (text.natural(trend.name), trend.backend))
    lines = [lines_on(report.card, trend) for trend in timed if len(trend.readings) > 1]
    notes = [text.BUNDLED_NOTE] if bundled else []
    if rows[0].kind == "software":
        notes.append(SOFTWARE_NOTE)
    optional = [
        _failures(_title("Fixed failures", report.older_fixed_failures), in_scope(report.fixed_failures)),
        _statuses("Not on the main branch", [row for row in rows if row.code.line], today),
        _failures("Failures that are not on the main branch", in_scope(report.unmerged_failures)),
        variants_table(rows),
        _commits(_title("Commits", report.older_commits), in_scope(report.commits)),
        steps_table([line for of_trend in lines for line in of_trend]).without([1]),
        *_trend_tables(timed, today),
    ]
    tables = [
        _statuses("Status", [row for row in rows if not row.code.line], today),
        _failures("Open failures", in_scope(report.open_failures)),
        *(table for table in optional if table.rows),
    ]
    subject = "hardware check" if bundled else project
    title = f"{label}: {subject}" if subject else label
    return Section(title, notes, [table.trimmed() for table in tables], list(map(_plot, lines[:MAX_PLOTS])))


def _plot(lines: Sequence[Line]) -> Plot:
    trend = lines[0].trend
    return plot_of(
        benchmarks.link(trend.name), f"{trend.backend}, {trend.source}", {line.driver: line for line in lines}
    )


def _title(title: str, older: int) -> str:
    return f"{title} ({older:,} older not shown)" if older else title


def _statuses(title: str, rows: Sequence[ConfigStatus], today: date) -> Table:
    columns = ["Backend", "Driver", "Status", "Tests", "Commit", "Date", "Source", "Setting", "Reason"]
    body = [
        [
            *(row.backend, row.driver, text.status_of(row), text.tests_of(row), text.code_label(row.code)),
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
    columns = ["Commit", "Backend", "Driver", "Status", "Tests", "Runs", "Date", "Source", "Setting"]
    body = [
        [
            *(text.code_label(row.code), row.backend, row.driver, text.status_of(row), text.tests_of(row)),
            *(str(len(row.runs)), text.day(row.last_run_at), row.source, text.setting_of(row)),
        ]
        for row in rows
    ]
    return Table(title, columns, body)


def _stacks(spans: Sequence[StackSpan]) -> Table:
    columns = ["Backend", "Driver", "Compiler", "First run", "Last run", "Runs", "Failing"]
    body = [
        [
            *(span.stack.backend, span.stack.driver, span.stack.compiler),
            *(text.day(span.first_run_at), text.day(span.last_run_at)),
            *(str(span.runs), str(span.failing_runs), span.source, "; ".join(span.changes)),
        ]
        for span in spans[-MAX_STACKS:]
    ]
    return Table(_title("Stacks", len(spans) - len(body)), [*columns, "Source", "Changed"], body).trimmed()


def _trend_tables(trends: Sequence[Trend], today: date) -> Iterator[Table]:
    columns = ["Benchmark", "Backend", "Driver", "Values, oldest first", "Clock", "Change", "Compared with"]
    for source, title in _TREND_TITLES.items():
        chosen = [trend for trend in trends if trend.source == source]
        rows = [_trend_row(trend, points, today) for trend in chosen for points in _by_driver(trend)]
        yield Table(title, [*columns, "Verdict", "Commit", "Date", "Note"], rows)


def _by_driver(trend: Trend) -> Iterator[list[TrendPoint]]:
    """Each driver that ran the newest code has a row, which includes the drivers that no longer run."""
    current = {point.driver for point in trend.readings if point.code == trend.readings[-1].code}
    for driver in sorted(current, key=text.natural):
        yield [point for point in trend.readings if point.driver not in current - {driver}]


def _trend_row(trend: Trend, points: Sequence[TrendPoint], today: date) -> list[str]:
    last, recent = points[-1], points[-MAX_VALUES:]
    scale, unit = benchmarks.scale_for(last.value, trend.unit)
    values = ", ".join(rounded(point.value / scale) for point in recent)
    clocks = [benchmarks.clock(point.clock_mhz) for point in recent]
    return [
        *(benchmarks.link(trend.name), trend.backend, last.driver, f"{values} {unit}".strip()),
        ", ".join(clock or "unknown" for clock in clocks) if any(clocks) else "",
        *(benchmarks.percent(last.change), last.since, last.verdict or ""),
        *(text.code_label(last.code), text.with_age(last.run_at, today), "; ".join(_notes(trend, points))),
    ]


def _notes(trend: Trend, points: Sequence[TrendPoint]) -> Iterator[str]:
    last = points[-1]
    if last.note:
        yield last.note
    if last.accepted:
        yield "accepted for this commit"
    if last.differences:
        if last.drift is not None:
            yield f"{benchmarks.percent(last.drift)} from an earlier value"
        yield f"also changed: {', '.join(last.differences)}"
    if slower := [point.code.label for point in points[:-1] if point.verdict == "slower"]:
        yield f"regressed at {', '.join(slower)}"
    if direction := benchmarks.direction(trend.unit, trend.better):
        yield direction


def ratio_sections(ratios: Sequence[RecordedRatio], today: date) -> list[Section]:
    columns = ["Ratio", "Card", "Backend", "Value", "Range", "Position", "Commit", "Date", "Source", "Note"]
    rows = [
        [
            *(ratio.name, text.card_label(ratio), ratio.stack.backend),
            *(benchmarks.ratio_figure(ratio.value) or "none", benchmarks.range_text(ratio.min, ratio.max)),
            *(ratio.position or "", text.code_label(ratio.code), text.with_age(ratio.run_at, today)),
            f"{ratio.source} ({ratio.reporter})" if ratio.reporter else ratio.source,
            "; ".join(filter(None, [ratio.reason, ratio.note])),
        ]
        for ratio in ratios
    ]
    return [Section("Ratios", [_RATIO_NOTE], [Table("", columns, rows).trimmed()])] if rows else []
