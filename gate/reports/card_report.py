"""What is recorded for a card."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from gate.engine.history import Entry, Sighting, open_failures, status
from gate.engine.records import OUTCOMES, Outcome, Record, Result, Run, Stack
from gate.reports.documents import Section, Table

MOST_COMMITS_SHOWN = 30


class Row(Record):
    """One revision on one stack. The counts are those of its most telling run."""

    stack: Stack
    code: str
    commit: str | None
    status: str
    outcomes: dict[Outcome, int]
    cases: int
    selection: str
    source: str
    runs: list[str]
    last_run_at: datetime


class OpenFailure(Record):
    stack: Stack
    code: str
    commit: str | None
    run: str
    result: Result


class CardReport(Record):
    card: str
    drivers: list[Row]  # the newest row of each driver and backend
    commits: list[Row]  # newest first
    open_failures: list[OpenFailure]


class Report(Record):
    cards: list[CardReport]


def describe_code(run: Run) -> str:
    at = f"{run.commit[:7]}{' with uncommitted changes' * run.dirty}" if run.commit else ""
    if run.bundled:
        return f"bundled kernels of gate {run.gate_version}" + (f", run in {at}" if at else "")
    return f"{run.repository} {at}{f' (PR {run.pr})' if run.pr else ''}" if at else f"{run.suite}, not in git"


def describe_counts(outcomes: Mapping[Outcome, int]) -> str:
    return (
        ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in OUTCOMES if outcomes.get(outcome)) or "none"
    )


def summarise(entries: Sequence[Entry], sightings: Sequence[Sighting]) -> CardReport:
    groups: dict[object, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.age, reverse=True):
        key = (entry.stack.digest, entry.run.source, repr(entry.revision))
        groups.setdefault(key, []).append(entry)
    failures = open_failures(sightings)
    rows = [_row(group) for group in groups.values()]
    newest = {(row.stack.backend, row.stack.driver, row.stack.compiler): row for row in reversed(rows)}
    return CardReport(
        card=entries[0].stack.card,
        drivers=[newest[key] for key in sorted(newest)],
        commits=rows,
        open_failures=[
            OpenFailure(
                stack=found.entry.stack,
                code=describe_code(found.entry.run),
                commit=found.entry.run.commit,
                run=found.entry.run.id,
                result=found.result,
            )
            for found in failures
        ],
    )


def _row(group: list[Entry]) -> Row:
    overall = status(group)
    telling = max(group, key=lambda entry: (status([entry]) == overall, sum(entry.outcomes.values())))
    return Row(
        stack=telling.stack,
        code=describe_code(telling.run),
        commit=telling.run.commit,
        status=overall,
        outcomes=telling.outcomes,
        cases=telling.cases,
        selection=telling.run.selection,
        source=telling.run.source,
        runs=list(dict.fromkeys(entry.run.id for entry in group)),
        last_run_at=max(entry.run.started_at for entry in group),
    )


def document(reports: Sequence[CardReport], *, detailed: bool) -> list[Section]:
    return [_card_section(report) for report in reports] if detailed else [_overview(reports)]


def _overview(reports: Sequence[CardReport]) -> Section:
    rows = [
        [
            row.stack.label,
            row.stack.backend,
            _driver(row.stack),
            row.status,
            _open_count(report, row),
            row.code,
            _date(row),
        ]
        for report in reports
        for row in report.drivers
    ]
    columns = ["Card", "Backend", "Driver", "Latest", "Open failures", "Code", "Date"]
    return Section("Recorded cards", tables=[Table("", columns, rows)])


def _card_section(report: CardReport) -> Section:
    stack = max((row.stack for row in report.commits), key=lambda stack: len(stack.architecture))
    drivers = [
        [row.stack.backend, _driver(row.stack), row.status, _open_count(report, row), row.code, _date(row)]
        for row in report.drivers
    ]
    commits = [
        [
            row.code,
            row.stack.backend,
            _driver(row.stack),
            row.status,
            _tests(row),
            f"{row.cases:,}",
            str(len(row.runs)),
            _date(row),
        ]
        for row in report.commits[:MOST_COMMITS_SHOWN]
    ]
    failures = [
        [
            found.result.test,
            found.result.outcome,
            _driver(found.stack),
            found.code,
            found.result.reason or "",
            _saved_case(found.result),
        ]
        for found in report.open_failures
    ]
    hidden = len(report.commits) - len(commits)
    return Section(
        stack.label,
        ["This driver runs on the CPU. Its results say nothing about any card."] * (stack.kind == "software"),
        [
            Table("Drivers", ["Backend", "Driver", "Latest", "Open failures", "Code", "Date"], drivers),
            Table(
                f"Commits (and {hidden} older, in --format json)" if hidden else "Commits",
                ["Code", "Backend", "Driver", "Status", "Tests", "Cases", "Runs", "Date"],
                commits,
            ),
            Table("Open failures", ["Test", "Outcome", "Driver", "Code", "Reason", "Saved case"], failures),
        ],
    )


def _driver(stack: Stack) -> str:
    return f"{stack.driver} ({stack.compiler})" if stack.compiler else stack.driver


def _open_count(report: CardReport, row: Row) -> str:
    here = (row.stack.backend, _driver(row.stack))
    return str(
        len({f.result.test for f in report.open_failures if (f.stack.backend, _driver(f.stack)) == here})
    )


def _tests(row: Row) -> str:
    notes = [f"-k {row.selection}"] * bool(row.selection) + ["reported"] * (row.source == "reported")
    return describe_counts(row.outcomes) + "".join(f" ({note})" for note in notes)


def _date(row: Row) -> str:
    return row.last_run_at.date().isoformat()


def _saved_case(result: Result) -> str:
    return (result.failure and result.failure.file) or ""
