"""`gate plan`, `gate sandbox` and `gate publish`: the steps of a GitHub workflow."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from gate.cli import common
from gate.engine.errors import InfrastructureError, UsageError

if TYPE_CHECKING:
    from gate.actions.run_files import Labels, ReceivedRuns
    from gate.actions.steps import Publisher
    from gate.engine.records import ExitCode

Runners = Annotated[
    list[str] | None,
    typer.Option("--runners", metavar="JSON", help="A list of the labels that owe a run file. Repeatable."),
]
OptionalRunners = Annotated[
    list[str] | None,
    typer.Option("--optional-runners", metavar="JSON", help="A list of those that may be off. Repeatable."),
]
PolicyOption = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="gate.toml, from the repository's top. Default: this project's."),
]
WaitOption = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for GitHub, in all.")
]


def plan(
    runners: Runners = None,
    optional_runners: OptionalRunners = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Read the runs kept under refs/gate/ in origin.")
    ] = False,
    policy: PolicyOption = None,
    wait: WaitOption = 300,
) -> None:
    """In a workflow: decide what its event may test, and tell the pull request."""
    from gate.actions.events import Workflow
    from gate.actions.steps import recheck_pull_requests

    outputs: dict[str, object] = {"test": False, "publish": False}
    if publisher := _publisher(policy, wait, _labels(runners, optional_runners), keep=keep, replies=True):
        if not publisher.target.is_change and publisher.trigger.asked != "calibrate":
            recheck_pull_requests(publisher)
        if publisher.trigger.asked != "recheck":
            outputs = publisher.plan()
    lines = "".join(
        f"{name}={str(value).lower() if isinstance(value, bool) else value}\n"
        for name, value in outputs.items()
    )
    Workflow(os.environ).append("GITHUB_OUTPUT", lines)
    typer.echo(lines, nl=False)


def sandbox(arguments: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a gate command on a copy of this checkout, in bubblewrap. .gate/runs and .gate/cases come back."""
    from gate.actions.sandbox import run_confined
    from gate.runners.config.project import Project

    raise typer.Exit(run_confined(Project.containing(Path.cwd()), arguments))


def publish(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Run files, or folders of them.")],
    runners: Runners = None,
    optional_runners: OptionalRunners = None,
    after: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="Only this runner's job has ended, so wait for the others."),
    ] = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Keep the runs under refs/gate/ in origin, and count earlier ones.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the comment.")] = False,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="Outside a workflow, the commit that was tested.")
    ] = None,
    pr: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --commit, its pull request.")
    ] = None,
    repository: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="With --commit. Default: that of origin.")
    ] = None,
    base: Annotated[
        str,
        typer.Option(
            metavar="SHA", help="The base that `gate plan` gave. If it no longer holds, nothing is posted."
        ),
    ] = "",
    policy: PolicyOption = None,
    wait: WaitOption = 300,
    db: common.DatabaseOption = None,
) -> None:
    """Merge run files into one verdict, and post it to GitHub as a check and a comment."""
    from gate.actions.run_files import receive
    from gate.engine.records import ExitCode

    if not commit and (pr or repository):
        raise UsageError("--pr and --repository need --commit")
    labels = _labels(runners, optional_runners, after)
    received = receive(files, labels.every)
    if dry_run and not (commit or os.environ.get("GITHUB_EVENT_PATH")):
        _finish(*_preview(received, labels))
    named = _named(repository, commit, pr) if commit else None
    if not (publisher := _publisher(policy, wait, labels, keep=keep, named=named, dry_run=dry_run)):
        raise typer.Exit(ExitCode.NO_ANSWER)
    if publisher.trigger.asked == "calibrate":
        _finish(*_keep_calibrations(publisher, received))
    if base and not publisher.covers_change(base, publisher.terms().base):
        raise InfrastructureError(
            "the pull request's base has changed since these runs, so they say nothing about it"
        )
    if not (said := publisher.publish(received)):
        raise InfrastructureError(
            "no run of this commit has been kept yet; the acceptance will count when one is"
        )
    if publisher.target.event == "main" and not (dry_run or said.decision.problems):
        _record(publisher, db)
    waits = after is not None and said.decision.state == "pending"
    _finish(said.comment, ExitCode.GOOD if waits else said.decision.exit_code)


def _labels(listed: list[str] | None, optional: list[str] | None, after: str | None = None) -> "Labels":
    from gate.actions.events import runner_labels
    from gate.actions.run_files import Labels

    return Labels(runner_labels(listed or ()), runner_labels(optional or ()), after)


