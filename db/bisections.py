"""What `gate bisect drivers` asks of the database."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from sqlalchemy import ColumnElement, Connection, case, select, true

from gate.db.connection import Database
from gate.db.tables import results, run_devices, runs, stacks
from gate.engine.bisection.setups import UNKNOWN, Observation
from gate.engine.history.facts import WRONG, revision_of
from gate.engine.records import BUILD, JUDGED, Run, Stack
from gate.engine.records.status import decisive
from gate.engine.selection import Matcher

MAX_TESTS = 50


def recorded_stacks(database: Database) -> dict[str, Stack]:
    with database.reading() as connection:
        rows = connection.execute(select(stacks.c.digest, stacks.c.record))
        return {digest: Stack.model_validate(record) for digest, record in rows}


def failing_tests(
    database: Database, selected: Matcher, run_ids: Collection[str] | None = None, *, commit: str = ""
) -> list[str]:
    """Those that failed last come first."""
    query = select(results.c.test).select_from(results.join(run_devices).join(runs))
    query = query.where(results.c.outcome.in_(WRONG), _among(run_ids))
    if commit:
        query = query.where(runs.c.commit.startswith(commit, autoescape=True))
    with database.reading() as connection:
        tests = connection.scalars(query.order_by(results.c.run_device.desc()))
        return list(filter(selected, dict.fromkeys(tests)))


def observations(
    database: Database, tests: list[str], known: Mapping[str, Stack], run_ids: Collection[str] | None = None
) -> dict[str, list[Observation]]:
    """Every pass and failure of these tests, in the order that they were stored."""
    failed = results.c.outcome.in_(WRONG)
    # Records are read whole: PostgreSQL cannot take a field out of JSON that holds a NUL.
    record = case((failed, results.c.record))
    query = select(results.c.test, results.c.run_device, results.c.outcome, record)
    query = query.where(results.c.test.in_(tests), results.c.outcome.in_(JUDGED))
    with database.reading() as connection:
        passes, built = _passes(connection, known, run_ids)
        rows = connection.execute(query)
        failures = decisive(((test, number), outcome, fails) for test, number, outcome, fails in rows)
    found: dict[str, dict[int, Observation]] = {test: {} for test in tests}
    for (test, number), fails in failures.items():
        if seen := passes.get(number):
            found[test][number] = replace(seen, failed=True, reason=fails["reason"]) if fails else seen
    if BUILD in found:  # a run records a build only when it fails
        found[BUILD] = {number: passes[number] for number in built} | found[BUILD]
    return {test: [own[number] for number in sorted(own)] for test, own in found.items()}


def _passes(
    connection: Connection, known: Mapping[str, Stack], run_ids: Collection[str] | None
) -> tuple[dict[int, Observation], list[int]]:
    """What a pass on each device of each run would be, and the devices on which a project's code has run."""
    device = run_devices.c
    query = select(device.number, device.stack, device.uuid, device.outcomes, runs.c.record)
    query = query.select_from(run_devices.join(runs)).where(_among(run_ids))
    passes, built = {}, []
    for number, stack, uuid, outcomes, record in connection.execute(query):
        if stack in known:  # unless it was stored a moment ago
            run = Run.model_validate(record | {"results": [], "devices": [], "comparison": None})
            passes[number] = Observation(
                stack=known[stack],
                failed=False,
                code=revision_of(run).code or UNKNOWN,
                committed_at=(None if run.bundled else run.committed_at) or run.started_at,
                started_at=run.started_at,
                uuid=uuid,
                reported=run.source == "reported",
            )
            if "pass" in outcomes and not run.bundled:
                built.append(number)
    return passes, built


def _among(run_ids: Collection[str] | None) -> ColumnElement[bool]:
    return true() if run_ids is None else runs.c.id.in_(run_ids)
