"""Choosing the repository under which an imported run is filed, since it may come from a fork."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, select

from gate.db import tables
from gate.db.connection import Database
from gate.db.rows import file_under
from gate.db.server import commits, repositories
from gate.engine.records import Run
from gate.engine.text import listed

_ADVICE = "If it belongs there, import it again with --repository OWNER/NAME."


@dataclass(frozen=True)
class Filing:
    chosen: str  # by --repository
    clone: str  # the name of the repository in which gate runs, if any
    clone_has: Callable[[str], bool]  # a commit


def file_runs(database: Database, runs: Iterable[Run], filing: Filing) -> list[str]:
    """File stored runs, with their bases. Returns what the user should know."""
    with database.writing() as connection:
        served = {row.name.lower(): row.name for row in repositories.all_repositories(connection)}
        notes = dict.fromkeys(_file(connection, run, served, filing) for run in runs)
    return [note for note in notes if note]


def _file(connection: Connection, run: Run, served: dict[str, str], filing: Filing) -> str:
    filed = connection.execute(
        select(tables.runs.c.repository).where(tables.runs.c.id == run.id)
    ).scalar_one()
    # Without a server, a run that names no repository counts for whichever one reads it.
    if not filing.chosen and filed.lower() in (served or {filing.clone.lower(), ""}):
        return ""
    owners = [filing.chosen] if filing.chosen else _owners(connection, run, list(served.values()), filing)
    if len(owners) != 1:
        return _why_not(run, owners, list(served.values()) or [filing.clone])
    if (project := served.get(owners[0].lower(), owners[0])).lower() == filed.lower():
        return ""
    for side in filter(None, (run, run.base)):
        file_under(connection, side, project)
    return f"It is filed under {project}" + ("." if filing.chosen else ", which has its commit.")


def _owners(connection: Connection, run: Run, served: list[str], filing: Filing) -> list[str]:
    """The projects that have the run's commit."""
    if not run.commit:
        return []
    is_project = not served or filing.clone.lower() in map(str.lower, served)
    if is_project and filing.clone_has(run.commit):
        return [filing.clone]
    return [name for name in served if commits.knows(connection, name, run.commit)]


def _why_not(run: Run, owners: list[str], projects: list[str]) -> str:
    if projects == [""]:
        return ""
    if owners:
        why = f"{listed(owners)} each have its commit"
    else:
        why = f"its commit {run.commit[:12]} is not known there" if run.commit else "it names no commit"
    return f"It is on no page of {listed(projects)}, since {why}. {_ADVICE}"
