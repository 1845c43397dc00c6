"""What the pages show: main's history, the titles of pull requests, and how each job ended."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "commits",
        sa.Column("repository", sa.Text, sa.ForeignKey("repositories.name"), primary_key=True),
        sa.Column("name", sa.String(64), primary_key=True),
        sa.Column("tree", sa.String(64), nullable=False),
        sa.Column("time_s", sa.Double, nullable=False),
        sa.Column("parents", sa.Text, nullable=False),
    )
    op.add_column("repositories", sa.Column("url", sa.Text, nullable=False, server_default=""))
    op.add_column("repositories", sa.Column("tip", sa.String(64), nullable=False, server_default=""))
    op.add_column("pulls", sa.Column("title", sa.Text, nullable=False, server_default=""))
    op.add_column("pulls", sa.Column("author", sa.Text, nullable=False, server_default=""))
    op.add_column("jobs", sa.Column("exit_code", sa.Integer))
    op.create_index("ix_benchmarks_name_run_device", "benchmarks", ["name", "run_device"])
