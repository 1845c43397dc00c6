"""Opening a database, and bringing its schema up to date."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, make_url, text
from sqlalchemy.exc import SQLAlchemyError

from gate.db.tables import INDEX_REVISION, REVISION
from gate.engine.errors import UsageError

BUSY_TIMEOUT_S = 60
CONNECT_TIMEOUT_S = 10
_WRITE_LOCK_KEY = 0x67617465  # of PostgreSQL's advisory lock
_POOL = {"pool_size": 12, "max_overflow": 20, "pool_pre_ping": True}
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "afpfs", "9p", "virtiofs", "vboxsf", "fuse."),
    *("lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "gfs2", "ocfs2"),
)


class DatabaseError(UsageError):
    """The database cannot be reached, or refused a statement."""


def database_url(location: str) -> URL:
    """A SQLAlchemy URL, or the path of a SQLite file."""
    if "://" not in location:
        if re.search(r"(?:^|\s)(?:host|dbname|password)=|:.*@|^postgres\w*(?:\+\w+)?(?::|//)", location):
            raise UsageError("cannot read the database URL; it looks like postgresql://user@host/name")
        return URL.create("sqlite", database=str(Path(location).expanduser()))
    try:
        url = make_url(location)
    except (SQLAlchemyError, ValueError):
        raise UsageError("cannot read the database URL; it looks like sqlite:///gate.db") from None
    if url.get_backend_name() != "sqlite" and "@" in f"{url.host}{url.database}":
        # The rest of the password would be shown as the host's name.
        raise UsageError("cannot read the database URL; write an @ in its password as %40")
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def is_absent(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file()


class Database:
    """A SQLite or PostgreSQL database. Opening it migrates its schema."""

    def __init__(self, url: URL, *, pooled: bool = False) -> None:
        """`pooled` is for a server: it keeps connections open, and chooses SQLite's journal mode."""
        is_sqlite = url.get_backend_name() == "sqlite"
        self._name = url.database if is_sqlite else url.set(query={}).render_as_string()
        if is_sqlite and url.database in (None, "", ":memory:"):
            raise UsageError("a SQLite database needs a file, as in sqlite:///gate.db")
        if url.get_backend_name() not in ("sqlite", "postgresql"):
            raise UsageError(f"cannot use the database {self._name}: gate works with SQLite and PostgreSQL")
        with self._translating_errors():
            self._engine = _create_engine(url, pooled=pooled)
        if pooled and is_sqlite:
            self._choose_journal(Path(url.database or ""))
        self._writer = self._engine.execution_options(writing=True)
        with self.reading() as connection:
            current = _revision(connection) == REVISION
        if not current:
            self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A consistent snapshot, which concurrent writes do not change."""
        with self._translating_errors(), self._engine.connect() as connection:
            if connection.dialect.name == "postgresql":
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that holds the global write lock, so it sees all earlier ones that held it."""
        with self.writing_concurrently() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _WRITE_LOCK_KEY})
            yield connection

    @contextmanager
    def writing_concurrently(self) -> Iterator[Connection]:
        """A transaction without the global lock. On PostgreSQL it waits only for the rows it touches."""
        with self._translating_errors(), self._writer.begin() as connection:
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, sqlite3.Error, ImportError) as error:
            cause = str(getattr(error, "orig", None) or error).splitlines()[0]
            if isinstance(error, ImportError):
                cause += '; PostgreSQL needs the extra, as in pip install "gpu-kernel-gate[postgres]"'
            raise DatabaseError(f"cannot use the database {self._name}: {cause}") from None

    def _choose_journal(self, file: Path) -> None:
        """Use a write-ahead log, so that readers do not block writers. The file stores the choice.

        The log needs shared memory, which a network file system does not give (sqlite.org/wal.html).
        """
        with self._translating_errors(), closing(sqlite3.connect(file, timeout=BUSY_TIMEOUT_S)) as connection:
            if not _is_on_a_network(file):
                connection.execute("PRAGMA journal_mode = WAL")
                return
            # While another process has the log open, it stays. An exclusive lock needs no shared memory.
            with suppress(sqlite3.OperationalError):
                connection.execute("PRAGMA busy_timeout = 0")
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
                connection.execute("PRAGMA journal_mode = DELETE")

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        from gate.db.rows import reindex

        config = Config()
        migrations = Path(__file__).parent / "migrations"
        config.set_main_option("script_location", str(migrations).replace("%", "%%"))
        with self.writing() as connection:
            if (before := _revision(connection)) == REVISION:  # another process came first
                return
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError:
                schema = _revision(connection)
                raise UsageError(
                    f"the database {self._name} has schema {schema}, from a newer gate or another program"
                ) from None
            if (before or "") < INDEX_REVISION:
                reindex(connection)


def _is_on_a_network(file: Path) -> bool:
    import psutil

    real = file.resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    nearest = next((kinds[path] for path in (real, *real.parents) if path in kinds), "")
    return nearest.startswith(_NETWORK_FILE_SYSTEMS)


def _create_engine(url: URL, *, pooled: bool) -> Engine:
    pool: dict[str, Any] = _POOL if pooled else {"poolclass": NullPool}
    if url.get_backend_name() != "sqlite":
        defaults = {"connect_timeout": str(CONNECT_TIMEOUT_S), "client_encoding": "utf8"}
        return create_engine(url.set(query={**defaults, **url.query}), **pool)
    # Python's sqlite3 would begin transactions too late to cover a check followed by a write, or DDL.
    engine = create_engine(url, connect_args={"timeout": BUSY_TIMEOUT_S, "isolation_level": None}, **pool)

    @event.listens_for(engine, "connect")
    def configure(driver_connection: Any, _: object) -> None:
        driver_connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        is_writing = connection.get_execution_options().get("writing")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_writing else "BEGIN")

    return engine


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
