"""How long a pull request waits, in a copy of llama.cpp's source and in a pytest project.

    python benchmarks/pull_requests.py changes llama.cpp --backend cuda --file ggml/src/ggml-cuda/norm.cu
    python benchmarks/pull_requests.py suite BUILD --backend cuda [--profile full]    # or vulkan, or cpu
    python benchmarks/pull_requests.py timing BUILD --backend cuda
    python benchmarks/pull_requests.py pytest

`changes` compares a change to the README, and then two changes to one source file, with the same base.
`suite` first pins the build's failures. If BUILD/bin has test-backend-ops, that runs afterwards.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from measuring import Measured, commit, measure
from throughput import empty_caches

from gate.kernels.shared import TYPES

DEVICES = {"cuda": "CUDA0", "vulkan": "Vulkan0", "cpu": "CPU"}
TESTS = """
import time, pytest

@pytest.mark.parametrize("number", range(100))
def test_sum(number):
    with open({log!r}, "a") as log:
        print("sum", file=log)
    time.sleep(0.05)

def test_product():
    assert {passes}
"""


def describe(measured: Measured) -> str:
    run = measured.run
    verdicts = Counter(
        "identical" if b["identical"] else b["verdict"] for b in run["benchmarks"] if not b["control"]
    )
    reused = sum(result["reused"] for result in run["base"]["results"]) if run["base"] else 0
    return f"{measured}; {reused} of the base's results reused; benchmarks: {dict(verdicts)}"


def changes(root: Path, options: argparse.Namespace) -> None:
    shutil.copytree(options.folder, root, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
    flags = f"-DGGML_{options.backend.upper()}=ON {options.cmake} -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF"
    steps = [
        f"cmake -S . -B build -DCMAKE_BUILD_TYPE=Release {flags}",
        "cmake --build build -t ggml -j $(nproc)",
    ]
    (root / "gate.toml").write_text(f"ggml = 'build'\nbuild = {json.dumps(steps)}\n")
    commit(root)
    subprocess.run(["git", "tag", "base"], cwd=root, check=True)
    caches = empty_caches(root.parent)
    chosen = ["--backend", f"ggml-{options.backend}", "-k", options.k]
    edits = [("README.md", "words"), *((options.file, f"int gate_edit = {number};") for number in (1, 2))]
    for label, (file, line) in zip(("docs only", "a new base", "the base seen before"), edits, strict=True):
        subprocess.run(["git", "checkout", "--quiet", "base"], cwd=root, check=True)
        with (root / file).open("a") as text:
            print(line, file=text)
        commit(root)
        print(
            f"{label}: {describe(measure('compare', 'base', 'HEAD', *chosen, cwd=root, env=caches))}",
            flush=True,
        )


def suite(root: Path, options: argparse.Namespace) -> None:
    build, caches = options.folder.resolve(), empty_caches(root.parent)
    chosen = [
        "--ggml",
        build,
        "--backend",
        f"ggml-{options.backend}",
        "--profile",
        options.profile,
        "-k",
        options.k,
    ]
    cold = measure("run", *chosen, "--pin-failures", cwd=root, env=caches)
    print(f"cold, before its failures were pinned: {cold.run['duration_s']:.1f} s", flush=True)
    print(f"warm: {measure('run', *chosen, cwd=root, env=caches)}", flush=True)
    if (program := build / "bin/test-backend-ops").exists():
        began = time.monotonic()
        done = subprocess.run([program, "-b", DEVICES[options.backend], "-j", "4"], capture_output=True)
        print(f"test-backend-ops: exit {done.returncode} in {time.monotonic() - began:.1f} s")


def timing(root: Path, options: argparse.Namespace) -> None:
    """The time for 60 benchmarks: a comparison with them, less one without."""
    tests = " or ".join(f"matmul/mul_mat[{type}]" for type in TYPES)
    steps = [f"mkdir build && cp -a {options.folder.resolve()}/bin/libggml* build"]
    sweep = "[[sweep]]\ntest = 'matmul/mul_mat['\nbatch = [1, 2, 4, 8]\n"
    (root / "gate.toml").write_text(f"ggml = 'build'\nbuild = {json.dumps(steps)}\n{sweep}")
    commit(root)
    chosen = ["compare", "HEAD", "HEAD", "--backend", f"ggml-{options.backend}", "-k", tests]
    untimed, timed = measure(*chosen, "--no-bench", cwd=root), measure(*chosen, cwd=root)
    print(f"{describe(timed)}; {timed.seconds - untimed.seconds:.1f} s more than with --no-bench")


def pytest(root: Path, options: argparse.Namespace) -> None:
    command, log = f"{sys.executable} -m pytest -p no:gate --junitxml=out.xml", root.parent / "log"
    settings = f"name = 'unit'\nformat = 'junit'\ncommand = '{command}'\nresult_file = 'out.xml'\n"
    (root / "gate.toml").write_text(f"[[test]]\n{settings}")
    for passes in (True, False):
        (root / "test_kernels.py").write_text(TESTS.format(log=str(log), passes=passes))
        commit(root)
    measured = measure("compare", "HEAD~1", "HEAD", cwd=root, env=empty_caches(root.parent))
    runs = len(log.read_text().split()) / 100
    print(f"exit {measured.code} in {measured.seconds:.1f} s; the suite ran {runs:g} times")


def main() -> None:
    scenarios = {scenario.__name__: scenario for scenario in (changes, suite, timing, pytest)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--backend", choices=DEVICES, default="cuda")
    parser.add_argument("--file", default="ggml/src/ggml-cuda/norm.cu")
    parser.add_argument("--cmake", default="", help="more options for the build")
    parser.add_argument("--profile", default="smoke")
    parser.add_argument("-k", default="")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder, "project")).mkdir()
        scenarios[options.scenario](root, options)


if __name__ == "__main__":
    main()
