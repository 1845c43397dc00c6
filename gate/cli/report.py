"""`gate report`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from gate.cli import options
from gate.engine.errors import Outage, UsageError, unknown

FORMATS = ("table", "markdown", "json", "html")


def report(
    card: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A card in any common spelling, or a family such as V100."),
    ] = None,
    commit: Annotated[str | None, typer.Option(metavar="SHA", help="Only this commit.")] = None,
    format: Annotated[str, typer.Option(metavar="|".join(FORMATS))] = "table",
    db: options.Database = None,
) -> None:
    """Show what is recorded for a card: drivers, backends, commits and open failures."""
    from gate.db import queries
    from gate.db.connection import Database, is_absent
    from gate.engine import cards
    from gate.reports import card_report, documents
    from gate.runners.project import find_root

    if format.lower() not in FORMATS:
        raise UsageError(unknown("format", format, FORMATS))
    root = find_root(Path.cwd())
    prefix = None if commit is None else _commit_prefix(commit, root)
    url = options.database_location(db, root)
    recorded = [] if is_absent(url) else queries.recorded_cards(database := Database(url))
    if not recorded:
        raise Outage("no runs are recorded yet; `gate run` records one")
    names = recorded if card is None else cards.matching(card, recorded)
    if not names:
        nearest = ", ".join(cards.nearest(card or "", recorded))
        raise Outage(f"nothing is recorded for {card!r}; the nearest recorded names are: {nearest}")
    histories = [queries.history(database, name, commit=prefix) for name in names]
    reports = [
        card_report.summarise(history.entries, history.sightings) for history in histories if history.entries
    ]
    if not reports:
        raise Outage(f"nothing is recorded at commit {commit}" + (f" for {', '.join(names)}" if card else ""))
    if format.lower() == "json":
        documents.show_text(card_report.Report(cards=reports).model_dump_json(indent=1))
    else:
        documents.show(card_report.document(reports, detailed=card is not None), format.lower())


def _commit_prefix(spelling: str, root: Path) -> str:
    from gate.runners.git import git

    if re.fullmatch(r"[0-9a-fA-F]{4,64}", spelling):
        return spelling.lower()
    if commit := git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{spelling}^{{commit}}"):
        return commit
    raise UsageError(
        f"--commit is {spelling!r}, which is neither a hash of 4 or more digits nor a revision here"
    )
