"""The index that reports read. gate fills it from the stored runs after migrating."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "facts",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("digest", sa.String(64), nullable=False, unique=True),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "entries",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("run", sa.String(64), sa.ForeignKey("runs.id"), nullable=False),
        sa.Column("run_device", sa.Integer, sa.ForeignKey("run_devices.number")),
        sa.Column("revision", sa.Integer, sa.ForeignKey("facts.number"), nullable=False),
        sa.Column("setup", sa.Integer, sa.ForeignKey("facts.number"), nullable=False),
        sa.Column("summary", sa.Integer, sa.ForeignKey("facts.number"), nullable=False),
        sa.Column("roster", sa.Integer, sa.ForeignKey("facts.number"), nullable=False),
        sa.Column("started_s", sa.Double, nullable=False),
        sa.Column("cases", sa.Integer, nullable=False),
        sa.Index("ix_entries_setup_started_s", "setup", "started_s"),
        sa.Index("ix_entries_revision_started_s", "revision", "started_s"),
    )
