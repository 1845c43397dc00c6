"""The databases of release 0.1.0."""

import json

import pytest
from sqlalchemy import update

from gate.db import queries, runs
from gate.db.connection import Database, database_url
from gate.db.tables import REVISION
from gate.engine.history.status import statuses
from tests.e2e.released import stored

pytestmark = pytest.mark.slow

DERIVED = {"alembic_version", "entries", "facts"}


def migrated(location):
    return Database(database_url(location))


def test_migration_keeps_every_row_and_field(old_database):
    before = stored.rows(old_database)
    assert [name for name, rows in before.items() if not rows] == []
    assert before["alembic_version"] == [{"version_num": "0004"}]

    migrated(old_database)

    after = stored.rows(old_database)
    for row in before["benchmarks"]:
        row["record"] = stored.todays_benchmark(row["record"])
    assert stored.losses({name: rows for name, rows in before.items() if name not in DERIVED}, after) == []
    assert after["alembic_version"] == [{"version_num": REVISION}]
    indexed = [[(row["run"], row["run_device"]) for row in tables["entries"]] for tables in (before, after)]
    assert indexed[0] == indexed[1]


def test_every_run_loads_whole(old_database):
    old = {id: stored.in_todays_format(run) for id, run in stored.runs_in(stored.rows(old_database)).items()}

    database = migrated(old_database)

    assert stored.losses(old, {id: runs.load(database, id).model_dump(mode="json") for id in old}) == []
    assert len(old) == 17
    assert queries.margins(database, stored.NAME) == {
        ("AMD EPYC CPU", f"made-up/{name}"): 0.005 for name in ("prefill", "decode")
    }


def test_stopped_jobs_get_their_reason(old_database):
    migrated(old_database)

    jobs = stored.rows(old_database)["jobs"]

    assert {(job["pr"], job["state"]): job["stop_reason"] for job in jobs if job["stop_reason"]} == {
        (6, "cancelled"): "superseded",
        (7, "cancelled"): "draft",
        (8, "cancelled"): "closed",
        (9, "expired"): "not_taken",
    }


def test_an_imported_benchmark_keeps_its_reporter(old_database):
    """The release wrote a table's `source` column at the end of the note."""
    with stored.connect(old_database) as connection:
        table = stored.tables_of(connection)["benchmarks"]
        benchmark = {"name": "decode", "device": "cpu:0", "note": "a port; source: comment 4"}
        connection.execute(update(table).values(record=benchmark))

    migrated(old_database)

    assert {row["record"]["reporter"] for row in stored.rows(old_database)["benchmarks"]} == {"comment 4"}


def test_the_index_is_derived_anew_from_the_runs(old_database):
    """The release's index lacks the gaps, without which a run with -k would read as complete."""
    old_runs = stored.rows(old_database)["runs"]
    with stored.connect(old_database) as connection:
        table = stored.tables_of(connection)["runs"]
        for run in old_runs:
            record = run["record"] | {"selection": "silu"}
            connection.execute(update(table).where(table.c.id == run["id"]).values(record=record))

    with queries.history(migrated(old_database)) as history:
        shown = {row.status for row in statuses(history)}

    assert "partial" in shown
    assert "pass" not in shown


def test_importing_the_same_run_files_again_changes_nothing(old_database, clone):
    migrated(old_database)
    before = stored.rows(old_database)

    imported = clone.gate("import", *stored.RUN_FILES, "--db", old_database)

    assert imported.code == 0, imported
    assert stored.rows(old_database) == before


def test_importing_the_same_log_again_changes_nothing(old_database, clone):
    log = stored.FOLDER.parents[2] / "data/outputs/test-backend-ops.test.mesa22.3.6.txt"
    given = ["--commit", clone.git("rev-parse", "main"), "--date", "2026-12-01"]
    before = stored.rows(old_database)["runs"]

    imported = clone.gate("import", log, *given, "--db", old_database)

    assert imported.code == 0, imported
    assert stored.rows(old_database)["runs"] == before


def test_the_reports_show_what_was_recorded(old_database, clone):
    def gate(*args):
        ran = clone.gate(*args, "--db", old_database)
        assert ran.code == 0, ran
        return ran.out

    rows = json.loads(gate("report", "--format", "json"))["rows"]
    tail = clone.git("rev-parse", "origin/tail")
    (card,) = json.loads(gate("report", "--card", "cpu", "--commit", tail, "--format", "json"))["cards"]
    listed = [line.split(" | ") for line in gate("supported", "--output", "-").splitlines()]

    assert {(row["card"], row["source"], row["status"]) for row in rows if not row["code"]["line"]} == {
        ("AMD EPYC CPU", "measured", "pass"),
        ("llvmpipe", "reported", "pass"),
    }
    assert [span["result"]["test"] for span in card["unmerged_failures"]] == ["cpu/silu/my_silu[F32]"]
    assert [cells[0] for cells in listed if "pass" in cells] == [
        "| AMD EPYC CPU",
        "| llvmpipe (software device)",
    ]
