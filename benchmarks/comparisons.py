"""Check `gate compare` on a real NVIDIA card, in repositories made from the bundled kernels.

    python benchmarks/comparisons.py unchanged [--repeats 20]   # two separate builds of one commit
    python benchmarks/comparisons.py vulkan [--repeats 5]       # the same, for shaders
    python benchmarks/comparisons.py slower [--repeats 5]       # kernels that do a little more work
    python benchmarks/comparisons.py callables                  # the same, for kernels quicker than a launch
    python benchmarks/comparisons.py sweep                      # 60 benchmarks

Each prints a line for each comparison. `--keep FOLDER` keeps the run files, and `--jobs N` starts that
many at once, which gate's locks then keep from timing together.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import IDLING_KERNEL, commit

import gate.kernels
from gate.kernels.shared import TYPES

# Thousandths of its rows that the head computes a second time.
EXTRA = {"Q4_0": 20, "Q5_0": 14, "Q8_0": 10}
# With a block for each 16 rows and some to spare, the extra rows cost their share of the time and no more.
EXTRA_ROWS = [
    ("matvec.cu", "#define THREADS", "#define EXTRA 0\n#define THREADS"),
    ("matvec.cu", "first_row < rows;", "first_row < rows + rows * EXTRA / 1000;"),
    ("matvec.cu", "row = first_row +", "row = first_row % rows +"),
    ("declarations.py", "groups(case.rows, MATVEC_ROWS)", "groups(case.rows * 33 // 32, MATVEC_ROWS)"),
    ("declarations.py", "MAX_MATVEC_THREADS // STAGERS", "65_535"),
]
NEIGHBOURS = ["Q4_1", "Q4_K"]
# No CUDA graph holds these checks. The head gives all but `unchanged` a fifth more steps.
CALLABLES = f"""
import cupy, gate

STEPS = 1000
OWN = cupy.cuda.Stream(non_blocking=True)
{IDLING_KERNEL}

def unchanged(x, steps=1000):
    y = cupy.empty_like(x)
    KERNEL((1,), (x.size,), (x, y, cupy.int32(steps), cupy.float32(0)))
    return y

def plain(x):
    return unchanged(x, STEPS)

def own_stream(x):
    with OWN:
        return plain(x)

def twice(x):
    return 2 * x

for function in (unchanged, plain, own_stream):
    gate.check(function, reference=twice, backend="cuda", inputs={{"x": ["n"]}}, \
dims={{"n": 256}}, dtypes="f32")
"""

SCENARIOS = {
    "unchanged": ("cuda and (matvec[Q4_0] or matvec_int8[Q8_0] or gemm_f16[F16] or silu)", ""),
    "vulkan": ("vulkan and (matvec[Q4_0] or gemm_f16[F16] or silu)", ""),
    "slower": (
        f"cuda and ({' or '.join(f'matvec[{name}]' for name in [*EXTRA, *NEIGHBOURS])})",
        '[[sweep]]\ntest = "matvec"\nshapes = [{ rows = 65536 }, { rows = 45056 }]\nbatch = 1\n',
    ),
    "callables": ("twice", ""),
    "sweep": ("cuda and matvec[", '[[sweep]]\ntest = "matvec"\nbatch = [1, 2, 4, 8]\n'),
}


def make_callables(root):
    root.mkdir()
    for steps in (1000, 1200):
        (root / "gate_suite.py").write_text(CALLABLES.replace("STEPS = 1000", f"STEPS = {steps}"))
        commit(root)


def make_repository(root, scenario):
    if scenario == "callables":
        make_callables(root)
        return
    bundled = Path(gate.kernels.__file__).parent
    for folder in ("cuda", "vulkan", "shared"):
        shutil.copytree(bundled / folder, root / "own" / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (root / "gate_suite.py").write_text("import own.cuda.declarations\nimport own.vulkan.declarations\n")
    (root / "gate.toml").write_text(SCENARIOS[scenario][1])
    source = root / "own/cuda/matvec.cu"
    if scenario == "slower":  # the base has the same loop, with no extra rows
        for name, old, new in EXTRA_ROWS:
            text = source.with_name(name).read_text()
            if text.count(old) != 1:
                raise SystemExit(f"{name} no longer has one {old!r} to patch")
            source.with_name(name).write_text(text.replace(old, new))
    commit(root)
    choice = "".join(f"TYPE == {TYPES.index(name)} ? {extra} : " for name, extra in EXTRA.items())
    source.write_text(source.read_text().replace("#define EXTRA 0", f"#define EXTRA ({choice}0)"))
    commit(root)


def compare(root, scenario, path):
    is_slower = scenario in ("slower", "callables")
    base = "HEAD~1" if is_slower else "HEAD"
    options = ["-k", SCENARIOS[scenario][0], "--json", path]
    command = [sys.executable, "-m", "gate", "compare", base, "HEAD", *options]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if not path.exists():
        raise SystemExit(done.stderr)
    path.with_suffix(".txt").write_text(done.stdout)
    run = json.loads(path.read_text())
    benchmarks = run["benchmarks"]
    shown = [row for row in benchmarks if is_slower or row["verdict"] != "same"]
    verdicts = dict(Counter(row["verdict"] for row in benchmarks if not row["control"]))
    print(
        f"exit {done.returncode}, {run['duration_s']:.0f} s, {verdicts};",
        f"largest change {max((abs(row['change'] or 0) for row in benchmarks), default=0):.2%};",
        *(f"{row['name']} {row['verdict']} {row['change'] or 0:+.2%};" for row in shown),
        *(flag for card in run["comparison"]["conditions"] for flag in card["flags"]),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        root = Path(folder, "kernels")
        make_repository(root, arguments.scenario)
        kept = (arguments.keep or Path(folder)).resolve()
        kept.mkdir(parents=True, exist_ok=True)
        paths = [kept / f"{arguments.scenario}-{number}.json" for number in range(arguments.repeats)]
        list(pool.map(lambda path: compare(root, arguments.scenario, path), paths))


if __name__ == "__main__":
    main()
