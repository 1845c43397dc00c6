"""`gate init`."""

from pathlib import Path
from typing import Annotated

import typer


def init(
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite the files that are already there.")
    ] = False,
) -> None:
    """Look at the project in this folder, and write a starter gate.toml, suite and workflow."""
    from gate.scaffold.write import write_starter

    typer.echo(write_starter(Path.cwd(), force=force), nl=False)
