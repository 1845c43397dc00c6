"""`gate runner`, which takes jobs from a server, and `gate job`, which runs one job."""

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

MAX_SPEC_BYTES = 16 << 20


def runner(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: ~/.config/gate/runner.toml.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test the config, cards, sandbox, token and git, and exit.")
    ] = False,
    leave: Annotated[
        bool, typer.Option("--leave", help="Withdraw a stopped runner's cards from the server.")
    ] = False,
    init: Annotated[bool, typer.Option("--init", help="Write a config file, and exit.")] = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="With --init: the server's URL.")] = None,
    repository: Annotated[
        list[str] | None, typer.Option(metavar="OWNER/NAME", help="With --init: a repository. Repeatable.")
    ] = None,
) -> None:
    """Lend this machine's cards to a gate server. It can also lend a Slurm cluster's."""
    from gate.runners.agent.config import default_path, read_runner_config

    path = config or default_path()
    if [init, check, leave].count(True) > 1:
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
    context = daemon.runner_context(settings)
    if check:
        return daemon.Runner(context).check()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: context.stop.set())
    return daemon.Runner(context).run()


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
    spec_file: Annotated[Path, typer.Argument(metavar="JOB.json", help="The job spec, or - for stdin.")],
    repository: Annotated[
        Path, typer.Option(metavar="DIR", help="A local repository that has the job's commits.")
    ] = Path(),
    output: Annotated[Path, typer.Option(metavar="FILE", help="The result's file.")] = Path("result.json"),
    json: common.RunFile = None,
    asset: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH=FILE", help="Link this file into each checkout. Repeatable."),
    ] = None,
    env: common.Env = None,
    # For a runner: the spec is one line on stdin, the result goes to stdout, and closing stdin stops the job.
    attached: Annotated[bool, typer.Option("--attached", hidden=True)] = False,
) -> None:
    """Run one runner job from a local repository. It needs no server, and uses no sandbox."""
    from gate.reports.document import terminal
    from gate.reports.progress import LogDisplay
    from gate.runners.agent.execute import execute
    from gate.runners.config.project import Project
    from gate.runners.config.schema import Config

    spec, assets = _read_spec(spec_file, one_line=attached), dict(map(_asset, asset or ()))
    if not attached:
        common.check_writable(output)
        common.check_writable(json)
    os.environ["GIT_ALLOW_PROTOCOL"] = "none"  # a missing submodule is not fetched
    with common.context_of(Project(Path.cwd(), Config()), env) as context:
        if attached:
            threading.Thread(target=_stop_with_input, args=[context.stop], daemon=True).start()
        result = execute(spec, repository, assets, context, LogDisplay(terminal(stderr=True)))
    if attached:
        sys.stdout.buffer.write(result.model_dump_json().encode())
    else:
        _finish(result, assets, output, json)


def _read_spec(path: Path, *, one_line: bool) -> "JobSpec":
    from pydantic import ValidationError

    from gate.engine.gating.jobs import JobSpec

    try:
        with os.fdopen(os.dup(0), "rb") if str(path) == "-" else path.open("rb") as file:
            data = (file.readline if one_line else file.read)(MAX_SPEC_BYTES + 1)
        if len(data) > MAX_SPEC_BYTES:
            raise UsageError(f"{path} is larger than {MAX_SPEC_BYTES >> 20} MiB")
        return JobSpec.model_validate_json(data.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        cause = "it must be a full hash, in lower case" if key in ("head", "base") else problem["msg"]
        detail = f"{key}: {cause}" if key else cause
        raise UsageError(f"{path} is not a job spec: {detail}") from None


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
