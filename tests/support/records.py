"""Made-up run files, for tests of storage and reports."""

import sqlite3
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import count

from gate.engine.records import Result, Run, Stack, TestedDevice
from gate.engine.records.benchmark import Benchmark

START = datetime(2026, 1, 1, tzinfo=UTC)
_ticks = count()  # each run starts after the last, and all on one day


def run_of(outcomes, *, commit=1, card="RTX 2080 Ti", driver="615.71.09", env=None, **fields):
    """`outcomes` maps test names to outcomes. Commits are numbered in the order that they were made."""
    results = [
        Result(
            test=test,
            backend="vulkan",
            device="vulkan:0",
            outcome=outcome,
            cases=5,
            reason=f"{test} is {outcome}",
        )
        for test, outcome in outcomes.items()
    ]
    defaults = {
        "format": 2,
        "id": str(uuid.uuid4()),
        "gate_version": "0.1.0",
        "repository": "team/kernels",
        "commit": commit and f"{commit:x}" * 40,
        "committed_at": commit and START + timedelta(days=commit),
        "started_at": START + timedelta(days=100, seconds=next(_ticks)),
        "duration_s": 1.0,
        "suite": "gate_suite.py",
        "bundled": False,
        "profile": "smoke",
        "seed": 0,
        "source": "measured",
        "complete": True,
        "devices": on(card, driver=driver, env=env or {}),
        "results": results,
    }
    return Run(**defaults | fields)


def on(card="RTX 2080 Ti", *, uuid="", driver="615.71.09", **fields):
    """The `devices` of a run on another stack."""
    defaults = {"kind": "gpu", "backend": "vulkan", "driver_family": "NVIDIA", "driver_version": driver}
    return [TestedDevice(id="vulkan:0", uuid=uuid, stack=Stack(card=card, **defaults | fields))]


def timing(value, name="pp4096", **fields):
    return Benchmark(name=name, device="vulkan:0", unit="tok/s", better="higher", value=value, **fields)


def unmask(file):
    """Make a database hold what release 0.1.0 would have stored."""
    with closing(sqlite3.connect(file)) as connection, connection:
        for table in ("runs", "stacks", "results", "facts"):
            connection.execute(f"UPDATE {table} SET record = replace(record, '***', 'me:hunter2')")
        connection.execute("UPDATE results SET test = replace(test, '***', 'me:hunter2')")
        for table in ("runs", "facts"):
            connection.execute(f"UPDATE {table} SET digest = 'old' || number")
