"""Why a job was stopped, as a code. Until now only its sentence in `error` said so."""

import sqlalchemy as sa
from alembic import op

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
    op.add_column("jobs", sa.Column("stop_reason", sa.String(16)))
    jobs = sa.table("jobs", sa.column("state"), sa.column("error"), sa.column("stop_reason"))
    for code, sentence in _SENTENCES.items():
        stopped = jobs.c.state.in_(("cancelled", "expired")), jobs.c.error == sentence
        op.execute(jobs.update().where(*stopped).values(stop_reason=code))
