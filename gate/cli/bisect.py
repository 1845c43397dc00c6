"""`gate bisect commits` and `gate bisect drivers`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.cli.common import keep
from gate.cli.compare import ProfileOption, working_tree_job
from gate.cli.report import commit_prefix, existing_database
from gate.engine.errors import InfrastructureError, UsageError, unknown
from gate.engine.files import write_whole

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.engine.bisect.records import CommitBisection, DriverBisection, FailureGroup
    from gate.engine.records import Run
    from gate.reports.document import Section
    from gate.runners.config.schema import DriverOverride
    from gate.runners.job import Job, Observer

app = typer.Typer(
    help="Find the commit or driver behind a failure or regression.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

BisectJsonOption = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the result here.")
]
BudgetOption = Annotated[
    int,
    typer.Option(min=1, metavar="N", help="Stop after N test runs or timed pairs. Run it again to go on."),
]


@app.command()
def commits(
    good: Annotated[str, typer.Option(metavar="REV", help="A commit without the failure or regression.")],
    bad: Annotated[str, typer.Option(metavar="REV", help="A later commit that has it.")],
    selection: common.SelectionOption = "",
    json: BisectJsonOption = None,
    find: Annotated[
        str | None,
        typer.Option(
            metavar="failure|slowdown", help="What to look for. Default: whichever the bad commit shows."
        ),
    ] = None,
    budget: BudgetOption = 500,
    first_parent: Annotated[
        bool, typer.Option("--first-parent", help="Do not search merged branches.")
    ] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start again instead of resuming.")] = False,
    backend: common.Backends = None,
    ggml: common.GgmlOption = None,
    profile: ProfileOption = "smoke",
    seed: common.Seed = 0,
    db: common.DatabaseOption = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    card: common.CardOption = None,
) -> None:
    """Find the commit that caused a failure, a flaky test or a regression. Run it again to resume."""
    from gate.db import queries
    from gate.reports import bisect, document
    from gate.reports.progress import LogDisplay
    from gate.runners.bisect.commits import FAULTS, BisectRequest, bisect_commits
    from gate.runners.config.project import Project
    from gate.runners.system.git import repository_name

    if find is not None and find.lower() not in FAULTS:
        raise UsageError(unknown("fault", find, FAULTS))
    project = Project.containing(Path.cwd())
    job = working_tree_job(project, selection, backend, profile, seed, timeout, card)
    request = BisectRequest(
        good=good,
        bad=bad,
        budget=budget,
        faults=(find.lower(),) if find else FAULTS,
        first_parent=first_parent,
        ggml=common.ggml_inside(project.root, ggml),
        fresh=fresh,
    )
    display = LogDisplay(document.terminal())
    with common.context_of(project, env) as context:
        common.check_writable(json)
        database = common.open_database(db, project.root)
        request = replace(request, margins=queries.margins(database, repository_name(project.root)))
        result = bisect_commits(request, job, context, display, _keeper(database, display))
    document.show_text("")
    _finish(result, bisect.commits_document(result), json)


@app.command()
def drivers(
    selection: common.SelectionOption = "",
    json: BisectJsonOption = None,
    commit: Annotated[
        str | None,
        typer.Option(
            metavar="SHA", help="The commit whose results to explain. Default: the latest that failed."
        ),
    ] = None,
    driver: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ICD.json|'NAME=VALUE ...'", help="Test with this driver on this machine. Repeatable."
        ),
    ] = None,
    search: Annotated[
        bool, typer.Option(help="Search over the [[driver]] tables of gate.toml, if any.")
    ] = True,
    budget: BudgetOption = 100,
    backend: common.Backends = None,
    ggml: common.GgmlOption = None,
    profile: ProfileOption = "smoke",
    seed: common.Seed = 0,
    db: common.DatabaseOption = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    card: common.CardOption = None,
) -> None:
    """Find which driver or card explains a failure, from recorded runs or by testing each --driver."""
    from gate.engine.bisect.records import DriverBisection
    from gate.reports import bisect
    from gate.runners.config.project import Project
    from gate.runners.config.schema import DriverOverride

    project = Project.containing(Path.cwd())
    job = working_tree_job(project, selection, backend, profile, seed, timeout, card)
    overrides = [*map(DriverOverride.parse, driver or ())]
    if search and not (overrides or commit):
        overrides = project.config.driver
    if overrides and commit:
        raise UsageError("--driver tests the working tree, so it cannot be used with --commit")
    common.check_writable(json)
    if overrides:
        result = _searched(overrides, job, budget=budget, ggml=ggml, db=db, env=env)
    else:
        findings = _explained(existing_database(db, project.root), job, commit=commit)
        result = DriverBisection(findings=[group for group in findings if not card or _fails_on(card, group)])
    if not (result.findings or result.search):
        filters = {"for -k": selection and repr(selection), "at": commit, "on": card}
        where = "".join(f" {word} {value}" for word, value in filters.items() if value)
        raise InfrastructureError(f"no failure is recorded{where}")
    _finish(result, bisect.drivers_document(result), json)


def _searched(
    overrides: list["DriverOverride"],
    job: "Job",
    *,
    budget: int,
    ggml: Path | None,
    db: str | None,
    env: list[str] | None,
) -> "DriverBisection":
    from gate.engine.bisect.records import DriverBisection
    from gate.reports import document
    from gate.reports.progress import LogDisplay
    from gate.runners.bisect.drivers import DriverSearch, ordered_drivers

    project, display = job.project, LogDisplay(document.terminal())
    named = common.named_suite(project, None, ggml)
    job = replace(job, suite=named or project.suite(), build=True, commands=named is None)
    database = common.open_database(db, project.root)
    with common.context_of(project, env) as context:
        families = ordered_drivers(overrides, context)
        active = DriverSearch(families, job, context, display, _keeper(database, display), budget)
        searched = active.run()
    document.show_text("")
    run_ids = [run.id for runs in active.runs.values() for run in runs]
    return DriverBisection(findings=_explained(database, job, run_ids=run_ids), search=searched)


def _keeper(database: "Database", observer: "Observer") -> Callable[["Run"], None]:
    def store(run: "Run") -> None:
        for problem in keep(run, database, None, None):
            observer.warn(problem)

    return store


def _explained(
    database: "Database", job: "Job", *, commit: str | None = None, run_ids: list[str] | None = None
) -> list["FailureGroup"]:
    from gate.db import queries
    from gate.engine.bisect.drivers import explain
    from gate.engine.selection import matcher

    prefix = commit_prefix(commit, job.project.root) if commit else ""
    tests = queries.failing_tests(database, matcher(job.selection), run_ids, commit=prefix)
    if len(tests) > queries.MAX_TESTS:
        message = f"{len(tests):,} tests have failed; showing {queries.MAX_TESTS}. Choose others with -k"
        typer.echo(f"gate: {message}", err=True)
    stacks = queries.recorded_stacks(database)
    observations = queries.observations(database, tests[: queries.MAX_TESTS], stacks, run_ids)
    findings = explain(observations, list(stacks.values()), commit=prefix)
    return [group for group in findings if not job.backends or group.backend in job.backend_names]


def _fails_on(card: str, group: "FailureGroup") -> bool:
    from gate.engine.bisect.attributes import CARD
    from gate.engine.hardware import cards

    return bool(cards.matching(card, [row.values[CARD] for row in group.stacks if row.outcome != "pass"]))


def _finish(
    result: "CommitBisection | DriverBisection", sections: list["Section"], json: Path | None
) -> None:
    from gate.reports import document

    document.show(sections, "table")
    try:
        if json:
            write_whole(json, result.model_dump_json(indent=1) + "\n")
    except OSError as error:
        raise InfrastructureError(f"cannot write {json}: {error.strerror}") from None
    raise typer.Exit(result.exit_code)
