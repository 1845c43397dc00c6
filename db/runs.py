"""Storing runs and loading them. A stored run never changes."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from gate.db import tables
from gate.db.connection import Database
from gate.db.rows import load_in, store_in
from gate.engine.gating.shards import merging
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
        new = [run for run in runs if store_in(connection, run)]
        for commit in {run.commit for run in new if run.shard and run.commit}:
            _merge_shards(connection, commit)
        return len(new)


def _merge_shards(connection: Connection, commit: str) -> None:
    """Once every shard is here, their whole is stored too: only that can list a card as passing."""
    stored = connection.execute(
        select(tables.runs.c.id, tables.runs.c.record).where(tables.runs.c.commit == commit)
    )
    records = {row.id: row.record for row in stored}
    shards = [run for id in records if records[id].get("shard") and (run := load_in(connection, id))]
    for whole in {run.id: run for run in merging(shards).values()}.values():
        if whole.id not in records:
            store_in(connection, whole)


def load(database: Database, run_id: str) -> Run | None:
    with database.reading() as connection:
        return load_in(connection, run_id)
