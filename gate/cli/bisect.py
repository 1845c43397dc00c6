"""`gate bisect commits` and `gate bisect drivers`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.cli.common import keep
from gate.cli.report import commit_prefix, existing_database
from gate.engine.errors import InfrastructureError, UsageError, unknown
from gate.engine.files import write_whole

if TYPE_CHECKING:
    from gate.db.connection import Database
    from gate.engine.bisect.records import CommitBisection, DriverBisection, FailureGroup
    from gate.engine.records import Run
    from gate.reports.document import Section
    from gate.runners.config.project import Project
    from gate.runners.config.schema import DriverOverride
    from gate.runners.job import Job, Observer

app = typer.Typer(
    help="Find the commit or the driver behind a fault.", no_args_is_help=True, rich_markup_mode=None
)

BisectJsonOption = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the answer here.")
]
Budget = Annotated[int, typer.Option(min=1, metavar="N", help="Stop after this many further probes.")]
ProfileName = Annotated[str, typer.Option("--profile", metavar="smoke|full", help="How much to test.")]


@app.command()
def commits(
    good: Annotated[str, typer.Option(metavar="REV", help="A commit without the fault.")],
    bad: Annotated[str, typer.Option(metavar="REV", help="A later commit that has it.")],
    selection: common.SelectionOption = "",
    json: BisectJsonOption = None,
    find: Annotated[
        str | None, typer.Option(metavar="failure|slowdown", help="Default: whichever the bad commit shows.")
    ] = None,
    budget: Budget = 500,
    first_parent: Annotated[bool, typer.Option("--first-parent", help="Take each merge as a whole.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget this search's earlier probes.")] = False,
    backend: common.Backends = None,
    ggml: common.GgmlOption = None,
    profile: ProfileName = "smoke",
    seed: common.Seed = 0,
    db: common.DatabaseOption = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    card: common.CardOption = None,
) -> None:
    """Find the commit behind a failure, a flake or a slowdown. A stopped search resumes."""
    from gate.db import queries
    from gate.reports import bisect, document
    from gate.reports.progress import LogDisplay
    from gate.runners.bisect.commits import FAULTS, BisectRequest, bisect_commits
    from gate.runners.config.project import Project
    from gate.runners.system.git import repository_name

    if find is not None and find.lower() not in FAULTS:
        raise UsageError(unknown("fault", find, FAULTS))
    project = Project.containing(Path.cwd())
    job = _job(project, selection, backend, profile, seed, timeout, card)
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
        found = bisect_commits(request, job, context, display, _keeper(database, display))
    document.show_text("")
    _finish(found, bisect.commits_document(found), json)


@app.command()
def drivers(
    selection: common.SelectionOption = "",
    json: BisectJsonOption = None,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="Default: the latest at which the test failed.")
    ] = None,
    driver: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ICD.json|'NAME=VALUE ...'", help="Search over these drivers, here. Repeatable."
        ),
    ] = None,
    search: Annotated[
        bool, typer.Option(help="Search over the [[driver]] tables of gate.toml, if any.")
    ] = True,
    budget: Budget = 100,
    backend: common.Backends = None,
    ggml: common.GgmlOption = None,
    profile: ProfileName = "smoke",
    seed: common.Seed = 0,
    db: common.DatabaseOption = None,
    timeout: common.Timeout = None,
    env: common.Env = None,
    card: common.CardOption = None,
) -> None:
    """Explain a failure from the recorded stacks. With --driver, test those drivers here."""
    from gate.engine.bisect.records import DriverBisection
    from gate.reports import bisect
    from gate.runners.config.project import Project
    from gate.runners.config.schema import DriverOverride

    project = Project.containing(Path.cwd())
    job = _job(project, selection, backend, profile, seed, timeout, card)
    switches = [*map(DriverOverride.parse, driver or ())] or (
        project.config.driver if search and not commit else []
    )
    if switches and commit:
        raise UsageError("--driver tests the working tree, so it does not go with --commit")
    common.check_writable(json)
    if switches:
        found = _searched(switches, job, budget=budget, ggml=ggml, db=db, env=env)
    else:
        findings = _explained(existing_database(db, project.root), job, commit=commit)
        found = DriverBisection(findings=[one for one in findings if not card or _fails_on(card, one)])
    if not (found.findings or found.search):
        asked = {"for -k": selection and repr(selection), "at": commit, "on": card}
        where = "".join(f" {word} {value}" for word, value in asked.items() if value)
        raise InfrastructureError(f"no failure is recorded{where}")
    _finish(found, bisect.drivers_document(found), json)


def _searched(
    switches: list["DriverOverride"],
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
        lines = ordered_drivers(switches, context)
        active = DriverSearch(lines, job, context, display, _keeper(database, display), budget)
        searched = active.run()
    document.show_text("")
    run_ids = [run.id for runs in active.runs.values() for run in runs]
    return DriverBisection(findings=_explained(database, job, run_ids=run_ids), search=searched)


def _job(
    project: "Project",
    selection: str,
    backend: list[str] | None,
    profile: str,
    seed: int,
    timeout: float | None,
    card: str | None,
) -> "Job":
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
    if tests[queries.MAX_TESTS :]:
        typer.echo(
            f"gate: {len(tests):,} tests have failed; showing {queries.MAX_TESTS}, so choose with -k",
            err=True,
        )
    stacks = queries.recorded_stacks(database)
    seen = queries.observations(database, tests[: queries.MAX_TESTS], stacks, run_ids)
    findings = explain(seen, list(stacks.values()), commit=prefix)
    return [one for one in findings if not job.backends or one.backend in job.backend_names]


def _fails_on(card: str, finding: "FailureGroup") -> bool:
    from gate.engine.bisect.attributes import CARD
    from gate.engine.hardware import cards

    return bool(cards.matching(card, [row.values[CARD] for row in finding.stacks if row.outcome != "pass"]))


def _finish(found: "CommitBisection | DriverBisection", sections: list["Section"], json: Path | None) -> None:
    from gate.reports import document

    document.show(sections, "table")
    try:
        if json:
            write_whole(json, found.model_dump_json(indent=1) + "\n")
    except OSError as error:
        raise InfrastructureError(f"cannot write {json}: {error.strerror}") from None
    raise typer.Exit(found.exit_code)
