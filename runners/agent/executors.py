"""Where a job's script runs: on this machine, or on a Slurm cluster.

An executor finds a job from its folder alone, so a restarted runner can too.
"""

import argparse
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
_ENDED_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
_WAITING_STATES = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExecutionStatus:
    state: Literal["queued", "running", "ended", "unknown"]
    detail: str = ""


class JobExecutor(Protocol):
    poll_s: float
    settle_s: float  # how long the files of a job that has ended may take to show

    def start(self, job: SpooledJob, slot: SlotSettings) -> None:
        """Raises InfrastructureError if the job cannot be started."""

    def status(self, job: SpooledJob) -> ExecutionStatus:
        """A job that was never started counts as ended."""

    def stop(self, job: SpooledJob) -> None: ...


class LocalExecutor:
    poll_s, settle_s = 0.1, 0.0

    def __init__(self) -> None:
        self._children: set[int] = set()  # their command lines change as they start

    def start(self, job: SpooledJob, slot: SlotSettings) -> None:
        with job.log.open("ab") as log:
            child = subprocess.Popen(
                [*launch.interpreter_of(job.script.read_text(errors="replace")), job.script],
                cwd=job.folder,
                env=job_environment([]),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._children.add(child.pid)
        threading.Thread(target=self._reap, args=[child], daemon=True).start()
        write_durably(job.folder / "pid", str(child.pid))

    def _reap(self, child: subprocess.Popen[bytes]) -> None:
        child.wait()
        self._children.remove(child.pid)

    def status(self, job: SpooledJob) -> ExecutionStatus:
        return ExecutionStatus("running" if self._process(job) else "ended")

    def stop(self, job: SpooledJob) -> None:
        if process := self._process(job):
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                with suppress(psutil.TimeoutExpired):
                    process.wait(GRACE_S + 5)
                for survivor in family:  # such as a set-up command
                    with suppress(psutil.Error):
                        survivor.kill()

    def _process(self, job: SpooledJob) -> psutil.Process | None:
        """After a reboot the pid may be reused, so the command line must name the job's folder."""
        with suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int((job.folder / "pid").read_text()))
            if process.pid in self._children or job.folder.name in " ".join(process.cmdline()):
                return process
        return None


class SlurmExecutor:
    """Submits jobs from a login node. The runner's state must be on a shared file system."""

    def __init__(self, settings: SlurmSettings) -> None:
        if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
            raise UsageError(f"the config has [slurm], but {missing[0]} is not on the PATH")
        self._settings = settings
        self.poll_s, self.settle_s = settings.poll_s, 3 * settings.poll_s  # NFS caches for up to a minute

    def start(self, job: SpooledJob, slot: SlotSettings) -> None:
        options = (*self._settings.sbatch, *slot.sbatch)
        configured = [word for option in options for word in shlex.split(option)]
        write_durably(job.folder / "slurm-clusters", _clusters_in(configured))
        required = [
            *("--parsable", "--export=NONE", "--no-requeue", f"--chdir={job.folder}"),
            *(f"--job-name={job.folder.name}", f"--output={job.log.name}", f"--error={job.log.name}"),
        ]
        try:
            answer = _slurm("sbatch", *configured, *required, str(job.script))
        except InfrastructureError:
            if self.status(job).state in ("queued", "running"):  # a busy controller's reply got lost
                return
            raise
        number, _, cluster = answer.split()[-1].partition(";")
        if cluster:
            write_durably(job.folder / "slurm-clusters", cluster)
        write_durably(job.folder / "slurm-job", number)
        log.info("%s is Slurm job %s", job.description, number)

    def status(self, job: SpooledJob) -> ExecutionStatus:
        try:
            listed = _slurm("squeue", "--noheader", "--all", "--states=all", "--format=%T|%r", *_by_name(job))
        except InfrastructureError as error:
            return ExecutionStatus("unknown", str(error))
        rows = [line.split("|", 1) for line in listed.splitlines() if "|" in line]
        for state, reason in rows:
            if state not in _ENDED_STATES:
                return ExecutionStatus("queued" if state in _WAITING_STATES else "running", reason)
        state = rows[0][0] if rows else _accounted_state(job)
        return ExecutionStatus("ended", f"Slurm says {state}" if state else "it vanished from Slurm's queue")

    def stop(self, job: SpooledJob) -> None:
        try:
            _slurm("scancel", *_by_name(job))
        except InfrastructureError as error:
            log.warning("%s: %s", job.description, error)


def _by_name(job: SpooledJob) -> list[str]:
    """Select a job by name. That is known before sbatch answers, so a crash cannot lose the job."""
    return [f"--user={os.getuid()}", f"--name={job.folder.name}", *_on_its_cluster(job)]


def _clusters_in(options: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-M", "--clusters", "--cluster", nargs="?", default="", const="")
    return str(parser.parse_known_args(options)[0].clusters)


def _on_its_cluster(job: SpooledJob) -> list[str]:
    """The one that sbatch named. If its answer was lost, those that it was given."""
    with suppress(OSError):
        if clusters := (job.folder / "slurm-clusters").read_text():
            return [f"--clusters={clusters}"]
    return []


def _accounted_state(job: SpooledJob) -> str:
    """The job's final state from sacct. Empty on a cluster without accounting."""
    with suppress(InfrastructureError, OSError):
        number = (job.folder / "slurm-job").read_text()
        chosen = [f"--jobs={number}", *_on_its_cluster(job)]
        return _slurm("sacct", "--noheader", "-XP", "--format=State", *chosen).partition(" ")[0]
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
        cause = " ".join(done.stderr.decode(errors="replace").split())[-500:]
        raise InfrastructureError(f"{command[0]} failed: {cause}")
    return done.stdout.decode(errors="replace").strip()
