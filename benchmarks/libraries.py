"""Run the checks of examples/libraries on several seeds, side by side, and count the alarms.

Each check is one `gate run` for each dtype and seed. Seeds run in turn, so that only the first compiles.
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
Row = dict[str, Any]


def tests_of(library: str) -> list[tuple[str, str]]:
    kernels = read_suite(str(EXAMPLES / library / "gate_suite.py"), WorkerContext(EXAMPLES / library)).kernels
    return [(library, kernel.test_id(type)) for kernel in kernels for type in kernel.types]


def memory_mb(process: psutil.Process) -> int:
    """Of all of gate's processes, with shared pages divided among those that map them."""
    with suppress(psutil.Error):
        return sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))) >> 20
    return 0


def run(library: str, test: str, seed: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(EXAMPLES / library, folder, dirs_exist_ok=True)
        command = [sys.executable, "-m", "gate", "run", "-k", test, "--seed", str(seed), "--json", "run.json"]
        began, peak_mb = time.monotonic(), 0
        with (
            Path(folder, "log").open("w") as log,
            psutil.Popen(command, cwd=folder, stdout=log, stderr=log) as gate,
        ):
            while gate.poll() is None:
                peak_mb = max(peak_mb, memory_mb(gate))
                time.sleep(0.5)
        row = {"library": library, "test": test, "seed": seed, "outcome": "error"}
        row |= {"wall_s": round(time.monotonic() - began, 1), "memory_mb": peak_mb}
        with suppress(OSError, ValueError):
            (result,) = json.loads(Path(folder, "run.json").read_text())["results"]
            return row | {
                key: result[key] for key in ("outcome", "cases", "duration_s", "reason", "note", "failure")
            }
        return row | {"reason": Path(folder, "log").read_text()[-1000:]}


def run_seeds(rows: list[Row], seeds: list[int], path: Path, named: tuple[str, str]) -> None:
    for seed in seeds:
        rows.append(row := run(*named, seed))
        path.write_text(json.dumps(rows, indent=1) + "\n")
        figures = f"{row.get('cases', 0)} cases, {row.get('duration_s', 0):.0f} s, {row['memory_mb']} MB"
        print(f"{row['outcome']} {row['library']} {row['test']} seed {seed}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=["fla", "liger", "pytorch"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("-k", default="", help="only the tests that this selects")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--json", type=Path, required=True)
    options, rows = parser.parse_args(), list[Row]()
    with ThreadPoolExecutor(options.jobs) as pool:
        tests = [named for of_one in pool.map(tests_of, options.libraries) for named in of_one]
        chosen = [named for named in tests if matcher(options.k)(named[1])]
        list(pool.map(partial(run_seeds, rows, options.seeds, options.json), chosen))
    print(dict(Counter(row["outcome"] for row in rows)))


if __name__ == "__main__":
    main()
