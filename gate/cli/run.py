"""`gate run`."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import options
from gate.engine.errors import UsageError
from gate.engine.files import empty, write_whole

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.engine.records import Run


def run(
    suite: options.SuiteArgument = None,
    backend: options.Backends = None,
    selection: options.SelectionOption = "",
    profile: Annotated[str, typer.Option(metavar="smoke|full", help="How much to test.")] = "smoke",
    seed: options.Seed = 0,
    json: options.RunFile = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML here.")] = None,
    ggml: options.GgmlOption = None,
    build: Annotated[bool, typer.Option(help="Run the build steps in gate.toml first.")] = True,
    db: options.DatabaseOption = None,
    timeout: options.Timeout = None,
    env: options.Env = None,
    sanitizer: options.SanitizerOption = None,
    card: options.CardOption = None,
) -> None:
    """Judge kernels against NumPy on every usable device, and record the run."""
    from gate.reports import terminal
    from gate.reports.progress import progress_display
    from gate.runners.jobs import Job
    from gate.runners.named_card import CardCheck
    from gate.runners.project import Project
    from gate.runners.running import run_job

    empty(json)
    empty(junit)
    project = Project.containing(Path.cwd())
    named = options.named_suite(project, suite, ggml)
    job = Job(
        project=project,
        suite=named or project.suite(),
        build=build,
        commands=named is None,
        profile=options.profile_named(profile),
        seed=seed,
        backends=options.names(backend),
        selection=selection,
        limits=options.time_limits(project, timeout),
        sanitizer=options.sanitizer_name(sanitizer),
        card=card,
    )
    names_devices_late = job.commands and bool(project.config.test)  # a test command's output names them
    with options.context_of(project, env) as context:
        options.check_writable(json)
        options.check_writable(junit)
        database = options.open_database(db, project.root)
        with progress_display() as display:
            observer = CardCheck(card, display) if card and not names_devices_late else display
            record = run_job(job, context, observer)
        problems = keep(record, database, json, junit)
    problems += report(lambda: terminal.show_run(record, project.root))
    if card and names_devices_late and not record.failed_build:
        check_card(card, record, may_refuse=not (record.exit_code or problems))
    finish(record, problems)


def report(show: Callable[[], None]) -> list[str]:
    """Print the report, on standard error if the output goes to a full disk. Returns what went wrong."""
    try:
        show()
    except OSError as error:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        show()
        return [f"cannot write the output: {error.strerror}"]
    return []


def check_card(card: str, record: "Run", *, may_refuse: bool) -> None:
    from gate.reports.documents import one_line
    from gate.runners.named_card import remark_on

    try:
        remark = remark_on(card, record.devices)
    except UsageError as error:
        if may_refuse:
            raise
        remark = str(error)
    if remark:
        typer.echo(f"gate: {one_line(remark)}", err=True)


def finish(record: "Run", problems: list[str]) -> None:
    for problem in problems:
        typer.echo(f"gate: {problem}", err=True)
    raise typer.Exit(record.exit_code or (3 if problems else 0))


def keep(record: "Run", database: "Database", json: Path | None, junit: Path | None) -> list[str]:
    """Store the run everywhere that it was asked for, and return what went wrong."""
    from gate.db.runs import store
    from gate.reports.junit import junit_xml

    problems = []
    run_file = record.model_dump_json(indent=1) + "\n"
    for path, text in ((json, run_file), (junit, junit and junit_xml(record))):
        try:
            if path and text:
                write_whole(path, text)
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
            if path and path.is_file() and path.stat().st_size:
                problems.append(f"{path} is not from this run")
    try:
        store(database, record)
    except UsageError as error:
        problems.append(f"{error}; {_keep_elsewhere(record.id, run_file)}")
    return problems


def _keep_elsewhere(run_id: str, run_file: str) -> str:
    """Put a run that the database refused into the temporary folder, and say how that went."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="gate-run-"))  # which other users cannot read
        write_whole(path := folder / f"{run_id}.json", run_file)
    except OSError:
        return "the temporary folder cannot take the run file either"
    return f"the run file is kept as {path}"
