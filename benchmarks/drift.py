"""Check `gate drift`: on a kernel that really slows down, and over simulated weeks.

    python benchmarks/drift.py real [--backend cuda] [--keep FILE]   # or cpu, which needs a C compiler
    python benchmarks/drift.py simulated [--weeks 2000]

`real` makes a repository with a release, and ten commits that each give a kernel 0.8% more work.
`simulated` has the noise of verdicts.py, with 60 benchmarks. No GPU takes part in it.
"""

import argparse
import json
import math
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from measuring import IDLING_KERNEL, commit, measure
from verdicts import BENCHMARKS, NAMES, Machine, gate

from gate.engine.bisect.drift import confirmed, locate

COMMITS, LOSS = 10, 0.008
SUITES = {
    "cuda": f"""
import cupy, gate

{IDLING_KERNEL}

def twice(x):
    y = cupy.empty_like(x)
    KERNEL((1,), (x.size,), (x, y, cupy.int32(STEPS), cupy.float32(0)))
    return y
""",
    "cpu": """
import ctypes, pathlib, gate

SPIN = ctypes.CDLL(str(pathlib.Path(__file__).with_name("spin.so"))).spin

def twice(x):
    SPIN(STEPS)
    return 2 * x
""",
}
CHECK = """
def doubled(x):
    return 2 * x

gate.check(twice, reference=doubled, backend={backend!r}, inputs={{"x": ["n"]}},
           dims={{"n": 256}}, dtypes="f32")
"""
SPIN = "float spin(int steps) { float x = 1; while (steps--) x = x * 0.5f + 1; return x; }\n"


def real(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder, "kernels")).mkdir()
        if options.backend == "cpu":
            (root / "spin.c").write_text(SPIN)
            (root / "gate.toml").write_text("build = 'cc -O1 -shared -fPIC spin.c -o spin.so'\n")
        for number in range(1 + COMMITS):
            steps = f"STEPS = {round(200_000 * (1 + LOSS) ** number)}\n"
            suite = SUITES[options.backend] + CHECK.format(backend=options.backend)
            (root / "gate_suite.py").write_text(steps + suite)
            commit(root)
        subprocess.run(["git", "tag", "v1.0", f"HEAD~{COMMITS}"], cwd=root, check=True)
        measured = measure("drift", cwd=root)
    print(f"{measured.log}\nexit {measured.code} in {measured.seconds:.0f} s")
    if options.keep:
        options.keep.write_text(json.dumps(measured.run, indent=1) + "\n")


def alarms(rng: np.random.Generator, slowdown: float, bias: float) -> bool:
    """One card's check. The second comparison has new builds, and times every benchmark as the first did."""
    machine = Machine(rng, slowdown, bias)

    def compare(_: object) -> dict[str, SimpleNamespace]:
        machine.rebuild(slowdown)
        verdicts = zip(NAMES[:BENCHMARKS], gate(machine), strict=True)
        return {name: SimpleNamespace(verdict=verdict) for name, verdict in verdicts}

    slower = [name for name, judged in confirmed(compare).items() if judged.verdict == "slower"]
    return NAMES[0] in slower if slowdown else bool(slower)


def cause_of(rng: np.random.Generator, losses: list[float]) -> str:
    machine, levels = Machine(rng), np.cumsum([0, *np.log1p(losses)])

    def time_pair(against: str, commit: str) -> float | None:
        machine.head[0] = levels[int(commit)] - levels[int(against)]
        return machine.pair(NAMES[:1], head_first=bool(rng.integers(2)))[NAMES[0]].loss

    cause, parts = locate(list(map(str, range(len(levels)))), levels[-1], time_pair)
    is_wrong = cause == "one_commit" and not losses[int(max(parts, key=lambda part: part.loss).commit) - 1]
    return "the wrong commit" if is_wrong else cause


def simulated(options: argparse.Namespace) -> None:
    total = math.expm1(COMMITS * math.log1p(LOSS))

    def weeks(key: int, count: int) -> list[np.random.Generator]:
        return [np.random.default_rng([key, week]) for week in range(count)]

    print(f"| Bias between builds | Unchanged, but alarms | {total:.1%} slower, caught |\n|---|---|---|")
    for key, bias in enumerate((0, 0.003, 0.005)):
        false = np.mean([alarms(rng, 0, bias) for rng in weeks(key, options.weeks)])
        caught = np.mean([alarms(rng, total, bias) for rng in weeks(10 + key, options.weeks // 10)])
        print(f"| {bias:.1%} | {false:.2%} | {caught:.1%} |", flush=True)
    histories = {
        "ten commits of 0.8%": [LOSS] * COMMITS,
        "one commit among 100": [0] * 61 + [total] + [0] * 38,
    }
    for name, losses in histories.items():
        print(name, dict(Counter(cause_of(rng, losses) for rng in weeks(20, options.weeks // 4))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenario", choices=["real", "simulated"])
    parser.add_argument("--backend", choices=SUITES, default="cuda")
    parser.add_argument("--keep", type=Path, help="for the run file")
    parser.add_argument("--weeks", type=int, default=2000)
    options = parser.parse_args()
    (real if options.scenario == "real" else simulated)(options)


if __name__ == "__main__":
    main()
