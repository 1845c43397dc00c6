"""A made-up project with a long record, written in bulk. No card ran any of it."""

import json
import random
import subprocess
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, Table

from gate.db import tables
from gate.db.connection import Database
from gate.db.rows import intern
from gate.engine.history.summary import code_of, summaries_of
from gate.engine.records import Result, Run, Stack, TestedDevice
from gate.engine.records.benchmark import Benchmark

GEFORCE = ["RTX 2080 Ti", "RTX 3060", "RTX 3090", "RTX 4090", "RTX 5090"]
CARDS = [*GEFORCE, "A40", "L4", "T4", "H200", "RTX A6000"]
DRIVERS = [("cuda", "580.95.05"), ("cuda", "615.71.09"), *(("vulkan", f"{n}.71.09") for n in (550, 580, 615))]
STACKS = [
    Stack(card=card, kind="gpu", backend=backend, driver_family="NVIDIA", driver_version=driver)
    for card in CARDS
    for backend, driver in DRIVERS
]
REPOSITORY, TESTS, BENCHMARKS = "team/project", 250, 20
START = datetime(2026, 1, 1, tzinfo=UTC)
_RECORDS: dict[int, str] = {}  # the JSON of each cached result, by its id


def make_repository(root: Path, commits: int) -> None:
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", root], check=True)
    subprocess.run(
        ["git", "remote", "add", "origin", f"https://example.invalid/{REPOSITORY}"], cwd=root, check=True
    )
    stream = "".join(
        f"commit refs/heads/main\ncommitter A <a@example.invalid> {_time(n).timestamp():.0f} +0000\n"
        f"data 0\nM 644 inline version\ndata {len(str(n))}\n{n}\n"
        for n in range(commits)
    )
    subprocess.run(["git", "fast-import", "--quiet"], cwd=root, input=stream, text=True, check=True)


def _time(number: int) -> datetime:
    return START + timedelta(hours=12 * number)


def _runs(root: Path) -> Iterator[Run]:
    """One run for each commit and stack. Regressions come and go, tests flake, and some are renamed."""
    log = subprocess.check_output(["git", "log", "--reverse", "--format=%H %T"], cwd=root, text=True)
    rng, regressions = random.Random(0), []
    for number, (commit, tree) in enumerate(map(str.split, log.splitlines())):
        if rng.random() < 0.2:
            hit = set(rng.sample(range(len(STACKS)), 15)), rng.sample(range(TESTS), 4)
            regressions.append((number + rng.randint(1, 30), *hit))
        regressions = [regression for regression in regressions if regression[0] > number]
        for index, stack in enumerate(STACKS):
            outcomes = dict.fromkeys(range(TESTS - 15, TESTS) if index < 15 else (), "unsupported")
            outcomes |= {
                test: "fail" for _, stacks, tests in regressions if index in stacks for test in tests
            }
            if rng.random() < 0.1:
                outcomes[rng.randrange(TESTS)] = "flaky"
            renamed = number // 10
            results = [
                _result(stack.backend, test + TESTS if test < renamed else test, outcomes.get(test, "pass"))
                for test in range(TESTS)
            ]
            yield _run(number, commit, tree, index, results, rng)


@cache
def _result(backend: str, test: int, outcome: str) -> Result:
    reason = {"pass": None, "unsupported": "needs sm_80"}.get(outcome, "out[0, 3] is 0, allowed 0.71 to 0.72")
    name, variants = f"{backend}/matmul/kernel_{test}[Q4_0]", {"tiled" if test % 3 else "plain": 160}
    return Result(
        test=name, backend=backend, device="0", outcome=outcome, cases=160, reason=reason, variants=variants
    )


def _run(number: int, commit: str, tree: str, index: int, results: list[Result], rng: random.Random) -> Run:
    level = (100 + 7 * (number // 30 % 3)) * (1 + index % 5 / 20)
    benchmarks = [
        Benchmark(name=f"matmul[rows={64 * n}]", device="0", unit="us", value=n * level * rng.gauss(1, 0.004))
        for n in range(1, BENCHMARKS + 1)
    ]
    device = TestedDevice(id="0", uuid=f"card-{index // len(DRIVERS)}", stack=STACKS[index])
    code = {"repository": REPOSITORY, "commit": commit, "tree": tree, "committed_at": _time(number)}
    how = {"suite": "gate_suite.py", "bundled": False, "profile": "smoke", "seed": 0, "source": "measured"}
    return Run(
        **code,
        **how,
        format=2,
        id=f"{commit}-{index}",
        gate_version="0.1.0",
        event="main",
        started_at=_time(number) + timedelta(minutes=index),
        duration_s=60,
        complete=True,
        devices=[device],
        results=results,
        benchmarks=benchmarks,
    )


def fill(database: Database, root: Path) -> None:
    """The rows that storing each run would write, but for the runs' digests."""
    with database.writing() as connection:
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET LOCAL session_replication_role = replica")  # checks no keys
        for index in tables.results.indexes:
            index.drop(connection)
        _copy(connection, tables.stacks, ((s.digest, s.card, s.model_dump_json()) for s in STACKS))
        for number, run in enumerate(_runs(root), 1):
            _write(connection, number, run)
        for index in tables.results.indexes:
            index.create(connection)
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("ANALYZE")  # as autovacuum would


def _write(connection: Connection, number: int, run: Run) -> None:
    (summary,), (device,) = summaries_of(run), run.devices
    record = run.model_dump_json(exclude={"results", "benchmarks", "base"})
    row = (number, run.id, "", run.repository, run.commit, False, str(run.started_at)[:19], record)
    _copy(connection, tables.runs, [row])
    counts = json.dumps(summary.summary.outcomes)
    device_row = (number, number, device.stack.digest, "0", device.uuid, counts, summary.cases)
    _copy(connection, tables.run_devices, [device_row])
    for result in run.results:
        if id(result) not in _RECORDS:
            _RECORDS[id(result)] = result.model_dump_json(exclude_defaults=True)
    results = ((number, n, r.test, r.outcome, _RECORDS[id(r)]) for n, r in enumerate(run.results))
    _copy(connection, tables.results, results)
    records = [(bench.name, bench.model_dump_json(exclude_defaults=True)) for bench in run.benchmarks]
    _copy(connection, tables.benchmarks, ((number, n, *record, "[]") for n, record in enumerate(records)))
    facts = (code_of(run), summary.setup, summary.summary, summary.judged_tests)
    keys = [intern(connection, fact) for fact in facts]
    entry_row = (number, run.id, number, *keys, run.started_at.timestamp(), summary.cases)
    _copy(connection, tables.entries, [entry_row])


def _copy(connection: Connection, table: Table, rows: Iterable[tuple[object, ...]]) -> None:
    cursor = connection.connection.cursor()
    if connection.dialect.name == "sqlite":
        cursor.executemany(f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(table.columns))})", rows)
        return
    with cursor.copy(f"COPY {table.name} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)
