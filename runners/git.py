"""What git says about the code under test. Outside a repository, or without git, it says nothing."""

import hashlib
import os
import re
import subprocess
from datetime import datetime
from pathlib import Path
from typing import Literal

from gate.engine.records import Code


def git(folder: Path, *arguments: str) -> str | None:
    """A command's output, or None if it fails."""
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=folder, capture_output=True)
    except OSError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def top_level(folder: Path) -> Path | None:
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


def describe_code(root: Path, files: dict[str, str]) -> Code:
    """`files` are those that were loaded. One that git neither tracks nor ignores makes the tree dirty."""
    head = git(root, "show", "--no-patch", "--no-show-signature", "--format=%H %T %cI", "HEAD")
    if not head:
        return Code(files=files)
    commit, tree, committed_at = head.split()
    changes = git(root, "diff", "--no-ext-diff", "--binary", "HEAD")
    untracked = set((git(root, "ls-files", "-z", "--others", "--exclude-standard") or "").split("\0"))
    branch = git(root, "symbolic-ref", "--quiet", "--short", "HEAD")
    pr = re.fullmatch(r"refs/pull/(\d+)/\w+", os.environ.get("GITHUB_REF", ""))
    return Code(
        repository=repository_name(root),
        commit=commit,
        tree=tree,
        committed_at=datetime.fromisoformat(committed_at),
        dirty=changes != "" or any(name in untracked or name.startswith("../") for name in files),
        changes=hashlib.sha256(os.fsencode(changes)).hexdigest() if changes else "",
        branch=branch,
        event="pr" if pr else _event(root, branch),
        pr=int(pr[1]) if pr else None,
        files=files,
    )


def repository_name(root: Path) -> str:
    """`owner/name` from the remote, which leaves out its host and any credentials; else the folder's name."""
    url = (git(root, "remote", "get-url", "origin") or "").rstrip("/").removesuffix(".git")
    hosted = re.fullmatch(r"(?:(?!file)\w+://[^/]+/|[^/]+:)(?:.*/)?([^/]+/[^/]+)", url)
    return hosted[1] if hosted else (top_level(root) or root).name


def _event(root: Path, branch: str | None) -> Literal["main", "branch", "local"]:
    default = git(root, "symbolic-ref", "--quiet", "--short", "refs/remotes/origin/HEAD")
    if branch is None:
        return "local"
    return (
        "main"
        if branch in ([default.removeprefix("origin/")] if default else ["main", "master"])
        else "branch"
    )
