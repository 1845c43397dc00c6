"""What git says about the code under test. Outside a repository, or without git, it says nothing."""

import os
import re
import subprocess
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Literal

from gate.engine.history.timeline import Ancestry, Commit
from gate.engine.records import Code


def git(folder: Path, *arguments: str, lines: Collection[str] = ()) -> str | None:
    """A command's output, or None if it fails. `lines` are its input."""
    output = git_bytes(folder, *arguments, lines=lines)
    return None if output is None else os.fsdecode(output).removesuffix("\n")


def git_fields(folder: Path, *arguments: str, lines: Collection[str] = ()) -> list[str]:
    """The output of a command that was given -z."""
    return [field for field in (git(folder, *arguments, lines=lines) or "").split("\0") if field]


def git_bytes(folder: Path, *arguments: str, lines: Collection[str] = ()) -> bytes | None:
    command, given = ["git", "--no-optional-locks", *arguments], "".join(f"{line}\n" for line in lines)
    try:
        done = subprocess.run(command, cwd=folder, input=os.fsencode(given), capture_output=True)
    except OSError:
        return None
    return None if done.returncode else done.stdout


def top_level(folder: Path) -> Path | None:
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


def project_folder(root: Path) -> str:
    """Its path from the top of the repository. Empty at the top, and outside a repository."""
    return (git(root, "rev-parse", "--show-prefix") or "").rstrip("/")


def submodules(top: Path, commit: str) -> dict[str, str]:
    """The commit to which each is pinned, by its path."""
    entries = (entry.partition("\t") for entry in git_fields(top, "ls-tree", "-r", "-z", commit))
    return {path: facts.split()[2] for facts, _, path in entries if facts.startswith("160000 ")}


def registered_submodules(top: Path) -> set[str]:
    """The paths in .gitmodules. Any other submodule is an empty folder in every clone."""
    entries = git_fields(top, "config", "-z", "--file=.gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    return {entry.partition("\n")[2].rstrip("/") for entry in entries}


def checked_out_commit(submodule: Path) -> str | None:
    """None if it is not initialised, in which case git would answer for the repository around it."""
    return git(submodule, "rev-parse", "HEAD") if (submodule / ".git").exists() else None


def describe_commit(root: Path, files: dict[str, str]) -> Code:
    """The commit that is checked out, whether or not the working tree differs from it."""
    head = git(root, "show", "--no-patch", "--no-show-signature", "--format=%H %T %cI", "HEAD")
    if not head:
        return Code(files=files)
    commit, tree, committed_at = head.split()
    branch = git(root, "symbolic-ref", "--quiet", "--short", "HEAD")
    pr = re.fullmatch(r"refs/pull/(\d+)/\w+", os.environ.get("GITHUB_REF", ""))
    return Code(
        repository=repository_name(root),
        commit=commit,
        tree=tree,
        committed_at=datetime.fromisoformat(committed_at),
        branch=branch,
        event="pr" if pr else _event(root, branch),
        pr=int(pr[1]) if pr else None,
        folder=project_folder(root),
        files=files,
    )


def repository_name(root: Path) -> str:
    """`owner/name` from the remote, which leaves out its host and any credentials; else the folder's name."""
    url = (git(root, "remote", "get-url", "origin") or "").rstrip("/").removesuffix(".git")
    hosted = re.fullmatch(r"(?:(?!file)\w+://[^/]+/|[^/]+:)(?:.*/)?([^/]+/[^/]+)", url)
    return hosted[1] if hosted else (top_level(root) or root).name


def _event(root: Path, branch: str | None) -> Literal["main", "branch", "local"]:
    if branch is None:
        return "local"
    return "main" if branch in main_names(root) else "branch"


def main_names(root: Path) -> list[str]:
    default = git(root, "symbolic-ref", "--quiet", "--short", "refs/remotes/origin/HEAD")
    return [default.removeprefix("origin/")] if default else ["main", "master"]


def ancestry(root: Path, commits: Collection[str]) -> Ancestry:
    """The history of the main branch, and of those commits that are in the repository."""
    if top_level(root) is None:
        return Ancestry()
    tips = _main_tips(root)
    hashes = sorted(commit for commit in commits if re.fullmatch(r"[0-9a-fA-F]{7,64}", commit))
    # Unlike cat-file, this never fetches what a partial clone lacks.
    options = (
        "--date-order",
        "--reverse",
        "--ignore-missing",
        "--missing=allow-any",
        "--format=%H %T %ct %P",
    )
    listed = (git(root, "rev-list", *options, "--stdin", lines=[*tips, *hashes]) or "").splitlines()
    rows = (line.split() for line in listed if not line.startswith("commit "))
    known = {name: Commit(tree, int(time_s), parents) for name, tree, time_s, *parents in rows}
    return Ancestry(repository_name(root), known, tips)


def is_off_main(root: Path, commit: str) -> bool:
    """Whether the repository has a main branch that does not contain the commit."""
    tips = _main_tips(root)
    return bool(tips and git(root, "rev-list", "--max-count=1", commit, "--not", *tips, "--"))


def _main_tips(root: Path) -> list[str]:
    """A repository with no remote and no usual name for its main branch has the one that it is on."""
    for name in main_names(root):
        refs = (f"refs/heads/{name}", f"refs/remotes/origin/{name}")
        if tips := [tip for ref in refs if (tip := git(root, "rev-parse", "--verify", "--quiet", ref))]:
            return tips
    alone = not git(root, "remote") and git(root, "symbolic-ref", "--quiet", "HEAD")
    return (git(root, "rev-parse", "--verify", "--quiet", "HEAD") or "").split() if alone else []
