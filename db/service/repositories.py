"""The repositories that are served, and the saved cases of each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, select, update

from gate.db.service.sql import Now, insert_new
from gate.db.service.tables import cases, repositories


@dataclass(frozen=True)
class RepositoryRow:
    name: str
    private: bool
    default_branch: str  # empty until GitHub has been asked
    polled_s: float | None


def register(connection: Connection, names: Iterable[str]) -> list[str]:
    """Returns the names as they were first spelt, since GitHub ignores their letter case."""
    known = {one.name.lower(): one.name for one in listing(connection)}
    spelt = list(dict.fromkeys(known.setdefault(name.lower(), name) for name in names))
    for name in spelt:
        insert_new(connection, repositories, name=name, private=True, default_branch="")
    return spelt


def listing(connection: Connection) -> list[RepositoryRow]:
    return [
        RepositoryRow(*row) for row in connection.execute(select(repositories).order_by(repositories.c.name))
    ]


def find(connection: Connection, name: str) -> RepositoryRow:
    return RepositoryRow(*connection.execute(select(repositories).where(repositories.c.name == name)).one())


def describe(connection: Connection, name: str, *, private: bool, default_branch: str) -> None:
    row = update(repositories).where(repositories.c.name == name)
    connection.execute(row.values(private=private, default_branch=default_branch, polled_s=Now()))


def hide(connection: Connection, name: str) -> None:
    connection.execute(update(repositories).where(repositories.c.name == name).values(private=True))


def keep_cases(connection: Connection, repository: str, files: Mapping[str, bytes]) -> None:
    """A case's name ends in a hash of its content, so the first of a name stays."""
    for name, content in files.items():
        insert_new(connection, cases, repository=repository, name=name, content=content)


def case(connection: Connection, repository: str, name: str) -> bytes | None:
    query = select(cases.c.content).where(cases.c.repository == repository, cases.c.name == name)
    content: bytes | None = connection.scalar(query)
    return content


def has_case(connection: Connection, repository: str, name: str) -> bool:
    query = select(cases.c.name).where(cases.c.repository == repository, cases.c.name == name)
    return connection.scalar(query) is not None
