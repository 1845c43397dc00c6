"""How long a pull request waits, in a copy of llama.cpp's source and in a pytest project.

    python benchmarks/pull_requests.py changes llama.cpp --backend cuda --file ggml/src/ggml-cuda/norm.cu
    python benchmarks/pull_requests.py suite BUILD --backend cuda [--profile full]    # or vulkan, or cpu
    python benchmarks/pull_requests.py test_backend_ops BUILD --backend cuda
    python benchmarks/pull_requests.py timing BUILD --backend cuda
    python benchmarks/pull_requests.py pytest

`changes` compares four changes with one base: to the README, one that does not compile, to a source file
that an [[affects]] rule maps to its tests, and to one that no rule names. ccache should be installed.
`suite` starts with empty caches. `--pins FOLDER` has the gate.toml and cases from `gate run --pin-failures`,
as results/ggml/cuda-pins does.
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


def report(label: str, measured: Measured, options: argparse.Namespace) -> None:
    run = measured.run
    verdicts = Counter(
        "identical" if b["identical"] else b["verdict"] for b in run["benchmarks"] if not b["control"]
    )
    reused = sum(result["reused"] for result in run["base"]["results"]) if run["base"] else 0
    print(f"{label}: {measured}; {reused} results reused; benchmarks: {dict(verdicts)}", flush=True)
    if options.keep:
        (options.keep / f"{label}.json").write_text(json.dumps(run, indent=1))
        (options.keep / f"{label}.log").write_text(measured.log)
    if not run["complete"]:
        raise SystemExit("gate was stopped")


def configure(root: Path, steps: list[str], tables: str = "") -> None:
    path = root / "gate.toml"
    pins = path.read_text() if path.exists() else ""
    path.write_text(f"ggml = 'build'\nbuild = {json.dumps(steps)}\n{tables}{pins}")
    commit(root)


def changes(root: Path, options: argparse.Namespace) -> None:
    shutil.copytree(options.folder, root, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
    flags = f"-DGGML_{options.backend.upper()}=ON {options.cmake} -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF"
    cmake = f"cmake -S . -B build -DCMAKE_BUILD_TYPE=Release {flags}"
    rule = f"[[affects]]\npaths = [{options.mapped!r}]\ntests = {options.mapped_tests!r}\n"
    configure(root, [cmake, "cmake --build build -t ggml -j $(nproc)"], rule)
    subprocess.run(["git", "tag", "base"], cwd=root, check=True)
    caches = empty_caches(root.parent)
    chosen = ["--backend", f"ggml-{options.backend}", "-k", options.k]
    for label, file, line in [
        ("docs-only", "README.md", "words"),
        ("new-base", options.file, "#error only the base is built and tested"),
        ("mapped", options.mapped, "int gate_edit = 1;"),
        ("known-base", options.file, "int gate_edit = 1;"),
    ]:
        subprocess.run(["git", "checkout", "--quiet", "base"], cwd=root, check=True)
        with (root / file).open("a") as text:
            print(line, file=text)
        commit(root)
        report(label, measure("compare", "base", "HEAD", *chosen, cwd=root, env=caches), options)


def suite(root: Path, options: argparse.Namespace) -> None:
    build, caches = options.folder.resolve(), empty_caches(root.parent)
    chosen = ["--backend", f"ggml-{options.backend}", "--profile", options.profile, "-k", options.k]
    for label in ("cold", *["warm"] * options.warm_runs):
        measured = measure("run", "--ggml", build, *chosen, cwd=root, env=caches)
        report(f"{options.backend}-{options.profile}-{label}", measured, options)


def test_backend_ops(root: Path, options: argparse.Namespace) -> None:
    command = [options.folder / "bin/test-backend-ops", "-b", DEVICES[options.backend]]
    began, passed = time.monotonic(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as program:
        for passed, _ in enumerate((line for line in program.stdout if b"OK" in line), 1):
            if passed % 1000 == 0:
                print(f"{passed:,} cases after {time.monotonic() - began:.1f} s", flush=True)
    print(f"exit {program.returncode}, {passed:,} cases in {time.monotonic() - began:.1f} s")


def timing(root: Path, options: argparse.Namespace) -> None:
    """Two copies of one build, on 60 benchmarks unless -k chooses other products."""
    tests = options.k or " or ".join(f"matmul/mul_mat[{type}]" for type in TYPES)
    sweep = "[[sweep]]\ntest = 'matmul/mul_mat['\nbatch = [1, 2, 4, 8]\n"
    configure(root, [f"mkdir build && cp -a {options.folder.resolve()}/bin/libggml* build"], sweep)
    chosen = ["compare", "HEAD", "HEAD", "--backend", f"ggml-{options.backend}", "-k", tests]
    report("timing", measured := measure(*chosen, cwd=root), options)
    print(f"testing the base took {measured.run['base']['duration_s']:.1f} s, and the head about as long")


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
    scenarios = {
        scenario.__name__: scenario for scenario in (changes, suite, test_backend_ops, timing, pytest)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--backend", choices=DEVICES, default="cuda")
    parser.add_argument("--file", default="ggml/src/ggml-cuda/norm.cu")
    parser.add_argument("--mapped", default="ggml/src/ggml-cuda/rope.cu")
    parser.add_argument("--mapped-tests", default="rope", help="a -k expression")
    parser.add_argument("--cmake", default="", help="more options for the build")
    parser.add_argument("--profile", default="smoke")
    parser.add_argument("--warm-runs", type=int, default=0)
    parser.add_argument("--pins", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the run files")
    parser.add_argument("-k", default="")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder, "project")).mkdir()
        if options.pins:
            shutil.copytree(options.pins, root, dirs_exist_ok=True)
        scenarios[options.scenario](root, options)


if __name__ == "__main__":
    main()
