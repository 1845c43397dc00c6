"""Where a job's script runs. A site finds a job from its folder alone, so a restarted runner does too."""

import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

import psutil

from gate.runners.agent import scripts
from gate.runners.agent.launch import GRACE_S, job_environment
from gate.runners.agent.settings import SlotSettings
from gate.runners.agent.spool import SpooledJob, write_durably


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
                [*scripts.interpreter_of(held.script.read_text(errors="replace")), held.script],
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
