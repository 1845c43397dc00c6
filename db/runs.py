"""Storing a run, and reading it back whole. A stored run is never changed."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC

from sqlalchemy import Connection, insert, select

from gate.db import tables
from gate.db.connection import Database
from gate.engine.errors import UsageError
from gate.engine.records import Run, TestedDevice


def store(database: Database, run: Run) -> bool:
    """All of the run or none. Returns False if it was there already."""
    return bool(store_all(database, [run]))


def store_all(database: Database, runs: Sequence[Run]) -> int:
    """All of the runs or none. Returns how many were new."""
    with database.writing() as connection:
        return sum(_store(connection, run) for run in runs)


def _store(connection: Connection, run: Run) -> bool:
    """A comparison's base becomes a run of its own, which the head's record names."""
    digest = run.digest
    stored = connection.scalar(select(tables.runs.c.digest).where(tables.runs.c.id == run.id))
    if stored == digest:
        return False
    if stored:
        raise UsageError(f"run {run.id} is already stored with other content, and runs never change")
    record = run.model_dump(mode="json", exclude={"results", "benchmarks", "base"})
    if run.base:
        _store(connection, run.base)
        record["base_id"] = run.base.id
    row = insert(tables.runs).values(
        id=run.id,
        digest=digest,
        repository=run.repository,
        commit=run.commit,
        dirty=run.dirty,
        started_at=run.started_at.astimezone(UTC),
        record=record,
    )
    number = connection.execute(row.returning(tables.runs.c.number)).scalar_one()
    for device in run.devices:
        _store_device(connection, run, number, device)
    return True


def _store_device(connection: Connection, run: Run, run_number: int, device: TestedDevice) -> None:
    stack, digest = device.stack, device.stack.digest
    if not connection.scalar(select(tables.stacks.c.digest).where(tables.stacks.c.digest == digest)):
        connection.execute(
            insert(tables.stacks).values(digest=digest, card=stack.card, record=stack.model_dump(mode="json"))
        )
    own = {position: result for position, result in enumerate(run.results) if result.device == device.id}
    row = insert(tables.run_devices).values(
        run=run_number,
        stack=digest,
        device=device.id,
        uuid=device.uuid,
        outcomes=Counter(result.outcome for result in own.values()),
        cases=sum(result.cases for result in own.values()),
    )
    number = connection.execute(row.returning(tables.run_devices.c.number)).scalar_one()
    rows = [
        {
            "run_device": number,
            "position": position,
            "test": result.test,
            "outcome": result.outcome,
            "record": result.model_dump(mode="json", exclude_defaults=True),
        }
        for position, result in own.items()
    ]
    if rows:
        connection.execute(insert(tables.results), rows)
    cells = [
        {
            "run_device": number,
            "position": position,
            "name": cell.name,
            "record": cell.model_dump(mode="json", exclude_defaults=True, exclude={"pairs"}),
            "pairs": [pair.model_dump(mode="json") for pair in cell.pairs],
        }
        for position, cell in enumerate(run.benchmarks)
        if cell.device == device.id
    ]
    if cells:
        connection.execute(insert(tables.benchmarks), cells)


def load(database: Database, run_id: str) -> Run | None:
    with database.reading() as connection:
        run = connection.execute(select(tables.runs).where(tables.runs.c.id == run_id)).first()
        if run is None:
            return None
        results, cells = (
            connection.execute(
                select(table)
                .join(tables.run_devices)
                .where(tables.run_devices.c.run == run.number)
                .order_by(table.c.position)
            ).all()
            for table in (tables.results, tables.benchmarks)
        )
    parts = {
        "results": [row.record for row in results],
        "benchmarks": [row.record | {"pairs": row.pairs} for row in cells],
        "base": load(database, run.record["base_id"]) if "base_id" in run.record else None,
    }
    return Run.model_validate(run.record | parts)
