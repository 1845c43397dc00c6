"""`gate plan`, `gate sandbox` and `gate publish`: the steps of a GitHub workflow."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import options
from gate.engine.errors import Outage, UsageError

if TYPE_CHECKING:
    from gate.github.actions.keeping import Shelf
    from gate.github.actions.publishing import Publisher, Statement
    from gate.github.actions.run_files import Received

Runners = Annotated[
    list[str] | None,
    typer.Option("--runners", metavar="JSON", help="A list of the labels that owe a run file. Repeatable."),
]
Policy = Annotated[str, typer.Option(metavar="PATH", help="Where gate.toml is, from the repository's top.")]
Wait = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for GitHub, in all.")]


def plan(runners: Runners = None, policy: Policy = "gate.toml", wait: Wait = 300) -> None:
    """In a workflow: decide what its event may test, and tell the pull request."""
    from gate.github.actions.workflow import Workflow, runner_labels

    labels, publisher = runner_labels(runners or ()), _publisher(policy, wait, replies=True)
    outputs = publisher.plan(labels) if publisher else {"test": False, "publish": False}
    lines = "".join(f"{name}={str(value).lower()}\n" for name, value in outputs.items())
    Workflow(os.environ).append("GITHUB_OUTPUT", lines)
    typer.echo(lines, nl=False)


def sandbox(arguments: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run a gate command on a copy of this checkout, in bubblewrap. .gate/runs and .gate/cases come back."""
    from gate.github.actions.sandboxing import run_confined
    from gate.runners.project import Project

    raise typer.Exit(run_confined(Project.containing(Path.cwd()), arguments))


def publish(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Run files, or folders of them.")],
    runners: Runners = None,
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
    policy: Policy = "gate.toml",
    wait: Wait = 300,
    db: options.Database = None,
) -> None:
    """Merge run files into one verdict, and post it to GitHub as a check and a comment."""
    from gate.engine.records import ExitCode
    from gate.github.actions.keeping import Shelf
    from gate.github.actions.run_files import receive
    from gate.github.actions.workflow import runner_labels

    if not commit and (pr or repository):
        raise UsageError("--pr and --repository need --commit")
    received = receive(files, runner_labels(runners or ()))
    if dry_run and not (commit or os.environ.get("GITHUB_EVENT_PATH")):
        _finish(_preview(received))
    named = _named(repository, commit, pr) if commit else None
    if not (publisher := _publisher(policy, wait, named=named, dry_run=dry_run)):
        raise typer.Exit(ExitCode.NO_ANSWER)
    if base and not publisher.still_has(base):
        raise Outage("the pull request's base has changed since these runs, so they say nothing about it")
    shelf = Shelf.of(Path.cwd(), publisher.subject) if keep else None
    if not (said := publisher.publish(received, shelf)):
        raise Outage("no run of this commit has been kept yet; the acceptance will count when one is")
    if shelf and publisher.subject.kind == "main" and not (dry_run or said.decision.problems):
        _record(shelf, db)
    _finish(said)


def _named(repository: str | None, commit: str, pr: int | None) -> tuple[str, str, int | None]:
    from gate.engine.leases import FULL_HASH, OWNER_AND_NAME
    from gate.runners.git import git, repository_name

    repository = repository or repository_name(Path.cwd())
    if not re.fullmatch(OWNER_AND_NAME, repository):
        raise UsageError(f"the repository is {repository!r}; name it with --repository OWNER/NAME")
    whole = git(Path.cwd(), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}")
    if not re.fullmatch(FULL_HASH, whole := whole or commit.lower()):
        raise UsageError(f"--commit is {commit!r}, which is not in this repository; give its whole hash")
    return repository, whole, pr


def _publisher(
    policy: str,
    wait_s: float,
    *,
    named: tuple[str, str, int | None] | None = None,
    dry_run: bool = False,
    replies: bool = False,
) -> "Publisher | None":
    """None if the event asks for nothing."""
    from gate.github.actions import events
    from gate.github.actions.publishing import Publisher
    from gate.github.actions.workflow import Patience, Workflow
    from gate.reports.markdown import prose

    workflow, patiently = Workflow(os.environ), Patience(wait_s)
    if named:
        github = workflow.github()
        found: events.Subject | events.Nothing = patiently(lambda: events.named(github, *named))
    elif event := events.Event.read(os.environ):
        github = workflow.github()
        found = patiently(lambda: event.subject(github))
        if replies and isinstance(found, events.Nothing) and found.reply_to:
            github.add_comment(
                event.payload["repository"]["full_name"], found.reply_to, f"gate: {prose(found.reason)}."
            )
    else:
        raise UsageError("this is not a GitHub workflow; `gate publish` also takes --commit, or --dry-run")
    if isinstance(found, events.Nothing):
        typer.echo(f"gate: {found.reason}", err=True)
        return None
    return Publisher(github, workflow, found, os.path.normpath(policy), patiently, dry_run)


def _preview(received: "Received") -> "Statement":
    """With no event, nothing is asked of GitHub: this folder's policy judges the first run's commit."""
    from gate.github.actions.events import Subject
    from gate.github.actions.publishing import statement
    from gate.github.actions.run_files import as_evidence
    from gate.github.actions.terms import Terms
    from gate.reports.pull_request import Links
    from gate.runners.project import Project

    if not (first := next((run for run in received.runs if run.commit), None)):
        causes = "".join(f"; {one.name}: {one.reason}" for one in received.unusable[:3])
        raise UsageError(f"no run file names a commit{causes}")
    subject = Subject(first.repository, "pr" if first.comparison else "branch", first.commit or "", "")
    runs = [as_evidence(run, subject) for run in received.runs]
    return statement(subject, Terms(Project.containing(Path.cwd()).config), runs, received.unusable, Links())


def _record(shelf: "Shelf", db: str | None) -> None:
    """Put the main branch's runs where `gate supported` reads them."""
    from gate.db.runs import store
    from gate.runners.project import find_root

    database = options.open_database(db, find_root(Path.cwd()))
    for kept in shelf.read():
        try:
            store(database, kept.run)
        except UsageError as error:  # the verdict is posted, and stands
            typer.echo(f"gate: {error}", err=True)


def _finish(said: "Statement") -> None:
    from gate.reports.documents import show_text

    show_text(said.report.comment.rstrip())
    raise typer.Exit(said.decision.exit_code)
