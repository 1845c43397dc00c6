"""One commit, checked out and built in its own worktree, with its own gate.toml, import path and caches."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.records import Outcome, Result, Run
from gate.runners.backends import compile_cache
from gate.runners.checkout.worktrees import Assets, Worktrees, link_assets
from gate.runners.config.load import read_config
from gate.runners.config.project import BUNDLED, CONFIG_FILE, SUITE_FILE, Project, ggml_suite
from gate.runners.config.schema import Config
from gate.runners.external.run import build, unbuilt
from gate.runners.job import Job, Observer, Part
from gate.runners.system import isolation
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git, main_names, repository_name


@dataclass(frozen=True)
class BuiltRevision:
    """A commit whose build has run. The build may have failed, or been interrupted."""

    commit: str
    job: Job  # tests it without building again; its project shares the working tree's saved cases
    context: WorkerContext
    assets: Assets
    build: Part = field(default_factory=Part)
    has_config: bool = True  # False if its gate.toml could not be read

    @property
    def config(self) -> Config:
        return self.job.project.config

    @property
    def failure(self) -> Result | None:
        """The build's result, if it failed. The outcome is "error" if the machine is at fault."""
        return self.build.results[0] if self.build.results else None

    def failed(self, outcome: Outcome, cause: Exception) -> "BuiltRevision":
        return replace(self, build=unbuilt(outcome, str(cause), self.context))


@dataclass(frozen=True)
class Builder:
    """Checks out and builds commits, for compare, bisect and a runner's jobs."""

    worktrees: Worktrees
    context: WorkerContext
    observer: Observer
    borrowed: Sequence[str] = ()  # files that the working tree supplies to a commit that lacks them
    ggml: Path | None = None  # a build folder, from the project's root

    def build(self, commit: str, name: str, job: Job, configure: Callable[[Job], Job]) -> BuiltRevision:
        """Check out a commit in the worktree `name`, read its gate.toml, and run its build steps.

        `job` is for the working tree. `configure` adjusts it once it has the commit's gate.toml and suite.
        A UsageError from that counts as an unreadable gate.toml, which is a failed build.
        """
        revision = self._check_out(commit, name, job)
        project = revision.job.project
        try:
            project = replace(project, config=read_config(project.root / CONFIG_FILE))
            suite = ggml_suite(project.root / self.ggml) if self.ggml else project.suite()
            # The bundled kernels say nothing about the project's commit.
            job = configure(replace(job, project=project, suite=None if suite == BUNDLED else suite))
        except UsageError as error:
            return replace(revision.failed("fail", error), has_config=False)
        try:
            return replace(revision, job=job, build=build(job, revision.context, self.observer))
        except InfrastructureError as error:
            return replace(revision, job=job).failed("error", error)

    def _check_out(self, commit: str, name: str, job: Job) -> BuiltRevision:
        origin, worktrees, context = job.project, self.worktrees, self.context
        checkout = worktrees.check_out(commit, name)
        root = checkout / origin.root.relative_to(worktrees.repository)
        root.mkdir(parents=True, exist_ok=True)
        missing = [file for file in self.borrowed if not (root / file).exists()]
        for file in missing:
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin.root / file, root / file)
        caches = {compile_cache.FOLDER_VARIABLE: str(worktrees.folder / f"{name}.compiled")}
        variables = {**isolation.variables(checkout, worktrees.repository), **caches, **context.variables}
        # Otherwise an error message that lists a set would differ between two revisions.
        variables["PYTHONHASHSEED"] = context.env.get("PYTHONHASHSEED", "0")
        variables |= isolation.cargo_variables(checkout, root, context.env)
        job = replace(job, project=Project(root, Config(), origin.root, bool(missing)))
        context = replace(context, root=root, variables=variables)
        return BuiltRevision(commit, job, context, link_assets(origin, root))


def has_file(origin: Project, commit: str, name: str) -> bool:
    return git(origin.root, "cat-file", "-e", f"{commit}:./{name}") is not None


def settings_files(origin: Project) -> list[str]:
    """The working tree's gate.toml and suite, if it has them."""
    names = (CONFIG_FILE, origin.config.suite or SUITE_FILE)
    return [name for name in names if (origin.root / name).is_file()]


def with_repository(run: Run, origin: Project, *, pr: bool = False) -> Run:
    """Add the repository and event, which a worktree does not know. `pr` keeps a pull request's number."""
    if pr and run.pr:
        return run.model_copy(update={"repository": repository_name(origin.root)})
    branches = [ref for name in main_names(origin.root) for ref in (name, f"origin/{name}")]
    merged = any(
        git(origin.root, "merge-base", "--is-ancestor", run.commit or "", branch) is not None
        for branch in branches
    )
    event = "main" if merged else "branch"
    return run.model_copy(update={"repository": repository_name(origin.root), "event": event, "pr": None})
