"""Time and peak memory of the bundled smoke run on each lavapipe subgroup size.

    python benchmarks/configurations.py ICD.json [SUBGROUP_SIZE...]

Mesa's shader cache is off, so each figure is that of a first run. Memory is the largest sum of the
resident sets of gate and all its workers, sampled every 50 ms.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


def resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return sum(one.memory_info().rss for one in [process, *process.children(recursive=True)])
    return 0


def measure(icd: str, subgroup_size: int) -> str:
    driver = {
        "VK_ICD_FILENAMES": str(Path(icd).resolve()),
        "LP_NATIVE_VECTOR_WIDTH": str(32 * subgroup_size),
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    with tempfile.TemporaryDirectory() as folder:
        started, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "gate", "run", "--json", "run.json"]
        gate = psutil.Popen(command, cwd=folder, env=os.environ | driver, stdout=subprocess.DEVNULL)
        while gate.poll() is None:
            peak = max(peak, resident_bytes(gate))
            time.sleep(0.05)
        results = json.loads(Path(folder, "run.json").read_text())["results"]
    passed = sum(result["outcome"] == "pass" for result in results)
    cases = sum(result["cases"] for result in results)
    return (
        f"subgroups of {subgroup_size}: exit {gate.returncode}, {passed} of {len(results)} tests pass, "
        f"{cases:,} cases, {time.monotonic() - started:.0f} s, {peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    for size in map(int, sys.argv[2:] or [4, 8, 16]):
        print(measure(sys.argv[1], size), flush=True)
