"""What a comparison is asked to do, and the policy that it takes from the base branch."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gate.engine.errors import UsageError
from gate.engine.gating.policy import any_of
from gate.runners.benchmark.session import Margins
from gate.runners.checkout.revision import has_file
from gate.runners.checkout.worktrees import repository_of, resolve
from gate.runners.config.load import read_config
from gate.runners.config.project import CONFIG_FILE, Project
from gate.runners.config.schema import Config
from gate.runners.job import Job
from gate.runners.run.known_failures import load_pinned
from gate.runners.system.git import git, git_bytes


@dataclass(frozen=True)
class Commits:
    base: str
    head: str
    policy: str  # the tip of the base branch, which may be ahead of `base`

    @classmethod
    def named(cls, root: Path, base: str, head: str, *, exact: bool = False) -> "Commits":
        """Resolve two revisions. If they have diverged, the base is their merge base, unless `exact`."""
        repository = repository_of(root)
        tip, change = resolve(repository, base), resolve(repository, head)
        fork = git(repository, "merge-base", tip, change)
        if exact or fork == change:
            return cls(tip, change, tip)
        if not fork:
            advice = "fetch more history if the clone is shallow, or compare them as they are with --exact"
            raise UsageError(f"{base} and {head} have no merge base; {advice}")
        return cls(fork, change, tip)


@dataclass(frozen=True, kw_only=True)
class CompareRequest:
    job: Job  # for the working tree; each commit gets a copy with its own project, suite and time limits
    commits: Commits
    timeout_s: float | None = None
    ggml: Path | None = None  # a build folder, from the project's root
    timed: bool = True
    time_cap_s: float | None = None
    cards: int | None = None
    calibration: bool = False
    fresh: bool = False  # build, test and time all of both sides
    accepted: tuple[str, ...] = ()
    margins: Margins = field(default_factory=dict)

    @property
    def origin(self) -> Project:
        return self.job.project

    @property
    def takes_shortcuts(self) -> bool:
        """Comparing a commit with itself is a measurement of the machine, so it takes none."""
        return not (self.fresh or self.calibration or self.commits.base == self.commits.head)

    def accepts(self, name: str) -> bool:
        return any_of(self.accepted)(name)


def read_policy(origin: Project, commit: str, head: str, folder: Path) -> tuple[Config, str]:
    """The gate.toml of the base branch at `commit`, and its digest. Its pinned cases are copied to `folder`.

    If neither commit has one, the working tree's is used. Raises UsageError if it cannot be read.
    """
    if not (has_file(origin, commit, CONFIG_FILE) or has_file(origin, head, CONFIG_FILE)):
        return _with_cases(origin.config, lambda case: origin.root / case)

    def copy_out(name: str) -> Path:
        target = Path(tempfile.mkdtemp(dir=folder), Path(name).name)  # two cases may have one file name
        if (content := git_bytes(origin.root, "cat-file", "blob", f"{commit}:./{name}")) is not None:
            target.write_bytes(content)
        return target

    return _with_cases(read_config(copy_out(CONFIG_FILE), check_suite=False), copy_out)


def _with_cases(config: Config, path_of: Callable[[str], Path]) -> tuple[Config, str]:
    """A known failure whose pinned case is missing is dropped, so that a change can still repair it."""
    entries = []
    for entry in config.known_failure:
        if not entry.case:
            entries.append(entry)
        elif (path := path_of(entry.case.replace("\\", "/"))).is_file():
            entries.append(entry.model_copy(update={"case": str(path)}))
    return config.model_copy(update={"known_failure": entries}), config.policy_digest


def check_pinned_cases(head: Project, request: CompareRequest) -> None:
    """Raise UsageError if the head pins a case that cannot be loaded, unless the base had already lost it.

    The head's known failures become the policy once it is merged.
    """
    origin, base = request.origin, request.commits.base
    base_settings = git(origin.root, "cat-file", "blob", f"{base}:./{CONFIG_FILE}") or ""
    for entry in head.config.known_failure:
        if entry.case and (entry.case not in base_settings or has_file(origin, base, entry.case)):
            load_pinned(head, entry)
