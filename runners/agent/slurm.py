"""Jobs on a Slurm cluster, from its login node. The runner's state must be on a shared file system."""

import logging
import os
import shlex
import shutil
import subprocess
from contextlib import suppress

from gate.engine.errors import InfrastructureError, UsageError
from gate.runners.agent.settings import SlotSettings, SlurmSettings
from gate.runners.agent.sites import ExecutionStatus
from gate.runners.agent.spool import SpooledJob, write_durably

COMMAND_TIMEOUT_S = 120.0
ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
log = logging.getLogger(__name__)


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
