import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, NullPool, create_engine, func, select, text

from gate.db import queries, runs, tables
from gate.db.connection import Database, database_url
from gate.db.server import tables as service_tables
from gate.engine.errors import UsageError
from gate.engine.history.card import card_reports
from gate.engine.records import Run
from tests.support import toolchains
from tests.support.records import on, run_of, timing


@pytest.fixture
def url(db_url):
    return database_url(db_url)


def count(database, table):
    with database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def test_the_migrations_build_the_tables_that_the_code_expects(url):
    with Database(url).reading() as connection:
        context = MigrationContext.configure(connection)

        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, service_tables.tokens.metadata) == []


def test_storing_a_run_twice_changes_nothing(url):
    database, run = Database(url), run_of({"a": "pass", "'; DROP TABLE runs; --": "fail"})

    assert [runs.store(database, run), runs.store(database, run)] == [True, False]
    assert runs.load(database, run.id) == run
    assert count(database, tables.results) == 2


def test_a_stored_run_cannot_be_changed(url):
    database, run = Database(url), run_of({"a": "fail"})
    runs.store(database, run)

    with pytest.raises(UsageError, match=run.id):
        runs.store(database, run_of({"a": "pass"}, id=run.id))
    assert runs.load(database, run.id) == run


@pytest.mark.parametrize(
    "path", sorted((toolchains.REPOSITORY / "results").glob("*.json")), ids=lambda path: path.name
)
def test_the_projects_own_run_files_open_whole(url, path):
    run = Run.model_validate_json(path.read_text())
    runs.store(Database(url), run)

    assert runs.load(Database(url), run.id) == run


def test_text_that_postgresql_would_refuse_comes_back_whole(url):
    long = "".join(chr(0x4E00 + n * 7919 % 20_000) for n in range(3000))  # too varied to compress
    database = Database(url)
    for name in ("a\0b", "a\0c", long):
        devices, benchmarks = on(name, uuid=name), [timing(1, name=name)]
        run = run_of({name: "fail"}, id=name, repository=name, devices=devices, benchmarks=benchmarks)
        run = run.model_copy(update={"commit": name})

        assert [runs.store(database, run), runs.store(database, run)] == [True, False]
        assert runs.load(database, name) == run


@pytest.mark.slow
def test_a_database_of_the_first_schema_opens_whole(url):
    stored = [run_of({"a": "fail", "b": "pass"}), run_of({"a": "pass"}, commit=2)]
    config = Config()
    config.set_main_option("script_location", str(toolchains.REPOSITORY / "db/migrations"))
    with create_engine(url, poolclass=NullPool).begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        store_as_0001_did(connection, stored)

    database = Database(url)

    assert [runs.load(database, run.id) for run in stored] == stored
    assert runs.store_all(database, [*stored, run_of({"a": "pass"}, commit=3)]) == 1
    with queries.history(database) as history:
        (card,) = card_reports(history)
    assert [(span.first_bad.label, span.fixed_in.label) for span in card.fixed_failures] == [
        ("1111111", "2222222")
    ]


def store_as_0001_did(connection, stored):
    old = MetaData()
    old.reflect(connection)

    def put(table, **values):
        return connection.execute(old.tables[table].insert().values(values)).inserted_primary_key[0]

    stack = stored[0].devices[0].stack
    put("stacks", digest=stack.digest, card=stack.card, record=stack.model_dump(mode="json"))
    for run in stored:
        record = run.model_dump(mode="json", exclude={"results", "benchmarks", "comparison", "base"})
        columns = run.model_dump(include={"id", "repository", "commit", "dirty", "started_at"})
        number = put("runs", **columns, digest=run.digest, record=record)
        device = put(
            "run_devices", run=number, stack=stack.digest, device="vulkan:0", uuid="", outcomes={}, cases=5
        )
        for position, result in enumerate(run.results):
            record = result.model_dump(mode="json", exclude_defaults=True)
            put(
                "results",
                run_device=device,
                position=position,
                test=result.test,
                outcome=result.outcome,
                record=record,
            )


def test_a_server_that_is_not_there_is_named_without_its_password(tmp_path):
    with pytest.raises(UsageError, match="postgresql") as refused:
        Database(database_url(f"postgres://gate:hunter2@/gate?host={tmp_path}"))

    assert "hunter2" not in str(refused.value)


def test_a_database_from_a_newer_gate_is_left_alone(url):
    with Database(url).writing() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(UsageError, match="9999"):
        Database(url)
