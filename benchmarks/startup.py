"""How long `gate --help` takes, and what the pytest plugin adds to a run that does not use it.

    python benchmarks/startup.py

The runs with and without the plugin take turns, and the result is the median of their differences.
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gate.engine
import gate.runners

RUNS = 41
TEST_FILES = 100


def seconds(*command: object, cwd: Path) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def summary(times_s: list[float]) -> str:
    low, median, high = (1000 * time_s for time_s in statistics.quantiles(times_s, n=4))
    return f"{median:.0f} ms (quartiles {low:.0f} and {high:.0f})"


def plugin_cost(root: Path) -> str:
    pytest = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
    pairs = [(seconds(*pytest, cwd=root), seconds(*pytest, "-p", "no:gate", cwd=root)) for _ in range(RUNS)]
    return f"adds {summary([on - off for on, off in pairs])} to {summary([off for _, off in pairs])}"


if __name__ == "__main__":
    for package in (gate, gate.engine, gate.runners):  # as installing a wheel does
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as name:
        root, program = Path(name), Path(sys.executable).with_name("gate")
        print("gate --help:", summary([seconds(program, "--help", cwd=root) for _ in range(RUNS)]))
        for number in range(TEST_FILES):
            (root / f"test_{number}.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
            if number + 1 in (1, TEST_FILES):
                print(f"the plugin, with {number + 1} test file(s):", plugin_cost(root), flush=True)
