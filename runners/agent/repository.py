"""The runner's mirror of a repository, and each job's checkout, which borrows the mirror's objects."""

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
from gate.engine.gating.policy import DriftPolicy
from gate.runners.agent.config import RepositorySettings
from gate.runners.bisect.anchor import anchor_of
from gate.runners.checkout.worktrees import resolve, scratch_for
from gate.runners.system.git import GitRefused, git, run_git, submodules

FETCH_TIMEOUT_S, LISTING_TIMEOUT_S = 3600.0, 60.0
_locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


class FetchFailed(InfrastructureError):
    """It may work in a moment."""


@dataclass(frozen=True)
class Mirror:
    """A bare repository with the commits that jobs have asked for, and their history."""

    folder: Path
    repository: RepositorySettings
    should_stop: Callable[[], bool]

    def fetch(self, spec: JobSpec) -> None:
        """Fetch the job's commits, or raise InfrastructureError. Git checks their hashes."""
        with _locks[self.folder]:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not (self.folder / "HEAD").exists():
                git(self.folder, "init", "--quiet", "--bare", "--template=", _object_format(spec.head))
            for commit in _commits_of(spec):
                self._fetch_commit(commit, [self.repository.source], spec.pr)
                self._fetch_submodules(commit)

    def anchored(self, spec: JobSpec) -> JobSpec:
        """A drift job with its base chosen and fetched. The choice needs the repository's tags."""
        with _locks[self.folder]:
            if cause := self._git_fetch(self.repository.source, "+refs/tags/*:refs/tags/*"):
                raise FetchFailed(f"cannot fetch the tags: {cause}")
        try:
            spec = with_anchor(spec, self.folder)
        except UsageError as error:
            raise InfrastructureError(str(error)) from None
        self.fetch(spec)
        return spec

    def _fetch_submodules(self, commit: str) -> None:
        """Fetch only from the owner's URLs. The change controls .gitmodules, which could name anything."""
        for path, pinned in submodules(self.folder, commit).items():
            if not self.repository.submodules:
                advice = "list its URL under submodules in the runner's config"
                raise InfrastructureError(f"{path} is a submodule; {advice}")
            self._fetch_commit(pinned, self.repository.submodules, None)
            self._fetch_submodules(pinned)

    def _fetch_commit(self, commit: str, urls: list[str], pr: int | None) -> None:
        ref = f"refs/gate/{commit}"  # git makes a ref only once all that it leads to has arrived
        if git(self.folder, "rev-parse", "--verify", "--quiet", ref) and has_commit(self.folder, commit):
            return
        # Some hosts give out only what a ref names. Those refs move, so the hash is what counts.
        named = ["+refs/heads/*:refs/seen/heads/*", *([f"+refs/pull/{pr}/head:refs/seen/pull"] if pr else [])]
        causes = []
        for refspec in (f"+{commit}:{ref}", *named):
            for url in urls:
                causes.append(self._git_fetch(url, refspec))
                if not causes[-1] and has_commit(self.folder, commit):
                    git(self.folder, "update-ref", ref, commit)
                    return
        raise FetchFailed(f"cannot fetch {commit[:12]}: {causes[0] or 'it is not a commit'}")

    def _git_fetch(self, url: str, refspec: str) -> str:
        options = ["--quiet", "--no-tags", "--prune", "--no-write-fetch-head", "--no-recurse-submodules"]
        command = ["--git-dir=.", "fetch", *options]
        return _try_remote(command, url, refspec, self.folder, FETCH_TIMEOUT_S, self.should_stop)


def check_sources(repository: RepositorySettings) -> None:
    """Raises UsageError unless git can read the repository and its submodules. It fetches nothing."""
    others = [(f"submodule {n} of {repository.name}", url) for n, url in enumerate(repository.submodules, 1)]
    for what, url in [(repository.name, repository.source), *others]:
        if cause := _try_remote(["ls-remote"], url, "HEAD", Path("/"), LISTING_TIMEOUT_S, lambda: False):
            raise UsageError(f"git cannot read {what}: {cause}; check its URL and this account's credentials")


def _try_remote(
    command: list[str], url: str, ref: str, folder: Path, timeout_s: float, cancelled: Callable[[], bool]
) -> str:
    """Run git on a remote. Returns "", or the error without the URL, which may hold a password."""
    arguments = [*command, "--", url, ref]
    try:
        run_git(folder, *arguments, config=["gc.autoDetach=false"], timeout_s=timeout_s, cancelled=cancelled)
    except GitRefused as error:
        first_line = error.cause.replace(url, "the repository").partition("\n")[0]
        return re.sub(r"\S+://\S+", "the repository", first_line)
    return ""


def _commits_of(spec: JobSpec) -> list[str]:
    """The job's commits. The one whose settings apply comes first."""
    commits = [spec.head, spec.base] if spec.kind == "drift" else [spec.base, spec.head]
    return [commit for commit in dict.fromkeys(commits) if commit]


def with_anchor(spec: JobSpec, source: Path) -> JobSpec:
    anchor = anchor_of(source, resolve(source, spec.head), spec.drift)
    return spec.model_copy(update={"base": anchor.commit, "drift": DriftPolicy(anchor=anchor.name)})


def _object_format(commit: str) -> str:
    return f"--object-format={'sha256' if len(commit) == 64 else 'sha1'}"


def has_commit(repository: Path, commit: str) -> bool:
    return git(repository, "cat-file", "-t", commit) == "commit"


@contextmanager
def checkout_for(spec: JobSpec, source: Path, assets: Mapping[str, Path]) -> Iterator[Path]:
    """Yield the project's folder in a new working tree at the base, or else the head, with its assets.

    Nothing is written to `source`.
    """
    store, commits = _git_folder(source), _commits_of(spec)
    borrowed = [store / "objects", *store.glob("modules/**/objects")]
    with scratch_for(source) as scratch:
        root = scratch.folder / "origin"
        _borrow(root, borrowed, spec.head)
        if (store / "shallow").exists():
            shutil.copyfile(store / "shallow", root / ".git/shallow")
        for commit in commits:
            resolve(root, commit)
        git(root, "remote", "add", "origin", f"gate:{spec.repository}")  # run files take their name from it
        if git(root, "-c", "core.hooksPath=/dev/null", "checkout", "--quiet", "--detach", commits[0]) is None:
            raise InfrastructureError(f"git cannot check out {commits[0][:7]}; the disk may be full")
        for commit in commits:
            _supply_submodules(root, commit, borrowed)
        project = root / spec.folder
        if project.resolve() != root.resolve() / spec.folder or project.is_file():
            raise UsageError(f"the project's folder {spec.folder} is a link or a file")
        project.mkdir(parents=True, exist_ok=True)
        for path, file in assets.items():
            _link(project, path, file)
        yield project


def _git_folder(source: Path) -> Path:
    if (source / "objects").is_dir() and (source / "HEAD").is_file():  # git refuses another user's
        return source.resolve()
    if common := git(source, "rev-parse", "--git-common-dir"):
        return (source / common).resolve()
    raise UsageError(f"{source} is not a git repository")


def _borrow(folder: Path, objects: list[Path], commit: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if git(folder, "init", "--quiet", "--template=", _object_format(commit)) is None:
        raise InfrastructureError("git cannot make a repository; a job needs git 2.29 or newer")
    (folder / ".git/objects/info/alternates").write_bytes(b"".join(bytes(path) + b"\n" for path in objects))


def _supply_submodules(root: Path, commit: str, objects: list[Path]) -> None:
    """Give each submodule a repository at its path, which is where a checkout looks for it."""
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
