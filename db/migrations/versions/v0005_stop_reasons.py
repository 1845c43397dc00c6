"""Facts that only a sentence held: why a job was stopped, and who reported or accepted a benchmark."""

import sqlalchemy as sa
from alembic import op

from gate.engine.records.run import benchmark_from_format_1

revision = "0005"
down_revision = "0004"

_SENTENCES = {
    "superseded": "a newer commit or base came before the tests had finished",
    "draft": "the pull request is a draft, and its tests did not finish",
    "closed": "it was closed before the tests had finished",
    "cards_changed": "the cards on offer changed",
    "stack_changed": "the stack changed again",
    "not_taken": "no runner took the job in time",
    "too_slow": "the job did not finish in time",
    "runner_silent": "the runner went silent in every attempt",
}


def upgrade() -> None:
    _add_stop_reasons()
    _upgrade_benchmarks()


def _add_stop_reasons() -> None:
    op.add_column("jobs", sa.Column("stop_reason", sa.String(16)))
    jobs = sa.table("jobs", sa.column("state"), sa.column("error"), sa.column("stop_reason"))
    for code, sentence in _SENTENCES.items():
        stopped = jobs.c.state.in_(("cancelled", "expired")), jobs.c.error == sentence
        op.execute(jobs.update().where(*stopped).values(stop_reason=code))


def _upgrade_benchmarks() -> None:
    """Reports read these rows without their run, which is upgraded when it is loaded."""
    cells = sa.table(
        "benchmarks", sa.column("run_device"), sa.column("position"), sa.column("record", sa.JSON)
    )
    with_note = sa.select(cells).where(sa.cast(cells.c.record, sa.Text).contains('"note"'))
    connection = op.get_bind()
    for run_device, position, record in connection.execute(with_note).all():
        if (upgraded := benchmark_from_format_1(record)) != record:
            row = cells.c.run_device == run_device, cells.c.position == position
            connection.execute(cells.update().where(*row).values(record=upgraded))
