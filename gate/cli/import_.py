"""`gate import`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.engine.errors import UsageError
from gate.engine.text import counted

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.engine.records import Run
    from gate.runners.importer.read import Imported, ImportRefused

MAX_RUNS_SHOWN = 40


def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Use - for standard input.")],
    card: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The card, where a file names none or an ambiguous one."),
    ] = None,
    driver: Annotated[
        str | None,
        typer.Option(metavar="V", help='Its driver, such as 580.95.05 or "Mesa 26.0.2". Default: unknown.'),
    ] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="B", help="The backend, where a file names none.")
    ] = None,
    commit: Annotated[
        str | None,
        typer.Option(metavar="SHA", help="The commit that was tested. It need not be in the repository."),
    ] = None,
    date: Annotated[
        str | None,
        typer.Option(metavar="YYYY-MM-DD", help="The day, where a file gives none. Default: today."),
    ] = None,
    comment: Annotated[
        int | None, typer.Option(metavar="N", help="Only this comment of `gh pr view --comments`.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what is read, and store nothing.")] = False,
    db: common.DatabaseOption = None,
) -> None:
    """Record run files, CSV tables, and the output of llama-bench, test-backend-ops, cargo or JUnit."""
    from gate.runners.config.project import find_root
    from gate.runners.importer.read import ImportRefused, read_input
    from gate.runners.importer.records import ImportOptions
    from gate.runners.importer.stacks import known

    root = find_root(Path.cwd())
    said = {"card": card, "driver": driver, "backend": backend, "commit": commit, "date": date}
    given = ImportOptions(**{name: known(value) or None for name, value in said.items()})
    database, refusals, inputs = None, 0, 0
    for found in (one for path in files for one in read_input(path, given, root, comment=comment)):
        inputs += 1
        if isinstance(found, ImportRefused):
            refusals += 1
            _complain(found)
        elif dry_run:
            _show(found, f"would store {counted(len(found.runs), 'run')}")
        else:
            database = database or common.open_database(db, root)
            try:
                _show_stored(found, _store(database, found.runs))
            except UsageError as error:
                refusals += 1
                _complain(ImportRefused(found.source, str(error)))
    if refusals:
        raise UsageError(f"nothing was stored from {refusals:,} of {counted(inputs, 'input')}")


def _complain(refused: "ImportRefused") -> None:
    from gate.reports.document import one_line

    typer.echo(f"gate: {one_line(str(refused))}", err=True)


def _store(database: "Database", runs: list["Run"]) -> int:
    """A reported run keeps the day and the repository of its first import, which its id leaves out."""
    from gate.db.runs import store_all, stored_ids
    from gate.runners.importer.records import ID_PREFIX

    stored = stored_ids(database, [run.id for run in runs if run.id.startswith(ID_PREFIX)])
    return store_all(database, [run for run in runs if run.id not in stored])


def _show_stored(found: "Imported", new: int) -> None:
    from gate.reports import document

    old = len(found.runs) - new
    if new:
        _show(found, f"stored {counted(new, 'run')}" + f"; {old:,} already stored" * bool(old))
    else:
        document.show_text(document.one_line(f"{_title(found)}: already stored, so nothing changed"))


def _title(found: "Imported") -> str:
    return f"{found.source} ({', '.join(found.formats)})"


def _show(found: "Imported", done: str) -> None:
    from gate.reports import document

    rows = [row for run in found.runs[:MAX_RUNS_SHOWN] for row in _rows(run)]
    notes = found.notes + [f"The first {MAX_RUNS_SHOWN} runs are shown."] * (len(found.runs) > MAX_RUNS_SHOWN)
    notes += dict.fromkeys(note for run in found.runs[:MAX_RUNS_SHOWN] for note in _not_run(run))
    if absent := list(dict.fromkeys(run.commit[:12] for run in found.runs if run.commit and not run.tree)):
        notes.append(f"Not in this repository, and kept as given: {', '.join(absent[:10])}.")
    table = document.Table("", ["Card", "Backend", "Driver", "Commit", "Source", "Results"], rows)
    document.show([document.Section(f"{_title(found)}: {done}", notes, [table] * bool(rows))], "table")


def _not_run(run: "Run") -> list[str]:
    empty = not (run.results or run.benchmarks or run.compilations)
    chosen = f", with -k {run.selection!r}" * bool(run.selection)
    notes = [f"It tested nothing{chosen}."] * empty
    return notes + [f"{one.backend} was not run: {one.reason.rstrip('.')}." for one in run.untested]


def _rows(run: "Run") -> list[list[str]]:
    rows = []
    for device in run.devices:
        outcomes = Counter(result.outcome for result in run.results if result.device == device.id)
        cells = sum(cell.device == device.id for cell in run.benchmarks)
        parts = [f"{count:,} {outcome}" for outcome, count in outcomes.items()]
        parts += [counted(cells, "benchmark")] * bool(cells)
        if not run.complete:
            parts.append("incomplete")
        if run.is_partial:
            parts.append("partial")
        stack, commit = device.stack, (run.commit or "unknown")[:12]
        settings = "".join(
            f" {name}={value}" for name, value in stack.env.items() if run.source == "reported"
        )
        results = ", ".join(parts) + f" with{settings}" * bool(settings)
        rows.append([stack.label, stack.backend, stack.driver, commit, run.source, results])
    return rows
