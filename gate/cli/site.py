"""`gate site`."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gate.cli import common
from gate.cli.report import existing_database
from gate.engine.errors import InfrastructureError, UsageError, unknown
from gate.engine.text import counted, listed

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from gate.db.queries import Git


def site(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="An empty folder, or an earlier site.")],
    repository: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose results to show. Default: this repository's.")
    ] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Write it even if the repository is private.")
    ] = False,
    keep: Annotated[
        bool,
        typer.Option("--keep", help="First read the runs in refs/gate/, and ask GitHub about pull requests."),
    ] = False,
    db: common.DatabaseOption = None,
) -> None:
    """Write the pages as static files. They come with SVG badges, and the matrix as JSON."""
    from gate.actions import site as workflow
    from gate.checks.evaluate import policy_of
    from gate.db.server import repositories
    from gate.engine.history.timeline import Ancestry
    from gate.pages.dashboard import Dashboard
    from gate.pages.site import write_site
    from gate.reports.document import one_line, show_text
    from gate.runners.config.project import Project
    from gate.runners.system.git import ancestry, github_url, project_folder, repository_name

    project = Project.containing(Path.cwd())
    root, own = project.root, ""

    def git(commits: Collection[str]) -> Ancestry:
        clone = ancestry(root, commits)
        return replace(clone, repository=own) if own else clone

    if workflow.may_be_private(os.environ) and not private:
        raise _private("this workflow's repository")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a folder")
    database = common.open_database(db, root) if keep else existing_database(db, root)
    hosted = workflow.Hosted()
    if keep:
        own = repository or os.environ.get("GITHUB_REPOSITORY") or repository_name(root)
        hosted, repository = workflow.read_hosted(os.environ, own), None
        if hosted.is_private and not private:
            raise _private(own)
        for problem in workflow.store_kept_runs(root, database):
            typer.echo(f"gate: {one_line(problem)}", err=True)
    with database.reading() as connection:
        name, is_here = _chosen(connection, git, repository, may_be_empty=keep)
        served = next((row for row in repositories.all_repositories(connection) if row.name == name), None)
        if served and served.private and not private:
            raise _private(name)
        dashboard = Dashboard(
            connection=connection,
            repository=name,
            github_url=served.url if served else hosted.url or (github_url(root) if is_here else ""),
            served=served,
            git=git if is_here else lambda _: Ancestry(),
            local_policy=policy_of(project.config, project_folder(root)),
            pulls=hosted.pulls,
            checks=hosted.checks,
        )
        try:
            written, left_out = write_site(dashboard, folder)
        except OSError as error:
            raise UsageError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    show_text(one_line(f"Wrote {counted(written, 'file')}. Open {folder / 'index.html'}."))
    if left_out:
        show_text(f"To keep the site small, older {listed(sorted(left_out))} have no page.")
    if keep and not project.config.site_url:
        show_text("To have SUPPORTED_GPUS.md link to the site, set site_url in gate.toml.")


def _private(name: str) -> UsageError:
    return UsageError(f"{name} is private, and a static site has no login; to write it anyway, add --private")


def _chosen(
    connection: "Connection", git: "Git", asked: str | None, *, may_be_empty: bool
) -> tuple[str, bool]:
    """The repository, as the database spells it, and whether gate runs in its clone."""
    from gate.db.queries import history_in, repositories_in
    from gate.reports.document import one_line

    history = history_in(connection, git, cards=())
    names = {name.lower(): name for name in repositories_in(connection) if name}
    if any(revision.project == history.project or revision.bundled for _, revision in history.codes):
        names.setdefault(history.project.lower(), history.project)
    wanted = (history.project if asked is None else asked).lower()
    if wanted not in names and asked is None and may_be_empty:
        return history.project, True
    if not names:
        raise InfrastructureError("no runs are recorded yet; `gate run` or `gate import` records one")
    if asked is not None and wanted not in names:
        raise UsageError(one_line(unknown("repository", asked, sorted(names.values()))))
    if asked is None and (wanted not in names or (not wanted and len(names) > 1)):
        choices = listed(sorted(filter(None, names.values())))
        raise UsageError(
            one_line(f"choose whose results to show with --repository: the database has {choices}")
        )
    return names[wanted], wanted == history.project.lower()
