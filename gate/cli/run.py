"""`gate run`, `gate replay`, `gate compile` and `gate devices`."""

import json as json_module
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gate.cli import common
from gate.engine.case import SMOKE
from gate.engine.errors import UsageError
from gate.engine.files import empty
from gate.engine.gating.scope import Shard
from gate.engine.hardware.devices import architecture_named

REPLAY_REPEATS = 3

BuildFlag = Annotated[bool, typer.Option(help="Run the build steps in gate.toml first.")]


def run(
    suite: common.SuiteArgument = None,
    backend: common.Backends = None,
    selection: common.SelectionOption = "",
    profile: Annotated[str, typer.Option(metavar="smoke|full", help="How much to test.")] = "smoke",
    seed: common.Seed = 0,
    json: common.RunFile = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML here.")] = None,
    ggml: common.GgmlOption = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE.gguf", help="Also run this model in llama.cpp, and judge each node."),
    ] = None,
    build: BuildFlag = True,
    db: common.DatabaseOption = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    sanitizer: common.SanitizerOption = None,
    card: common.CardOption = None,
    workers: common.Workers = None,
    shard: common.ShardOption = "",
    pin_failures: Annotated[
        bool,
        typer.Option("--pin-failures", help="Add each failure to gate.toml as a known one, with its case."),
    ] = False,
) -> None:
    """Test kernels against their references. It uses every usable device, and records the run."""
    from gate.reports.progress import progress_display
    from gate.reports.run import show_pinned, show_run
    from gate.runners.config.project import BUNDLED, Project
    from gate.runners.job import Job
    from gate.runners.run import pinning
    from gate.runners.run.plan import CardCheck
    from gate.runners.run.run import run_job

    empty(json)
    empty(junit)
    project = Project.containing(Path.cwd())
    named = common.named_suite(project, suite, ggml)
    job = Job(
        project=project,
        suite=named or project.suite(),
        build=build,
        commands=named is None,
        profile=common.profile_named(profile),
        seed=seed,
        backends=common.names(backend),
        selection=selection,
        limits=common.time_limits(project, timeout),
        sanitizer=common.sanitizer_name(sanitizer),
        card=card,
        workers=workers,
        shard=Shard.parse(shard),
        model=model and model.resolve(),
        model_shapes=common.model_shapes(model),
    )
    if model and job.suite in (None, BUNDLED):
        raise UsageError("--model needs a llama.cpp build: name it with --ggml DIR")
    names_devices_late = job.commands and bool(project.config.test)  # a test command's output names them
    with common.context_of(project, env) as context:
        common.check_writable(json)
        common.check_writable(junit)
        database = common.open_database(db, project.root)
        with progress_display() as display:
            observer = CardCheck(card, display) if card and not names_devices_late else display
            record = run_job(job, context, observer)
        problems = common.keep(record, database, json, junit)
        problems += report(lambda: show_run(record, project.root))
        if pin_failures and record.failed:
            with progress_display() as display:
                pinned = pinning.pin_failures(record, job, context, display)
            show_pinned(pinned)
    if card and names_devices_late and not record.failed_build:
        common.check_card(card, record, may_refuse=not (record.exit_code or problems))
    common.finish(record, problems)


def merge(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The run file of each shard.")],
    json: common.RunFile = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML here.")] = None,
    db: common.DatabaseOption = None,
) -> None:
    """Give one verdict for the shards of a run or a comparison. They must come from like cards."""
    from gate.actions.run_files import read_runs
    from gate.engine.gating.shards import merged
    from gate.reports import comparison, document
    from gate.reports.run import show_run
    from gate.runners.config.project import find_root

    shards = []
    for file in files:
        try:
            shards += read_runs(file)
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
    if json and any(json.resolve() == file.resolve() for file in files):
        raise UsageError(f"--json would overwrite the shard {json}")
    empty(json)
    empty(junit)
    record, root = merged(shards), find_root(Path.cwd().resolve())
    common.check_writable(json)
    common.check_writable(junit)
    problems = common.keep(record, common.open_database(db, root), json, junit)
    if record.comparison:
        problems += report(lambda: document.show(comparison.document(record, root), "table"))
    else:
        problems += report(lambda: show_run(record, root))
    common.finish(record, problems)


