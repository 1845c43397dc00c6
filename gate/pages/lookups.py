"""The database queries that only the pages need. Each is about one repository."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, func, select, union

from gate.db.rows import load_in
from gate.db.server.tables import jobs, targets
from gate.db.tables import benchmarks, results, run_devices, runs, stacks
from gate.engine.history.summary import WRONG
from gate.engine.records import Outcome, Result, Run, Stack
from gate.engine.records.benchmark import Benchmark
from gate.pages.dashboard import Dashboard

MAX_RUNS, MAX_COMMITS, MAX_TIMINGS = 500, 50, 200
MIN_ID_CHARS = 6


@dataclass(frozen=True)
class RunListing:
    """One device of a run, without its results."""

    run: str
    commit: str | None
    started_at: datetime
    source: str
    kind: str
    stack: Stack
    outcomes: dict[Outcome, int]


def run_id_of(dashboard: Dashboard, spelling: str) -> str | None:
    """A run by its id, or by the start or the end of it, if only one fits."""
    own = select(runs.c.id).where(dashboard.runs)
    if exact := dashboard.connection.scalar(own.where(runs.c.id == spelling)):
        return str(exact)
    if not re.fullmatch(rf"[\w-]{{{MIN_ID_CHARS},64}}", spelling, re.ASCII):
        return None
    alike = runs.c.id.istartswith(spelling, autoescape=True) | runs.c.id.iendswith(spelling, autoescape=True)
    found = dashboard.connection.scalars(own.where(alike).limit(2)).all()
    return found[0] if len(found) == 1 else None


def _at(commit: str) -> ColumnElement[bool]:
    """An imported run may give only the start of the hash."""
    return func.lower(runs.c.commit).in_({commit, *(commit[:digits] for digits in range(7, 64))})


def runs_at(dashboard: Dashboard, commit: str) -> list[RunListing]:
    return newest_runs(dashboard, _at(commit))


def comparisons_at(dashboard: Dashboard, commit: str) -> list[Run]:
    query = select(runs.c.id, runs.c.record).where(dashboard.runs, runs.c.commit == commit)
    rows = dashboard.connection.execute(query.order_by(runs.c.number.desc()).limit(MAX_RUNS))
    compared = [run_id for run_id, record in rows if record.get("comparison")]
    loaded = (load_in(dashboard.connection, run_id, samples=False) for run_id in reversed(compared))
    return [run for run in loaded if run and run.comparison and not run.comparison.calibration]


def newest_runs(dashboard: Dashboard, *wanted: ColumnElement[bool], most: int = MAX_RUNS) -> list[RunListing]:
    newest = select(runs.c.number).where(dashboard.runs, *wanted)
    order = (runs.c.started_at.desc(), runs.c.number.desc())
    # Records are read whole: PostgreSQL cannot take a field out of JSON that holds a NUL.
    columns = (runs.c.id, runs.c.commit, runs.c.started_at, runs.c.record)
    query = select(*columns, stacks.c.record, run_devices.c.outcomes)
    query = query.select_from(runs.join(run_devices).join(stacks))
    query = query.where(runs.c.number.in_(newest.order_by(*order).limit(most)))
    rows = dashboard.connection.execute(query.order_by(*order, run_devices.c.number))
    return [
        RunListing(
            run=run_id,
            commit=commit,
            started_at=at.replace(tzinfo=at.tzinfo or UTC),
            source=record["source"],
            kind=next((kind for kind in ("comparison", "drift") if record.get(kind)), "run"),
            stack=Stack(**stack),
            outcomes=outcomes,
        )
        for run_id, commit, at, record, stack, outcomes in rows
    ]


def commits_like(dashboard: Dashboard, spelling: str) -> list[str]:
    """The known commits that start like this, or with which it starts. They need not have a run yet."""
    repository = dashboard.repository
    known = union(
        select(func.lower(runs.c.commit).label("name")).where(dashboard.runs),
        select(targets.c.head).where(targets.c.repository == repository),
        select(jobs.c.head).where(jobs.c.repository == repository),
    ).subquery()
    shorter = known.c.name.in_([spelling[:digits] for digits in range(7, min(len(spelling), 64))])
    alike = select(known.c.name).where(known.c.name.startswith(spelling, autoescape=True) | shorter)
    return sorted(dashboard.connection.scalars(alike.order_by(known.c.name).limit(MAX_COMMITS)))


@dataclass(frozen=True)
class Timing:
    """One device of a run that timed a benchmark."""

    device: int
    run: str
    commit: str | None
    stack: Stack


def newest_timings(dashboard: Dashboard, name: str) -> list[Timing]:
    """The last that was stored on each card and backend."""
    query = select(benchmarks.c.run_device, runs.c.id, runs.c.commit, stacks.c.record)
    query = query.select_from(benchmarks.join(run_devices).join(runs).join(stacks))
    query = query.where(benchmarks.c.name == name, dashboard.runs).order_by(benchmarks.c.run_device.desc())
    rows = dashboard.connection.execute(query.limit(MAX_TIMINGS)).all()
    newest = {(stack["card"], stack["backend"]): (*row, stack) for *row, stack in reversed(rows)}
    return [
        Timing(device, run, commit, Stack(**stack))
        for _, (device, run, commit, stack) in sorted(newest.items())
    ]


def pull_request_of(connection: Connection, run_id: str) -> int | None:
    pr: int | None = (
        connection.execute(select(runs.c.record).where(runs.c.id == run_id)).scalar_one().get("pr")
    )
    return pr


def benchmarks_on(connection: Connection, device: int) -> list[Benchmark]:
    query = (
        select(benchmarks.c.record).where(benchmarks.c.run_device == device).order_by(benchmarks.c.position)
    )
    return list(map(Benchmark.model_validate, connection.scalars(query)))


def failure_positions(connection: Connection, run_ids: Collection[str]) -> dict[tuple[str, ...], int]:
    """The index of each failure in its run's results, by run, device and test."""
    query = select(runs.c.id, results.c.record, results.c.position)
    query = query.select_from(runs.join(run_devices).join(results))
    rows = connection.execute(query.where(runs.c.id.in_(run_ids), results.c.outcome.in_(WRONG)))
    failures = ((run_id, Result.model_validate(record), position) for run_id, record, position in rows)
    return {(run_id, result.device, result.test): position for run_id, result, position in failures}
