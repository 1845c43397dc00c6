"""Only the mount table is made up: no test can mount NFS."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from gate.db.connection import Database, database_url
from gate.db.runs import load, store
from tests.support.records import run_of


@pytest.fixture
def serve_on(tmp_path, monkeypatch):
    def opened(file_system):
        table = {"/": "nfs", str(tmp_path): file_system, str(tmp_path / "gate"): "nfs"}
        mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in table.items()]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
        return closing(Database(database_url(str(tmp_path / "gate.db")), pooled=True))

    return opened


def journal_of(folder):
    with closing(sqlite3.connect(folder / "gate.db")) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def test_a_server_keeps_a_write_ahead_log_only_on_a_local_disk(serve_on, tmp_path):
    runs = []
    for file_system, journal in (("nfs4", "delete"), ("ext4", "wal"), ("lustre", "delete")):
        with serve_on(file_system) as database:
            runs.append(run_of({"a": "pass"}))
            store(database, runs[-1])

            assert [load(database, run.id) for run in runs] == runs
            assert journal_of(tmp_path) == journal


def test_a_database_whose_log_is_in_use_still_opens(serve_on):
    with serve_on("ext4") as first:
        store(first, run := run_of({"a": "pass"}))
        with serve_on("nfs") as second:
            assert load(second, run.id) == run
