"""What `gate bisect drivers` asks of the database."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, null, select, true

from gate.db.connection import Database
from gate.db.tables import results, run_devices, runs, stacks
from gate.engine.bisection.setups import UNKNOWN, Observation
from gate.engine.history.facts import BUILD
from gate.engine.records import FAILING, Stack
from gate.engine.selection import Matcher

MOST_TESTS = 200
_FAILED = [*FAILING, "known_failure"]
_IDENTIFYING = ("bundled", "gate_version", "committed_at", "changes", "files", "source")


def recorded_stacks(database: Database) -> dict[str, Stack]:
    with database.reading() as connection:
        rows = connection.execute(select(stacks.c.digest, stacks.c.record))
        return {digest: Stack.model_validate(record) for digest, record in rows}


def failing_tests(database: Database, selected: Matcher, run_ids: Collection[str] | None = None) -> list[str]:
    """Those that failed last come first."""
    query = select(results.c.test).select_from(results.join(run_devices).join(runs))
    query = query.where(results.c.outcome.in_(_FAILED), _among(run_ids))
    with database.reading() as connection:
        tests = connection.scalars(query.order_by(results.c.run_device.desc()))
        return list(filter(selected, dict.fromkeys(tests)))


def observations(
    database: Database, tests: list[str], known: Mapping[str, Stack], run_ids: Collection[str] | None = None
) -> dict[str, list[Observation]]:
    """Every pass and failure of these tests, in the order that they were stored."""
    failed = results.c.outcome.in_(_FAILED)
    reason = case((failed, results.c.record["reason"].as_string()), else_=null())
    query = select(results.c.test, results.c.run_device, failed, reason)
    query = query.where(results.c.test.in_(tests), results.c.outcome.in_([*_FAILED, "pass"]))
    found: dict[str, dict[int, Observation]] = {test: {} for test in tests}
    with database.reading() as connection:
        passes, built = _passes(connection, known, run_ids)
        for test, number, fails, why in connection.execute(query):
            if (seen := passes.get(number)) and (fails or number not in found[test]):
                found[test][number] = replace(seen, failed=True, reason=why or "") if fails else seen
    if BUILD in found:  # a run records a build only when it fails
        found[BUILD] = {number: passes[number] for number in built} | found[BUILD]
    return {test: [own[number] for number in sorted(own)] for test, own in found.items()}


def _passes(
    connection: Connection, known: Mapping[str, Stack], run_ids: Collection[str] | None
) -> tuple[dict[int, Observation], list[int]]:
    """What a pass on each device of each run would be, and the devices on which a project's code has run."""
    query = select(
        run_devices.c.number,
        run_devices.c.stack,
        run_devices.c.uuid,
        run_devices.c.outcomes,
        runs.c.commit,
        runs.c.dirty,
        runs.c.started_at,
        *(runs.c.record[name].label(name) for name in _IDENTIFYING),
    ).select_from(run_devices.join(runs))
    passes, built = {}, []
    for row in connection.execute(query.where(_among(run_ids))):
        started_at = row.started_at.replace(tzinfo=row.started_at.tzinfo or UTC)
        own_time = row.committed_at and not row.bundled
        if row.stack in known:  # unless it was stored a moment ago
            passes[row.number] = Observation(
                stack=known[row.stack],
                failed=False,
                code=_code(row),
                committed_at=datetime.fromisoformat(row.committed_at) if own_time else started_at,
                started_at=started_at,
                uuid=row.uuid,
                reported=row.source == "reported",
            )
            built += [row.number] * ("pass" in row.outcomes and not row.bundled)
    return passes, built


def _code(row: Any) -> str:
    if row.bundled:
        return f"gate {row.gate_version}"
    if row.commit and not row.dirty:
        return str(row.commit)
    if not (row.commit or row.files):
        return UNKNOWN
    changes = hashlib.sha256(repr((row.changes, sorted(row.files.items()))).encode()).hexdigest()
    return f"{row.commit or 'files'}+{changes[:6]}"


def _among(run_ids: Collection[str] | None) -> ColumnElement[bool]:
    return true() if run_ids is None else runs.c.id.in_(run_ids)
