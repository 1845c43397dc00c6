"""Writing the index that reports read. It holds nothing that the stored runs do not."""

import hashlib
import json

from sqlalchemy import Connection, insert, select

from gate.db.tables import MAX_INTEGER, entries, facts
from gate.engine.history.facts import revision_of, summaries_of
from gate.engine.records import Record, Run


def index(connection: Connection, run: Run, devices: dict[str, int], *, calibration: bool) -> None:
    """`devices` gives each device's row in run_devices."""
    revision = intern(connection, revision_of(run))
    rows = [
        {
            "run": run.id,
            "run_device": None if found.device is None else devices[found.device],
            "revision": revision,
            "setup": intern(connection, found.setup),
            "summary": intern(connection, found.summary),
            "roster": intern(connection, found.roster),
            "started_s": run.started_at.timestamp(),
            "cases": min(found.cases, MAX_INTEGER),
        }
        for found in summaries_of(run, calibration=calibration)
    ]
    if rows:
        connection.execute(insert(entries), rows)


def intern(connection: Connection, fact: Record) -> int:
    """The fact's number. Equal facts share one."""
    text = json.dumps(fact.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()
    known: int | None = connection.scalar(select(facts.c.number).where(facts.c.digest == digest))
    row = insert(facts).values(digest=digest, record=text)
    return known or connection.execute(row.returning(facts.c.number)).scalar_one()
