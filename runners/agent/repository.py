"""The runner's copy of a repository. It holds the commits that were ordered, with their history.

A job's own repository. It borrows the objects of a local one, to which it never writes.
"""

import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.gating.jobs import JobSpec
from gate.runners.agent.config import RepositorySettings
from gate.runners.checkout.worktrees import resolve, scratch_for
from gate.runners.system.git import GitRefused, git, run_git, submodules

FETCH_TIMEOUT_S, LISTING_TIMEOUT_S = 3600.0, 60.0
_locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


class FetchFailed(InfrastructureError):
    """It may work in a moment."""


@dataclass(frozen=True)
class Mirror:
    folder: Path
    repository: RepositorySettings
    unwanted: Callable[[], bool]

    def fetch(self, order: JobSpec) -> None:
        """Raises Outage unless the mirror then has the order's commits, whole. Git checks their hashes."""
        with _locks[self.folder]:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not (self.folder / "HEAD").exists():
                git(self.folder, "init", "--quiet", "--bare", "--template=", object_format(order.head))
            for commit in commits_of(order):
                self._fetch_commit(commit, [self.repository.source], order.pr)
                self._fetch_submodules(commit)

    def _fetch_submodules(self, commit: str) -> None:
        """Only from where the owner says: .gitmodules is the change's own, and could name anything."""
        for path, pinned in submodules(self.folder, commit).items():
            if not self.repository.submodules:
                raise InfrastructureError(
                    f"{path} is a submodule; list its URL under submodules in the runner's config"
                )
            self._fetch_commit(pinned, self.repository.submodules, None)
            self._fetch_submodules(pinned)

    def _fetch_commit(self, commit: str, urls: list[str], pr: int | None) -> None:
        kept = f"refs/gate/{commit}"  # git makes a ref only once all that it leads to has arrived
        if git(self.folder, "rev-parse", "--verify", "--quiet", kept) and has_commit(self.folder, commit):
            return
        # Some hosts give out only what a ref names. Those refs move, so the hash is what counts.
        named = ["+refs/heads/*:refs/seen/heads/*", *([f"+refs/pull/{pr}/head:refs/seen/pull"] if pr else [])]
        causes = []
        for refspec in (f"+{commit}:{kept}", *named):
            for url in urls:
                causes.append(self._git_fetch(url, refspec))
                if not causes[-1] and has_commit(self.folder, commit):
                    git(self.folder, "update-ref", kept, commit)
                    return
        raise FetchFailed(f"cannot fetch {commit[:12]}: {causes[0] or 'it is not a commit'}")

    def _git_fetch(self, url: str, refspec: str) -> str:
        options = ["--quiet", "--no-tags", "--prune", "--no-write-fetch-head", "--no-recurse-submodules"]
        command = ["--git-dir=.", "fetch", *options]
        return _ask_host(command, url, refspec, self.folder, FETCH_TIMEOUT_S, self.unwanted)


def try_sources(repository: RepositorySettings) -> None:
    """Raises UsageError unless git can read the repository and its submodules. It fetches nothing."""
    others = [(f"submodule {n} of {repository.name}", url) for n, url in enumerate(repository.submodules, 1)]
    for what, url in [(repository.name, repository.source), *others]:
        if cause := _ask_host(["ls-remote"], url, "HEAD", Path("/"), LISTING_TIMEOUT_S, lambda: False):
            raise UsageError(
                f"git cannot read {what}: {cause}; check its address and this account's credentials"
            )


def _ask_host(
    command: list[str], url: str, ref: str, folder: Path, timeout_s: float, cancelled: Callable[[], bool]
) -> str:
    """Why it failed, without the address, which may hold a password. Empty if it did not."""
    try:
        run_git(
            folder,
            *command,
            "--",
            url,
            ref,
            config=["gc.autoDetach=false"],
            timeout_s=timeout_s,
            cancelled=cancelled,
        )
    except GitRefused as error:
        return re.sub(r"\S+://\S+", "the repository", error.cause.replace(url, "the repository")).split("\n")[
            0
        ]
    return ""


def commits_of(order: JobSpec) -> list[str]:
    """The one whose settings count comes first."""
    return list(dict.fromkeys(filter(None, [order.base, order.head])))


def object_format(commit: str) -> str:
    return f"--object-format={'sha256' if len(commit) == 64 else 'sha1'}"


def has_commit(repository: Path, commit: str) -> bool:
    return git(repository, "cat-file", "-t", commit) == "commit"


@contextmanager
def checkout_for(order: JobSpec, source: Path, assets: Mapping[str, Path]) -> Iterator[Path]:
    """The project's folder in a working tree at the order's base, else its head, with links to the assets."""
    store, commits = _git_folder(source), commits_of(order)
    borrowed = [store / "objects", *store.glob("modules/**/objects")]
    with scratch_for(source) as scratch:
        root = scratch.folder / "origin"
        _borrow(root, borrowed, order.head)
        if (store / "shallow").exists():
            shutil.copyfile(store / "shallow", root / ".git/shallow")
        for commit in commits:
            resolve(root, commit)
        git(root, "remote", "add", "origin", f"gate:{order.repository}")  # run files take their name from it
        if git(root, "-c", "core.hooksPath=/dev/null", "checkout", "--quiet", "--detach", commits[0]) is None:
            raise InfrastructureError(f"git cannot check out {commits[0][:7]}; the disk may be full")
        for commit in commits:
            _supply_submodules(root, commit, borrowed)
        project = root / order.folder
        if project.resolve() != root.resolve() / order.folder or project.is_file():
            raise UsageError(f"the project's folder {order.folder} is a link or a file")
        project.mkdir(parents=True, exist_ok=True)
        for path, file in assets.items():
            _link(project, path, file)
        yield project


def _git_folder(source: Path) -> Path:
    if (source / "objects").is_dir() and (source / "HEAD").is_file():  # git refuses another user's
        return source.resolve()
    if found := git(source, "rev-parse", "--git-common-dir"):
        return (source / found).resolve()
    raise UsageError(f"{source} is not a git repository")


def _borrow(folder: Path, objects: list[Path], commit: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if git(folder, "init", "--quiet", "--template=", object_format(commit)) is None:
        raise InfrastructureError("git cannot make a repository; a job needs git 2.29 or newer")
    (folder / ".git/objects/info/alternates").write_bytes(b"".join(bytes(one) + b"\n" for one in objects))


def _supply_submodules(root: Path, commit: str, objects: list[Path]) -> None:
    """A checkout takes a submodule from the working tree's repository at the same path."""
    for path, pinned in submodules(root, commit).items():
        folder = root / path
        if has_commit(root, pinned) and folder.resolve() == folder and not folder.is_file():
            _borrow(folder, objects, pinned)
            _supply_submodules(folder, pinned, objects)


def _link(root: Path, path: str, file: Path) -> None:
    link = root / path
    if not file.exists():
        raise UsageError(f"the file of the asset {path} is not there")
    if link.exists() or link.is_symlink() or not link.resolve().is_relative_to(root):
        raise UsageError(f"the asset {path} would replace something that the repository tracks")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(file.resolve())
