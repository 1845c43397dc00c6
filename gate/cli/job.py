"""`gate job`."""

import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import options
from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.files import write_whole

if TYPE_CHECKING:
    from gate.engine.leases import JobResult, JobSpec

MAX_ORDER_BYTES = 16 << 20


def job(
    order_file: Annotated[Path, typer.Argument(metavar="ORDER.json", help="Or - for standard input.")],
    repository: Annotated[
        Path, typer.Option(metavar="DIR", help="A local repository that has the order's commits.")
    ] = Path(),
    output: Annotated[Path, typer.Option(metavar="FILE", help="Write the job's result here.")] = Path(
        "result.json"
    ),
    json: options.RunFile = None,
    asset: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH=FILE", help="Link this file into each checkout. Repeatable."),
    ] = None,
    env: options.Env = None,
    # For a runner: the order is one line of input, the result is the output, and the input's end stops it.
    attached: Annotated[bool, typer.Option("--attached", hidden=True)] = False,
) -> None:
    """Carry out one order as a runner does, with no network: a comparison, a run or a bisection."""
    from gate.reports.documents import terminal
    from gate.reports.progress import LogDisplay
    from gate.runners.agent.orders import execute
    from gate.runners.config import Config
    from gate.runners.project import Project

    order, assets = _read_order(order_file, one_line=attached), dict(map(_asset, asset or ()))
    for path in () if attached else (output, json):
        options.check_writable(path)
    os.environ["GIT_ALLOW_PROTOCOL"] = "none"  # a missing submodule is not fetched
    with options.context_of(Project(Path.cwd(), Config()), env) as context:
        if attached:
            threading.Thread(target=_stop_with_input, args=[context.stop], daemon=True).start()
        result = execute(order, repository, assets, context, LogDisplay(terminal(stderr=True)))
    if attached:
        sys.stdout.buffer.write(result.model_dump_json().encode())
    else:
        _finish(result, assets, output, json)


def _read_order(path: Path, *, one_line: bool) -> "JobSpec":
    from pydantic import ValidationError

    from gate.engine.leases import JobSpec
    from gate.runners.text import decode

    try:
        with os.fdopen(os.dup(0), "rb") if str(path) == "-" else path.open("rb") as file:
            data = (file.readline if one_line else file.read)(MAX_ORDER_BYTES + 1)
        if len(data) > MAX_ORDER_BYTES:
            raise UsageError(f"{path} is larger than {MAX_ORDER_BYTES >> 20} MiB")
        return JobSpec.model_validate_json(decode(data))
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
    from gate.engine.bisection.answers import CommitBisection
    from gate.runners.agent.provenance import asset_hashes, summary, with_supplies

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
