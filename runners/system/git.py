"""Running git, and asking it about the code under test. Outside a repository, the answers are empty."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.history.timeline import Ancestry, Commit
from gate.engine.records import Code

# A new worktree would inherit a sparse checkout, and so lack some of its commit.
WHOLE_CHECKOUT = ("core.hooksPath=/dev/null", "core.sparseCheckout=false")


class GitRefused(InfrastructureError):
    """git is not installed, or exited with an error."""

    def __init__(self, command: str, cause: str, *, is_quiet_no: bool = False) -> None:
        super().__init__(f"git {command} failed: {' '.join(cause.split())[-500:]}")
        self.cause = cause
        self.is_quiet_no = is_quiet_no  # exit 1 and no message, as when a search finds nothing


def run_git(
    folder: Path,
    *arguments: str,
    config: Collection[str] = (),
    stdin: bytes = b"",
    timeout_s: float | None = None,
    cancelled: Callable[[], bool] = lambda: False,
) -> bytes:
    """A command's output. With `timeout_s` it may reach a host, and never asks for a password."""
    options = [word for setting in config for word in ("-c", setting)]
    with tempfile.TemporaryFile() as input_file:
        input_file.write(stdin)
        input_file.seek(0)
        try:
            process = subprocess.Popen(
                ["git", "--no-optional-locks", *options, *arguments],
                cwd=folder,
                env=os.environ | {"GIT_TERMINAL_PROMPT": "0"} if timeout_s else None,
                stdin=input_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=timeout_s is not None,
            )
        except OSError as error:
            raise GitRefused(arguments[0], str(error.strerror)) from None
    with process:
        stdout, stderr = _wait(process, timeout_s, cancelled) if timeout_s else process.communicate()
    if process.returncode < 0 and process.returncode != -signal.SIGINT:
        raise InfrastructureError(f"git {arguments[0]} was killed by signal {-process.returncode}")
    if process.returncode:
        cause = stderr.decode(errors="replace").strip() or "it was interrupted"
        raise GitRefused(arguments[0], cause, is_quiet_no=process.returncode == 1 and not stderr)
    return stdout


def grep(folder: Path, *arguments: str) -> str:
    """Empty only if nothing matches. If git cannot search, as in a partial clone, this raises GitRefused."""
    try:
        return run_git(folder, "grep", *arguments).decode(errors="surrogateescape")
    except GitRefused as error:
        if not error.is_quiet_no:
            raise
    return ""


def _wait(
    process: subprocess.Popen[bytes], timeout_s: float, cancelled: Callable[[], bool]
) -> tuple[bytes, bytes]:
    deadline = time.monotonic() + timeout_s
    try:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.2)
            if cancelled():
                raise Interrupted
        raise InfrastructureError(f"git took more than {timeout_s:g} s")
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)


def git(folder: Path, *arguments: str, lines: Collection[str] = ()) -> str | None:
    """A command's output, or None if git refuses. `lines` are its input."""
    output = git_bytes(folder, *arguments, lines=lines)
    return None if output is None else os.fsdecode(output).removesuffix("\n")


def git_fields(folder: Path, *arguments: str, lines: Collection[str] = ()) -> list[str]:
    """The output of a command that was given -z."""
    return [field for field in (git(folder, *arguments, lines=lines) or "").split("\0") if field]


def git_bytes(folder: Path, *arguments: str, lines: Collection[str] = ()) -> bytes | None:
    """A command's output, or None if git exits with an error. Raises if git is killed."""
    try:
        return run_git(folder, *arguments, stdin=os.fsencode("".join(f"{line}\n" for line in lines)))
    except GitRefused:
        return None


def top_level(folder: Path) -> Path | None:
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


def project_folder(root: Path) -> str:
    """Its path from the top of the repository. Empty at the top, and outside a repository."""
    return (git(root, "rev-parse", "--show-prefix") or "").rstrip("/")


def submodules(top: Path, commit: str) -> dict[str, str]:
    """The commit to which each is pinned, by its path."""
    entries = (entry.partition("\t") for entry in git_fields(top, "ls-tree", "-r", "-z", commit))
    return {path: fields.split()[2] for fields, _, path in entries if fields.startswith("160000 ")}


def registered_submodules(top: Path) -> set[str]:
    """The paths in .gitmodules. Any other submodule is an empty folder in every clone."""
    entries = git_fields(top, "config", "-z", "--file=.gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    return {entry.partition("\n")[2].rstrip("/") for entry in entries}


def checked_out_commit(submodule: Path) -> str | None:
    """A submodule's commit, or None if it is not initialised: git would then give its parent's."""
    return git(submodule, "rev-parse", "HEAD") if (submodule / ".git").exists() else None


def describe_commit(root: Path, files: dict[str, str], revision: str = "HEAD") -> Code:
    """By default the commit that is checked out, whether or not the working tree differs from it."""
    head = git(root, "show", "--no-patch", "--no-show-signature", "--format=%H %T %cI", revision)
    if not head:
        return Code(files=files)
    commit, tree, committed_at = head.split()
    branch = git(root, "symbolic-ref", "--quiet", "--short", revision)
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


def github_url(root: Path) -> str:
    """The address of the repository's page, if its remote is on github.com."""
    url, name = git(root, "remote", "get-url", "origin") or "", repository_name(root)
    is_there = re.match(r"(?:\w+://)?(?:[^/@]*@)?github\.com[:/]", url, re.I)
    return f"https://github.com/{name}" if is_there and re.fullmatch(r"[\w.-]+/[\w.-]+", name) else ""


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
    options = ("--date-order", "--reverse", "--ignore-missing", "--missing=allow-any", "--stdin")
    listed = git(root, "rev-list", "--format=%H %T %ct %P", *options, lines=[*tips, *hashes]) or ""
    rows = (line.split() for line in listed.splitlines() if not line.startswith("commit "))
    known = {name: Commit(tree, int(time_s), parents) for name, tree, time_s, *parents in rows}
    return Ancestry(repository_name(root), known, tips)


def is_off_main(root: Path, commit: str) -> bool:
    """Whether the repository has a main branch that does not contain the commit."""
    tips = _main_tips(root)
    return bool(tips and git(root, "rev-list", "--max-count=1", commit, "--not", *tips, "--"))


def _main_tips(root: Path) -> list[str]:
    """The main branch's local and remote tips. With no remote and no usual name, the current branch's."""
    for name in main_names(root):
        refs = (f"refs/heads/{name}", f"refs/remotes/origin/{name}")
        if tips := [tip for ref in refs if (tip := git(root, "rev-parse", "--verify", "--quiet", ref))]:
            return tips
    is_local_branch = not git(root, "remote") and git(root, "symbolic-ref", "--quiet", "HEAD")
    return (git(root, "rev-parse", "--verify", "--quiet", "HEAD") or "").split() if is_local_branch else []
