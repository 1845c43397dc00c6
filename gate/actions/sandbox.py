"""`gate sandbox`: runs a gate command on a fork's code, in bubblewrap, on a copy of the checkout.

The checkout itself stays out of reach, since git would later run any hook or config written into it.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.gating.jobs import MAX_RESULT_BYTES
from gate.runners.agent.launch import job_environment
from gate.runners.agent.sandbox import Sandbox
from gate.runners.checkout.worktrees import scratch_for
from gate.runners.config.project import STATE_FOLDER, Project
from gate.runners.system import cache, locks
from gate.runners.system.git import repository_name, top_level

MODE_VARIABLE = "GATE_SANDBOX"  # the machine's owner sets it to "off" or "network"
READ_VARIABLE = "GATE_SANDBOX_READ"  # more files and folders to show, separated as in PATH
MAX_FILES = 200
_COPIED_BACK = ("runs/*.json", "cases/*.npz")


def run_sandboxed(project: Project, arguments: Sequence[str]) -> int:
    gate, mode = [sys.executable, "-P", "-m", "gate", *arguments], os.environ.get(MODE_VARIABLE, "").lower()
    if mode not in ("", "on", "off", "network"):
        raise UsageError(f"{MODE_VARIABLE} is {mode!r}; it can be on, off or network")
    if mode == "off":
        os.environ.update(dict.fromkeys((cache.CACHE_VARIABLE, cache.PROJECT_VARIABLE), "off"))
        os.execv(sys.executable, gate)  # so that a cancelled job's signal reaches it
    if not (top := top_level(project.root)):
        raise UsageError("this folder is not in a git repository")
    credentials = _runner_credentials(top)
    sandbox = Sandbox(
        token_file=str(credentials),
        read=[*_extra_paths(credentials.parent), *_python_environment(credentials.parent)],
        locks=os.environ.get(locks.FOLDER_VARIABLE) or locks.DEFAULT_FOLDER,
        network=mode == "network",
        project_cache=str(cache.project_cache(repository_name(top)) or ""),
    )
    env = job_environment([*project.config.env, "GATE_SHARD"])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    with scratch_for(top) as scratch:
        try:
            sandbox.check(env)
        except InfrastructureError as error:
            advice = f"a fork's code needs the sandbox, unless this machine sets {MODE_VARIABLE}=off"
            raise InfrastructureError(f"{error}; {advice}") from None
        copy = shutil.copytree(top, scratch.folder / "checkout", symlinks=True)
        # The copy takes the checkout's path, which an editable install of the project names.
        *options, end_of_options = sandbox.prefix(scratch.folder, env)
        mount = ["--bind", str(copy), str(top), end_of_options]
        command = [*options, *mount, "env", "-C", str(project.root), *gate]
        code = subprocess.call(command, env=env, stdin=subprocess.DEVNULL)
        _copy_back(copy / project.root.relative_to(top) / STATE_FOLDER, project.make_state_folder())
    return code


def _stop(*_: object) -> None:
    """The exception unwinds the stack, which kills the sandbox and deletes its folder."""
    raise InfrastructureError("the job was told to stop")


def _python_environment(runner: Path) -> list[str]:
    """The virtual or conda environment of `python3`, which test commands need even from the home folder."""
    if not (program := shutil.which("python3")):
        return []
    folder = Path(program).absolute().parent.parent
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return [str(folder)] if is_environment and not _holds_private_files(folder, runner) else []


def _holds_private_files(path: Path, runner: Path) -> bool:
    return any(private.resolve().is_relative_to(path.resolve()) for private in (Path.home(), runner))


def _extra_paths(runner: Path) -> list[str]:
    """The owner's extra paths. A relative one is refused: it would lead into the fork's checkout."""
    entries = filter(None, os.environ.get(READ_VARIABLE, "").split(os.pathsep))
    paths = [Path(entry).expanduser() if entry.partition("/")[0] == "~" else Path(entry) for entry in entries]
    for path in paths:
        if not path.is_absolute():
            raise UsageError(f"{READ_VARIABLE} names {path}; each path must be absolute, or start with ~/")
        if not os.access(path, os.R_OK):
            raise UsageError(f"{READ_VARIABLE} names {path}, which is not there or cannot be read")
        if _holds_private_files(path, runner):
            raise UsageError(
                f"{READ_VARIABLE} names {path}, which holds the home folder or the runner's own; "
                "name only the folders that a build needs"
            )
    return list(map(str, paths))


def _runner_credentials(top: Path) -> Path:
    """The Actions runner's credentials file, above its checkouts. The sandbox hides its whole folder."""
    candidates = [folder / ".credentials" for folder in (top, *top.parents)]
    return next(filter(os.path.exists, candidates), candidates[0])


def _copy_back(source: Path, target: Path) -> None:
    """Copy results out of the sandbox. Links are skipped, since out here they could name any file."""
    for pattern in _COPIED_BACK:
        for path in sorted(source.glob(pattern))[:MAX_FILES]:
            is_plain = os.path.realpath(path) == str(path) and path.is_file()
            if is_plain and path.stat().st_size <= MAX_RESULT_BYTES:
                copy = target / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
