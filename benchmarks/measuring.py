"""Running a command as a user would, and measuring its time and memory."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# For a suite: a kernel whose time grows with `steps`.
IDLING_KERNEL = '''KERNEL = cupy.RawKernel("""
extern "C" __global__ void twice(const float *x, float *y, int steps, float zero) {
    float idle = zero;
    for (int step = 0; step < steps; step++) idle = idle * zero + zero;
    y[threadIdx.x] = 2 * x[threadIdx.x] + idle;
}""", "twice")'''


@dataclass(frozen=True)
class Measured:
    code: int
    seconds: float
    peak_bytes: int  # the largest sum of the resident sets of the command and all its children
    run: dict
    log: str

    @property
    def cases(self) -> int:
        return sum(result["cases"] for result in self.run["results"])

    def __str__(self) -> str:
        results = self.run["results"]
        passed = sum(result["outcome"] == "pass" for result in results)
        memory = f", {self.peak_bytes / 1e6:,.0f} MB" if self.peak_bytes else ""
        return (
            f"exit {self.code}, {passed} of {len(results)} tests pass, {self.cases:,} cases in "
            f"{self.seconds:.1f} s ({self.cases / self.seconds:,.0f} a second){memory}"
        )


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    return 0


def measure(
    *arguments: object, cwd: Path, env: dict[str, str] | None = None, memory: bool = False, setup: str = ""
) -> Measured:
    """Run one `gate` command, start-up included. Sampling its memory costs a little time.

    Each line of the log starts with its time. SIGTERM stops only gate, so that its run file is still kept.
    """
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        path = Path(folder, "run.json")
        script = f"{setup}\nfrom gate.cli import main\nmain()"
        command = [sys.executable, "-P", "-c", script, *map(str, arguments), "--json", path]
        started, peak = time.monotonic(), 0
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        gate = psutil.Popen(command, cwd=cwd, env=os.environ | (env or {}), **piped)
        log = pool.submit("".join, (f"{time.monotonic() - started:6.1f} {line}" for line in gate.stdout))
        handler = signal.signal(signal.SIGTERM, lambda *_: gate.terminate())
        while memory and gate.poll() is None:
            peak = max(peak, _resident_bytes(gate))
            time.sleep(0.1)
        code, seconds = gate.wait(), time.monotonic() - started
        signal.signal(signal.SIGTERM, handler)
        if not (path.exists() and path.stat().st_size):
            raise SystemExit(log.result())
        return Measured(code, seconds, peak, json.loads(path.read_text()), log.result())


def commit(root: Path) -> None:
    identity = ["-c", "user.name=gate", "-c", "user.email=gate@example.invalid"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change", "--allow-empty"]):
        subprocess.run(["git", *identity, *arguments], cwd=root, check=True, capture_output=True)
