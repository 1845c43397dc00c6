"""`gate runner`."""

import logging
import signal
from pathlib import Path
from typing import Annotated

import typer

from gate.cli.serve import repository_names
from gate.engine.errors import UsageError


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
    from gate.runners.agent.settings import default_path, read_runner_config

    path = config or default_path()
    if init + check + leave > 1:
        raise UsageError("give one of --init, --check and --leave at a time")
    if init:
        return _write_config(path, server, repository_names(repository))
    if server or repository:
        raise UsageError(f"--server and --repository go with --init; a runner reads them from {path}")
    settings = read_runner_config(path)

    from gate.runners.agent import runner as lending

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", level=logging.INFO)
    if leave:
        return lending.leave(settings)
    station = lending.runner_context(settings)
    if check:
        return lending.Runner(station).check()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: station.stop.set())
    return lending.Runner(station).run()


def _write_config(path: Path, server: str | None, repositories: tuple[str, ...]) -> None:
    from importlib.resources import files

    from jinja2 import Template

    from gate.runners.agent.settings import read_runner_config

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
