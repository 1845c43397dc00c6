"""One commit, checked out and built in its own worktree, with its own gate.toml, import path and caches."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.records import Outcome, Result, Run
from gate.runners.backends import compile_cache
from gate.runners.checkout.kept_builds import KeptBuilds
from gate.runners.checkout.worktrees import Assets, Worktrees, link_assets
from gate.runners.config.load import read_config
from gate.runners.config.project import BUNDLED, CONFIG_FILE, SUITE_FILE, Project, ggml_suite
from gate.runners.config.schema import Config
from gate.runners.external.run import build, unbuilt
from gate.runners.job import Job, Observer, Part
from gate.runners.system import cache, hardware, isolation
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git, main_names, repository_name
from gate.runners.system.installs import package_names


@dataclass(frozen=True)
class BuiltRevision:
    """A commit whose build has run. The build may have failed, or been interrupted."""

    commit: str
    job: Job  # tests it without building again; its project shares the working tree's saved cases
    context: WorkerContext
    assets: Assets
    build: Part = field(default_factory=Part)
    has_config: bool = True  # False if its gate.toml could not be read
    key: str = ""  # a digest of all that its build depends on, apart from its tree and its path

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
    project_cache: Path | None = None  # where builds are kept, if they are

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
        revision = replace(revision, job=job)
        try:
            return self._built(revision)
        except InfrastructureError as error:
            return revision.failed("error", error)

    def _built(self, revision: BuiltRevision) -> BuiltRevision:
        job, context, home = revision.job, revision.context, revision.job.project.home
        if not self.project_cache:
            return replace(revision, build=build(job, context, self.observer))
        checkout = Path(context.variables["GATE_CHECKOUT"])
        env = {name: value.replace(str(checkout), "") for name, value in context.env.items()}
        assets = {os.path.relpath(path, home): stamp for path, stamp in revision.assets.stamps.items()}
        borrowed = [(home / name).read_bytes() for name in self.borrowed]
        folder, steps = context.root.relative_to(checkout), revision.config.build
        cards = hardware.installed()  # a build may target the cards that it finds
        key = cache.digest(cache.machine_key(env), cards, assets, borrowed, folder, steps)
        if not steps:
            return replace(revision, key=key)
        kept = KeptBuilds(self.project_cache, checkout, cache.digest(key, checkout)[:32])
        return replace(revision, key=key, build=kept.build(job, context, self.observer))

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
        variables["GATE_PACKAGES"] = " ".join(package_names(checkout, root))
        variables["GATE_PROJECT_FOLDER"] = str(root.relative_to(checkout))
        # Otherwise an error message that lists a set would differ between two revisions.
        variables["PYTHONHASHSEED"] = context.env.get("PYTHONHASHSEED", "0")
        # With these, ccache and sccache share objects between checkouts.
        variables |= dict.fromkeys(("CCACHE_BASEDIR", "SCCACHE_BASEDIRS"), str(checkout)) | {
            "CCACHE_NOHASHDIR": "1"
        }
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
