"""The schema. A change here needs a migration in migrations/versions."""

import hashlib

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
)

REVISION = "0006"  # the newest migration
INDEX_REVISION = "0005"  # the newest that changes `entries` or `facts`, which are then rebuilt
MAX_INTEGER = 2**31 - 1
MAX_LABEL_CHARS = 600  # PostgreSQL indexes 2,704 bytes at most, and a character may take four


class LabelColumn(TypeDecorator[str]):
    """Outside text, in a column that is only searched. The row's `record` has it as it was given."""

    impl = Text
    cache_ok = True
    max_chars = MAX_LABEL_CHARS

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        """Text that PostgreSQL would refuse, for a NUL or its length, is cut and ends in its hash."""
        if value is None or (len(value) <= self.max_chars and "\0" not in value):
            return value
        start = value.replace("\0", " ")[: self.max_chars - 32]
        return start + hashlib.sha256(value.encode()).hexdigest()[:32]


class ShortLabelColumn(LabelColumn):
    impl = String(64)  # type: ignore[assignment]
    cache_ok = True
    max_chars = 64


metadata = MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "pk": "pk_%(table_name)s",
    }
)

# Columns exist for what queries ask; `record` holds the whole of what was stored.
runs = Table(
    "runs",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("id", ShortLabelColumn, nullable=False, unique=True),
    Column("digest", String(64), nullable=False),
    Column("repository", LabelColumn, nullable=False),  # under which it is filed; the run may name a fork
    Column("commit", ShortLabelColumn, index=True),
    Column("dirty", Boolean, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("record", JSON, nullable=False),
)

stacks = Table(
    "stacks",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("card", LabelColumn, nullable=False, index=True),
    Column("record", JSON, nullable=False),
)

# One device in one run, with the count of each outcome.
run_devices = Table(
    "run_devices",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("run", ForeignKey("runs.number"), nullable=False, index=True),
    Column("stack", ForeignKey("stacks.digest"), nullable=False, index=True),
    Column("device", LabelColumn, nullable=False),
    Column("uuid", LabelColumn, nullable=False),
    Column("outcomes", JSON, nullable=False),
    Column("cases", Integer, nullable=False),
)

results = Table(
    "results",
    metadata,
    Column("run_device", ForeignKey("run_devices.number"), primary_key=True),
    Column("position", Integer, primary_key=True),  # in the run file
    Column("test", LabelColumn, nullable=False),
    Column("outcome", String(16), nullable=False),
    Column("record", JSON, nullable=False),
    Index(None, "outcome", "run_device"),
    Index(None, "test", "run_device"),
)

benchmarks = Table(
    "benchmarks",
    metadata,
    Column("run_device", ForeignKey("run_devices.number"), primary_key=True),
    Column("position", Integer, primary_key=True),  # in the run file
    Column("name", LabelColumn, nullable=False),
    Column("record", JSON, nullable=False),
    Column("pairs", JSON, nullable=False),  # the samples, which reports need not read
    Index(None, "name", "run_device"),
)

# Reports read these two, which are derived from the rest. engine/history/summary.py has their records.
facts = Table(
    "facts",
    metadata,
    Column("number", Integer, primary_key=True),  # in the order of storage
    Column("digest", String(64), nullable=False, unique=True),
    Column("record", Text, nullable=False),  # JSON
)

entries = Table(
    "entries",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("run", ForeignKey("runs.id"), nullable=False),
    Column("run_device", ForeignKey("run_devices.number")),  # null for an architecture that was compiled for
    Column("revision", ForeignKey("facts.number"), nullable=False),
    Column("setup", ForeignKey("facts.number"), nullable=False),
    Column("summary", ForeignKey("facts.number"), nullable=False),
    Column("roster", ForeignKey("facts.number"), nullable=False),
    Column("started_s", Double, nullable=False),
    Column("cases", Integer, nullable=False),
    Index(None, "setup", "started_s"),
    Index(None, "revision", "started_s"),
)
