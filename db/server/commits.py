"""A served repository's git history. The server has no clone, so it stores what GitHub says."""

import re
from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter

from sqlalchemy import Connection, delete, func, insert, select, update

from gate.db.server.repositories import RepositoryRow
from gate.db.server.tables import commits, insert_new, repositories, targets
from gate.db.tables import runs
from gate.engine.history.timeline import Ancestry, Commit

_HASH = re.compile("[0-9a-f]{7,64}")
_PLACED = commits.c.tree != ""


def ancestry(connection: Connection, repository: RepositoryRow) -> Ancestry:
    query = select(*commits.c["name", "tree", "time_s", "parents"])
    rows = connection.execute(query.where(commits.c.repository == repository.name, _PLACED))
    known = {name: Commit(tree, time_s, parents.split()) for name, tree, time_s, parents in sorted(rows)}
    order = TopologicalSorter({name: commit.parents for name, commit in known.items()}).static_order()
    heads = select(targets.c.head, targets.c.pr).where(targets.c.repository == repository.name)
    pulls = connection.execute(heads.where(targets.c.pr.is_not(None)).order_by(targets.c.number))
    tips = [repository.tip] if repository.tip else []
    return Ancestry(
        repository.name, {name: known[name] for name in order if name in known}, tips, dict(pulls.all())
    )


def placed(connection: Connection, repository: str) -> set[str]:
    return set(connection.scalars(select(commits.c.name).where(commits.c.repository == repository, _PLACED)))


def knows(connection: Connection, repository: str, commit: str) -> bool:
    """Whether the commit is the repository's. It may be given by the start of its hash."""
    if not _HASH.fullmatch(commit := commit.lower()):
        return False
    spellings = (
        select(commits.c.name).where(commits.c.repository == repository, _PLACED),
        select(targets.c.head).where(targets.c.repository == repository),
        select(runs.c.commit).where(func.lower(runs.c.repository) == repository.lower()),
    )
    alike = (query.where(query.selected_columns[0].startswith(commit)).limit(1) for query in spellings)
    return any(connection.scalar(query) for query in alike)


def unasked(connection: Connection, repository: str) -> list[str]:
    """The commits that have runs, and about which GitHub has said nothing. The newest come first."""
    commit = func.lower(runs.c.commit)
    query = select(commit).where(
        func.lower(runs.c.repository) == repository.lower(),
        commit.not_in(select(commits.c.name).where(commits.c.repository == repository)),
        commit.not_in(select(targets.c.head).where(targets.c.repository == repository)),
    )
    names = connection.scalars(query.group_by(commit).order_by(func.max(runs.c.number).desc()))
    return [name for name in names if name and _HASH.fullmatch(name)]


def add(
    connection: Connection, repository: str, added: Mapping[str, Commit], asked: Iterable[str] = ()
) -> None:
    """`asked` are spellings that GitHub need not be asked about again."""
    if added:
        connection.execute(
            delete(commits).where(commits.c.repository == repository, commits.c.name.in_(added))
        )
        rows = [
            {"name": name, "tree": commit.tree, "time_s": commit.time_s, "parents": " ".join(commit.parents)}
            for name, commit in added.items()
        ]
        connection.execute(insert(commits).values(repository=repository), rows)
    for name in asked:
        insert_new(connection, commits, repository=repository, name=name, tree="", time_s=0, parents="")


def move_tip(connection: Connection, repository: str, tip: str) -> None:
    connection.execute(update(repositories).where(repositories.c.name == repository).values(tip=tip))


def forget(connection: Connection, repository: str) -> None:
    connection.execute(delete(commits).where(commits.c.repository == repository))
