"""The server's schema, and portable SQL for it. Times are seconds since 1970, by the database's clock."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    String,
    Table,
    Text,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from gate.db.tables import LabelColumn, ShortLabelColumn, metadata

Serial = BigInteger().with_variant(Integer, "sqlite")
MAX_MESSAGE_CHARS = 10_000

tokens = Table(
    "tokens",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("name", ShortLabelColumn, nullable=False, index=True),
    Column("role", String(16), nullable=False),
    Column("digest", String(64), nullable=False, unique=True),
    Column("repositories", JSON, nullable=False),  # an empty list means all
    Column("created_s", Double, nullable=False),
    Column("revoked_s", Double),
)

repositories = Table(
    "repositories",
    metadata,
    Column("name", LabelColumn, primary_key=True),
    Column("private", Boolean, nullable=False),  # true until GitHub has said otherwise
    Column("default_branch", LabelColumn, nullable=False),
    Column("polled_s", Double),
    Column("url", Text, nullable=False, server_default=""),  # of its page on GitHub
    Column("tip", ShortLabelColumn, nullable=False, server_default=""),  # of main, as far as `commits` goes
)

# What GitHub says of the main branch's commits, and of other commits that have runs.
commits = Table(
    "commits",
    metadata,
    Column("repository", ForeignKey("repositories.name"), primary_key=True),
    Column("name", ShortLabelColumn, primary_key=True),
    Column("tree", ShortLabelColumn, nullable=False),  # empty if GitHub was asked, and could not place it
    Column("time_s", Double, nullable=False),
    Column("parents", Text, nullable=False),  # with spaces between them
)

# What each runner last offered.
runners = Table(
    "runners",
    metadata,
    Column("token", ForeignKey("tokens.number"), primary_key=True),
    Column("digest", String(64), nullable=False),
    Column("gate_version", LabelColumn, nullable=False),
    Column("repositories", JSON, nullable=False),  # those allowed by its owner, its token and the server
    Column("takes_forks", Boolean, nullable=False),
    Column("seen_s", Double, nullable=False),
)

slots = Table(
    "slots",
    metadata,
    Column("runner", ForeignKey("runners.token"), primary_key=True),
    Column("name", LabelColumn, primary_key=True),
    Column("rig", String(64), nullable=False),  # HardwareConfig.key: the same card and drivers share it
    Column("stacks", JSON, nullable=False),
    Column("present", Boolean, nullable=False),
)

pulls = Table(
    "pulls",
    metadata,
    Column("repository", ForeignKey("repositories.name"), primary_key=True),
    Column("pr", Integer, primary_key=True),
    Column("open", Boolean, nullable=False),
    Column("seen", Text, nullable=False),  # a fingerprint; if a poll finds another, the PR is read again
    Column("seen_s", Double, nullable=False),  # when the fingerprint last changed
    Column("read_s", Double, nullable=False),
    Column("comment", BigInteger),  # GitHub's id of gate's comment
    Column("title", Text, nullable=False, server_default=""),
    Column("author", Text, nullable=False, server_default=""),
)

# A commit that needs a verdict: the head of a pull request, of main, or of a merge queue's entry.
targets = Table(
    "targets",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("repository", ForeignKey("repositories.name"), nullable=False),
    Column("event", String(16), nullable=False),  # pr, main or branch
    Column("pr", Integer),
    Column("head", ShortLabelColumn, nullable=False, index=True),
    Column("branch", LabelColumn, nullable=False),  # the base branch, or main itself
    Column("base", ShortLabelColumn, nullable=False),  # the commit whose policy applies
    Column("fork", Boolean, nullable=False),
    Column("state", String(16), nullable=False),  # current, draft, closed or superseded
    Column("policy", JSON, nullable=False),
    Column("check", JSON, nullable=False),  # what was last posted to GitHub
    Column("created_s", Double, nullable=False),
    Index(None, "repository", "state"),
    Index(None, "repository", "pr"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("repository", ForeignKey("repositories.name"), nullable=False),
    Column("target", ForeignKey("targets.number"), index=True),  # a bisection needs none
    Column("pr", Integer),
    Column("kind", String(16), nullable=False),  # compare, run, bisect or drift
    Column("head", ShortLabelColumn, nullable=False),
    Column("fork", Boolean, nullable=False),
    Column("order", JSON, nullable=False),  # the JobSpec
    Column("rig", String(64), nullable=False),  # as in slots; empty for a required card that nobody offers
    Column("card", LabelColumn, nullable=False),
    Column("driver", LabelColumn, nullable=False),
    Column("stacks", JSON, nullable=False),
    Column("reason", LabelColumn, nullable=False),  # why it was queued, if not for a new commit
    Column("pinned", Boolean, nullable=False),  # to `runner` and `slot`
    Column("state", String(16), nullable=False),  # queued, leased, done, error, expired or cancelled
    Column("attempts", Integer, nullable=False),
    Column("lease", String(64), unique=True),  # the newest attempt's
    Column("runner", ForeignKey("tokens.number")),
    Column("slot", LabelColumn),
    Column("lease_until_s", Double),
    Column("deadline_s", Double, nullable=False),  # to leave the queue, then to finish
    Column("created_s", Double, nullable=False),
    Column("started_s", Double),
    Column("finished_s", Double),
    Column("run", ForeignKey("runs.id"), unique=True),
    Column("bisection", JSON(none_as_null=True)),
    Column("error", Text, nullable=False),
    Column("stop_reason", String(16)),  # of a job that was cancelled or expired
    Column("exit_code", Integer),  # of its run, as it was when the job ended
    Index(None, "state", "rig", "number"),
    Index(None, "repository", "pr"),
)

# The `/gate` comments that were read, so that each command runs once.
commands = Table(
    "commands",
    metadata,
    Column("repository", ForeignKey("repositories.name"), primary_key=True),
    Column("pr", Integer, primary_key=True),
    Column("comment", BigInteger, primary_key=True),
    Column("line", Integer, primary_key=True),
    Column("author", LabelColumn, nullable=False),
    Column("verb", String(16), nullable=False),  # empty if it was refused
    Column("head", ShortLabelColumn, nullable=False),  # the commit that it names, else the head at the time
    Column("expression", Text, nullable=False),
    Column("reply", Text, nullable=False),
)

cases = Table(
    "cases",
    metadata,
    Column("repository", ForeignKey("repositories.name"), primary_key=True),
    Column("name", LabelColumn, primary_key=True),  # RUN/FILE, or FILE alone if no run is known
    Column("content", LargeBinary, nullable=False),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("id", ShortLabelColumn, primary_key=True),
    Column("received_s", Double, nullable=False, index=True),
)

# Background work. Requests only add rows, so none waits for a lock. Equal rows are merged into one task.
tasks = Table(
    "tasks",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("repository", LabelColumn, nullable=False),
    Column("kind", String(16), nullable=False),
    Column("subject", LabelColumn, nullable=False),
    Column("due_s", Double, nullable=False, index=True),
    Column("failures", Integer, nullable=False),
    Column("error", Text, nullable=False),
    Index(None, "repository", "kind", "subject"),
    sqlite_autoincrement=True,
)

# The leader lease. Its one row says which replica may talk to GitHub.
turns = Table(
    "turns",
    metadata,
    Column("name", String(16), primary_key=True),
    Column("holder", String(64), nullable=False),
    Column("until_s", Double, nullable=False),
    Column("paused_until_s", Double, nullable=False),  # by a rate limit
)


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
    """Insert a row. Returns False, and changes nothing, if its key is taken."""
    dialect = postgresql if connection.dialect.name == "postgresql" else sqlite
    row = dialect.insert(table).values(values).on_conflict_do_nothing()
    return connection.execute(row.returning(*table.primary_key)).first() is not None


def storable_text(text: str) -> str:
    """Shorten text from outside, and remove what a Text column cannot hold."""
    return text[:MAX_MESSAGE_CHARS].replace("\0", " ").encode(errors="replace").decode()