def _named(repository: str | None, commit: str, pr: int | None) -> tuple[str, str, int | None]:
    from gate.engine.gating.jobs import FULL_HASH, OWNER_AND_NAME
    from gate.runners.system.git import git, repository_name

    repository = repository or repository_name(Path.cwd())
    if not re.fullmatch(OWNER_AND_NAME, repository):
        raise UsageError(f"the repository is {repository!r}; name it with --repository OWNER/NAME")
    whole = git(Path.cwd(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}")
    if not re.fullmatch(FULL_HASH, whole := whole or commit.lower()):
        raise UsageError(f"--commit is {commit!r}, which is not in this repository; give its whole hash")
    return repository, whole, pr


def _publisher(
    policy: str | None,
    wait_s: float,
    labels: "Labels",
    *,
    keep: bool,
    named: tuple[str, str, int | None] | None = None,
    dry_run: bool = False,
    replies: bool = False,
) -> "Publisher | None":
    """None if the event asks for nothing."""
    from gate.actions import events
    from gate.actions.events import Retry, Workflow
    from gate.actions.steps import Publisher
    from gate.reports.markdown import prose
    from gate.runners.config.project import CONFIG_FILE, find_root
    from gate.runners.system.git import project_folder

    if policy and Path(policy).name != CONFIG_FILE:  # a file that is not there would require nothing
        raise UsageError(
            f"--policy is {policy!r}; give the path of a {CONFIG_FILE}, such as gpu/{CONFIG_FILE}"
        )
    workflow, patiently = Workflow(os.environ), Retry(wait_s)
    if named:
        github = workflow.github()
        found: events.Trigger | events.NoWork = patiently(lambda: events.named(github, *named))
    elif event := events.Event.read(os.environ):
        github = workflow.github()
        found = patiently(lambda: event.trigger(github))
        if replies and isinstance(found, events.NoWork) and found.reply_to:
            github.add_comment(
                event.payload["repository"]["full_name"], found.reply_to, f"gate: {prose(found.reason)}."
            )
    else:
        raise UsageError("this is not a GitHub workflow; `gate publish` also takes --commit, or --dry-run")
    if isinstance(found, events.NoWork):
        typer.echo(f"gate: {found.reason}", err=True)
        return None
    policy = os.path.normpath(policy or Path(project_folder(find_root(Path.cwd())), CONFIG_FILE))
    return Publisher(
        github, workflow, found, policy, patiently, labels, Path.cwd() if keep else None, dry_run
    )


def _preview(received: "ReceivedRuns", labels: "Labels") -> tuple[str, "ExitCode"]:
    """With no event, nothing is asked of GitHub: this folder's policy judges the first run's commit."""
    from gate.actions.run_files import runners_of
    from gate.actions.run_store import StoredRun, key_of
    from gate.checks.evaluate import CheckTarget, evaluate, policy_of
    from gate.reports.pull_request import report
    from gate.runners.config.project import Project
    from gate.runners.system.git import project_folder

    kept = [StoredRun(run, "", key_of(runner)) for runner, runs in received.runs.items() for run in runs]
    if not (first := next((one.run for one in kept if one.run.commit), None)):
        causes = "".join(f"; {cause}" for cause in list(received.unreadable.values())[:3])
        raise UsageError(f"no run file names a commit{causes}")
    target = CheckTarget(first.repository, "pr" if first.comparison else "branch", first.commit or "", "")
    project = Project.containing(Path.cwd())
    # This folder may hold the change, whose settings need not be those that came from the base.
    policy = policy_of(project.config, project_folder(project.root)).model_copy(
        update={"settings_digest": None}
    )
    decision = evaluate(target, policy, runners_of(labels, received, kept), approved=True)
    return report(decision, commands=target.is_change).comment, decision.exit_code


def _keep_calibrations(publisher: "Publisher", received: "ReceivedRuns") -> tuple[str, "ExitCode"]:
    from gate.actions import run_store
    from gate.engine.records import ExitCode
    from gate.engine.text import counted

    if not publisher.clone:
        raise UsageError("a calibration has no verdict to post; add --keep to store its margins")
    runs = [
        run_store.StoredRun(run, publisher.workflow.run_id, run_store.key_of(runner))
        for runner, own in received.runs.items()
        for run in own
        if run.comparison and run.comparison.calibration and run.complete
    ]
    if not publisher.dry_run:
        run_store.calibrations(publisher.clone).add(runs)
    return f"Kept {counted(len(runs), 'calibration')}.", ExitCode.GOOD if runs else ExitCode.NO_ANSWER


def _record(publisher: "Publisher", db: str | None) -> None:
    """Put the main branch's kept runs where `gate supported` reads them."""
    from gate.actions.run_store import GitRefRunStore
    from gate.db.runs import store
    from gate.runners.config.project import find_root

    if not publisher.clone:
        return
    database = common.open_database(db, find_root(Path.cwd()))
    for kept in GitRefRunStore.of(publisher.clone, publisher.target).read():
        try:
            store(database, kept.run)
        except UsageError as error:  # the verdict is posted, and stands
            typer.echo(f"gate: {error}", err=True)


def _finish(text: str, exit_code: "ExitCode") -> NoReturn:
    from gate.reports.document import show_text

    show_text(text.rstrip())
    raise typer.Exit(exit_code)
