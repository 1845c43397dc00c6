"""`gate import` in processes that race each other, or die. They are forked, which saves their start-up."""

import importlib
import multiprocessing
import os
import signal
import sys

import pytest
from sqlalchemy import Engine, event, func, select

from gate import cli
from gate.db import tables
from gate.db.connection import Database, database_url

pytestmark = pytest.mark.slow

forking = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Write a CSV file of `tests` results at each of `commits`."""
    monkeypatch.chdir(tmp_path)
    for module in (
        "alembic.command",
        "psycopg",
        "gate.runners.importer.read",
        "gate.runners.config.project",
        "gate.db.runs",
        "gate.reports.document",
    ):
        importlib.import_module(module)  # once, and not in each process

    def table(name, commits, tests):
        rows = (f"2026-01-01,{c:07x},T4,vulkan,{name}_{t},pass\n" for c in commits for t in range(tests))
        (path := tmp_path / f"{name}.csv").write_text(
            "date,commit,card,backend,test,outcome\n" + "".join(rows)
        )
        return str(path)

    return table


def start_import(url, *files, first=lambda: None):
    def main():
        first()
        sys.argv = ["gate", "import", "--db", url, *files]
        cli.main()

    process = forking.Process(target=main)
    process.start()
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def counts(url):
    with Database(database_url(url)).reading() as connection:
        wanted = (tables.runs, tables.entries, tables.results, tables.stacks)
        return [connection.scalar(select(func.count()).select_from(table)) for table in wanted]


def test_eight_writers_of_a_new_database_lose_and_duplicate_nothing(db_url, table):
    shared, together = table("shared", range(3), 10), forking.Barrier(8)

    writers = [
        start_import(db_url, table(f"own{n}", range(2), 10), shared, first=together.wait) for n in range(8)
    ]

    assert [finish(writer) for writer in writers] == [0] * 8
    assert counts(db_url) == [8 * 2 + 3, 8 * 2 + 3, (8 * 2 + 3) * 10, 1]


def test_a_kill_during_an_import_leaves_none_of_its_file(db_url, table):
    def die_at_the_third_run():
        written = []

        @event.listens_for(Engine, "after_cursor_execute")
        def count(connection, cursor, statement, *_):
            written.append(statement.startswith("INSERT INTO results"))
            if sum(written) == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    earlier, large = table("earlier", [9], 5), table("large", range(4), 50)
    assert finish(start_import(db_url, earlier)) == 0

    assert finish(start_import(db_url, large, first=die_at_the_third_run)) == -signal.SIGKILL
    assert counts(db_url) == [1, 1, 5, 1]

    assert finish(start_import(db_url, large)) == 0
    assert counts(db_url) == [5, 5, 205, 1]
