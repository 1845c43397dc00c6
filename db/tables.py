"""The schema. A change here needs a migration in migrations/versions."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    DateTime,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
)

REVISION = "0002"  # the newest migration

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
    Column("id", String(64), nullable=False, unique=True),
    Column("digest", String(64), nullable=False),
    Column("repository", Text, nullable=False),
    Column("commit", String(64), index=True),
    Column("dirty", Boolean, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("record", JSON, nullable=False),
)

stacks = Table(
    "stacks",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("card", Text, nullable=False, index=True),
    Column("record", JSON, nullable=False),
)

# One device in one run, with the count of each outcome, so that reports need not read passing results.
run_devices = Table(
    "run_devices",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("run", ForeignKey("runs.number"), nullable=False, index=True),
    Column("stack", ForeignKey("stacks.digest"), nullable=False, index=True),
    Column("device", Text, nullable=False),
    Column("uuid", Text, nullable=False),
    Column("outcomes", JSON, nullable=False),
    Column("cases", Integer, nullable=False),
)

results = Table(
    "results",
    metadata,
    Column("run_device", ForeignKey("run_devices.number"), primary_key=True),
    Column("position", Integer, primary_key=True),  # in the run file
    Column("test", Text, nullable=False),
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
    Column("name", Text, nullable=False),
    Column("record", JSON, nullable=False),
    Column("pairs", JSON, nullable=False),  # the samples, which reports need not read
)