def report(show: Callable[[], None]) -> list[str]:
    """Print the report, on standard error if the output goes to a full disk. Returns what went wrong."""
    try:
        show()
    except OSError as error:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        show()
        return [f"cannot write the output: {error.strerror}"]
    return []


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved case (.npz) from a report.")],
    backend: common.Backends = None,
    suite: Annotated[
        Path | None, typer.Option(metavar="SUITE.py", help="Default: the suite in which the case failed.")
    ] = None,
    ggml: common.GgmlOption = None,
    build: BuildFlag = True,
    repeat: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How often to run it. Default: 3, or 50 if flaky.")
    ] = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    sanitizer: common.SanitizerOption = None,
) -> None:
    """Run one saved case again. It runs on the backend where it failed, or on another."""
    from gate.engine.cases import saved
    from gate.engine.records import FAILING, ExitCode
    from gate.reports.progress import step_display
    from gate.reports.run import show_replay
    from gate.runners.job import Job
    from gate.runners.run import replay as replaying

    case = saved.load(file)
    project = replaying.project_of(file)
    named = common.named_suite(project, suite, ggml) or replaying.suite_of(file, case.origin, project)
    job = Job(
        project=project,
        suite=named,
        build=build,
        profile=SMOKE,
        backends=common.names(backend) or (case.origin.backend,),
        limits=common.time_limits(project, timeout),
        sanitizer=common.sanitizer_name(sanitizer) or case.origin.sanitizer,
    )
    repeats = repeat or (saved.REPEATS_OF_A_FLAKE if case.origin.flaky else REPLAY_REPEATS)
    with common.context_of(project, env) as context:
        with step_display() as display:
            build_failure = replaying.build(job, context, display)
        if build_failure:
            typer.echo(f"gate: the case was not replayed, since {build_failure.reason}", err=True)
            raise typer.Exit(ExitCode.NO_ANSWER)
        try:
            replayed, untested = replaying.replay(job, named, case, context, repeats=repeats)
        except saved.InconsistentCase as error:
            raise UsageError(f"{file} is not a valid saved case: {error}") from None
    show_replay(case.case, replaying.where_it_failed(case.origin.failed_in), replayed, untested)
    outcomes = {result.outcome for result in replayed}
    if outcomes & FAILING:
        raise typer.Exit(ExitCode.FAILED)
    if untested or "error" in outcomes or "pass" not in outcomes:
        raise typer.Exit(ExitCode.NO_ANSWER)


def compile(
    suite: common.SuiteArgument = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Such as sm_75 or gfx1100. Repeatable. Default: gate.toml's, else common ones.",
        ),
    ] = None,
    selection: common.SelectionOption = "",
    json: common.RunFile = None,
    db: common.DatabaseOption = None,
    env: common.Env = None,
) -> None:
    """Compile kernels for cards that are not here. This needs no GPU, and tests nothing."""
    from gate.reports.document import terminal
    from gate.reports.progress import LogDisplay
    from gate.reports.run import show_compilations
    from gate.runners.config.project import BUNDLED, GGML, Project
    from gate.runners.job import Job
    from gate.runners.run.compile import compile_job

    try:
        architectures = list(map(architecture_named, common.names(arch)))
    except ValueError as error:
        raise UsageError(f"--arch {error}") from None
    project = Project.containing(Path.cwd())
    chosen = project.suite(suite)
    is_ggml, command = (chosen or "").startswith(f"{GGML}:"), project.config.compile.command
    if is_ggml and not command:
        raise UsageError(
            "only your own build can compile libggml's kernels: add it as `command` under [compile]"
        )
    job = Job(
        project=project,
        suite=None if is_ggml or (chosen == BUNDLED and command) else chosen,
        profile=SMOKE,
        selection=selection,
        limits=common.time_limits(project, None),
        commands=suite is None,
    )
    with common.context_of(project, env) as context:
        common.check_writable(json)
        database = common.open_database(db, project.root)
        record = compile_job(job, architectures, context, LogDisplay(terminal()))
        problems = common.keep(record, database, json, None)
    show_compilations(record)
    common.finish(record, problems)


def devices(
    json: Annotated[
        bool, typer.Option("--json", help="Print each device's stack, features and limits as JSON.")
    ] = False,
    ggml: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="List this libggml build's devices too. Default: gate.toml's."),
    ] = None,
) -> None:
    """List this machine's devices. If a backend or a card is unusable, it says why."""
    from gate.engine.api.declaration import Route
    from gate.reports.run import show_devices
    from gate.runners.backends import backends_here
    from gate.runners.config.project import CONFIG_FILE, Project, ggml_suite
    from gate.runners.config.schema import Config
    from gate.runners.system import hardware
    from gate.runners.system.stacks import identify
    from gate.runners.worker.discovery import probe_all, read_suite

    routes, unusable = list(map(Route, backends_here())), {}
    try:
        project = Project.containing(Path.cwd())
    except UsageError as error:  # the machine's devices do not depend on it
        project, unusable[CONFIG_FILE] = Project(Path.cwd(), Config()), str(error)
    with common.context_of(project) as context:
        if build := ggml or (project.config.ggml and project.root / project.config.ggml):
            try:
                kernels = read_suite(ggml_suite(build), context).kernels
                routes += dict.fromkeys(kernel.route for kernel in kernels)
            except UsageError as error:
                if ggml:
                    raise
                unusable["ggml"] = str(error)
        probes = probe_all(routes, context)
    identified = [(device, identify(device).stack) for probe in probes for device in probe.devices]
    for probe in probes:
        if probe.reason:  # a libggml route ends in its backend's name
            unusable[(probe.route.module, *probe.route.target)[-1]] = probe.reason
    missed = hardware.missed_by_vulkan(hardware.installed(), [device for device, _ in identified])
    if json:
        listed = [{"id": d.id, **asdict(d), "stack": stack.model_dump()} for d, stack in identified]
        print(json_module.dumps({"devices": listed, "unusable": unusable, "unreached": missed}, indent=1))
    else:
        show_devices(identified, unusable | missed)
