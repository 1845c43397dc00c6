"""`gate report`: a matrix of cards and drivers by backend, at one commit or the latest for each card."""

from collections.abc import Iterator, Sequence
from datetime import date

from gate.engine.history.entries import EntryKind, History
from gate.engine.history.status import ConfigStatus, statuses
from gate.engine.history.trends import RecordedRatio
from gate.engine.records import BUILD, Record
from gate.engine.text import counted
from gate.reports import text
from gate.reports.document import Section, Table

_KINDS: dict[EntryKind, str] = {
    "gpu": "Cards",
    "software": "Software devices, which run on the CPU and test no card",
    "cpu": "CPUs",
}
_SOURCES = {"measured": "measured by gate", "reported": "reported, not measured by gate"}
_WHERE = ["Card", "Driver", "Backend", "Setting", "Commit"]


class Matrix(Record):
    project: str
    commit: str | None  # as it was asked for
    rows: list[ConfigStatus]
    ratios: list[RecordedRatio] = []


def summarise(history: History, commit: str | None = None) -> Matrix:
    rows = list(statuses(history, commit))
    current = [row for row in rows if row.kind != "unplaced" or not any(_replaces(new, row) for new in rows)]
    return Matrix(project=history.project, commit=commit, rows=current)


def _replaces(newer: ConfigStatus, unplaced: ConfigStatus) -> bool:
    """A build that works leaves no result, and a command that now names its device is filed under that."""
    if _scope(newer) != _scope(unplaced) or newer.code.rank <= unplaced.code.rank:
        return False
    if unplaced.backend == BUILD:
        return True
    return (newer.backend, newer.source) == (unplaced.backend, unplaced.source) and newer.whole


def _scope(row: ConfigStatus) -> tuple[bool, str, bool]:
    return row.bundled, row.project, bool(row.code.line)


def document(matrix: Matrix, today: date, *, name: str = "") -> list[Section]:
    """`name` stands for the project's in the titles."""
    scopes = sorted({_scope(row) for row in matrix.rows}, key=lambda s: (s[0], s[1] != matrix.project, s))
    return [
        _section(matrix, [row for row in matrix.rows if _scope(row) == scope], today, name)
        for scope in scopes
    ]


def _section(matrix: Matrix, rows: Sequence[ConfigStatus], today: date, name: str) -> Section:
    bundled, project, unmerged = _scope(rows[0])
    subject = "Hardware checks" if bundled else name or project or "Results"
    when = f"at {matrix.commit[:12]}" if matrix.commit else "latest for each card"
    notes = [text.BUNDLED_NOTE] if bundled else []
    if unmerged:
        subject += ", not on main"
        notes.append("These results do not count for the main branch.")
    tables = [
        *_grids(rows, today),
        _details("Details", [row for row in rows if row.kind in _KINDS and row.reason]),
        variants_table(rows),
        _details(
            "Failed builds, and tests on an unknown device", [row for row in rows if row.kind == "unplaced"]
        ),
        _compiled([row for row in rows if row.kind == "compiled"], today),
    ]
    return Section(f"{subject}: {when}", notes, [table.trimmed() for table in tables if table.rows])


def _grids(rows: Sequence[ConfigStatus], today: date) -> Iterator[Table]:
    for kind, title in _KINDS.items():
        for source, origin in _SOURCES.items():
            chosen = [row for row in rows if (row.kind, row.source) == (kind, source)]
            yield _grid(f"{title} ({origin})", chosen, today)


def _grid(title: str, rows: Sequence[ConfigStatus], today: date) -> Table:
    """Backends share a line if they ran the same code."""
    backends = sorted({row.backend for row in rows})
    lines: dict[tuple[str, str, str, int], dict[str, ConfigStatus]] = {}
    for row in rows:
        lines.setdefault((row.card, row.driver, text.setting_of(row), -row.code.rank), {})[row.backend] = row
    body = []
    for (_, driver, setting, _), cells in sorted(lines.items()):
        last = max(cells.values(), key=lambda row: row.last_run_at)
        label = max(map(text.card_label, cells.values()), key=len)
        statuses = [text.status_of(cells[backend]) if backend in cells else "-" for backend in backends]
        when = text.with_age(last.last_run_at, today)
        body.append([label, driver, *statuses, text.code_label(last.code), when, last.source, setting])
    return Table(title, ["Card", "Driver", *backends, "Commit", "Date", "Source", "Setting"], body)


def _details(title: str, rows: Sequence[ConfigStatus]) -> Table:
    body = [[*_where(row), text.status_of(row), row.source, text.tests_of(row), row.reason] for row in rows]
    return Table(title, [*_WHERE, "Status", "Source", "Tests", "Reason"], body)


def variants_table(rows: Sequence[ConfigStatus]) -> Table:
    body = []
    for row in rows:
        if variants := [f"{name} ({counted(tests, 'test')})" for name, tests in row.variants.items()]:
            body.append([*_where(row), ", ".join(variants)])
    return Table("Variants that ran", [*_WHERE, "Variants"], body)


def _where(row: ConfigStatus) -> list[str]:
    return [text.card_label(row), row.driver, row.backend, text.setting_of(row), text.code_label(row.code)]


def _compiled(rows: Sequence[ConfigStatus], today: date) -> Table:
    body = [
        [
            *(row.card, row.driver, text.status_word(row.kind, row.status), text.code_label(row.code)),
            *(text.with_age(row.last_run_at, today), row.source, row.reason),
        ]
        for row in sorted(rows, key=lambda row: text.natural(row.card))
    ]
    columns = ["Architecture", "Compiler", "Status", "Commit", "Date", "Source", "Reason"]
    return Table("Compiled, but not tested", columns, body)
