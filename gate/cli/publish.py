"""`gate plan`, `gate sandbox` and `gate publish`: the steps of a GitHub workflow."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from gate.cli import common
from gate.engine.errors import InfrastructureError, UsageError

if TYPE_CHECKING:
    from gate.actions.run_files import ReceivedRuns, RunnerLabels
    from gate.actions.steps import Publisher
    from gate.engine.records import ExitCode

Runners = Annotated[
    list[str] | None,
    typer.Option(metavar="JSON", help="List of runner labels expected to upload results. Repeatable."),
]
OptionalRunners = Annotated[
    list[str] | None,
    typer.Option(metavar="JSON", help="List of runner labels that may be offline. Repeatable."),
]
PolicyOption = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Path of gate.toml in the repository. Default: this project's."),
]
WaitOption = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="Total time to spend waiting for GitHub.")
]


def plan(
    runners: Runners = None,
    optional_runners: OptionalRunners = None,
    keep: Annotated[bool, typer.Option("--keep", help="Read the runs stored in refs/gate/.")] = False,
    policy: PolicyOption = None,
    wait: WaitOption = 300,
) -> None:
    """For workflows: decide what to test. It also posts a pending check."""
    from gate.actions.events import Workflow
    from gate.actions.steps import recheck_pull_requests

    outputs: dict[str, object] = {"test": False, "publish": False}
    if publisher := _publisher(policy, wait, _labels(runners, optional_runners), keep=keep, replies=True):
        if not publisher.target.is_change and not publisher.trigger.only_measures:
            recheck_pull_requests(publisher)
        if publisher.trigger.request != "recheck":
            outputs = publisher.plan()
    texts = {key: str(value).lower() if isinstance(value, bool) else value for key, value in outputs.items()}
    lines = "".join(f"{key}={text}\n" for key, text in texts.items())
    Workflow(os.environ).append("GITHUB_OUTPUT", lines)
    typer.echo(lines, nl=False)


def sandbox(arguments: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """For workflows: run a gate command in bubblewrap. It works on a copy of this checkout."""
    from gate.actions.sandbox import run_sandboxed
    from gate.runners.config.project import Project

    raise typer.Exit(run_sandboxed(Project.containing(Path.cwd()), arguments))


def publish(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Run files, or folders of them.")],
    runners: Runners = None,
    optional_runners: OptionalRunners = None,
    after: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="Post an interim result, now that this runner has finished."),
    ] = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Store the runs in origin's refs/gate/, and count earlier ones.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the comment.")] = False,
    commit: Annotated[
        str | None, typer.Option(metavar="SHA", help="Outside a workflow, the commit that was tested.")
    ] = None,
    pr: Annotated[int | None, typer.Option(min=1, metavar="N", help="The pull request of --commit.")] = None,
    repository: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="The repository of --commit. Default: origin.")
    ] = None,
    base: Annotated[
        str, typer.Option(metavar="SHA", help="The base from `gate plan`. Nothing is posted if it is stale.")
    ] = "",
    policy: PolicyOption = None,
    wait: WaitOption = 300,
    db: common.DatabaseOption = None,
) -> None:
    """Post the verdict of run files to GitHub. They become one check and one comment."""
    from gate.actions.run_files import receive
    from gate.engine.records import ExitCode

    if not commit and (pr or repository):
        raise UsageError("--pr and --repository need --commit")
    labels = _labels(runners, optional_runners, after)
    received = receive(files, labels.all)
    if dry_run and not (commit or os.environ.get("GITHUB_EVENT_PATH")):
        _finish(*_preview(received, labels))
    named = _named_commit(repository, commit, pr) if commit else None
    if not (publisher := _publisher(policy, wait, labels, keep=keep, named=named, dry_run=dry_run)):
        raise typer.Exit(ExitCode.NO_ANSWER)
    if publisher.trigger.request == "calibrate":
        _finish(*_store_calibrations(publisher, received))
    if publisher.trigger.request == "drift":
        _finish(*_store_drifts(publisher, received))
    if base and not publisher.covers_change(base, publisher.rules().base):
        raise InfrastructureError("the pull request's base has changed since these runs; test it again")
    if not (update := publisher.publish(received)):
        raise InfrastructureError("this commit has no stored run yet; the acceptance applies once it has")
    if publisher.target.event == "main" and not (dry_run or update.decision.problems):
        _record_in_database(publisher, db)
    waits = after is not None and update.decision.state == "pending"
    _finish(update.comment, ExitCode.GOOD if waits else update.decision.exit_code)


def _labels(listed: list[str] | None, optional: list[str] | None, after: str | None = None) -> "RunnerLabels":
    from gate.actions.events import runner_labels
    from gate.actions.run_files import RunnerLabels

    return RunnerLabels(runner_labels(listed or ()), runner_labels(optional or ()), after)


def _named_commit(repository: str | None, commit: str, pr: int | None) -> tuple[str, str, int | None]:
    from gate.engine.gating.jobs import FULL_HASH, OWNER_AND_NAME
    from gate.runners.system.git import git, repository_name

    repository = repository or repository_name(Path.cwd())
    if not re.fullmatch(OWNER_AND_NAME, repository):
        raise UsageError(f"the repository is {repository!r}; name it with --repository OWNER/NAME")
    sha = git(Path.cwd(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}")
    if not re.fullmatch(FULL_HASH, sha := sha or commit.lower()):
        raise UsageError(f"--commit is {commit!r}, which is not in this repository; give its full hash")
    return repository, sha, pr


def _publisher(
    policy: str | None,
    wait_s: float,
    labels: "RunnerLabels",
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
        raise UsageError(f"--policy is {policy!r}; give the path of a {CONFIG_FILE}, as in gpu/{CONFIG_FILE}")
    workflow, retry = Workflow(os.environ), Retry(wait_s)
    if named:
        github = workflow.github()
        trigger: events.Trigger | events.NoWork = retry(lambda: events.of_commit(github, *named))
    elif event := events.Event.read(os.environ):
        github = workflow.github()
        trigger = retry(lambda: event.trigger(github))
        if replies and isinstance(trigger, events.NoWork) and trigger.reply_to:
            repository = event.payload["repository"]["full_name"]
            github.add_comment(repository, trigger.reply_to, f"gate: {prose(trigger.reason)}.")
    else:
        raise UsageError("this is not a GitHub workflow; `gate publish` also takes --commit, or --dry-run")
    if isinstance(trigger, events.NoWork):
        typer.echo(f"gate: {trigger.reason}", err=True)
        return None
    policy = os.path.normpath(policy or Path(project_folder(find_root(Path.cwd())), CONFIG_FILE))
    return Publisher(github, workflow, trigger, policy, retry, labels, Path.cwd() if keep else None, dry_run)


def _preview(received: "ReceivedRuns", labels: "RunnerLabels") -> tuple[str, "ExitCode"]:
    """A dry run outside a workflow: this folder's policy judges the first run's commit, without GitHub."""
    from gate.actions.run_files import runners_of
    from gate.actions.run_store import StoredRun, key_of
    from gate.checks.evaluate import CheckTarget, evaluate, policy_of
    from gate.reports.pull_request import report
    from gate.runners.config.project import Project
    from gate.runners.system.git import project_folder

    stored = [StoredRun(run, "", key_of(runner)) for runner, runs in received.runs.items() for run in runs]
    if not (first := next((entry.run for entry in stored if entry.run.commit), None)):
        causes = "".join(f"; {cause}" for cause in list(received.unreadable.values())[:3])
        raise UsageError(f"no run file names a commit{causes}")
    target = CheckTarget(first.repository, "pr" if first.comparison else "branch", first.commit or "", "")
    project = Project.containing(Path.cwd())
    # This folder may hold the change, whose settings need not be those that came from the base.
    policy = policy_of(project.config, project_folder(project.root))
    policy = policy.model_copy(update={"settings_digest": None})
    decision = evaluate(target, policy, runners_of(labels, received, stored), approved=True)
    return report(decision, commands=target.is_change).comment, decision.exit_code


def _store_calibrations(publisher: "Publisher", received: "ReceivedRuns") -> tuple[str, "ExitCode"]:
    from gate.actions import run_store
    from gate.engine.records import ExitCode
    from gate.engine.text import counted

    if not publisher.clone:
        raise UsageError("a calibration has no verdict to post; add --keep to store its margins")
    runs = [
        run_store.StoredRun(run, publisher.workflow.run_id, run_store.key_of(runner))
        for runner, received_runs in received.runs.items()
        for run in received_runs
        if run.comparison and run.comparison.calibration and run.complete
    ]
    if not publisher.dry_run:
        run_store.calibrations(publisher.clone).add(runs)
    return f"Stored {counted(len(runs), 'calibration')}.", ExitCode.GOOD if runs else ExitCode.NO_ANSWER


def _store_drifts(publisher: "Publisher", received: "ReceivedRuns") -> tuple[str, "ExitCode"]:
    """The job fails if main has drifted, and GitHub then tells whoever set the schedule."""
    from gate.actions import run_store
    from gate.actions.run_files import stamped
    from gate.engine.records import ExitCode
    from gate.reports import document, drift

    target, labels = publisher.target, publisher.labels
    runs = [
        run_store.StoredRun(stamped(run, target), publisher.workflow.run_id, run_store.key_of(runner))
        for runner, received_runs in received.runs.items()
        for run in received_runs
        if run.drift
    ]
    if publisher.clone and not publisher.dry_run:
        run_store.drifts(publisher.clone).add(runs)
    awaited = [labels.after] if labels.after else labels.listed
    silent = [label for label in awaited if run_store.key_of(label) not in {stored.runner for stored in runs}]
    sections = [section for stored in runs for section in drift.document(stored.run)]
    sections += [document.Section(f"NO ANSWER: no drift check has come from {label}") for label in silent]
    publisher.workflow.append("GITHUB_STEP_SUMMARY", text := document.render(sections, "markdown"))
    if any(stored.run.failed for stored in runs):
        return text, ExitCode.FAILED
    # One machine may lack the backends that another has. A project may have nothing to time at all.
    gaps = {gap.kind for stored in runs for gap in stored.run.gaps}
    has_answer = labels.after or gaps == {"nothing_tested"} or any(not stored.run.gaps for stored in runs)
    is_open = silent or gaps - {"nothing_tested", "backend_untested"}
    return text, ExitCode.GOOD if has_answer and not is_open else ExitCode.NO_ANSWER


def _record_in_database(publisher: "Publisher", db: str | None) -> None:
    """Put the main branch's stored runs where `gate supported` reads them."""
    from gate.actions.run_store import GitRefRunStore
    from gate.db.runs import store
    from gate.runners.config.project import find_root

    if not publisher.clone:
        return
    database = common.open_database(db, find_root(Path.cwd()))
    for stored in GitRefRunStore.of(publisher.clone, publisher.target).read():
        try:
            store(database, stored.run)
        except UsageError as error:  # the verdict is posted, and stands
            typer.echo(f"gate: {error}", err=True)


def _finish(text: str, exit_code: "ExitCode") -> NoReturn:
    from gate.reports.document import show_text

    show_text(text.rstrip())
    raise typer.Exit(exit_code)
