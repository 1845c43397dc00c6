"""Storing a run, and reading it back whole. A stored run is never changed."""

from collections import Counter
from datetime import UTC

from sqlalchemy import Connection, insert, select

from gate.db import tables
from gate.db.connection import Database
from gate.engine.errors import UsageError
from gate.engine.records import Run, TestedDevice


def store(database: Database, run: Run) -> bool:
    """All of the run or none. Returns False if it was there already."""
    digest = run.digest
    with database.writing() as connection:
        stored = connection.scalar(select(tables.runs.c.digest).where(tables.runs.c.id == run.id))
        if stored == digest:
            return False
        if stored:
            raise UsageError(f"run {run.id} is already stored with other content, and runs never change")
        row = insert(tables.runs).values(
            id=run.id,
            digest=digest,
            repository=run.repository,
            commit=run.commit,
            dirty=run.dirty,
            started_at=run.started_at.astimezone(UTC),
            record=run.model_dump(mode="json", exclude={"results"}),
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


def load(database: Database, run_id: str) -> Run | None:
    with database.reading() as connection:
        run = connection.execute(select(tables.runs).where(tables.runs.c.id == run_id)).first()
        if run is None:
            return None
        query = (
            select(tables.results.c.record)
            .join(tables.run_devices)
            .where(tables.run_devices.c.run == run.number)
        )
        results = connection.scalars(query.order_by(tables.results.c.position)).all()
    return Run.model_validate(run.record | {"results": results})
