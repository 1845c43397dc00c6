"""The database queries that only the pages need. Each is about one repository."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, func, select, union

from gate.db.queries import of_repository
from gate.db.rows import load_in
from gate.db.server.tables import jobs, targets
from gate.db.tables import results, run_devices, runs, stacks
from gate.engine.history.summary import WRONG
from gate.engine.records import Outcome, Result, Run, Stack

MAX_RUNS, MAX_COMMITS = 500, 50


@dataclass(frozen=True)
class RunListing:
    """One device of a run, without its results."""

    run: str
    commit: str | None
    started_at: datetime
    source: str
    compared: bool
    stack: Stack
    outcomes: dict[Outcome, int]


def run(connection: Connection, repository: str, run_id: str) -> Run | None:
    number = connection.scalar(select(runs.c.number).where(runs.c.id == run_id, of_repository(repository)))
    return None if number is None else load_in(connection, run_id)


def runs_at(connection: Connection, repository: str, commit: str) -> list[RunListing]:
    """A commit's runs, newest first. An imported run may give only the start of the hash."""
    spellings = {commit, *(commit[:digits] for digits in range(7, 64))}
    return newest_runs(connection, repository, func.lower(runs.c.commit).in_(spellings))


def newest_runs(connection: Connection, repository: str, *wanted: ColumnElement[bool]) -> list[RunListing]:
    newest = select(runs.c.number).where(of_repository(repository), *wanted)
    order = (runs.c.started_at.desc(), runs.c.number.desc())
    # Records are read whole: PostgreSQL cannot take a field out of JSON that holds a NUL.
    columns = (runs.c.id, runs.c.commit, runs.c.started_at, runs.c.record)
    query = select(*columns, stacks.c.record, run_devices.c.outcomes)
    query = query.select_from(runs.join(run_devices).join(stacks))
    query = query.where(runs.c.number.in_(newest.order_by(*order).limit(MAX_RUNS)))
    rows = connection.execute(query.order_by(*order, run_devices.c.number))
    return [
        RunListing(
            run=run_id,
            commit=commit,
            started_at=at.replace(tzinfo=at.tzinfo or UTC),
            source=record["source"],
            compared=bool(record.get("comparison")),
            stack=Stack(**stack),
            outcomes=outcomes,
        )
        for run_id, commit, at, record, stack, outcomes in rows
    ]


def commits_like(connection: Connection, repository: str, start: str) -> list[str]:
    """The known commits whose hashes start like this, whether they have a run or still wait for one."""
    known = union(
        select(func.lower(runs.c.commit).label("name")).where(of_repository(repository)),
        select(targets.c.head).where(targets.c.repository == repository),
        select(jobs.c.head).where(jobs.c.repository == repository),
    ).subquery()
    alike = select(known.c.name).where(known.c.name.startswith(start, autoescape=True))
    return sorted(connection.scalars(alike.order_by(known.c.name).limit(MAX_COMMITS)))


def failure_positions(connection: Connection, run_ids: Collection[str]) -> dict[tuple[str, ...], int]:
    """The index of each failure in its run's results, by run, device and test."""
    query = select(runs.c.id, results.c.record, results.c.position)
    query = query.select_from(runs.join(run_devices).join(results))
    rows = connection.execute(query.where(runs.c.id.in_(run_ids), results.c.outcome.in_(WRONG)))
    failures = ((run_id, Result.model_validate(record), position) for run_id, record, position in rows)
    return {(run_id, result.device, result.test): position for run_id, result, position in failures}
