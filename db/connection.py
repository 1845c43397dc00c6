"""Opening a database, and bringing its schema up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import SQLAlchemyError

from gate.db.tables import REVISION
from gate.engine.errors import UsageError

BUSY_TIMEOUT_S = 60
CONNECT_TIMEOUT_S = 10
_WRITE_LOCK = 0x67617465  # names PostgreSQL's advisory lock


def database_url(location: str) -> URL:
    """A SQLAlchemy URL, or the path of a SQLite file."""
    if "://" not in location:
        return URL.create("sqlite", database=str(Path(location).expanduser()))
    try:
        url = make_url(location)
    except (SQLAlchemyError, ValueError):
        raise UsageError("cannot read the database URL; it looks like sqlite:///gate.db") from None
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def is_absent(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file()


class Database:
    def __init__(self, url: URL) -> None:
        self._name = (
            url.database if url.get_backend_name() == "sqlite" else url.set(query={}).render_as_string()
        )
        if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
            raise UsageError("a SQLite database needs a file, as in sqlite:///gate.db")
        if url.get_backend_name() not in ("sqlite", "postgresql"):
            raise UsageError(f"cannot use the database {self._name}: gate works with SQLite and PostgreSQL")
        with self._explained():
            self._engine = _create_engine(url)
        with self.reading() as connection:
            current = _revision(connection) == REVISION
        if not current:
            self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """One snapshot, which writers do not change meanwhile."""
        with self._explained(), self._engine.connect() as connection:
            if connection.dialect.name == "postgresql":
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction. Writers take turns, so each sees all that came before it."""
        with self._explained(), self._engine.execution_options(writing=True).begin() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _WRITE_LOCK})
            yield connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, ImportError) as error:
            cause = str(getattr(error, "orig", None) or error).splitlines()[0]
            if isinstance(error, ImportError):
                cause += '; PostgreSQL needs the extra, as in pip install "gpu-kernel-gate[postgres]"'
            raise UsageError(f"cannot use the database {self._name}: {cause}") from None

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        from gate.db.runs import reindex

        config = Config()
        config.set_main_option(
            "script_location", str(Path(__file__).parent / "migrations").replace("%", "%%")
        )
        with self.writing() as connection:
            if _revision(connection) == REVISION:  # another process came first
                return
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError:
                found = _revision(connection)
                raise UsageError(
                    f"the database {self._name} has schema {found}, from a newer gate or another program"
                ) from None
            reindex(connection)


def _create_engine(url: URL) -> Engine:
    if url.get_backend_name() != "sqlite":
        defaults = {"connect_timeout": str(CONNECT_TIMEOUT_S), "client_encoding": "utf8"}
        return create_engine(url.set(query={**defaults, **url.query}), poolclass=NullPool)
    # Python's sqlite3 would begin transactions too late to cover a check followed by a write, or DDL.
    engine = create_engine(
        url, poolclass=NullPool, connect_args={"timeout": BUSY_TIMEOUT_S, "isolation_level": None}
    )

    @event.listens_for(engine, "connect")
    def enforce_foreign_keys(driver_connection: Any, _: object) -> None:
        driver_connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if connection.get_execution_options().get("writing") else "BEGIN"
        )

    return engine


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
