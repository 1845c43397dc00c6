"""`gate report`."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import options
from gate.engine.errors import InfrastructureError, UsageError, unknown

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.engine.timing.bands import RatioRange

FORMATS = ("table", "markdown", "json", "html")


@contextmanager
def without_collecting() -> Iterator[None]:
    """Looking for garbage, meanwhile and at exit, would take a third of the time and free nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@without_collecting()
def report(
    card: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A card in any common spelling, or a family such as V100."),
    ] = None,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="Only this commit. Default: the latest of each card.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="|".join(FORMATS))] = "table",
    db: options.DatabaseOption = None,
) -> None:
    """Show cards and drivers by backend, or one card's failures, drivers and benchmarks."""
    from gate.db.queries import history
    from gate.engine.history.card import card_reports
    from gate.engine.history.ratios import recorded_ratios
    from gate.reports import card_report, documents, matrix, ratios
    from gate.runners.git import ancestry
    from gate.runners.project import find_root

    if format.lower() not in FORMATS:
        raise UsageError(unknown("format", format, FORMATS))
    root, today = find_root(Path.cwd()), datetime.now(UTC).date()
    prefix = None if commit is None else commit_prefix(commit, root)
    database = existing_database(db, root)
    names = None if card is None else _recorded_names(database, card)
    found: matrix.Matrix | card_report.CardsReport
    with history(database, partial(ancestry, root), cards=names) as recorded:
        if names is None:
            found = matrix.summarise(recorded, prefix)
            rows, sections = found.rows, matrix.document(found, today)
        else:
            found = card_report.CardsReport(cards=list(card_reports(recorded, prefix)))
            rows = [row for one in found.cards for row in one.drivers]
            sections = card_report.document(found.cards, today)
        found = found.model_copy(update={"ratios": recorded_ratios(recorded, _bands(root), prefix)})
    if not rows:
        where = f" at commit {commit}" * bool(commit) + (f" for {', '.join(names)}" if names else "")
        raise InfrastructureError(f"nothing is recorded{where}")
    if format.lower() == "json":
        documents.show_json(found.model_dump_json(indent=1))
    else:
        documents.show([*sections, *ratios.sections(found.ratios, today)], format.lower())
    if all(row.kind == "compiled" for row in rows):
        raise InfrastructureError("the code was compiled, but nothing was tested")


def _bands(root: Path) -> list["RatioRange"]:
    """The rest of a report does not depend on gate.toml, and is still shown if that is broken."""
    from gate.reports.documents import one_line
    from gate.runners.project import Project

    try:
        return [band.expected for band in Project.containing(root).config.ratio]
    except UsageError as error:
        typer.echo(f"gate: ratios are left out, because of {one_line(str(error))}", err=True)
        return []


def existing_database(given: str | None, root: Path) -> "Database":
    """Asking a question creates no database."""
    from gate.db.connection import Database, is_absent

    if is_absent(url := options.database_location(given, root)):
        raise InfrastructureError("no runs are recorded yet; `gate run` or `gate import` records one")
    return Database(url)


def _recorded_names(database: "Database", card: str) -> list[str]:
    from gate.db.queries import recorded_cards
    from gate.engine import cards
    from gate.reports.documents import one_line

    recorded = recorded_cards(database)
    if names := cards.matching(card, recorded):
        return names
    nearest = one_line(", ".join(cards.nearest(card, recorded)))
    raise InfrastructureError(
        f"nothing is recorded for {card!r}" + f"; the nearest recorded names are: {nearest}" * bool(nearest)
    )


def commit_prefix(spelling: str, root: Path) -> str:
    from gate.runners.git import git

    if re.fullmatch(r"[0-9a-fA-F]{4,64}", spelling):
        return spelling.lower()
    if commit := git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{spelling}^{{commit}}"):
        return commit
    raise UsageError(
        f"--commit is {spelling!r}, which is neither a hash of 4 or more digits nor a revision here"
    )
