"""`gate runner`.

`gate job`.
"""

import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.cli.serve import repository_names
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.files import write_whole

if TYPE_CHECKING:
    from gate.engine.gating.jobs import JobResult, JobSpec


MAX_ORDER_BYTES = 16 << 20


def runner(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: ~/.config/gate/runner.toml.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Try the config, cards, sandbox, token and git; take no job.")
    ] = False,
    leave: Annotated[
        bool, typer.Option("--leave", help="Withdraw a stopped runner's cards from the server.")
    ] = False,
    init: Annotated[bool, typer.Option("--init", help="Write a config, and stop.")] = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="For --init.")] = None,
    repository: Annotated[
        list[str] | None, typer.Option(metavar="OWNER/NAME", help="For --init. Repeatable.")
    ] = None,
) -> None:
    """Lend this machine's cards, or a Slurm cluster's, to a gate server."""
    from gate.runners.agent.config import default_path, read_runner_config

    path = config or default_path()
    if init + check + leave > 1:
        raise UsageError("give one of --init, --check and --leave at a time")
    if init:
        return _write_config(path, server, repository_names(repository))
    if server or repository:
        raise UsageError(f"--server and --repository go with --init; a runner reads them from {path}")
    settings = read_runner_config(path)

    from gate.runners.agent import daemon

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", level=logging.INFO)
    if leave:
        return daemon.leave(settings)
    station = daemon.runner_context(settings)
    if check:
        return daemon.Runner(station).check()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: station.stop.set())
    return daemon.Runner(station).run()


def _write_config(path: Path, server: str | None, repositories: tuple[str, ...]) -> None:
    from importlib.resources import files

    from jinja2 import Template

    from gate.runners.agent.config import read_runner_config

    if not (server and repositories):
        raise UsageError("--init needs --server URL and --repository OWNER/NAME")
    if path.exists():
        raise UsageError(f"{path} exists already; edit it, or name another with --config")
    template = Template(files("gate.runners.agent").joinpath("templates/runner.toml.j2").read_text())
    token_file = path.with_suffix(".token")
    text = template.render(server=server, repositories=repositories, token_file=token_file.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text + "\n")
        read_runner_config(path)
        token_file.touch(0o600)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    except UsageError as error:
        path.unlink()
        raise UsageError(str(error).partition(": ")[2]) from None
    print(f"Wrote {path}.")
    print(f"Ask the server's admin for a token, put it into {token_file}, and try it with --check.")


def job(
    order_file: Annotated[Path, typer.Argument(metavar="ORDER.json", help="Or - for standard input.")],
    repository: Annotated[
        Path, typer.Option(metavar="DIR", help="A local repository that has the order's commits.")
    ] = Path(),
    output: Annotated[Path, typer.Option(metavar="FILE", help="Write the job's result here.")] = Path(
        "result.json"
    ),
    json: common.RunFile = None,
    asset: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH=FILE", help="Link this file into each checkout. Repeatable."),
    ] = None,
    env: common.Env = None,
    # For a runner: the order is one line of input, the result is the output, and the input's end stops it.
    attached: Annotated[bool, typer.Option("--attached", hidden=True)] = False,
) -> None:
    """Carry out one order as a runner does, with no network: a comparison, a run or a bisection."""
    from gate.reports.document import terminal
    from gate.reports.progress import LogDisplay
    from gate.runners.agent.execute import execute
    from gate.runners.config.project import Project
    from gate.runners.config.schema import Config

    order, assets = _read_order(order_file, one_line=attached), dict(map(_asset, asset or ()))
    for path in () if attached else (output, json):
        common.check_writable(path)
    os.environ["GIT_ALLOW_PROTOCOL"] = "none"  # a missing submodule is not fetched
    with common.context_of(Project(Path.cwd(), Config()), env) as context:
        if attached:
            threading.Thread(target=_stop_with_input, args=[context.stop], daemon=True).start()
        result = execute(order, repository, assets, context, LogDisplay(terminal(stderr=True)))
    if attached:
        sys.stdout.buffer.write(result.model_dump_json().encode())
    else:
        _finish(result, assets, output, json)


def _read_order(path: Path, *, one_line: bool) -> "JobSpec":
    from pydantic import ValidationError

    from gate.engine.gating.jobs import JobSpec

    try:
        with os.fdopen(os.dup(0), "rb") if str(path) == "-" else path.open("rb") as file:
            data = (file.readline if one_line else file.read)(MAX_ORDER_BYTES + 1)
        if len(data) > MAX_ORDER_BYTES:
            raise UsageError(f"{path} is larger than {MAX_ORDER_BYTES >> 20} MiB")
        return JobSpec.model_validate_json(data.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        cause = "it must be a full hash, in lower case" if key in ("head", "base") else problem["msg"]
        raise UsageError(": ".join(filter(None, [f"{path} is not an order", key, cause]))) from None


def _asset(given: str) -> tuple[str, Path]:
    path, _, file = given.partition("=")
    if not (path and file) or Path(path).is_absolute() or ".." in Path(path).parts:
        raise UsageError(f"--asset is {given!r}; write it as in models/small.gguf=/data/small.gguf")
    return path, Path(file).expanduser()


def _stop_with_input(stop: threading.Event) -> None:
    while os.read(0, 1 << 16):
        pass
    stop.set()


def _finish(result: "JobResult", assets: dict[str, Path], output: Path, json: Path | None) -> None:
    from gate.engine.bisect.records import CommitBisection
    from gate.runners.agent.execute import asset_hashes, summary, with_supplies

    try:
        if result.run:
            result = with_supplies(result, {"assets": asset_hashes(assets)})
        write_whole(output, result.model_dump_json(indent=1) + "\n")
        if json and result.run:
            write_whole(json, result.run.model_dump_json(indent=1) + "\n")
    except OSError as error:
        print(summary(result))
        raise InfrastructureError(f"cannot use {error.filename or output}: {error.strerror}") from None
    if result.error:
        raise InfrastructureError(result.error)
    print(f"Wrote {output}: {summary(result)}")
    raise typer.Exit((result.run or CommitBisection.model_validate(result.bisection)).exit_code)
