"""`gate report` and `gate supported`."""

import codecs
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.engine.errors import InfrastructureError, UsageError, unknown
from gate.engine.files import replacing

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.engine.benchmark.ratios import RatioRange
    from gate.engine.history.support import Support
    from gate.reports.document import Section
    from gate.runners.config.project import Project

FORMATS = ("table", "markdown", "json", "html")
FILE = "SUPPORTED_GPUS.md"
MAX_BYTES = 16 << 20


@contextmanager
def without_collecting() -> Iterator[None]:
    """Garbage collection, during a report and at exit, would take a third of the time and free nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@without_collecting()
def report(
    card: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="One card, in any common spelling, or a family such as V100."),
    ] = None,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="Only this commit. Default: the latest on each card.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="|".join(FORMATS), help="The output format.")] = "table",
    db: common.DatabaseOption = None,
) -> None:
    """Show the status of every card. With --card, show its failures, drivers and benchmarks."""
    from gate.db.queries import history
    from gate.engine.history.card import card_reports
    from gate.engine.history.trends import recorded_ratios
    from gate.reports import document, matrix
    from gate.reports.history import CardsReport, card_document, ratio_sections
    from gate.runners.config.project import find_root
    from gate.runners.system.git import ancestry

    if format.lower() not in FORMATS:
        raise UsageError(unknown("format", format, FORMATS))
    root, today = find_root(Path.cwd()), datetime.now(UTC).date()
    prefix = None if commit is None else commit_prefix(commit, root)
    database = existing_database(db, root)
    names = None if card is None else _recorded_names(database, card)
    data: matrix.Matrix | CardsReport
    with history(database, partial(ancestry, root), cards=names) as recorded:
        if names is None:
            data = matrix.summarise(recorded, prefix)
            rows, sections = data.rows, matrix.document(data, today)
        else:
            data = CardsReport(cards=list(card_reports(recorded, prefix)))
            rows = [row for card_report in data.cards for row in card_report.drivers]
            sections = card_document(data.cards, today)
        data = data.model_copy(update={"ratios": recorded_ratios(recorded, _ratio_ranges(root), prefix)})
    if names is None and prefix is None:
        sections += _drift_sections(database, recorded.project)
    if not rows:
        at_commit = f" at commit {commit}" if commit else ""
        for_cards = f" for {', '.join(names)}" if names else ""
        raise InfrastructureError(f"nothing is recorded{at_commit}{for_cards}")
    if format.lower() == "json":
        document.show_json(data.model_dump_json(indent=1))
    else:
        document.show([*sections, *ratio_sections(data.ratios, today)], format.lower())
    if all(row.kind == "compiled" for row in rows):
        raise InfrastructureError("the code was compiled, but nothing was tested")


def _drift_sections(database: "Database", project: str) -> list["Section"]:
    from gate.db.queries import latest_drifts, of_repository
    from gate.reports import drift
    from gate.reports.document import Section

    with database.reading() as connection:
        lines = list(map(drift.on_cards, latest_drifts(connection, of_repository(project))))
    return [Section("Drift on the main branch", lines)] if lines else []


def _ratio_ranges(root: Path) -> list["RatioRange"]:
    """The rest of a report does not depend on gate.toml, and is still shown if that is broken."""
    from gate.reports.document import one_line
    from gate.runners.config.project import Project

    try:
        return [ratio.expected for ratio in Project.containing(root).config.ratio]
    except UsageError as error:
        typer.echo(f"gate: ratios are left out, because of {one_line(str(error))}", err=True)
        return []


def existing_database(given: str | None, root: Path) -> "Database":
    """The database. A command that only reads never creates one."""
    from gate.db.connection import Database, is_absent

    if is_absent(url := common.database_location(given, root)):
        raise InfrastructureError("no runs are recorded yet; `gate run` or `gate import` records one")
    return Database(url)


def _recorded_names(database: "Database", card: str) -> list[str]:
    from gate.db.queries import recorded_cards
    from gate.engine.hardware.cards import matching, nearest_names
    from gate.reports.document import one_line

    recorded = recorded_cards(database)
    if names := matching(card, recorded):
        return names
    nearest = one_line(", ".join(nearest_names(card, recorded)))
    hint = f"; the nearest recorded names are: {nearest}" if nearest else ""
    raise InfrastructureError(f"nothing is recorded for {card!r}{hint}")


def commit_prefix(spelling: str, root: Path) -> str:
    from gate.runners.system.git import git

    if re.fullmatch(r"[0-9a-fA-F]{4,64}", spelling):
        return spelling.lower()
    if commit := git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{spelling}^{{commit}}"):
        return commit
    raise UsageError(f"--commit is {spelling!r}; give a branch, a tag, or 4 or more digits of a hash")


@without_collecting()
def supported(
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Default: {FILE} at the project's root; - prints it.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only check: exit 1 if the file is out of date.")
    ] = False,
    template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Jinja template for the text between the markers.")
    ] = None,
    repository: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose results to list. Default: this repository's.")
    ] = None,
    db: common.DatabaseOption = None,
) -> None:
    """Write SUPPORTED_GPUS.md from the main branch's results."""
    from gate.reports.document import show_text
    from gate.reports.supported import markdown, spliced
    from gate.runners.config.project import Project
    from gate.runners.system.git import git
    from gate.runners.system.text import decode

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
            show_text("This clone is shallow, which can change the order of commits. Fetch the full history.")
        raise typer.Exit(1)
    else:
        _replace(path, new.encode(encoding, "surrogateescape"))
        show_text(f"Wrote {name}.")


def _support(project: "Project", repository: str | None, db: str | None) -> "Support":
    from gate.db.queries import history
    from gate.engine.history.support import Staleness, support
    from gate.reports.document import one_line
    from gate.runners.system.git import ancestry

    cards = project.config.cards
    with history(existing_database(db, project.root), partial(ancestry, project.root)) as recorded:
        projects = sorted({config.project for config in recorded.configs if not config.bundled})
        if repository is not None and repository not in projects:
            raise UsageError(one_line(unknown("repository", repository, projects)))
        chosen = recorded.project if repository is None else repository
        staleness = Staleness(cards.stale_after_days, cards.stale_after_commits)
        data = support(recorded, chosen, cards.wanted, staleness, timed=bool(project.config.ratio))
    if others := one_line(", ".join(name for name in projects if name and name != chosen)):
        typer.echo(f"gate: other repositories are left out; pick one with --repository: {others}", err=True)
    if not (data.rows or data.hardware_checks):
        raise InfrastructureError("nothing is recorded for the main branch; `gate report` shows the rest")
    return data.model_copy(update={"site_url": project.config.site_url or ""})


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

    from gate.reports.document import one_line

    lines = unified_diff(old.splitlines(), new.splitlines(), name, "from the recorded runs", n=0, lineterm="")
    return "\n".join([*map(one_line, lines), f"{name} is out of date; `gate supported` rewrites it."])


def _replace(path: Path, data: bytes) -> None:
    """Replace the file atomically, so that a full disk or a kill cannot lose its hand-written text."""
    common.check_writable(path)
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
