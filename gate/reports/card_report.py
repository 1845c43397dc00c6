"""A card's report as a document."""

from collections.abc import Sequence
from datetime import date
from typing import TypeVar

from gate.engine.history.card import CardFailure, CardReport, StackSpan
from gate.engine.history.facts import shortened
from gate.engine.history.ratios import RecordedRatio
from gate.engine.history.standings import ConfigStatus
from gate.engine.history.trends import Trend
from gate.engine.records import Record
from gate.engine.words import SOFTWARE_NOTE
from gate.reports import phrases, trends
from gate.reports.documents import Link, Section, Table
from gate.reports.matrix import variants_table

MAX_STACKS = 30
Scoped = TypeVar("Scoped", ConfigStatus, CardFailure, Trend)


class CardsReport(Record):
    cards: list[CardReport]
    ratios: list[RecordedRatio] = []


def document(reports: Sequence[CardReport], today: date) -> list[Section]:
    return [section for report in reports for section in _sections(report, today)]


def _sections(report: CardReport, today: date) -> list[Section]:
    """One for each project, then one for gate's own kernels, then what they share."""
    newest = max(report.drivers, key=lambda row: (bool(row.architecture), row.last_run_at))
    label = phrases.card_label(newest)
    scopes = sorted({(row.bundled, row.project != report.project, row.project) for row in report.drivers})
    sections = [_scope(report, label, bundled, project, today) for bundled, _, project in scopes]
    names = sorted({span.stack.card for span in report.stacks} - {report.card})
    notes = [f"The same card has also been recorded as {', '.join(names)}."] if names else []
    return [*sections, Section(f"{label}: driver history", notes, [_stacks(report.stacks)])]


def _scope(report: CardReport, label: str, bundled: bool, project: str, today: date) -> Section:
    def own(rows: Sequence[Scoped]) -> list[Scoped]:
        return [row for row in rows if (row.bundled, row.project) == (bundled, project)]

    rows = own(report.drivers)
    timed = sorted(own(report.benchmarks), key=lambda trend: (phrases.natural(trend.name), trend.backend))
    notes = [phrases.BUNDLED_NOTE] if bundled else []
    if rows[0].kind == "software":
        notes.append(SOFTWARE_NOTE)
    optional = [
        _failures(_title("Fixed failures", report.older_fixed_failures), own(report.fixed_failures)),
        _standings("Not on the main branch", [row for row in rows if row.code.line], today),
        _failures("Failures that are not on the main branch", own(report.unmerged_failures)),
        variants_table(rows),
        _commits(_title("Commits", report.older_commits), own(report.commits)),
        *trends.tables(timed, today),
    ]
    tables = [
        _standings("Status", [row for row in rows if not row.code.line], today),
        _failures("Open failures", own(report.open_failures)),
        *(table for table in optional if table.rows),
    ]
    subject = "hardware check" if bundled else project
    title = f"{label}: {subject}" if subject else label
    return Section(title, notes, [table.trimmed() for table in tables], trends.plots(timed))


def _title(title: str, older: int) -> str:
    return f"{title} (without {older:,} older)" if older else title


def _standings(title: str, rows: Sequence[ConfigStatus], today: date) -> Table:
    columns = ["Backend", "Driver", "Status", "Tests", "Code", "Date", "Source", "Setting", "Reason"]
    body = [
        [
            *(
                row.backend,
                row.driver,
                phrases.status_of(row),
                phrases.tests_of(row),
                phrases.code_label(row.code),
            ),
            *(phrases.with_age(row.last_run_at, today), row.source, phrases.setting_of(row), row.reason),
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
            *map(phrases.code_label, (span.last_good, span.first_bad, span.fixed_in)),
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
                phrases.code_label(row.code),
                row.backend,
                row.driver,
                phrases.status_of(row),
                phrases.tests_of(row),
                str(len(row.runs)),
            ),
            *(phrases.day(row.last_run_at), row.source, phrases.setting_of(row)),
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
            *(phrases.day(span.first_run_at), phrases.day(span.last_run_at)),
            *(str(span.runs), str(span.failing_runs), span.source, "; ".join(span.changes)),
        ]
        for span in spans[-MAX_STACKS:]
    ]
    return Table(_title("Stacks", len(spans) - len(body)), columns, body).trimmed()
