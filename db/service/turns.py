"""Whose turn it is to talk to GitHub.

It is a row with an expiry. An advisory lock would pass on the moment that the database restarts, while
its holder may still be in the middle of a request.
"""

from sqlalchemy import Connection, or_, select, update

from gate.db.service.sql import Now, insert_new
from gate.db.service.tables import turns


def take(connection: Connection, holder: str, lease_s: float) -> bool:
    """Take the turn if it is free, or ours already."""
    free = update(turns).where(or_(turns.c.holder == holder, turns.c.until_s <= Now()))
    if connection.execute(free.values(holder=holder, until_s=Now() + lease_s)).rowcount:
        return True
    row = {"name": "github", "holder": holder, "until_s": Now() + lease_s, "paused_until_s": 0}
    return insert_new(connection, turns, **row)


def keep(connection: Connection, holder: str, lease_s: float) -> bool:
    """False if another replica has had the turn since we took it."""
    own = update(turns).where(turns.c.holder == holder)
    return bool(connection.execute(own.values(until_s=Now() + lease_s)).rowcount)


def give_up(connection: Connection, holder: str) -> None:
    connection.execute(update(turns).where(turns.c.holder == holder).values(until_s=0))


def pause(connection: Connection, wait_s: float) -> None:
    connection.execute(update(turns).values(paused_until_s=Now() + wait_s))


def is_paused(connection: Connection) -> bool:
    return bool(connection.scalar(select(turns.c.paused_until_s > Now())))
