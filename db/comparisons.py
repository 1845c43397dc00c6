"""What earlier comparisons leave for later ones: acceptances and calibrated margins."""

from sqlalchemy import Text, cast, select

from gate.db.connection import Database
from gate.db.tables import benchmarks, run_devices, runs, stacks


def accepted(database: Database, repository: str, commit: str) -> list[str]:
    query = select(runs.c.record).where(runs.c.commit == commit, runs.c.repository == repository)
    with database.reading() as connection:
        comparisons = [record.get("comparison") or {} for record in connection.scalars(query)]
    return sorted({expression for one in comparisons for expression in one.get("accepted", ())})


def margins(database: Database, repository: str) -> dict[tuple[str, str], float]:
    """By card and cell, from the newest calibration of each."""
    # As text, since PostgreSQL cannot take a field out of JSON that holds a NUL.
    calibrations = select(runs.c.number).where(
        runs.c.repository == repository, cast(runs.c.record, Text).contains('"calibration": true')
    )
    query = (
        select(stacks.c.card, benchmarks.c.record)
        .select_from(benchmarks.join(run_devices).join(stacks).join(runs))
        .where(runs.c.number.in_(calibrations))
        .order_by(runs.c.started_at)
    )
    with database.reading() as connection:
        cells = connection.execute(query)
        return {(card, cell["name"]): cell["margin"] for card, cell in cells if cell["verdict"] == "same"}
