"""A gate command for a fork's code, in the runner's bubblewrap sandbox, on a copy of the checkout.

The checkout itself stays out of reach, since git would later obey whatever was written into it.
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
from gate.runners.agent import sandbox
from gate.runners.agent.launch import job_environment
from gate.runners.checkout.worktrees import scratch_for
from gate.runners.config.project import STATE_FOLDER, Project
from gate.runners.system import locks
from gate.runners.system.git import top_level

SWITCH = "GATE_SANDBOX"  # the machine's owner sets it to "off" or "network"
READ = "GATE_SANDBOX_READ"  # and this to more files and folders to show, separated as in PATH
MAX_FILES = 200
_BROUGHT_BACK = ("runs/*.json", "cases/*.npz")


def run_confined(project: Project, arguments: Sequence[str]) -> int:
    gate, setting = [sys.executable, "-P", "-m", "gate", *arguments], os.environ.get(SWITCH, "").lower()
    if setting not in ("", "on", "off", "network"):
        raise UsageError(f"{SWITCH} is {setting!r}; it can be on, off or network")
    if setting == "off":
        os.execv(sys.executable, gate)  # so that a cancelled job's signal reaches it
    if not (top := top_level(project.root)):
        raise UsageError("this folder is not in a git repository")
    credentials = _runner_credentials(top)
    confinement = sandbox.Confinement(
        token_file=str(credentials),
        read=[*_owners_paths(credentials.parent), *_python_environment(credentials.parent)],
        locks=os.environ.get(locks.FOLDER_VARIABLE) or locks.DEFAULT_FOLDER,
        network=setting == "network",
    )
    env = job_environment(project.config.env)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    with scratch_for(top) as scratch:
        try:
            confinement.check(env)
        except InfrastructureError as error:
            raise InfrastructureError(
                f"{error}; a fork's code runs only in it, unless this machine sets {SWITCH}=off"
            ) from None
        copy = shutil.copytree(top, scratch.folder / "checkout", symlinks=True)
        # The copy takes the checkout's path, which an editable install of the project names.
        *options, end_of_options = confinement.prefix(scratch.folder, env)
        mount = ["--bind", str(copy), str(top), end_of_options]
        command = [*options, *mount, "env", "-C", str(project.root), *gate]
        code = subprocess.call(command, env=env, stdin=subprocess.DEVNULL)
        _bring_back(copy / project.root.relative_to(top) / STATE_FOLDER, project.make_state_folder())
    return code


def _stop(*_: object) -> None:
    """On the way out, the sandbox is killed and its folder deleted."""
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


def _owners_paths(runner: Path) -> list[str]:
    """Only the environment names them. A relative path would lead into the checkout, which a fork fills."""
    entries = filter(None, os.environ.get(READ, "").split(os.pathsep))
    paths = [Path(entry).expanduser() if entry.partition("/")[0] == "~" else Path(entry) for entry in entries]
    for path in paths:
        if not path.is_absolute():
            raise UsageError(f"{READ} names {path}; each path must be absolute, or start with ~/")
        if not os.access(path, os.R_OK):
            raise UsageError(f"{READ} names {path}, which is not there or cannot be read")
        if _holds_private_files(path, runner):
            raise UsageError(
                f"{READ} names {path}, which holds the home folder or the runner's own; "
                "name only the folders that a build needs"
            )
    return list(map(str, paths))


def _runner_credentials(top: Path) -> Path:
    """An Actions runner keeps them in a folder above its checkouts. That whole folder is hidden."""
    candidates = [folder / ".credentials" for folder in (top, *top.parents)]
    return next(filter(os.path.exists, candidates), candidates[0])


def _bring_back(source: Path, target: Path) -> None:
    """Plain files only: out here, a link could name any of the machine's."""
    for pattern in _BROUGHT_BACK:
        for path in sorted(source.glob(pattern))[:MAX_FILES]:
            if (
                os.path.realpath(path) == str(path)
                and path.is_file()
                and path.stat().st_size <= MAX_RESULT_BYTES
            ):
                (copy := target / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
