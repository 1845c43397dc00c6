from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from gate.db import runs, tables
from gate.db.connection import Database, database_url
from gate.engine.errors import UsageError
from gate.engine.records import Run
from tests import rigs
from tests.records import run_of


@pytest.fixture
def url(tmp_path):
    return database_url(str(tmp_path / "gate.db"))


def count(database, table):
    with database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def test_the_migrations_build_the_tables_that_the_code_expects(url):
    with Database(url).reading() as connection:
        context = MigrationContext.configure(connection)

        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_storing_a_run_twice_changes_nothing(url):
    database, run = Database(url), run_of({"a": "pass", "'; DROP TABLE runs; --": "fail"})

    assert [runs.store(database, run), runs.store(database, run)] == [True, False]
    assert runs.load(database, run.id) == run
    assert count(database, tables.results) == 2


def test_a_stored_run_cannot_be_changed(url):
    database, run = Database(url), run_of({"a": "fail"})
    runs.store(database, run)

    with pytest.raises(UsageError, match="runs never change"):
        runs.store(database, run_of({"a": "pass"}, id=run.id))
    assert runs.load(database, run.id) == run


@pytest.mark.parametrize(
    "path", sorted((rigs.REPOSITORY / "results").glob("*.json")), ids=lambda path: path.name
)
def test_the_projects_own_run_files_open_whole(url, path):
    run = Run.model_validate_json(path.read_text())
    runs.store(Database(url), run)

    assert runs.load(Database(url), run.id) == run


def test_writers_that_start_together_lose_nothing(url):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: runs.store(Database(url), run_of({"a": "pass"})), range(6)))

    assert (count(Database(url), tables.runs), count(Database(url), tables.stacks)) == (6, 1)


def test_a_database_from_a_newer_gate_is_left_alone(url):
    with Database(url).writing() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(UsageError, match="schema 9999, from a newer gate"):
        Database(url)
