"""Storing runs and loading them. A stored run never changes."""

from collections.abc import Sequence

from sqlalchemy import select

from gate.db import tables
from gate.db.connection import Database
from gate.db.rows import load_in, store_in
from gate.engine.records import Run

_MAX_IDS_PER_QUERY = 500  # databases limit a statement's parameters


def stored_ids(database: Database, ids: Sequence[str]) -> set[str]:
    stored: set[str] = set()
    with database.reading() as connection:
        for start in range(0, len(ids), _MAX_IDS_PER_QUERY):
            wanted = tables.runs.c.id.in_(ids[start : start + _MAX_IDS_PER_QUERY])
            stored.update(connection.scalars(select(tables.runs.c.id).where(wanted)))
    return stored


def store(database: Database, run: Run) -> bool:
    """Store the run in one transaction. Returns False if it was there already."""
    return bool(store_all(database, [run]))


def store_all(database: Database, runs: Sequence[Run]) -> int:
    """Store the runs in one transaction. Returns how many were new."""
    with database.writing() as connection:
        return sum(store_in(connection, run) for run in runs)


def load(database: Database, run_id: str) -> Run | None:
    with database.reading() as connection:
        return load_in(connection, run_id)
