"""The repositories that are served, with their saved cases, pull requests and `/gate` commands."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Select, insert, select, update

from gate.db.server.tables import Now, cases, commands, insert_new, pulls, repositories, storable_text

SETTLING_S = 2  # GitHub's times count whole seconds, so a change just after a read may leave no trace


@dataclass(frozen=True)
class RepositoryRow:
    name: str
    private: bool
    default_branch: str  # empty until GitHub has been asked
    polled_s: float | None
    url: str
    tip: str


@dataclass(frozen=True)
class PullRow:
    pr: int
    title: str
    author: str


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


def record_poll(
    connection: Connection, name: str, *, private: bool, default_branch: str, url: str = ""
) -> None:
    row = update(repositories).where(repositories.c.name == name).values(url=storable_text(url))
    connection.execute(row.values(private=private, default_branch=default_branch, polled_s=Now()))


def make_private(connection: Connection, name: str) -> None:
    connection.execute(update(repositories).where(repositories.c.name == name).values(private=True))


def store_cases(connection: Connection, repository: str, files: Mapping[str, bytes], run: str = "") -> None:
    """Each run keeps its own. A file's name depends on its input alone, but it also says where it failed."""
    for name, content in files.items():
        insert_new(connection, cases, repository=repository, name=_case_key(name, run), content=content)


def _case_key(name: str, run: str) -> str:
    return f"{run}/{name}" if run else name


def _case_row(repository: str, name: str, run: str) -> Select[Any]:
    """The run's own case, or else one that was stored with no run."""
    keys = cases.c.name.in_([_case_key(name, run), name])
    return select(cases.c.name).where(cases.c.repository == repository, keys).order_by(cases.c.name == name)


def case(connection: Connection, repository: str, name: str, run: str = "") -> bytes | None:
    content: bytes | None = connection.scalar(
        _case_row(repository, name, run).with_only_columns(cases.c.content)
    )
    return content


def has_case(connection: Connection, repository: str, name: str, run: str = "") -> bool:
    return connection.scalar(_case_row(repository, name, run)) is not None


def record_pull(
    connection: Connection, repository: str, pr: int, *, open: bool, seen: str, read_s: float, **texts: str
) -> None:
    """`texts` are its title and its author, where GitHub still gives them."""
    values = {"open": open, "read_s": read_s} | {name: storable_text(texts[name]) for name in texts}
    if not insert_new(connection, pulls, repository=repository, pr=pr, seen=seen, seen_s=Now(), **values):
        row = update(pulls).where(pulls.c.repository == repository, pulls.c.pr == pr)
        connection.execute(row.where(pulls.c.seen != seen).values(seen=seen, seen_s=Now()))
        connection.execute(row.values(values))


def open_pulls(connection: Connection, repository: str) -> dict[int, str]:
    """The fingerprint of each open pull request, or "" if it must be read once more."""
    rows = connection.execute(select(pulls).where(pulls.c.repository == repository, pulls.c.open))
    return {row.pr: row.seen if row.read_s > row.seen_s + SETTLING_S else "" for row in rows}


def pulls_of(connection: Connection, repository: str, numbers: Iterable[int]) -> dict[int, PullRow]:
    query = select(*pulls.c["pr", "title", "author"])
    query = query.where(pulls.c.repository == repository, pulls.c.pr.in_(list(numbers)))
    return {row.pr: PullRow(*row) for row in connection.execute(query)}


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
