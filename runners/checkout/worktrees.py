"""Temporary git worktrees, which are removed even if gate is killed, and the assets linked into them."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.runners.config.project import CONFIG_FILE, Project
from gate.runners.system.git import (
    WHOLE_CHECKOUT,
    checked_out_commit,
    git,
    registered_submodules,
    run_git,
    submodules,
    top_level,
)

FIXED_FOLDERS = 64
# Reads a repository and a worktree on alternate lines until gate closes the pipe or dies, then cleans up.
_JANITOR = """
trap '' HUP INT TERM
made=$(cat)
chmod -R u+rwX "$1"; rm -rf "$1"/* || { sleep 2; rm -rf "$1"/*; }
printf '%s\\n' "$made" | while IFS= read -r repository && IFS= read -r worktree; do
    git -C "$repository" worktree remove --force --force "$worktree"
done
rm -rf "$1"  # only now may another job take its name
"""


def repository_of(folder: Path) -> Path:
    if top := top_level(folder):
        return top
    raise UsageError("this command checks out commits, so it needs git and must run inside a repository")


def resolve(repository: Path, revision: str) -> str:
    """The full hash of a commit."""
    if commit := git(repository, "rev-parse", "--verify", "-q", "--end-of-options", f"{revision}^{{commit}}"):
        return commit
    message = f"{revision!r} is not a commit in this repository"
    if git(repository, "rev-parse", "--is-shallow-repository") == "true":
        message += "; the clone is shallow, so fetch more history (fetch-depth: 0 in GitHub Actions)"
    raise UsageError(message)


class Worktrees:
    """Worktrees in a folder outside the repository, so no tool finds the working tree's settings."""

    def __init__(self, repository: Path, folder: Path, janitor: subprocess.Popen[bytes]) -> None:
        self.repository, self.folder, self._janitor = repository, folder, janitor
        self._made: list[tuple[Path, Path]] = []

    def check_out(self, commit: str, name: str) -> Path:
        """Add a worktree. Each has its own parent folder, so a build into `../build` is not shared."""
        worktree = self.folder / name / "checkout"
        self._add(self.repository, commit, worktree)
        return worktree

    def remove(self, name: str) -> None:
        """Free a checkout's space early."""
        for repository, worktree in reversed(self._made):
            if worktree.is_relative_to(self.folder / name):
                git(repository, "worktree", "remove", "--force", "--force", str(worktree))

    def _add(self, repository: Path, commit: str, worktree: Path) -> None:
        assert self._janitor.stdin is not None
        self._janitor.stdin.write(bytes(repository) + b"\n" + bytes(worktree) + b"\n")
        self._janitor.stdin.flush()
        self._made.append((repository, worktree))
        # --force, since git may remember a worktree at this path from before a power cut.
        run_git(
            repository,
            "worktree",
            "add",
            "--force",
            "--quiet",
            "--detach",
            str(worktree),
            commit,
            config=WHOLE_CHECKOUT,
        )
        self._add_submodules(repository, worktree)

    def _add_submodules(self, repository: Path, worktree: Path) -> None:
        """`repository` is the working tree's own copy, whose submodules may hold the commits."""
        for path, pinned in submodules(worktree, "HEAD").items():
            inner = worktree / path
            if local := _local_submodule(repository, path, pinned):
                self._add(local, pinned, inner)  # with no network
            elif path in registered_submodules(worktree):
                # Without --checkout, `update = none` would leave it empty, and report success.
                run_git(
                    worktree, "submodule", "update", "--init", "--checkout", "--", path, config=WHOLE_CHECKOUT
                )
                if checked_out_commit(inner) != pinned:
                    raise InfrastructureError(
                        f"the submodule {path} could not be checked out at {pinned[:12]}"
                    )
                self._add_submodules(repository / path, inner)


def _local_submodule(repository: Path, path: str, commit: str) -> Path | None:
    """A repository that has the commit: the working tree's, or one that git kept from another checkout."""
    submodule = repository / path
    modules = repository / (git(repository, "rev-parse", "--git-path", "modules") or "")
    checked_out = [submodule] if top_level(submodule) == submodule else []
    candidates = chain(checked_out, (objects.parent for objects in modules.glob("**/objects")))
    return next((folder for folder in candidates if git(folder, "cat-file", "-e", commit) is not None), None)


def _new_folder() -> Path:
    """The first free one of a few fixed names, since a build can only be resumed at its own path."""
    for number in range(FIXED_FOLDERS):
        with suppress(FileExistsError):
            (folder := Path(tempfile.gettempdir(), f"gate-{os.getuid()}-{number}")).mkdir(mode=0o700)
            return folder
    return Path(tempfile.mkdtemp(prefix="gate-"))


@contextmanager
def scratch_for(repository: Path, *, fixed_path: bool = False) -> Iterator[Worktrees]:
    folder = (_new_folder() if fixed_path else Path(tempfile.mkdtemp(prefix="gate-"))).resolve()
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, "sh", folder],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield Worktrees(repository, folder, janitor)
    finally:
        janitor.communicate()


@dataclass(frozen=True)
class Assets:
    """Untracked files, such as models, that every checkout links to, with their sizes and times."""

    stamps: dict[Path, tuple[int, int] | None]

    def check_unchanged(self) -> None:
        """Raise if one was written through its link, which changes it for both sides."""
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                advice = "list under `assets` only files that nothing writes"
                raise InfrastructureError(f"the shared asset {path.name} was changed; {advice}")


def link_assets(origin: Project, root: Path) -> Assets:
    """Link file by file, so that whatever a build adds to a folder stays in its own checkout."""
    stamps = {}
    for pattern in origin.config.assets:
        if not (matches := sorted(origin.root.glob(pattern))):
            raise UsageError(f"{CONFIG_FILE}: the asset {pattern} is not in the working tree")
        for file in (file for asset in matches for file in _files(asset)):
            link = root / file.relative_to(origin.root)
            if not (link.exists() or link.is_symlink()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
                stamps[file] = _stamp(file)
    return Assets(stamps)


def _files(asset: Path) -> Iterator[Path]:
    if not asset.is_dir():
        return iter([asset])
    return (path for path in asset.rglob("*") if path.is_symlink() or not path.is_dir())


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
