"""Pull requests, and the commands that were given in them."""

from dataclasses import dataclass

from sqlalchemy import Connection, insert, select, update

from gate.db.service.sql import Now, insert_new, message
from gate.db.service.tables import commands, pulls

SETTLING_S = 2  # GitHub's times count whole seconds, so a change just after a read may leave no trace


@dataclass(frozen=True)
class CommandRow:
    """One `/gate` line of a comment, and what came of it."""

    comment: int
    line: int
    author: str
    verb: str  # empty if it was refused or withdrawn
    head: str
    expression: str
    reply: str


def note(connection: Connection, repository: str, pr: int, *, open: bool, seen: str, read_s: float) -> None:
    values = {"open": open, "read_s": read_s}
    if not insert_new(connection, pulls, repository=repository, pr=pr, seen=seen, seen_s=Now(), **values):
        row = update(pulls).where(pulls.c.repository == repository, pulls.c.pr == pr)
        connection.execute(row.where(pulls.c.seen != seen).values(seen=seen, seen_s=Now()))
        connection.execute(row.values(values))


def open_ones(connection: Connection, repository: str) -> dict[int, str]:
    """How each was last seen, or "" where it must be read once more."""
    rows = connection.execute(select(pulls).where(pulls.c.repository == repository, pulls.c.open))
    return {row.pr: row.seen if row.read_s > row.seen_s + SETTLING_S else "" for row in rows}


def comment_id(connection: Connection, repository: str, pr: int) -> int | None:
    query = select(pulls.c.comment).where(pulls.c.repository == repository, pulls.c.pr == pr)
    comment: int | None = connection.scalar(query)
    return comment


def keep_comment_id(connection: Connection, repository: str, pr: int, comment: int) -> None:
    row = update(pulls).where(pulls.c.repository == repository, pulls.c.pr == pr)
    connection.execute(row.values(comment=comment))


def given(connection: Connection, repository: str, pr: int) -> list[CommandRow]:
    query = select(*commands.c["comment", "line", "author", "verb", "head", "expression", "reply"])
    query = query.where(commands.c.repository == repository, commands.c.pr == pr)
    return [
        CommandRow(*row) for row in connection.execute(query.order_by(commands.c.comment, commands.c.line))
    ]


def record(connection: Connection, repository: str, pr: int, one: CommandRow) -> None:
    texts = {"expression": message(one.expression), "reply": message(one.reply)}
    connection.execute(insert(commands).values(repository=repository, pr=pr, **vars(one) | texts))


def withdraw(connection: Connection, repository: str, pr: int, one: CommandRow, reply: str) -> None:
    row = update(commands).where(commands.c.repository == repository, commands.c.pr == pr)
    row = row.where(commands.c.comment == one.comment, commands.c.line == one.line)
    connection.execute(row.values(verb="", reply=message(reply)))


def is_approved(connection: Connection, repository: str, pr: int, head: str) -> bool:
    return any((one.verb, one.head) == ("ok", head) for one in given(connection, repository, pr))


def accepted(connection: Connection, repository: str, pr: int, head: str) -> list[str]:
    """An empty expression takes everything."""
    own = given(connection, repository, pr)
    return list(dict.fromkeys(one.expression for one in own if (one.verb, one.head) == ("accept", head)))
