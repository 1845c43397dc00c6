"""How often a CPU kernel gets its verdict while other programs keep every core busy.

python benchmarks/noise.py [--runs 6] [--busy N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from measuring import commit, measure

SUITE = """
import numpy as np, gate

def declare(name, extra):
    @gate.kernel(op="silu", backend="cpu", name=name)
    def silu(case, x, out):
        for rows in (slice(round(extra * case.rows)), slice(None)):
            out[rows] = x[rows] / (1 + np.exp(np.minimum(-x[rows], 80)))

declare("unchanged", 0)
declare("slower", {})
"""
SWEEP = '[[sweep]]\ntest = "silu"\nshapes = [{ rows = 100, cols = 1024 }]\n'
EXTRA_WORK = 0.1
# It comes and goes, as a build or another job does.
BUSY = """
import random, time
while True:
    until = time.monotonic() + random.expovariate(2)
    while time.monotonic() < until: pass
    time.sleep(random.expovariate(5))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--busy", type=int, default=2 * (os.cpu_count() or 1), help="busy programs")
    options = parser.parse_args()
    busy = [subprocess.Popen([sys.executable, "-c", BUSY]) for _ in range(options.busy)]
    verdicts, seconds = Counter(), []
    try:
        with tempfile.TemporaryDirectory() as folder:
            (root := Path(folder)).joinpath("gate.toml").write_text(SWEEP)
            for extra in (0, EXTRA_WORK):
                (root / "gate_suite.py").write_text(SUITE.format(extra))
                commit(root)
            for _ in range(options.runs):
                measured = measure("compare", "HEAD~1", "HEAD", cwd=root)
                timed = [b for b in measured.run["benchmarks"] if not b["control"]]
                verdicts.update((b["name"].split("/")[2].partition("[")[0], b["verdict"]) for b in timed)
                seconds.append(measured.seconds)
                print(
                    *(f"{b['change']:+.1%} in {len(b['pairs'])} pairs;" for b in timed),
                    f"{measured.seconds:.0f} s",
                )
    finally:
        for process in busy:
            process.kill()
    for (kernel, verdict), count in sorted(verdicts.items()):
        print(f"{kernel}: {verdict} in {count} of {options.runs}")
    print(f"{sum(seconds) / len(seconds):.0f} s for each comparison")


if __name__ == "__main__":
    main()
