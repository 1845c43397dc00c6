"""`gate init`."""

from pathlib import Path
from typing import Annotated

import typer

OverwriteFlag = Annotated[bool, typer.Option("--force", help="Overwrite files that already exist.")]


def init(force: OverwriteFlag = False) -> None:
    """Write a starter gate.toml, suite and GitHub workflows for the project in this folder."""
    from gate.scaffold.write import write_starter

    typer.echo(write_starter(Path.cwd(), force=force), nl=False)
