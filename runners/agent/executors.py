"""Where a job's script runs. A site finds a job from its folder alone, so a restarted runner does too.

Jobs on a Slurm cluster, from its login node. The runner's state must be on a shared file system.
"""

import logging
import os
import shlex
import shutil
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

import psutil

from gate.engine.errors import InfrastructureError, UsageError
from gate.runners.agent import launch
from gate.runners.agent.config import SlotSettings, SlurmSettings
from gate.runners.agent.launch import GRACE_S, job_environment
from gate.runners.agent.spool import SpooledJob, write_durably

COMMAND_TIMEOUT_S = 120.0
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExecutionStatus:
    state: Literal["queued", "running", "ended", "unknown"]
    detail: str = ""


class JobExecutor(Protocol):
    poll_s: float
    settle_s: float  # how long the files of a job that has ended may take to show

    def start(self, held: SpooledJob, slot: SlotSettings) -> None:
        """Raises Outage."""

    def status(self, held: SpooledJob) -> ExecutionStatus:
        """A job that was never started has ended."""

    def stop(self, held: SpooledJob) -> None: ...


class LocalExecutor:
    poll_s, settle_s = 0.1, 0.0

    def __init__(self) -> None:
        self._children: set[int] = set()  # their command lines change as they start

    def start(self, held: SpooledJob, slot: SlotSettings) -> None:
        with held.log.open("ab") as log:
            child = subprocess.Popen(
                [*launch.interpreter_of(held.script.read_text(errors="replace")), held.script],
                cwd=held.folder,
                env=job_environment([]),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._children.add(child.pid)
        threading.Thread(target=self._reap, args=[child], daemon=True).start()
        write_durably(held.folder / "pid", str(child.pid))

    def _reap(self, child: subprocess.Popen[bytes]) -> None:
        child.wait()
        self._children.remove(child.pid)

    def status(self, held: SpooledJob) -> ExecutionStatus:
        return ExecutionStatus("running" if self._process(held) else "ended")

    def stop(self, held: SpooledJob) -> None:
        if process := self._process(held):
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                with suppress(psutil.TimeoutExpired):
                    process.wait(GRACE_S + 5)
                for survivor in family:  # such as a set-up command
                    with suppress(psutil.Error):
                        survivor.kill()

    def _process(self, held: SpooledJob) -> psutil.Process | None:
        """After a reboot the number may be a stranger's, so its command must name the job's folder."""
        with suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int((held.folder / "pid").read_text()))
            if process.pid in self._children or held.folder.name in " ".join(process.cmdline()):
                return process
        return None


class SlurmExecutor:
    def __init__(self, settings: SlurmSettings) -> None:
        if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
            raise UsageError(f"the config has [slurm], but {missing[0]} is not on the PATH")
        self._settings = settings
        self.poll_s, self.settle_s = settings.poll_s, 3 * settings.poll_s  # NFS caches for up to a minute

    def start(self, held: SpooledJob, slot: SlotSettings) -> None:
        owners = [word for options in (*self._settings.sbatch, *slot.sbatch) for word in shlex.split(options)]
        ours = [
            *("--parsable", "--export=NONE", "--no-requeue", f"--chdir={held.folder}"),
            *(f"--job-name={held.folder.name}", f"--output={held.log.name}", f"--error={held.log.name}"),
        ]
        try:
            number = _slurm("sbatch", *owners, *ours, str(held.script)).split()[-1].partition(";")[0]
        except InfrastructureError:
            if self.status(held).state in ("queued", "running"):  # a busy controller's reply got lost
                return
            raise
        write_durably(held.folder / "slurm-job", number)
        log.info("%s is Slurm job %s", held.description, number)

    def status(self, held: SpooledJob) -> ExecutionStatus:
        try:
            listed = _slurm("squeue", "--noheader", "--all", "--states=all", "--format=%T|%r", *_own(held))
        except InfrastructureError as error:
            return ExecutionStatus("unknown", str(error))
        jobs = [line.split("|", 1) for line in listed.splitlines() if "|" in line]
        for state, reason in jobs:
            if state not in ENDED:
                return ExecutionStatus("queued" if state == "PENDING" else "running", reason)
        state = jobs[0][0] if jobs else _accounted(held)
        return ExecutionStatus("ended", f"Slurm says {state}" if state else "it vanished from Slurm's queue")

    def stop(self, held: SpooledJob) -> None:
        try:
            _slurm("scancel", *_own(held))
        except InfrastructureError as error:
            log.warning("%s: %s", held.description, error)


def _own(held: SpooledJob) -> list[str]:
    """The name is known before sbatch answers, so no crash can leave a job that the runner cannot find."""
    return [f"--user={os.getuid()}", f"--name={held.folder.name}"]


def _accounted(held: SpooledJob) -> str:
    """Not every cluster has accounting."""
    with suppress(InfrastructureError, OSError):
        number = (held.folder / "slurm-job").read_text()
        return _slurm("sacct", "--noheader", "-XP", "--format=State", f"--jobs={number}").partition(" ")[0]
    return ""


def _slurm(*command: str) -> str:
    # An owner's SQUEUE_PARTITION or SCANCEL_STATE would hide our jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        raise InfrastructureError(f"{command[0]} does not answer") from None
    if done.returncode:
        raise InfrastructureError(
            f"{command[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())[-500:]}"
        )
    return done.stdout.decode(errors="replace").strip()
