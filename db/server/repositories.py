"""The repositories that are served, with their saved cases, pull requests and `/gate` commands."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select, update

from gate.db.server.tables import Now, cases, commands, insert_new, pulls, repositories, storable_text

SETTLING_S = 2  # GitHub's times count whole seconds, so a change just after a read may leave no trace


@dataclass(frozen=True)
class RepositoryRow:
    name: str
    private: bool
    default_branch: str  # empty until GitHub has been asked
    polled_s: float | None


@dataclass(frozen=True)
class CommandRow:
    """One `/gate` line of a comment, with gate's reply."""

    comment: int
    line: int
    author: str
    verb: str  # empty if it was refused or withdrawn
    head: str
    expression: str
    reply: str


def register(connection: Connection, names: Iterable[str]) -> list[str]:
    """Add any new repositories. Returns the names as first stored, since GitHub ignores letter case."""
    known = {row.name.lower(): row.name for row in all_repositories(connection)}
    spelt = list(dict.fromkeys(known.setdefault(name.lower(), name) for name in names))
    for name in spelt:
        insert_new(connection, repositories, name=name, private=True, default_branch="")
    return spelt


def all_repositories(connection: Connection) -> list[RepositoryRow]:
    rows = connection.execute(select(repositories).order_by(repositories.c.name))
    return [RepositoryRow(*row) for row in rows]


def find(connection: Connection, name: str) -> RepositoryRow:
    return RepositoryRow(*connection.execute(select(repositories).where(repositories.c.name == name)).one())


def record_poll(connection: Connection, name: str, *, private: bool, default_branch: str) -> None:
    row = update(repositories).where(repositories.c.name == name)
    connection.execute(row.values(private=private, default_branch=default_branch, polled_s=Now()))


def make_private(connection: Connection, name: str) -> None:
    connection.execute(update(repositories).where(repositories.c.name == name).values(private=True))


def store_cases(connection: Connection, repository: str, files: Mapping[str, bytes]) -> None:
    """Store saved cases. A name ends in a hash of the content, so an existing one is left alone."""
    for name, content in files.items():
        insert_new(connection, cases, repository=repository, name=name, content=content)


def case(connection: Connection, repository: str, name: str) -> bytes | None:
    query = select(cases.c.content).where(cases.c.repository == repository, cases.c.name == name)
    content: bytes | None = connection.scalar(query)
    return content


def has_case(connection: Connection, repository: str, name: str) -> bool:
    query = select(cases.c.name).where(cases.c.repository == repository, cases.c.name == name)
    return connection.scalar(query) is not None


def record_pull(
    connection: Connection, repository: str, pr: int, *, open: bool, seen: str, read_s: float
) -> None:
    values = {"open": open, "read_s": read_s}
    if not insert_new(connection, pulls, repository=repository, pr=pr, seen=seen, seen_s=Now(), **values):
        row = update(pulls).where(pulls.c.repository == repository, pulls.c.pr == pr)
        connection.execute(row.where(pulls.c.seen != seen).values(seen=seen, seen_s=Now()))
        connection.execute(row.values(values))


def open_pulls(connection: Connection, repository: str) -> dict[int, str]:
    """The fingerprint of each open pull request, or "" if it must be read once more."""
    rows = connection.execute(select(pulls).where(pulls.c.repository == repository, pulls.c.open))
    return {row.pr: row.seen if row.read_s > row.seen_s + SETTLING_S else "" for row in rows}


def comment_id(connection: Connection, repository: str, pr: int) -> int | None:
    query = select(pulls.c.comment).where(pulls.c.repository == repository, pulls.c.pr == pr)
    comment: int | None = connection.scalar(query)
    return comment


def store_comment_id(connection: Connection, repository: str, pr: int, comment: int) -> None:
    row = update(pulls).where(pulls.c.repository == repository, pulls.c.pr == pr)
    connection.execute(row.values(comment=comment))


def commands_of(connection: Connection, repository: str, pr: int) -> list[CommandRow]:
    query = select(*commands.c["comment", "line", "author", "verb", "head", "expression", "reply"])
    query = query.where(commands.c.repository == repository, commands.c.pr == pr)
    rows = connection.execute(query.order_by(commands.c.comment, commands.c.line))
    return [CommandRow(*row) for row in rows]


def record_command(connection: Connection, repository: str, pr: int, command: CommandRow) -> None:
    texts = {"expression": storable_text(command.expression), "reply": storable_text(command.reply)}
    connection.execute(insert(commands).values(repository=repository, pr=pr, **vars(command) | texts))


def withdraw(connection: Connection, repository: str, pr: int, command: CommandRow, reply: str) -> None:
    row = update(commands).where(commands.c.repository == repository, commands.c.pr == pr)
    row = row.where(commands.c.comment == command.comment, commands.c.line == command.line)
    connection.execute(row.values(verb="", reply=storable_text(reply)))


def is_approved(connection: Connection, repository: str, pr: int, head: str) -> bool:
    return any((row.verb, row.head) == ("ok", head) for row in commands_of(connection, repository, pr))


def accepted(connection: Connection, repository: str, pr: int, head: str) -> list[str]:
    """The `-k` expressions of this commit's `/gate accept` commands. An empty one accepts everything."""
    rows = commands_of(connection, repository, pr)
    return list(dict.fromkeys(row.expression for row in rows if (row.verb, row.head) == ("accept", head)))
