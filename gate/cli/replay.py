"""`gate replay`."""

from pathlib import Path
from typing import Annotated

import typer

from gate.cli import options
from gate.engine.errors import UsageError
from gate.engine.profiles import SMOKE

REPEATS = 3


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved case (.npz), as a failure names it.")],
    backend: options.Backends = None,
    suite: Annotated[
        Path | None, typer.Option(metavar="SUITE.py", help="Default: the suite in which the case failed.")
    ] = None,
    ggml: options.GgmlOption = None,
    build: Annotated[bool, typer.Option(help="Run the build steps in gate.toml first.")] = True,
    repeat: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: 3, and 50 for a flaky failure.")
    ] = None,
    timeout: options.Timeout = None,
    env: options.Env = None,
    sanitizer: options.SanitizerOption = None,
) -> None:
    """Run one saved case again, on the backend where it failed or on another."""
    from gate.engine import saved
    from gate.engine.records import FAILING, ExitCode
    from gate.reports import terminal
    from gate.reports.progress import step_display
    from gate.runners import replay as replaying
    from gate.runners.circumstances import where_it_failed
    from gate.runners.jobs import Job

    case = saved.load(file)
    project = replaying.project_of(file)
    named = options.named_suite(project, suite, ggml) or replaying.suite_of(file, case.origin, project)
    job = Job(
        project=project,
        suite=named,
        build=build,
        profile=SMOKE,
        backends=options.names(backend) or (case.origin.backend,),
        limits=options.time_limits(project, timeout),
        sanitizer=options.sanitizer_name(sanitizer) or case.origin.sanitizer,
    )
    repeats = repeat or (saved.REPEATS_OF_A_FLAKE if case.origin.flaky else REPEATS)
    with options.context_of(project, env) as context:
        with step_display() as display:
            unbuilt = replaying.build(job, context, display)
        if unbuilt:
            typer.echo(f"gate: the case was not replayed, since {unbuilt.reason}", err=True)
            raise typer.Exit(ExitCode.NO_ANSWER)
        try:
            replayed, untested = replaying.replay(job, named, case, context, repeats=repeats)
        except saved.InconsistentCase as error:
            raise UsageError(f"{file} is not a valid saved case: {error}") from None
    terminal.show_replay(case.case, where_it_failed(case.origin.failed_in), replayed, untested)
    outcomes = {one.outcome for one in replayed}
    if outcomes & FAILING:
        raise typer.Exit(ExitCode.FAILED)
    if untested or "error" in outcomes or "pass" not in outcomes:
        raise typer.Exit(ExitCode.NO_ANSWER)
