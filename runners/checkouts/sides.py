"""One commit in its own worktree, with its own settings, import path and caches."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gate.engine.records import Run
from gate.runners.backends import compiled
from gate.runners.checkouts import cargo_folders, isolation
from gate.runners.checkouts.assets import Assets, link_assets
from gate.runners.checkouts.worktrees import Worktrees
from gate.runners.config import Config, read_config
from gate.runners.git import git, main_names, repository_name
from gate.runners.process import WorkerContext
from gate.runners.project import CONFIG_FILE, SUITE_FILE, Project, ggml_suite
from gate.runners.suites import BUNDLED


@dataclass(frozen=True)
class Checkout:
    commit: str
    project: Project  # its saved cases are the working tree's
    context: WorkerContext
    assets: Assets

    def suite(self, *, ggml: Path | None = None) -> str | None:
        """Never the bundled kernels. `ggml` is a build folder, from the project's root."""
        if ggml:
            return ggml_suite(self.project.root / ggml)
        suite = self.project.suite()
        return None if suite == BUNDLED else suite


def has_file(origin: Project, commit: str, name: str) -> bool:
    return git(origin.root, "cat-file", "-e", f"{commit}:./{name}") is not None


def settings_files(origin: Project) -> list[str]:
    return [
        name for name in (CONFIG_FILE, origin.config.suite or SUITE_FILE) if (origin.root / name).is_file()
    ]


def open_side(
    scratch: Worktrees,
    origin: Project,
    commit: str,
    name: str,
    context: WorkerContext,
    *,
    borrow: bool = False,
) -> Checkout:
    """With `borrow`, the working tree supplies whichever of gate.toml and the suite the commit lacks.

    Raises UsageError if the commit's gate.toml cannot be read.
    """
    borrowed = settings_files(origin) if borrow else []
    return with_config(check_out(scratch, origin, commit, name, context, borrowed=borrowed))


def check_out(
    scratch: Worktrees,
    origin: Project,
    commit: str,
    name: str,
    context: WorkerContext,
    *,
    borrowed: Sequence[str],
) -> Checkout:
    """Its gate.toml is not read yet."""
    checkout = scratch.check_out(commit, name)
    root = checkout / origin.root.relative_to(scratch.repository)
    root.mkdir(parents=True, exist_ok=True)
    lacking = [file for file in borrowed if not (root / file).exists()]
    for file in lacking:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin.root / file, root / file)
    caches = {compiled.FOLDER_VARIABLE: str(scratch.folder / f"{name}.compiled")}
    variables = {**isolation.variables(checkout, scratch.repository), **caches, **context.variables}
    # Otherwise an error message that lists a set would differ between the sides.
    variables["PYTHONHASHSEED"] = context.env.get("PYTHONHASHSEED", "0")
    variables |= cargo_folders.variables(checkout, root, context.env)
    return Checkout(
        commit,
        Project(root, Config(), origin.root, bool(lacking)),
        replace(context, root=root, variables=variables),
        link_assets(origin, root),
    )


def with_config(side: Checkout) -> Checkout:
    return replace(side, project=replace(side.project, config=read_config(side.project.root / CONFIG_FILE)))


def filed_under(run: Run, origin: Project, *, pr: bool = False) -> Run:
    """A worktree knows neither its repository's name nor a branch. `pr` keeps a pull request's number."""
    if pr and run.pr:
        return run.model_copy(update={"repository": repository_name(origin.root)})
    branches = [ref for name in main_names(origin.root) for ref in (name, f"origin/{name}")]
    landed = any(
        git(origin.root, "merge-base", "--is-ancestor", run.commit or "", branch) is not None
        for branch in branches
    )
    event = "main" if landed else "branch"
    return run.model_copy(update={"repository": repository_name(origin.root), "event": event, "pr": None})
