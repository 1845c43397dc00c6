"""One commit in its own worktree, with its own settings, import path and caches.

Commits that are checked out and built once, however often they are probed.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from gate.engine.errors import Interrupted, UsageError
from gate.engine.records import Run
from gate.runners.backends import compile_cache
from gate.runners.checkout.worktrees import Assets, Worktrees, link_assets
from gate.runners.config.load import read_config
from gate.runners.config.project import BUNDLED, CONFIG_FILE, SUITE_FILE, Project, ggml_suite
from gate.runners.config.schema import BenchCommand, Config, TestCommand
from gate.runners.external.run import build
from gate.runners.job import Job, Observer, Part, Quiet
from gate.runners.system import isolation
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git, main_names, repository_name

MAX_KEPT = 12  # built checkouts on disk at once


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
    caches = {compile_cache.FOLDER_VARIABLE: str(scratch.folder / f"{name}.compiled")}
    variables = {**isolation.variables(checkout, scratch.repository), **caches, **context.variables}
    # Otherwise an error message that lists a set would differ between the sides.
    variables["PYTHONHASHSEED"] = context.env.get("PYTHONHASHSEED", "0")
    variables |= isolation.cargo_variables(checkout, root, context.env)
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


AnyCommand = TypeVar("AnyCommand", bound=TestCommand | BenchCommand)


@dataclass(frozen=True)
class Built:
    side: Checkout
    job: Job  # to test it, without building again
    unexcused: bool  # its known failures count as failures, so its runs are not for the record


class Unbuildable(Exception):
    def __init__(self, commit: str, reason: str, part: Part | None = None) -> None:
        super().__init__(reason)
        self.commit = commit
        self.part = part or Part()  # with the result of the step that failed, if it came to that


class Builds:
    def __init__(
        self, scratch: Worktrees, job: Job, context: WorkerContext, observer: Observer, *, ggml: Path | None
    ) -> None:
        self._scratch, self._job, self._context, self._observer = scratch, job, context, observer
        self._ggml = ggml
        self._kept: dict[str, Built] = {}  # the one that was used last comes last
        self._broken: dict[str, Unbuildable] = {}
        self.count = 0

    def of(self, commit: str) -> Built:
        """Raises Unbuildable."""
        if self._context.stop.is_set():
            raise Interrupted
        if commit in self._broken:
            raise self._broken[commit]
        if commit not in self._kept and len(self._kept) >= MAX_KEPT:
            self._remove(next(iter(self._kept)))
        try:
            self._kept[commit] = self._kept.pop(commit) if commit in self._kept else self._build(commit)
        except Unbuildable as error:
            self._broken[commit] = error
            self._remove(commit)
            raise
        return self._kept[commit]

    def _remove(self, commit: str) -> None:
        self._kept.pop(commit, None)
        self._scratch.remove(commit[:12])

    def _build(self, commit: str) -> Built:
        self.count += 1
        try:
            side = open_side(
                self._scratch, self._job.project, commit, commit[:12], self._context, borrow=True
            )
        except UsageError as error:
            raise Unbuildable(commit, str(error)) from None
        own, today = side.project.config, self._job.project.config
        # A command may have been added to gate.toml for this very search, and -k may name a known failure.
        unexcused = bool(own.known_failure and self._job.selection)
        changes = {"test": _joined(own.test, today.test), "bench": _joined(own.bench, today.bench)}
        config = own.model_copy(update=changes | ({"known_failure": []} if unexcused else {}))
        side = replace(side, project=replace(side.project, config=config))
        job = replace(
            self._job, project=side.project, suite=side.suite(ggml=self._ggml), commands=self._ggml is None
        )
        if config.build:
            self._observer.note(f"{commit[:10]} building")
        part = build(job, side.context, Quiet(self._observer.warn))
        if not part.complete or self._context.stop.is_set():
            raise Interrupted
        if part.results:
            raise Unbuildable(commit, f"the build fails: {part.results[0].reason}", part)
        return Built(side, job, unexcused)


def _joined(own: Sequence[AnyCommand], others: Sequence[AnyCommand]) -> list[AnyCommand]:
    names = {command.name.lower() for command in own}
    return [*own, *(command for command in others if command.name.lower() not in names)]
