"""`gate import`."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.engine.errors import UsageError
from gate.engine.text import counted

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.db.filing import Filing
    from gate.engine.records import Run
    from gate.runners.importer.read import Imported, ImportRefused

MAX_RUNS_SHOWN = 40


def import_(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="The format is detected. - is standard input.")
    ],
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
        int | None, typer.Option(metavar="N", help="Read only this comment of `gh pr view --comments`.")
    ] = None,
    repository: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="File the runs under this project. Default: the commit's."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what is read, and store nothing.")] = False,
    db: common.DatabaseOption = None,
) -> None:
    """Store results from elsewhere. It reads run files, CSV tables, and test and benchmark output."""
    from gate.db.filing import file_runs
    from gate.runners.config.project import find_root
    from gate.runners.importer.read import ImportRefused, read_input
    from gate.runners.importer.records import ImportOptions
    from gate.runners.importer.stacks import known

    root = find_root(Path.cwd())
    values = {"card": card, "driver": driver, "backend": backend, "commit": commit, "date": date}
    options = ImportOptions(**{name: known(value) or None for name, value in values.items()})
    filing = _filing(repository, root)
    database, refusals, inputs = None, 0, 0
    for imported in (item for path in files for item in read_input(path, options, root, comment=comment)):
        inputs += 1
        if isinstance(imported, ImportRefused):
            refusals += 1
            _show_refusal(imported)
        elif dry_run:
            _show(imported, f"would store {counted(len(imported.runs), 'run')}")
        else:
            database = database or common.open_database(db, root)
            try:
                new = _store(database, imported.runs)
                _show_stored(imported, new, file_runs(database, imported.runs, filing))
            except UsageError as error:
                refusals += 1
                _show_refusal(ImportRefused(imported.source, str(error)))
    if refusals:
        raise UsageError(f"nothing was stored from {refusals:,} of {counted(inputs, 'input')}")


def _filing(repository: str | None, root: Path) -> "Filing":
    from gate.db.filing import Filing
    from gate.engine.gating.jobs import OWNER_AND_NAME
    from gate.runners.system.git import git, repository_name, top_level

    @cache
    def has(commit: str) -> bool:
        is_hash = re.fullmatch("[0-9a-fA-F]{7,64}", commit)
        return bool(is_hash and git(root, "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"))

    if repository is not None and not re.fullmatch(OWNER_AND_NAME, repository[:202]):
        raise UsageError(f"--repository is {repository[:200]!r}; write it as OWNER/NAME")
    return Filing(repository or "", repository_name(root) if top_level(root) else "", has)


def _show_refusal(refused: "ImportRefused") -> None:
    from gate.reports.document import one_line

    typer.echo(f"gate: {one_line(str(refused))}", err=True)


def _store(database: "Database", runs: list["Run"]) -> int:
    """Returns how many runs are new. One that is imported again keeps its first day and repository."""
    from gate.db.runs import store_all, stored_ids
    from gate.runners.importer.records import ID_PREFIX

    stored = stored_ids(database, [run.id for run in runs if run.id.startswith(ID_PREFIX)])
    return store_all(database, [run for run in runs if run.id not in stored])


def _show_stored(imported: "Imported", new: int, filing_notes: list[str]) -> None:
    from gate.reports import document

    old = len(imported.runs) - new
    imported = replace(imported, notes=[*imported.notes, *filing_notes[:10]])
    if new:
        _show(imported, f"stored {counted(new, 'run')}" + (f"; {old:,} already stored" if old else ""))
    else:
        ending = f". {' '.join(filing_notes[:10])}" if filing_notes else ", so nothing changed"
        document.show_text(document.one_line(f"{_title(imported)}: already stored{ending}"))


def _title(imported: "Imported") -> str:
    return f"{imported.source} ({', '.join(imported.formats)})"


def _show(imported: "Imported", done: str) -> None:
    from gate.reports import document

    rows = [row for run in imported.runs[:MAX_RUNS_SHOWN] for row in _rows(run)]
    notes = list(imported.notes)
    if len(imported.runs) > MAX_RUNS_SHOWN:
        notes.append(f"The first {MAX_RUNS_SHOWN} runs are shown.")
    notes += dict.fromkeys(note for run in imported.runs[:MAX_RUNS_SHOWN] for note in _not_run(run))
    if absent := list(dict.fromkeys(run.commit[:12] for run in imported.runs if run.commit and not run.tree)):
        notes.append(f"Not in this repository, and kept as given: {', '.join(absent[:10])}.")
    table = document.Table("", ["Card", "Backend", "Driver", "Commit", "Source", "Results"], rows)
    document.show([document.Section(f"{_title(imported)}: {done}", notes, [table] if rows else [])], "table")


def _not_run(run: "Run") -> list[str]:
    notes = [f"{entry.backend} was not run: {entry.reason.rstrip('.')}." for entry in run.untested]
    if run.results or run.benchmarks or run.compilations:
        return notes
    selection = f", with -k {run.selection!r}" if run.selection else ""
    return [f"It tested nothing{selection}.", *notes]


def _rows(run: "Run") -> list[list[str]]:
    rows = []
    for device in run.devices:
        outcomes = Counter(result.outcome for result in run.results if result.device == device.id)
        benchmarks = sum(benchmark.device == device.id for benchmark in run.benchmarks)
        parts = [f"{count:,} {outcome}" for outcome, count in outcomes.items()]
        if benchmarks:
            parts.append(counted(benchmarks, "benchmark"))
        if not run.complete:
            parts.append("incomplete")
        if run.is_partial:
            parts.append("partial")
        stack, commit, results = device.stack, (run.commit or "unknown")[:12], ", ".join(parts)
        if stack.env and run.source == "reported":
            results += " with " + " ".join(f"{name}={value}" for name, value in stack.env.items())
        rows.append([stack.label, stack.backend, stack.driver, commit, run.source, results])
    return rows
