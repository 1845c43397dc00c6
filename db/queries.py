"""What reports ask of the database."""

from dataclasses import dataclass

from sqlalchemy import select

from gate.db.connection import Database
from gate.db.tables import results, run_devices, runs, stacks
from gate.engine.history import Entry, Sighting
from gate.engine.records import FAILING, Result, Run, Stack


@dataclass(frozen=True)
class History:
    entries: list[Entry]  # oldest first
    sightings: list[Sighting]  # every result of each test that has ever failed there


def recorded_cards(database: Database) -> list[str]:
    with database.reading() as connection:
        return list(connection.scalars(select(stacks.c.card).distinct().order_by(stacks.c.card)))


def history(database: Database, card: str, *, commit: str | None = None) -> History:
    on_card = select(run_devices.c.number).join(stacks).join(runs).where(stacks.c.card == card)
    if commit:
        on_card = on_card.where(runs.c.commit.startswith(commit, autoescape=True))
    details = on_card.add_columns(runs.c.record, stacks.c.record, run_devices.c.outcomes, run_devices.c.cases)
    found = results.c.run_device.in_(on_card)
    failed = select(results.c.test).where(found, results.c.outcome.in_([*FAILING, "known_failure"]))
    with database.reading() as connection:
        entries = {
            number: Entry(
                Run.model_validate(run | {"results": []}), Stack.model_validate(stack), outcomes, cases
            )
            for number, run, stack, outcomes, cases in connection.execute(details.order_by(runs.c.started_at))
        }
        rows = connection.execute(
            select(results.c.run_device, results.c.record).where(found, results.c.test.in_(failed))
        )
        sightings = [
            Sighting(entries[number], Result.model_validate(record))
            for number, record in rows
            if number in entries
        ]
    return History(list(entries.values()), sightings)
