"""Run the checks of examples/libraries on several seeds, side by side, and count the alarms.

Each check is one `gate run` for each seed. Seeds run in turn, so that only the first compiles.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from gate.engine.selection import matcher
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.discovery import read_suite

EXAMPLES = Path(__file__).parents[1] / "examples/libraries"
KEPT = ("test", "outcome", "cases", "duration_s", "reason", "note", "failure")
Row = dict[str, Any]


def checks_of(library: str) -> list[tuple[str, str]]:
    kernels = read_suite(str(EXAMPLES / library / "gate_suite.py"), WorkerContext(EXAMPLES / library)).kernels
    return list(dict.fromkeys((library, kernel.id) for kernel in kernels))


def memory_mb(process: psutil.Process) -> int:
    """Of all of gate's processes, with shared pages divided among those that map them."""
    with suppress(psutil.Error):
        return sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))) >> 20
    return 0


def run(library: str, check: str, seed: int) -> list[Row]:
    """One row for each dtype. The wall time and the memory are those of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(EXAMPLES / library, folder, dirs_exist_ok=True)
        command = [
            sys.executable,
            "-m",
            "gate",
            "run",
            "-k",
            f"{check}[",
            f"--seed={seed}",
            "--json=run.json",
        ]
        began, peak_mb, log = time.monotonic(), 0, Path(folder, "log")
        with log.open("w") as output, psutil.Popen(command, cwd=folder, stdout=output, stderr=output) as gate:
            while gate.poll() is None:
                peak_mb = max(peak_mb, memory_mb(gate))
                time.sleep(1)
        row = {
            "library": library,
            "seed": seed,
            "wall_s": round(time.monotonic() - began),
            "memory_mb": peak_mb,
        }
        with suppress(OSError, ValueError):
            if results := json.loads(Path(folder, "run.json").read_text())["results"]:
                return [row | {key: result[key] for key in KEPT} for result in results]
        return [row | dict.fromkeys(KEPT, 0) | {"test": check, "outcome": "error", "reason": log.read_text()}]


def run_seeds(rows: list[Row], seeds: list[int], path: Path, named: tuple[str, str]) -> None:
    for seed in seeds:
        for row in run(*named, seed):
            rows.append(row)
            figures = f"{row['cases']} cases, {row['duration_s']:.0f} s, {row['memory_mb']} MB"
            print(f"{row['outcome']} {row['library']} {row['test']} seed {seed}: {figures}", flush=True)
        path.write_text("[\n" + ",\n".join(map(json.dumps, list(rows))) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=["fla", "liger", "pytorch"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("-k", default="", help="only the checks that this selects")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, required=True)
    options, rows = parser.parse_args(), list[Row]()
    with ThreadPoolExecutor(options.jobs) as pool:
        tests = [named for of_one in pool.map(checks_of, options.libraries) for named in of_one]
        chosen = [named for named in tests if matcher(options.k)(named[1])]
        list(pool.map(partial(run_seeds, rows, options.seeds, options.json), chosen))
    print(dict(Counter(row["outcome"] for row in rows)))


if __name__ == "__main__":
    main()
