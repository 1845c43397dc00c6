"""Options that several commands share, and the steps that those commands have in common."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.engine.case import FULL, PROFILES, Profile
from gate.engine.errors import UsageError, unknown
from gate.engine.files import write_whole

if TYPE_CHECKING:
    from sqlalchemy import URL

    from gate.db.connection import Database
    from gate.engine.benchmark.sweeps import ModelShapes
    from gate.engine.records import Run
    from gate.runners.config.project import Project
    from gate.runners.system.environment import WorkerContext
    from gate.runners.worker.backend import Limits


SuiteArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[SUITE.py]", help="Default: the project's suite, else gate's bundled kernels."),
]
SelectionOption = Annotated[
    str, typer.Option("-k", metavar="EXPR", help="Only tests whose id matches, as in pytest.")
]
RunFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the run file here.")]
Seed = Annotated[
    int, typer.Option("--seed", metavar="N", help="The same seed gives the same cases everywhere.")
]
CardOption = Annotated[
    str | None,
    typer.Option(
        "--card", metavar="NAME", help="Record this as the card's name, if its driver gives a vague one."
    ),
]
Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        metavar="B",
        help="Use this backend (cuda) or device (cuda:1), and require it. Repeatable.",
    ),
]
DatabaseOption = Annotated[
    str | None,
    typer.Option(
        "--db", metavar="URL", help="A database URL or SQLite file. Default: $GATE_DB, else .gate/gate.db."
    ),
]
GgmlOption = Annotated[
    Path | None,
    typer.Option("--ggml", metavar="DIR", help="Test the libggml in this llama.cpp build or install folder."),
]
Timeout = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", help="The time limit for one case. Default: 20."),
]
Env = Annotated[
    list[str] | None,
    typer.Option(
        "--env", metavar="NAME", help="Pass this variable to kernels too, and record it. Repeatable."
    ),
]
Workers = Annotated[
    int | None,
    typer.Option(
        "--workers",
        min=1,
        max=256,
        metavar="N",
        help="Processes that test on each device. Default: one per core.",
    ),
]
ShardOption = Annotated[
    str,
    typer.Option(
        "--shard",
        metavar="I/N",
        envvar="GATE_SHARD",
        help="Run one of N shares of the tests, for `gate merge`.",
    ),
]
SanitizerOption = Annotated[
    str | None,
    typer.Option(
        "--sanitizer",
        metavar="TOOL",
        help="Run CUDA under compute-sanitizer's memcheck, racecheck or synccheck, "
        "and Vulkan under the validation layer.",
    ),
]


def names(given: list[str] | None) -> tuple[str, ...]:
    """The values of a repeatable option, each of which may be a list with commas."""
    return tuple(dict.fromkeys(name.strip().lower() for listed in given or () for name in listed.split(",")))


def named_suite(project: "Project", suite: Path | None, ggml: Path | None) -> str | None:
    from gate.runners.config.project import ggml_suite

    if suite and ggml:
        raise UsageError("name a suite or --ggml, not both")
    return ggml_suite(ggml) if ggml else project.suite(suite) if suite else None


def model_shapes(model: Path | None) -> "ModelShapes":
    if not model:
        return {}
    from gate.runners.run.model import shapes_in

    return shapes_in(model)


def ggml_inside(root: Path, folder: Path | None) -> Path | None:
    """--ggml relative to the project's root, for a command that builds each commit in its own checkout."""
    if folder and not folder.resolve().is_relative_to(root):
        raise UsageError(
            f"--ggml is {folder}, which every commit would share; name a folder that the build steps make "
            "inside the project, such as build"
        )
    return folder and folder.resolve().relative_to(root)


def profile_named(name: str) -> Profile:
    profiles = PROFILES | {"thorough": FULL}
    if name.lower() not in profiles:
        raise UsageError(unknown("profile", name, profiles))
    return profiles[name.lower()]


def sanitizer_name(given: str | None) -> str:
    from gate.runners.backends import BACKENDS, spec_of

    if given is None:
        return ""
    tools = [tool for backend in BACKENDS for tool in spec_of(backend).sanitizer_tools]
    if given.lower() not in tools:
        raise UsageError(unknown("sanitizer", given, tools))
    return given.lower()


def database_location(given: str | None, root: Path, *, create: bool = False) -> "URL":
    from gate.db.connection import database_url
    from gate.runners.config.project import STATE_FOLDER, make_state_folder

    if named := given or os.environ.get("GATE_DB"):
        return database_url(named)
    try:
        folder = make_state_folder(root) if create else root / STATE_FOLDER
    except OSError as error:
        advice = "name a database with --db"
        raise UsageError(f"cannot create {root / STATE_FOLDER}: {error.strerror}; {advice}") from None
    return database_url(str(folder / "gate.db"))


def open_database(given: str | None, root: Path) -> "Database":
    from gate.db.connection import Database

    return Database(database_location(given, root, create=True))


def check_seconds(option: str, seconds: float | None) -> None:
    if seconds is not None and not 0 < seconds < float("inf"):
        raise UsageError(f"{option} is {seconds:g}; it must be a positive number of seconds")


def time_limits(project: "Project", timeout_s: float | None) -> "Limits":
    from gate.runners.worker.backend import Limits

    check_seconds("--timeout", timeout_s)
    return Limits(timeout_s or project.config.timeout_s, project.config.compile_timeout_s)


@contextmanager
def context_of(project: "Project", env: list[str] | None = None) -> Iterator["WorkerContext"]:
    """The workers' context. Inside it, Ctrl-C and SIGTERM stop the workers and let the command finish."""
    from gate.runners.config.types import not_secret
    from gate.runners.system.environment import WorkerContext

    for name in env or ():
        if "=" in name:
            raise UsageError("--env takes a variable's name; set its value in your shell")
        try:
            not_secret(name)
        except ValueError as error:
            raise UsageError(str(error)) from None
    context = WorkerContext(project.root, (*project.config.env, *(env or ())))
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signals.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda *_: context.stop.set()) for number in signals}
    try:
        yield context
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def check_writable(path: Path | None) -> None:
    """Refuse an output file that cannot be written, before the run starts."""
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create the folder of {path}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'permission denied'}")


def check_card(card: str, record: "Run", *, may_refuse: bool) -> None:
    from gate.reports.document import one_line
    from gate.runners.run.plan import card_warning

    try:
        warning = card_warning(card, record.devices)
    except UsageError as error:
        if may_refuse:
            raise
        warning = str(error)
    if warning:
        typer.echo(f"gate: {one_line(warning)}", err=True)


def finish(record: "Run", problems: list[str]) -> None:
    """Print the problems, and exit. They turn a passing run into no answer."""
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
                problems.append(f"{path} does not hold this run")
    try:
        store(database, record)
    except UsageError as error:
        problems.append(f"{error}; {_keep_elsewhere(record.id, run_file)}")
    return problems


def _keep_elsewhere(run_id: str, run_file: str) -> str:
    """Save a run that the database refused in the temporary folder. Returns a message for the user."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="gate-run-"))  # which other users cannot read
        path = folder / f"{run_id}.json"
        write_whole(path, run_file)
    except OSError:
        return "the run file could not be saved in the temporary folder either"
    return f"the run file is kept as {path}"
