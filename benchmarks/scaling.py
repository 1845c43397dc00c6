"""What ten times the cases, kernels or benchmarks cost, in time and peak memory. It needs no GPU.

    python benchmarks/scaling.py [cases] [kernels] [benchmarks] [rows]

The kernels are NumPy one-liners, so that nearly all of the time is gate's own.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import Measured, commit, measure

MATMUL = """
import gate

@gate.kernel(op="matmul", backend="cpu", types="F32")
def product(case, w, x, out):
    out[:] = x @ w.view("float32").T
"""
COPIES = """
import gate
import numpy as np

def silu(case, x, out):
    out[:] = x / (1 + np.exp(np.minimum(-x, 80)))

for number in range({count}):
    gate.kernel(op="silu", backend="cpu", name=f"silu_{{number}}")(silu)
"""
# The smoke profile's search, lengthened.
LONGER_SEARCH = """
from dataclasses import replace
from gate.engine.case import PROFILES, SMOKE
PROFILES["smoke"] = replace(SMOKE, searched_cases={count})
"""
SWEEP = '[compare]\ntime_cap_s = 0.001\n[[sweep]]\ntest = "product"\nbatch = {batches}\n'
BENCH = '[[bench]]\nname = "table"\ncommand = "cat rows.jsonl"\nformat = "jsonl"\n'


def cases(root: Path, count: int) -> Measured:
    (root / "gate_suite.py").write_text(MATMUL)
    return measure("run", cwd=root, memory=True, setup=LONGER_SEARCH.format(count=count))


def kernels(root: Path, count: int) -> Measured:
    (root / "gate_suite.py").write_text(COPIES.format(count=count))
    return measure("run", cwd=root, memory=True)


def benchmarks(root: Path, count: int) -> Measured:
    """Timed kernels. The time cap leaves only the first pass, whose length does not depend on noise."""
    (root / "gate_suite.py").write_text(MATMUL)
    shapes = ", ".join(f"{{ rows = {rows}, cols = 256 }}" for rows in range(64, 64 + count // 5))
    (root / "gate.toml").write_text(SWEEP.format(batches=[1, 2, 3, 4, 5]) + f"shapes = [{shapes}]\n")
    commit(root)
    return measure("compare", "HEAD", "HEAD", cwd=root, memory=True)


def rows(root: Path, count: int) -> Measured:
    """The rows of a benchmark command."""
    lines = (f'{{"name": "row {number}", "value": 1.5, "unit": "ms"}}\n' for number in range(count))
    (root / "rows.jsonl").write_text("".join(lines))
    (root / "gate.toml").write_text(BENCH)
    commit(root)
    return measure("compare", "HEAD", "HEAD", cwd=root, memory=True)


SIZES: dict[Callable[[Path, int], Measured], tuple[int, ...]] = {
    cases: (300, 3000, 30_000),
    kernels: (10, 100, 1000),
    benchmarks: (5, 50, 500),
    rows: (50, 500, 5000),
}

if __name__ == "__main__":
    for scenario, counts in SIZES.items():
        if sys.argv[1:] and scenario.__name__ not in sys.argv:
            continue
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                measured = scenario(Path(folder), count)
            timed = sum(not benchmark["control"] for benchmark in measured.run.get("benchmarks") or ())
            suffix = f", {timed:,} benchmarks" if timed else ""
            print(f"{count:,} {scenario.__name__}: {measured}{suffix}", flush=True)
