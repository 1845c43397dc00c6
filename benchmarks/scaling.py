"""What ten times the cases, kernels or cells cost, in time and peak memory. It needs no GPU.

    python benchmarks/scaling.py [cases] [kernels] [cells] [rows]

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
# The smoke profile's search, lengthened, with the helper that a long search gets.
LONGER_SEARCH = """
from dataclasses import replace
from gate.engine import profiles
profiles.PROFILES["smoke"] = replace(profiles.SMOKE, searched_cases={count})
"""
SWEEP = '[compare]\ntime_cap_s = 0.001\n[[sweep]]\ntest = "product"\nbatch = {batches}\n'
BENCH = '[[bench]]\nname = "table"\ncommand = "cat rows.jsonl"\nformat = "jsonl"\n'


def cases(root: Path, count: int) -> Measured:
    (root / "gate_suite.py").write_text(MATMUL)
    return measure("run", cwd=root, memory=True, setup=LONGER_SEARCH.format(count=count))


def kernels(root: Path, count: int) -> Measured:
    (root / "gate_suite.py").write_text(COPIES.format(count=count))
    return measure("run", cwd=root, memory=True)


def cells(root: Path, count: int) -> Measured:
    """Timed kernels. The time cap leaves only the screen, whose length does not depend on noise."""
    (root / "gate_suite.py").write_text(MATMUL)
    shapes = ", ".join(f"{{ rows = {rows}, cols = 256 }}" for rows in range(64, 64 + count // 5))
    (root / "gate.toml").write_text(SWEEP.format(batches=[1, 2, 3, 4, 5]) + f"shapes = [{shapes}]\n")
    commit(root)
    return measure("compare", "HEAD", "HEAD", cwd=root, memory=True)


def rows(root: Path, count: int) -> Measured:
    """The cells of a benchmark command."""
    lines = (f'{{"name": "row {number}", "value": 1.5, "unit": "ms"}}\n' for number in range(count))
    (root / "rows.jsonl").write_text("".join(lines))
    (root / "gate.toml").write_text(BENCH)
    commit(root)
    return measure("compare", "HEAD", "HEAD", cwd=root, memory=True)


SIZES: dict[Callable[[Path, int], Measured], tuple[int, ...]] = {
    cases: (300, 3000, 30_000),
    kernels: (10, 100, 1000),
    cells: (5, 50, 500),
    rows: (50, 500, 5000),
}

if __name__ == "__main__":
    for scenario, counts in SIZES.items():
        for count in counts if scenario.__name__ in sys.argv or len(sys.argv) == 1 else ():
            with tempfile.TemporaryDirectory() as folder:
                measured = scenario(Path(folder), count)
            timed = sum(not cell["control"] for cell in measured.run.get("benchmarks") or ())
            print(
                f"{count:,} {scenario.__name__}: {measured}{f', {timed:,} cells' * bool(timed)}", flush=True
            )
