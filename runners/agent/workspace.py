"""A job's own repository. It borrows the objects of a local one, to which it never writes."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.leases import JobSpec
from gate.runners.checkouts.worktrees import resolve, scratch_for
from gate.runners.git import git, submodules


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
