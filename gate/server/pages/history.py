"""A repository's matrix, and the page of each card."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import UTC, date, datetime

from gate.db import queries
from gate.db.connection import Database
from gate.engine.hardware import cards
from gate.engine.history.card import card_reports
from gate.engine.history.entries import History
from gate.engine.history.timeline import Ancestry
from gate.reports import matrix, text
from gate.reports.document import Link, Section, Table, one_line
from gate.reports.history import card_document
from gate.server.pages import lookups
from gate.server.pages.page import Page, PageNotFound, commit_link, timestamp
from gate.server.pages.runs import run_link


def matrix_sections(database: Database, repository: str, commit: str | None = None) -> list[Section]:
    with _history(database, repository) as history:
        summary = matrix.summarise(history, commit)
    sections = matrix.document(summary, _today())
    return [replace(section, title=_without_repository(repository, section.title)) for section in sections]


def _without_repository(repository: str, title: str) -> str:
    """A section's title without the repository, which the page names already."""
    return "Results" + title[len(repository) :] if title.lower().startswith(repository.lower()) else title


def runs_table(repository: str, listings: Sequence[lookups.RunListing]) -> Table:
    rows = [
        [
            *(run_link(row.run), "comparison" if row.compared else "run"),
            commit_link(repository, row.commit),
            *(row.stack.label, row.stack.driver, row.stack.backend, text.describe_counts(row.outcomes)),
            *(timestamp(row.started_at), row.source),
        ]
        for row in listings
    ]
    columns = ["Run", "Kind", "Commit", "Card", "Driver", "Backend", "Tests", "Started", "Source"]
    is_cut = len({row.run for row in listings}) == lookups.MAX_RUNS
    title = f"Runs (the newest {lookups.MAX_RUNS})" if is_cut else "Runs"
    return Table(title, columns, rows, "None yet.").trimmed()


def card_page(database: Database, repository: str, spelling: str) -> Page:
    """Takes any common spelling of the card. A family such as V100 shows each of its cards."""
    with _history(database, repository) as history:
        names = {key.card for key in history.configs if key.kind != "compiled"}
        chosen = [name for name in names if one_line(name) == spelling] or cards.matching(spelling, names)
        configs = {key: entries for key, entries in history.configs.items() if key.card in chosen}
        reports = list(card_reports(replace(history, configs=configs)))
    if not reports:
        raise PageNotFound("Nothing is recorded for that card in this repository.")
    title = text.card_label(reports[0].drivers[0]) if len(reports) == 1 else spelling
    sections = _with_failure_links(database, card_document(reports, _today()))
    sections = [replace(section, title=_subtitle(title, repository, section.title)) for section in sections]
    return Page(title, sections, repository)


def _subtitle(card: str, repository: str, title: str) -> str:
    """A section's title without the card and the repository, which the page names already."""
    rest = title.removeprefix(f"{card}: ")
    return "" if rest.lower() == repository.lower() else rest[:1].upper() + rest[1:]


def _with_failure_links(database: Database, sections: list[Section]) -> list[Section]:
    """The report names a failure by run, device and test, but its page's URL needs its index in the run."""
    cells = (cell for section in sections for table in section.tables for row in table.rows for cell in row)
    named = {cell.target[1] for cell in cells if isinstance(cell, Link) and cell.target[0] == "failures"}
    with database.reading() as connection:
        positions = lookups.failure_positions(connection, named)

    def linked(cell: str) -> str:
        if not (isinstance(cell, Link) and cell.target[0] == "failures"):
            return cell
        return Link.to(cell, "runs", cell.target[1], "failures", str(positions[cell.target[1:]]))

    def with_links(table: Table) -> Table:
        return replace(table, rows=[list(map(linked, row)) for row in table.rows])

    return [replace(section, tables=list(map(with_links, section.tables))) for section in sections]


def _history(database: Database, repository: str) -> AbstractContextManager[History]:
    """The server has no clone, so commits are ordered by time."""
    return queries.history(database, lambda _: Ancestry(repository), repository=repository)


def _today() -> date:
    return datetime.now(UTC).date()
