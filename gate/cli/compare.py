"""`gate compare`, `gate calibrate` and `gate drift`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.cli.common import check_card, finish, keep
from gate.cli.run import report
from gate.engine.errors import UsageError, unknown
from gate.engine.files import empty
from gate.engine.gating.scope import Shard

if TYPE_CHECKING:
    from gate.runners.compare.request import CompareRequest
    from gate.runners.config.project import Project
    from gate.runners.job import Job

FORMATS = ("table", "markdown")

ProfileOption = Annotated[
    str, typer.Option("--profile", metavar="smoke|full", help="How much to test and time.")
]
FormatOption = Annotated[
    str, typer.Option("--format", metavar="|".join(FORMATS), help="How to print the report.")
]
GgmlBuildOption = Annotated[
    Path | None,
    typer.Option("--ggml", metavar="DIR", help="Test the libggml that the build steps leave in this folder."),
]
CardsOption = Annotated[
    int | None,
    typer.Option(
        "--cards",
        min=1,
        metavar="N",
        help="The number of cards that test this change. They share its false alarm rate.",
    ),
]
MarginsOption = Annotated[
    str,
    typer.Option(
        "--margins", metavar="JSON", help="Calibrated margins by card and benchmark, from `gate plan`."
    ),
]


def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The branch or commit to compare with.")],
    head: Annotated[str, typer.Argument(metavar="HEAD", help="The commit with the change.")],
    backend: common.Backends = None,
    selection: common.SelectionOption = "",
    profile: ProfileOption = "smoke",
    seed: common.Seed = 0,
    json: common.RunFile = None,
    format: FormatOption = "table",
    bench: Annotated[bool, typer.Option(help="Also run the benchmarks.")] = True,
    time_cap: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="Time for re-measuring suspected regressions (smoke: 120, full: 1800).",
        ),
    ] = None,
    accept: Annotated[
        list[str] | None,
        typer.Option(
            metavar="EXPR",
            help="Accept lost speed, accuracy and tests that match, as for -k, in HEAD only. Repeatable.",
        ),
    ] = None,
    cards: CardsOption = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Use BASE itself, not its merge base with HEAD.")
    ] = False,
    margins: MarginsOption = "",
    ggml: GgmlBuildOption = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE.gguf", help="Test and time products at this model's shapes and types."),
    ] = None,
    db: common.DatabaseOption = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    card: common.CardOption = None,
    workers: common.Workers = None,
    shard: common.ShardOption = "",
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Reuse nothing, and leave out nothing that the change cannot affect."),
    ] = False,
) -> None:
    """Show what a change broke, fixed, slowed and sped up. It builds and runs both commits here."""
    from gate.runners.compare.request import Commits, CompareRequest

    empty(json)
    common.check_seconds("--time-cap", time_cap)
    if any(not expression.strip() for expression in accept or ()):
        raise UsageError("--accept takes a -k expression, and an empty one would accept everything")
    origin = _origin(head)
    job = working_tree_job(origin, selection, backend, profile, seed, timeout, card)
    request = CompareRequest(
        job=replace(job, model_shapes=common.model_shapes(model), workers=workers, shard=Shard.parse(shard)),
        commits=Commits.named(origin.root, base, head, exact=exact),
        timeout_s=timeout,
        ggml=common.ggml_inside(origin.root, ggml),
        timed=bench,
        fresh=fresh,
        time_cap_s=time_cap,
        cards=cards,
        accepted=tuple(accept or ()),
        margins=_margins(margins),
    )
    _run(request, json=json, format=format, db=db, env=env)


def calibrate(
    revision: Annotated[str, typer.Argument(metavar="[REV]", help="The commit to build.")] = "HEAD",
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
    """Measure the build noise of each benchmark. It times two builds of one commit, and sets margins."""
    from gate.runners.compare.request import Commits, CompareRequest
    from gate.runners.config.project import Project

    origin = Project.containing(Path.cwd())
    request = CompareRequest(
        job=working_tree_job(origin, selection, backend, profile, 0, None, card),
        commits=Commits.named(origin.root, revision, revision),
        ggml=common.ggml_inside(origin.root, ggml),
        calibration=True,
    )
    _run(request, json=json, format=format, db=db, env=env)


def drift(
    head: Annotated[
        str, typer.Argument(metavar="[HEAD]", help="The newest commit of the main branch.")
    ] = "HEAD",
    anchor: Annotated[
        str | None, typer.Option(metavar="REV", help="The older commit. Default: the last release.")
    ] = None,
    backend: common.Backends = None,
    selection: common.SelectionOption = "",
    profile: ProfileOption = "smoke",
    json: common.RunFile = None,
    format: FormatOption = "table",
    cards: CardsOption = None,
    margins: MarginsOption = "",
    ggml: GgmlBuildOption = None,
    db: common.DatabaseOption = None,
    env: common.Env = None,
    card: common.CardOption = None,
) -> None:
    """Find slowdowns that add up over many commits. It times a commit against the last release."""
    from gate.db import queries
    from gate.reports import document
    from gate.reports import drift as drift_report
    from gate.reports.progress import LogDisplay
    from gate.runners.bisect.anchor import anchor_of
    from gate.runners.bisect.drift import DriftRequest, check_drift
    from gate.runners.checkout.worktrees import repository_of, resolve
    from gate.runners.config.project import Project
    from gate.runners.system.git import repository_name

    empty(json)
    _check_format(format)
    project = Project.containing(Path.cwd())
    repository, policy = repository_of(project.root), project.config.reporting.drift
    head = resolve(repository, head)
    request = DriftRequest(
        job=working_tree_job(project, selection, backend, profile, 0, None, card),
        anchor=anchor_of(repository, head, policy.model_copy(update={"anchor": anchor or policy.anchor})),
        head=head,
        cards=cards or 1,
        ggml=common.ggml_inside(project.root, ggml),
    )
    with common.context_of(project, env) as context:
        common.check_writable(json)
        database = common.open_database(db, project.root)
        calibrated = queries.margins(database, repository_name(project.root)) | _margins(margins)
        display = LogDisplay(document.terminal(stderr=True))
        record = check_drift(replace(request, margins=calibrated), context, display)
        problems = keep(record, database, json, None)
    problems += report(lambda: document.show(drift_report.document(record), format.lower()))
    finish(record, problems)


def _check_format(format: str) -> None:
    if format.lower() not in FORMATS:
        raise UsageError(unknown("format", format, FORMATS))


def working_tree_job(
    project: "Project",
    selection: str,
    backend: list[str] | None,
    profile: str,
    seed: int,
    timeout: float | None,
    card: str | None,
) -> "Job":
    """The options that compare and bisect share. Each checkout supplies its own suite."""
    from gate.engine.selection import matcher
    from gate.runners.job import Job

    matcher(selection)  # bad usage is reported before a long build
    return Job(
        project=project,
        suite=None,
        profile=common.profile_named(profile),
        seed=seed,
        backends=common.names(backend),
        selection=selection,
        card=card,
        limits=common.time_limits(project, timeout),
    )


def _margins(text: str) -> dict[tuple[str, str], float]:
    from pydantic import Field, TypeAdapter, ValidationError

    form = TypeAdapter(dict[str, dict[str, Annotated[float, Field(ge=0, lt=1)]]])
    try:
        by_card = form.validate_json(text.strip() or "{}")
    except ValidationError as error:
        example = '{"RTX 3090": {"decode": 0.02}}'
        raise UsageError(f"--margins must look like {example}: {error.errors()[0]['msg']}") from None
    return {(card, name): margins[name] for card, margins in by_card.items() for name in margins}


def _origin(head: str) -> "Project":
    """The working tree's project. A broken gate.toml is no usage error if the head commit broke it."""
    from gate.runners.checkout.revision import has_file
    from gate.runners.config.project import CONFIG_FILE, Project, find_root
    from gate.runners.config.schema import Config
    from gate.runners.system.git import git

    try:
        return Project.containing(Path.cwd())
    except UsageError:
        bare = Project(find_root(Path.cwd().resolve()), Config())
        unedited = git(bare.root, "diff", "--quiet", head, "--", CONFIG_FILE) is not None
        if unedited and has_file(bare, head, CONFIG_FILE):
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

    _check_format(format)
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
    if request.job.card and not record.failed_build:
        check_card(request.job.card, record, may_refuse=False)
    finish(record, problems)
