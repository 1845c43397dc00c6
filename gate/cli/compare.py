"""`gate compare` and `gate calibrate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.cli.common import check_card, finish, keep
from gate.cli.run import report
from gate.engine.errors import UsageError, unknown
from gate.engine.files import empty

if TYPE_CHECKING:
    from gate.runners.compare.request import CompareRequest
    from gate.runners.config.project import Project

FORMATS = ("table", "markdown")

ProfileOption = Annotated[
    str, typer.Option("--profile", metavar="smoke|full", help="How much to test and time.")
]
FormatOption = Annotated[str, typer.Option("--format", metavar="|".join(FORMATS))]
GgmlBuildOption = Annotated[
    Path | None,
    typer.Option("--ggml", metavar="DIR", help="Test the libggml that the build steps leave in this folder."),
]


def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The branch or commit that the change is for.")],
    head: Annotated[str, typer.Argument(metavar="HEAD", help="The change.")],
    backend: common.Backends = None,
    selection: common.SelectionOption = "",
    profile: ProfileOption = "smoke",
    seed: common.Seed = 0,
    json: common.RunFile = None,
    format: FormatOption = "table",
    bench: Annotated[bool, typer.Option(help="Time the two sides too.")] = True,
    time_cap: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="For confirming what the screen finds. Default: 120, or 1800."),
    ] = None,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="EXPR", help="Accept these slowdowns and lost tests for HEAD. Repeatable."),
    ] = None,
    cards: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many jobs judge this change, and share its error rate."),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Use BASE itself, not its merge base with HEAD.")
    ] = False,
    margins: Annotated[
        str, typer.Option(metavar="JSON", help="Calibrated margins by card and benchmark, from `gate plan`.")
    ] = "",
    ggml: GgmlBuildOption = None,
    db: common.DatabaseOption = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    card: common.CardOption = None,
) -> None:
    """Build two commits, and say what the change broke, fixed, slowed and sped up on this machine."""
    from gate.runners.compare.request import Commits, CompareRequest

    empty(json)
    common.check_seconds("--time-cap", time_cap)
    if any(not expression.strip() for expression in accept or ()):
        raise UsageError("--accept takes a -k expression, and an empty one would accept everything")
    origin = _origin(head)
    common.time_limits(origin, timeout)
    request = CompareRequest(
        origin=origin,
        commits=Commits.named(origin.root, base, head, exact=exact),
        profile=common.profile_named(profile),
        seed=seed,
        backends=common.names(backend),
        selection=selection,
        timeout_s=timeout,
        card=card,
        ggml=common.ggml_inside(origin.root, ggml),
        timed=bench,
        time_cap_s=time_cap,
        cards=cards,
        accepted=tuple(accept or ()),
        margins=_margins(margins),
    )
    _run(request, json=json, format=format, db=db, env=env)


def calibrate(
    revision: Annotated[str, typer.Argument(metavar="[REV]")] = "HEAD",
    backend: common.Backends = None,
    selection: common.SelectionOption = "",
    profile: ProfileOption = "smoke",
    json: common.RunFile = None,
    format: FormatOption = "table",
    ggml: GgmlBuildOption = None,
    db: common.DatabaseOption = None,
    env: common.Env = None,
    card: common.CardOption = None,
) -> None:
    """Build one commit twice, and set each benchmark's margin on this card from how the builds differ."""
    from gate.runners.compare.request import Commits, CompareRequest
    from gate.runners.config.project import Project

    origin = Project.containing(Path.cwd())
    request = CompareRequest(
        origin=origin,
        commits=Commits.named(origin.root, revision, revision),
        profile=common.profile_named(profile),
        backends=common.names(backend),
        selection=selection,
        card=card,
        ggml=common.ggml_inside(origin.root, ggml),
        calibration=True,
    )
    _run(request, json=json, format=format, db=db, env=env)


def _margins(text: str) -> dict[tuple[str, str], float]:
    from pydantic import Field, TypeAdapter, ValidationError

    form = TypeAdapter(dict[str, dict[str, Annotated[float, Field(ge=0, lt=1)]]])
    try:
        by_card = form.validate_json(text.strip() or "{}")
    except ValidationError as error:
        example = '{"RTX 3090": {"decode": 0.02}}'
        raise UsageError(f"--margins must look like {example}: {error.errors()[0]['msg']}") from None
    return {(card, cell): margin for card, cells in by_card.items() for cell, margin in cells.items()}


def _origin(head: str) -> "Project":
    """A gate.toml that the head has broken is the head's failure, also where that is checked out."""
    from gate.runners.checkout.revision import has_file
    from gate.runners.config.project import CONFIG_FILE, Project, find_root
    from gate.runners.config.schema import Config
    from gate.runners.system.git import git

    try:
        return Project.containing(Path.cwd())
    except UsageError:
        bare = Project(find_root(Path.cwd().resolve()), Config())
        if (
            has_file(bare, head, CONFIG_FILE)
            and git(bare.root, "diff", "--quiet", head, "--", CONFIG_FILE) is not None
        ):
            return bare
        raise


def _run(
    request: "CompareRequest", *, json: Path | None, format: str, db: str | None, env: list[str] | None
) -> None:
    from gate.db import queries
    from gate.reports import comparison, document
    from gate.reports.progress import step_display
    from gate.runners.compare.compare import run_comparison
    from gate.runners.system.git import repository_name

    if format.lower() not in FORMATS:
        raise UsageError(unknown("format", format, FORMATS))
    origin, repository = request.origin, repository_name(request.origin.root)
    with common.context_of(origin, env) as context:
        common.check_writable(json)
        database = common.open_database(db, origin.root)
        earlier = queries.accepted(database, repository, request.commits.head)
        accepted = tuple(dict.fromkeys([*earlier, *request.accepted]))
        margins = queries.margins(database, repository) | dict(request.margins)
        request = replace(request, accepted=accepted, margins=margins)
        with step_display() as display:
            record = run_comparison(request, context, display)
        problems = keep(record, database, json, None)
    sections = comparison.document(record, origin.root, wanted=origin.config.cards.wanted)
    problems += report(lambda: document.show(sections, format.lower()))
    if request.card and not record.failed_build:
        check_card(request.card, record, may_refuse=False)
    finish(record, problems)
