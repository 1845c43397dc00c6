"""Running a command as a user would, and measuring its time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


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
    """Run one `gate` command, start-up included. Sampling its memory costs a little time."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        path = Path(folder, "run.json")
        script = f"{setup}\nfrom gate.cli import main\nmain()"
        command = [sys.executable, "-P", "-c", script, *map(str, arguments), "--json", path]
        started, peak = time.monotonic(), 0
        gate = psutil.Popen(
            command, cwd=cwd, env=os.environ | (env or {}), stdout=log, stderr=subprocess.STDOUT
        )
        while memory and gate.poll() is None:
            peak = max(peak, _resident_bytes(gate))
            time.sleep(0.1)
        code, seconds = gate.wait(), time.monotonic() - started
        log.seek(0)
        if not path.exists():
            raise SystemExit(log.read())
        return Measured(code, seconds, peak, json.loads(path.read_text()), log.read())


def commit(root: Path) -> None:
    identity = ["-c", "user.name=gate", "-c", "user.email=gate@example.invalid"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change", "--allow-empty"]):
        subprocess.run(["git", *identity, *arguments], cwd=root, check=True, capture_output=True)
