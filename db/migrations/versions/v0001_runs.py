"""Runs, stacks, devices and results."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String(64), nullable=False, unique=True),
        sa.Column("digest", sa.String(64), nullable=False),
        sa.Column("repository", sa.Text, nullable=False),
        sa.Column("commit", sa.String(64), index=True),
        sa.Column("dirty", sa.Boolean, nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("record", sa.JSON, nullable=False),
    )
    op.create_table(
        "stacks",
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("card", sa.Text, nullable=False, index=True),
        sa.Column("record", sa.JSON, nullable=False),
    )
    op.create_table(
        "run_devices",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("run", sa.Integer, sa.ForeignKey("runs.number"), nullable=False, index=True),
        sa.Column("stack", sa.String(64), sa.ForeignKey("stacks.digest"), nullable=False, index=True),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("uuid", sa.Text, nullable=False),
        sa.Column("outcomes", sa.JSON, nullable=False),
        sa.Column("cases", sa.Integer, nullable=False),
    )
    op.create_table(
        "results",
        sa.Column("run_device", sa.Integer, sa.ForeignKey("run_devices.number"), primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("test", sa.Text, nullable=False),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("record", sa.JSON, nullable=False),
        sa.Index("ix_results_outcome_run_device", "outcome", "run_device"),
        sa.Index("ix_results_test_run_device", "test", "run_device"),
    )
