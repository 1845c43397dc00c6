"""What earlier comparisons leave for later ones: acceptances and calibrated margins."""

from sqlalchemy import select

from gate.db.connection import Database
from gate.db.tables import benchmarks, run_devices, runs, stacks
from gate.engine.records.changes import CALIBRATION_ID


def accepted(database: Database, repository: str, commit: str) -> list[str]:
    query = select(runs.c.record).where(runs.c.commit == commit, runs.c.repository == repository)
    with database.reading() as connection:
        comparisons = [record.get("comparison") or {} for record in connection.scalars(query)]
    return sorted({expression for one in comparisons for expression in one.get("accepted", ())})


def margins(database: Database, repository: str) -> dict[tuple[str, str], float]:
    """By card and cell, from the newest calibration of each."""
    # As text, since PostgreSQL cannot take a field out of JSON that holds a NUL.
    calibrations = select(runs.c.number, runs.c.record).where(
        runs.c.repository == repository, runs.c.id.startswith(CALIBRATION_ID)
    )
    cells = select(stacks.c.card, benchmarks.c.record).select_from(benchmarks.join(run_devices).join(stacks))
    with database.reading() as connection:
        return {
            (card, cell["name"]): cell["margin"]
            for number, run in connection.execute(calibrations.order_by(runs.c.started_at)).all()
            if (run.get("comparison") or {}).get("calibration")
            for card, cell in connection.execute(cells.where(run_devices.c.run == number))
            if cell.get("verdict") == "same" and cell.get("margin")
        }
