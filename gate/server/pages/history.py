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
from gate.server.pages.page import Page, PageNotFound, commit_link, minute
from gate.server.pages.runs import run_link


def matrix_sections(database: Database, repository: str, commit: str | None = None) -> list[Section]:
    with _recorded(database, repository) as history:
        found = matrix.summarise(history, commit)
    sections = matrix.document(found, _today())
    return [replace(one, title=_without(repository, one.title)) for one in sections]


def _without(repository: str, title: str) -> str:
    """The page names the repository already."""
    return "Results" + title[len(repository) :] if title.lower().startswith(repository.lower()) else title


def runs_table(title: str, repository: str, listed: Sequence[lookups.Listed]) -> Table:
    rows = [
        [
            *(
                run_link(one.run),
                "comparison" if one.compared else "run",
                commit_link(repository, one.commit),
            ),
            *(one.stack.label, one.stack.driver, one.stack.backend, text.describe_counts(one.outcomes)),
            *(minute(one.started_at), one.source),
        ]
        for one in listed
    ]
    columns = ["Run", "Kind", "Commit", "Card", "Driver", "Backend", "Tests", "Started", "Source"]
    cut = f" (the newest {lookups.MAX_RUNS})" * (len({one.run for one in listed}) == lookups.MAX_RUNS)
    return Table(title + cut, columns, rows, "None yet.").trimmed()


def card_page(database: Database, repository: str, spelling: str) -> Page:
    """Any common spelling will do, and a family such as V100 shows each of its cards."""
    with _recorded(database, repository) as history:
        names = {place.card for place in history.places if place.kind != "compiled"}
        chosen = [name for name in names if one_line(name) == spelling] or cards.matching(spelling, names)
        places = {place: entries for place, entries in history.places.items() if place.card in chosen}
        reports = list(card_reports(replace(history, places=places)))
    if not reports:
        raise PageNotFound("Nothing is recorded for that card in this repository.")
    title = text.card_label(reports[0].drivers[0]) if len(reports) == 1 else spelling
    sections = _with_failure_links(database, card_document(reports, _today()))
    return Page(
        title, [replace(one, title=_below(title, repository, one.title)) for one in sections], repository
    )


def _below(card: str, repository: str, title: str) -> str:
    """The page names the card and the repository already."""
    rest = title.removeprefix(f"{card}: ")
    return "" if rest.lower() == repository.lower() else rest[:1].upper() + rest[1:]


def _with_failure_links(database: Database, sections: list[Section]) -> list[Section]:
    """The report names a failure by its run, device and test. Its page goes by its position in the run."""
    cells = (cell for one in sections for table in one.tables for row in table.rows for cell in row)
    named = {cell.target[1] for cell in cells if isinstance(cell, Link) and cell.target[0] == "failures"}
    with database.reading() as connection:
        positions = lookups.failure_positions(connection, named)

    def linked(cell: str) -> str:
        if not (isinstance(cell, Link) and cell.target[0] == "failures"):
            return cell
        return Link.to(cell, "runs", cell.target[1], "failures", str(positions[cell.target[1:]]))

    return [
        replace(one, tables=[replace(t, rows=[list(map(linked, row)) for row in t.rows]) for t in one.tables])
        for one in sections
    ]


def _recorded(database: Database, repository: str) -> AbstractContextManager[History]:
    """The server has no clone, so commits go in the order of their times."""
    return queries.history(database, lambda _: Ancestry(repository), repository=repository)


def _today() -> date:
    return datetime.now(UTC).date()
