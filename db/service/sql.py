"""What SQLite and PostgreSQL spell differently."""

from typing import Any

from sqlalchemy import Connection, Double, Table, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

MAX_MESSAGE_CHARS = 10_000


class Now(FunctionElement[float]):
    """The database's clock, which all replicas share, in seconds since 1970."""

    type = Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _on_postgresql(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM statement_timestamp()) AS double precision)"


@compiles(Now, "sqlite")
def _on_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


def now(connection: Connection) -> float:
    return connection.execute(select(Now())).scalar_one()


def insert_new(connection: Connection, table: Table, **values: Any) -> bool:
    """Returns False, and changes nothing, if the key is taken."""
    dialect = postgresql if connection.dialect.name == "postgresql" else sqlite
    row = dialect.insert(table).values(values).on_conflict_do_nothing()
    return connection.execute(row.returning(*table.primary_key)).first() is not None


def message(text: str) -> str:
    """Outside text, as a Text column takes it."""
    return text[:MAX_MESSAGE_CHARS].replace("\0", " ").encode(errors="replace").decode()
