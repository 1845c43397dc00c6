"""`gate supported`."""

import codecs
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import options
from gate.cli.report import existing_database, without_collecting
from gate.engine.errors import InfrastructureError, UsageError, unknown
from gate.engine.files import replacing

if TYPE_CHECKING:
    from gate.engine.history.support import Support
    from gate.runners.project import Project

FILE = "SUPPORTED_GPUS.md"
MAX_BYTES = 16 << 20


@without_collecting()
def supported(
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Default: {FILE} at the project's root; - prints it.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; exit 1 if it is out of date.")
    ] = False,
    template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja template for the text between the markers.")
    ] = None,
    repository: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose results to list. Default: this repository's.")
    ] = None,
    db: options.DatabaseOption = None,
) -> None:
    """Write the list of supported cards, from the main branch's results."""
    from gate.reports.documents import show_text
    from gate.reports.supported import markdown, spliced
    from gate.runners.git import git
    from gate.runners.project import Project
    from gate.runners.text import decode

    project = Project.containing(Path.cwd())
    path = output or project.root / FILE
    if check and str(path) == "-":
        raise UsageError("--check needs a file to compare with")
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a file; --output - prints the text")
    layout = decode(_read(template)) if template else None
    generated = markdown(_support(project, repository, db), layout, str(template))
    if str(path) == "-":
        show_text(generated.rstrip())
        return
    name, data = str(output or FILE), _read(path) if path.exists() else b""
    encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "utf-8")
    try:  # bytes that are not UTF-8 pass through unchanged
        old = data.decode(encoding, "surrogateescape")
    except UnicodeError:
        raise UsageError(f"cannot read {name}: it starts as UTF-16, but is not") from None
    new = spliced(old, generated, name)
    if new.splitlines() == old.splitlines():
        show_text(f"{name} is up to date.")
    elif check:
        show_text(_difference(old, new, name))
        if git(project.root, "rev-parse", "--is-shallow-repository") == "true":
            show_text(
                "This clone is shallow, which can change the order of commits; fetch the whole history."
            )
        raise typer.Exit(1)
    else:
        _replace(path, new.encode(encoding, "surrogateescape"))
        show_text(f"Wrote {name}.")


def _support(project: "Project", repository: str | None, db: str | None) -> "Support":
    from gate.db.queries import history
    from gate.engine.history.support import Staleness, support
    from gate.reports.documents import one_line
    from gate.runners.git import ancestry

    cards = project.config.cards
    with history(existing_database(db, project.root), partial(ancestry, project.root)) as recorded:
        projects = sorted({place.project for place in recorded.places if not place.bundled})
        if repository is not None and repository not in projects:
            raise UsageError(one_line(unknown("repository", repository, projects)))
        chosen = recorded.project if repository is None else repository
        staleness = Staleness(cards.stale_after_days, cards.stale_after_commits)
        found = support(recorded, chosen, cards.wanted, staleness, timed=bool(project.config.ratio))
    if others := one_line(", ".join(filter(None, (name for name in projects if name != chosen)))):
        typer.echo(
            f"gate: results of other repositories are left out; --repository picks one: {others}", err=True
        )
    if not (found.rows or found.hardware_checks):
        raise InfrastructureError(
            "nothing is recorded for the main branch; `gate report` shows what else there is"
        )
    return found


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    return data


def _difference(old: str, new: str, name: str) -> str:
    from difflib import unified_diff

    from gate.reports.documents import one_line

    lines = unified_diff(old.splitlines(), new.splitlines(), name, "from the record", n=0, lineterm="")
    return "\n".join([*map(one_line, lines), f"{name} is out of date; `gate supported` rewrites it."])


def _replace(path: Path, data: bytes) -> None:
    """In one step, so that a full disk or a kill cannot take the hand-written text."""
    options.check_writable(path)
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
