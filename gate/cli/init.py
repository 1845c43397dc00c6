"""`gate init`."""

from pathlib import Path
from typing import Annotated

import typer

OverwriteFlag = Annotated[bool, typer.Option("--force", help="Overwrite files that already exist.")]
TestsOnlyFlag = Annotated[
    bool,
    typer.Option(
        "--tests-only", help="Write no suite, and run the project's own pytest, cargo or CTest tests."
    ),
]


def init(force: OverwriteFlag = False, tests_only: TestsOnlyFlag = False) -> None:
    """Set up gate in this project. It drafts gate.toml, a suite and GitHub workflows."""
    from gate.scaffold.write import write_starter

    typer.echo(write_starter(Path.cwd(), force=force, tests_only=tests_only), nl=False)
