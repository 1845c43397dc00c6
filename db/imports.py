"""What an import asks before it stores."""

from collections.abc import Sequence

from sqlalchemy import select

from gate.db import tables
from gate.db.connection import Database

_IDS_A_QUERY = 500  # databases limit a statement's parameters


def stored_ids(database: Database, ids: Sequence[str]) -> set[str]:
    found: set[str] = set()
    with database.reading() as connection:
        for start in range(0, len(ids), _IDS_A_QUERY):
            wanted = tables.runs.c.id.in_(ids[start : start + _IDS_A_QUERY])
            found.update(connection.scalars(select(tables.runs.c.id).where(wanted)))
    return found
