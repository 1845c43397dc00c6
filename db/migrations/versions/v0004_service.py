"""The service's tokens, runners, jobs and outbox."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("name", sa.String(64), nullable=False, index=True),
        sa.Column("role", sa.String(16), nullable=False),
        sa.Column("digest", sa.String(64), nullable=False, unique=True),
        sa.Column("repositories", sa.JSON, nullable=False),
        sa.Column("created_s", sa.Double, nullable=False),
        sa.Column("revoked_s", sa.Double),
    )
    op.create_table(
        "repositories",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("private", sa.Boolean, nullable=False),
        sa.Column("default_branch", sa.Text, nullable=False),
        sa.Column("polled_s", sa.Double),
    )
    op.create_table(
        "runners",
        sa.Column("token", sa.Integer, sa.ForeignKey("tokens.number"), primary_key=True),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("gate_version", sa.Text, nullable=False),
        sa.Column("repositories", sa.JSON, nullable=False),
        sa.Column("takes_forks", sa.Boolean, nullable=False),
        sa.Column("seen_s", sa.Double, nullable=False),
    )
    op.create_table(
        "slots",
        sa.Column("runner", sa.Integer, sa.ForeignKey("runners.token"), primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("rig", sa.String(64), nullable=False),
        sa.Column("stacks", sa.JSON, nullable=False),
        sa.Column("present", sa.Boolean, nullable=False),
    )
    op.create_table(
        "pulls",
        sa.Column("repository", sa.Text, sa.ForeignKey("repositories.name"), primary_key=True),
        sa.Column("pr", sa.Integer, primary_key=True),
        sa.Column("open", sa.Boolean, nullable=False),
        sa.Column("seen", sa.Text, nullable=False),
        sa.Column("seen_s", sa.Double, nullable=False),
        sa.Column("read_s", sa.Double, nullable=False),
        sa.Column("comment", sa.BigInteger),
    )
    op.create_table(
        "targets",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("repository", sa.Text, sa.ForeignKey("repositories.name"), nullable=False),
        sa.Column("event", sa.String(16), nullable=False),
        sa.Column("pr", sa.Integer),
        sa.Column("head", sa.String(64), nullable=False, index=True),
        sa.Column("branch", sa.Text, nullable=False),
        sa.Column("base", sa.String(64), nullable=False),
        sa.Column("fork", sa.Boolean, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("policy", sa.JSON, nullable=False),
        sa.Column("check", sa.JSON, nullable=False),
        sa.Column("created_s", sa.Double, nullable=False),
        sa.Index("ix_targets_repository_state", "repository", "state"),
        sa.Index("ix_targets_repository_pr", "repository", "pr"),
    )
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("repository", sa.Text, sa.ForeignKey("repositories.name"), nullable=False),
        sa.Column("target", sa.Integer, sa.ForeignKey("targets.number"), index=True),
        sa.Column("pr", sa.Integer),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("head", sa.String(64), nullable=False),
        sa.Column("fork", sa.Boolean, nullable=False),
        sa.Column("order", sa.JSON, nullable=False),
        sa.Column("rig", sa.String(64), nullable=False),
        sa.Column("card", sa.Text, nullable=False),
        sa.Column("driver", sa.Text, nullable=False),
        sa.Column("stacks", sa.JSON, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("pinned", sa.Boolean, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("lease", sa.String(64), unique=True),
        sa.Column("runner", sa.Integer, sa.ForeignKey("tokens.number")),
        sa.Column("slot", sa.Text),
        sa.Column("lease_until_s", sa.Double),
        sa.Column("deadline_s", sa.Double, nullable=False),
        sa.Column("created_s", sa.Double, nullable=False),
        sa.Column("started_s", sa.Double),
        sa.Column("finished_s", sa.Double),
        sa.Column("run", sa.String(64), sa.ForeignKey("runs.id"), unique=True),
        sa.Column("bisection", sa.JSON),
        sa.Column("error", sa.Text, nullable=False),
        sa.Index("ix_jobs_state_rig_number", "state", "rig", "number"),
        sa.Index("ix_jobs_repository_pr", "repository", "pr"),
    )
    op.create_table(
        "commands",
        sa.Column("repository", sa.Text, sa.ForeignKey("repositories.name"), primary_key=True),
        sa.Column("pr", sa.Integer, primary_key=True),
        sa.Column("comment", sa.BigInteger, primary_key=True),
        sa.Column("line", sa.Integer, primary_key=True),
        sa.Column("author", sa.Text, nullable=False),
        sa.Column("verb", sa.String(16), nullable=False),
        sa.Column("head", sa.String(64), nullable=False),
        sa.Column("expression", sa.Text, nullable=False),
        sa.Column("reply", sa.Text, nullable=False),
    )
    op.create_table(
        "cases",
        sa.Column("repository", sa.Text, sa.ForeignKey("repositories.name"), primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "deliveries",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("received_s", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "tasks",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("repository", sa.Text, nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("due_s", sa.Double, nullable=False, index=True),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("error", sa.Text, nullable=False),
        sa.Index("ix_tasks_repository_kind_subject", "repository", "kind", "subject"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "turns",
        sa.Column("name", sa.String(16), primary_key=True),
        sa.Column("holder", sa.String(64), nullable=False),
        sa.Column("until_s", sa.Double, nullable=False),
        sa.Column("paused_until_s", sa.Double, nullable=False),
    )
