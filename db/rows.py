"""Turning a run into rows and back, and writing the index that reports read."""

import hashlib
import json
from collections import Counter
from datetime import UTC

from sqlalchemy import Connection, delete, insert, select, update

from gate.db import tables
from gate.db.tables import MAX_INTEGER, entries, facts
from gate.engine.errors import UsageError
from gate.engine.history.summary import code_of, summaries_of
from gate.engine.records import Record, Run, TestedDevice


def store_in(connection: Connection, run: Run, *, calibration: bool = False) -> bool:
    """Returns False if the run was there already. A comparison's base is stored as a run of its own."""
    digest = run.digest
    stored = connection.scalar(select(tables.runs.c.digest).where(tables.runs.c.id == run.id))
    # A run that an earlier release stored has the digest of its old format.
    if stored and (stored == digest or load_in(connection, run.id) == run):
        return False
    if stored:
        raise UsageError(f"run {run.id} is already stored with other content, and runs never change")
    record = run.model_dump(mode="json", exclude={"results", "benchmarks", "base"})
    if run.base:
        store_in(connection, run.base, calibration=run.comparison is not None and run.comparison.calibration)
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
    devices = {device.id: _store_device(connection, run, number, device) for device in run.devices}
    _index(connection, run, devices, calibration=calibration)
    return True


def _store_device(connection: Connection, run: Run, run_number: int, device: TestedDevice) -> int:
    stack, digest = device.stack, device.stack.digest
    if not connection.scalar(select(tables.stacks.c.digest).where(tables.stacks.c.digest == digest)):
        connection.execute(
            insert(tables.stacks).values(digest=digest, card=stack.card, record=stack.model_dump(mode="json"))
        )
    results = {position: result for position, result in enumerate(run.results) if result.device == device.id}
    row = insert(tables.run_devices).values(
        run=run_number,
        stack=digest,
        device=device.id,
        uuid=device.uuid,
        outcomes=Counter(result.outcome for result in results.values()),
        cases=min(sum(result.cases for result in results.values()), MAX_INTEGER),
    )
    number: int = connection.execute(row.returning(tables.run_devices.c.number)).scalar_one()
    rows = [
        {
            "run_device": number,
            "position": position,
            "test": result.test,
            "outcome": result.outcome,
            "record": result.model_dump(mode="json", exclude_defaults=True),
        }
        for position, result in results.items()
    ]
    if rows:
        connection.execute(insert(tables.results), rows)
    benchmarks = [
        {
            "run_device": number,
            "position": position,
            "name": bench.name,
            "record": bench.model_dump(mode="json", exclude_defaults=True, exclude={"pairs"}),
            "pairs": [pair.model_dump(mode="json") for pair in bench.pairs],
        }
        for position, bench in enumerate(run.benchmarks)
        if bench.device == device.id
    ]
    if benchmarks:
        connection.execute(insert(tables.benchmarks), benchmarks)
    return number


def load_in(connection: Connection, run_id: str, *, samples: bool = True) -> Run | None:
    """Without `samples`, the benchmarks have no pairs. No verdict and no page needs those."""
    run = connection.execute(select(tables.runs).where(tables.runs.c.id == run_id)).first()
    if run is None:
        return None
    results, benchmarks = (
        connection.execute(
            select(table.c.record, *more)
            .join(tables.run_devices)
            .where(tables.run_devices.c.run == run.number)
            .order_by(table.c.position)
        ).all()
        for table, more in (
            (tables.results, []),
            (tables.benchmarks, [tables.benchmarks.c.pairs] if samples else []),
        )
    )
    parts = {
        "results": [row.record for row in results],
        "benchmarks": [row.record | {"pairs": row.pairs if samples else []} for row in benchmarks],
        "base": load_in(connection, run.record["base_id"]) if "base_id" in run.record else None,
    }
    return Run.model_validate(run.record | parts)


def reindex(connection: Connection) -> None:
    """Rebuild the index from the stored runs."""
    connection.execute(delete(tables.entries))
    connection.execute(delete(tables.facts))
    records = connection.scalars(select(tables.runs.c.record))
    calibrations = {r.get("base_id") for r in records if (r.get("comparison") or {}).get("calibration")}
    stored = select(*tables.runs.c["number", "id", "repository"]).order_by(tables.runs.c.number)
    for number, run_id, repository in connection.execute(stored).all():
        query = select(tables.run_devices.c.number).where(tables.run_devices.c.run == number)
        numbers = connection.scalars(query.order_by(tables.run_devices.c.number)).all()
        if run := load_in(connection, run_id):
            devices = dict(zip((device.id for device in run.devices), numbers, strict=True))
            _index(connection, run, devices, calibration=run.id in calibrations)
            if repository != tables.LabelColumn().process_bind_param(run.repository, connection.dialect):
                file_under(connection, run, repository)


def file_under(connection: Connection, run: Run, repository: str) -> None:
    """Make a stored run count for another repository than it names. The run itself does not change.

    A fork's branches and pull requests are not the project's, so only the commit says where the run belongs.
    """
    code = code_of(run).model_copy(
        update={"repository": repository, "event": "local", "pr": None, "branch": None}
    )
    connection.execute(update(tables.runs).where(tables.runs.c.id == run.id).values(repository=repository))
    connection.execute(
        update(entries).where(entries.c.run == run.id).values(revision=intern(connection, code))
    )


def _index(connection: Connection, run: Run, devices: dict[str, int], *, calibration: bool) -> None:
    """`devices` gives each device's row in run_devices."""
    revision = intern(connection, code_of(run))
    rows = [
        {
            "run": run.id,
            "run_device": None if summary.device is None else devices[summary.device],
            "revision": revision,
            "setup": intern(connection, summary.setup),
            "summary": intern(connection, summary.summary),
            "roster": intern(connection, summary.judged_tests),
            "started_s": run.started_at.timestamp(),
            "cases": min(summary.cases, MAX_INTEGER),
        }
        for summary in summaries_of(run, calibration=calibration)
    ]
    if rows:
        connection.execute(insert(entries), rows)


def intern(connection: Connection, fact: Record) -> int:
    """Store a summary in `facts`, unless an equal one is there, and return its number."""
    text = json.dumps(fact.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    known: int | None = connection.scalar(select(facts.c.number).where(facts.c.digest == digest))
    row = insert(facts).values(digest=digest, record=text)
    return known or connection.execute(row.returning(facts.c.number)).scalar_one()
