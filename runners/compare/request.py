"""What a comparison is asked to do, and the policy that it takes from the base branch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gate.engine.case import SMOKE, Profile
from gate.engine.errors import UsageError
from gate.engine.gating.policy import any_of
from gate.runners.checkout.revision import has_file
from gate.runners.checkout.worktrees import repository_of, resolve
from gate.runners.config.load import read_config
from gate.runners.config.project import CONFIG_FILE, Project
from gate.runners.config.schema import Config
from gate.runners.system.git import git, git_bytes


@dataclass(frozen=True)
class Commits:
    base: str
    head: str
    policy: str  # the tip of the base branch, which may be ahead of `base`

    @classmethod
    def named(cls, root: Path, base: str, head: str, *, exact: bool = False) -> "Commits":
        """Where the two have diverged, the head answers only for what came after their merge base."""
        repository = repository_of(root)
        tip, own = resolve(repository, base), resolve(repository, head)
        if exact or (fork := git(repository, "merge-base", tip, own)) == own:
            return cls(tip, own, tip)
        if not fork:
            advice = "fetch more history if the clone is shallow, or compare them as they are with --exact"
            raise UsageError(f"{base} and {head} have no merge base; {advice}")
        return cls(fork, own, tip)


@dataclass(frozen=True, kw_only=True)
class CompareRequest:
    origin: Project  # the working tree
    commits: Commits
    profile: Profile = SMOKE
    seed: int = 0
    backends: tuple[str, ...] = ()
    selection: str = ""
    timeout_s: float | None = None
    card: str | None = None
    ggml: Path | None = None  # a build folder, from the project's root
    timed: bool = True
    time_cap_s: float | None = None
    cards: int | None = None
    calibration: bool = False
    accepted: tuple[str, ...] = ()
    margins: Mapping[tuple[str, str], float] = field(default_factory=dict)  # by card and cell

    def accepts(self, name: str) -> bool:
        return any_of(self.accepted)(name)


def read_policy(request: CompareRequest, folder: Path) -> tuple[Config, str]:
    """The base branch's gate.toml, with its pinned cases copied into `folder`, and its digest.

    If neither commit has one, the working tree's serves. Raises UsageError if it cannot be read.
    """
    origin, commits = request.origin, request.commits
    if not any(has_file(origin, commit, CONFIG_FILE) for commit in (commits.policy, commits.head)):
        return _with_cases(
            origin.config,
            {e.case: origin.root / _posix(e.case) for e in origin.config.known_failure if e.case},
        )
    folder.mkdir()

    def copied(name: str, target: Path) -> Path:
        if (content := git_bytes(origin.root, "cat-file", "blob", f"{commits.policy}:./{name}")) is not None:
            target.write_bytes(content)
        return target

    config = read_config(copied(CONFIG_FILE, folder / CONFIG_FILE), check_suite=False)
    pinned = [entry.case for entry in config.known_failure if entry.case]
    return _with_cases(
        config,
        {
            case: copied(_posix(case), folder / f"{n}-{Path(_posix(case)).name}")
            for n, case in enumerate(pinned)
        },
    )


def _posix(path: str) -> str:
    return path.replace("\\", "/")


def _with_cases(config: Config, paths: Mapping[str, Path]) -> tuple[Config, str]:
    """An entry whose case is gone excuses nothing, so that a change can still repair it."""
    usable = (entry for entry in config.known_failure if not entry.case or paths[entry.case].is_file())
    entries = [e.model_copy(update={"case": e.case and str(paths[e.case])}) for e in usable]
    return config.model_copy(update={"known_failure": entries}), config.policy_digest
