"""`gate compile`."""

from pathlib import Path
from typing import Annotated

import typer

from gate.cli import options
from gate.cli.run import finish, keep
from gate.engine.devices import CUDA_ARCHITECTURE
from gate.engine.errors import UsageError
from gate.engine.profiles import SMOKE


def compile(
    suite: options.SuiteArgument = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="sm_N", help="Repeatable, or a list. Default: gate.toml's, else sm_75 to sm_120."
        ),
    ] = None,
    selection: options.SelectionOption = "",
    json: options.RunFile = None,
    db: options.DatabaseOption = None,
    env: options.Env = None,
) -> None:
    """Compile CUDA kernels for cards that are not here. This needs no GPU, and tests nothing."""
    from gate.reports.compilations import show_compilations
    from gate.reports.documents import terminal
    from gate.reports.progress import LogDisplay
    from gate.runners.compiling import compile_job
    from gate.runners.jobs import Job
    from gate.runners.project import Project
    from gate.runners.suites import BUNDLED

    architectures = [f"sm_{name.removeprefix('sm_')}" for name in options.names(arch)]
    for name in architectures:
        if not CUDA_ARCHITECTURE.fullmatch(name):
            raise UsageError(f"--arch {name.removeprefix('sm_')} is not a CUDA architecture such as sm_75")
    project = Project.containing(Path.cwd())
    chosen = project.suite(suite)
    job = Job(
        project=project,
        suite=None if chosen == BUNDLED and project.config.compile.command else chosen,
        profile=SMOKE,
        selection=selection,
        limits=options.time_limits(project, None),
        commands=suite is None,
    )
    with options.context_of(project, env) as context:
        options.check_writable(json)
        database = options.open_database(db, project.root)
        record = compile_job(job, architectures, context, LogDisplay(terminal()))
        problems = keep(record, database, json, None)
    show_compilations(record)
    finish(record, problems)
