"""Plant faults in a copy of ggml's CPU backend, and count how many gate and test-backend-ops catch.

    python benchmarks/ggml_planted.py llama.cpp --work planted --control --json planted.json
    python benchmarks/ggml_planted.py llama.cpp --work planted --only rope --method gate

One build holds every fault, and a file named `fault` in the current folder switches one on.
If `gate run` passes, `gate compare` gets a commit that switches it on. test-backend-ops gets that build as
a second device, beside a stock CPU backend as its oracle.
 It needs Linux, AVX2, CMake and a C++ compiler.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from ggml_faults import FAULTS, KINDS, Fault

GATE, TEST_BACKEND_OPS = METHODS = ("gate", "test-backend-ops")
CAUGHT, MISSED, NO_ANSWER = "caught", "missed", "no answer"
CONTROL = "control"
DEVICE = "Planted"
COPIED = ("cmake", "ggml", "include", "src", "vendor")
CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TOOLS", "EXAMPLES", "SERVER", "APP")),
]
COLOUR = re.compile(r"\x1b\[[0-9;]*m")

SWITCH = """\
#include <stdio.h>
static int planted_fault;
__attribute__((constructor)) static void read_planted_fault(void) {
    FILE * file = fopen("fault", "r");
    if (file && fscanf(file, "%d", &planted_fault)) fclose(file);
}
#define FAULT(number) (planted_fault == (number))
#line 1
"""

# A loadable backend that is the patched library under another device name.
MODULE = """\
#include <dlfcn.h>
#include "ggml-backend-impl.h"
static const char * name(ggml_backend_dev_t device) { return DEVICE; }
ggml_backend_reg_t ggml_backend_init(void) {
    void * library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library) return NULL;
    ggml_backend_reg_t reg = ((ggml_backend_init_t) dlsym(library, "ggml_backend_cpu_reg"))();
    reg->iface.get_device(reg, 0)->iface.get_name = name;
    return reg;
}
"""


@dataclass(frozen=True)
class Trial:
    method: str
    selection: str  # gate's -k, or test-backend-ops' -o
    fault: Fault | None  # None for a control


@dataclass(frozen=True)
class Result:
    method: str
    selection: str
    name: str
    kind: str
    outcome: str
    evidence: str
    elapsed_s: float


def copy_with_faults(source: Path, copy: Path) -> None:
    """Write only the files that differ, so that the next build is incremental."""
    patched: dict[Path, str] = {}
    for fault in FAULTS:
        path = source / "ggml/src/ggml-cpu" / fault.file
        patched[path] = fault.planted_in(patched.get(path) or SWITCH + path.read_text(encoding="utf-8"))
    files = [path for folder in COPIED for path in (source / folder).rglob("*") if path.is_file()]
    for path in [source / "CMakeLists.txt", source / "LICENSE", *files]:
        content = patched[path].encode() if path in patched else path.read_bytes()
        target = copy / path.relative_to(source)
        if not target.exists() or target.read_bytes() != content:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)


def cmake(source: Path, build: Path, target: str, *options: str) -> None:
    quietly = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    print(f"Building {target} in {build}", file=sys.stderr)
    quietly(["cmake", "-S", source, "-B", build, *CMAKE_OPTIONS, *options])
    quietly(["cmake", "--build", build, "--target", target, "--parallel", str(os.cpu_count() or 1)])


def build_with_faults(source: Path, work: Path) -> None:
    copy_with_faults(source, work / "source")
    # Without -Bsymbolic, the patched library would call the stock one's functions of the same name.
    options = ("-DLLAMA_BUILD_COMMON=OFF", "-DCMAKE_SHARED_LINKER_FLAGS=-Wl,-Bsymbolic")
    cmake(work / "source", work / "build", "ggml", *options)
    includes = [f"-I{source / 'ggml' / folder}" for folder in ("include", "src")]
    defines = [f'-DDEVICE="{DEVICE}"', f'-DLIBRARY="{work / "build/bin/libggml-cpu.so"}"']
    command = ["cc", "-shared", "-fPIC", *includes, *defines, "-xc", "-", "-ldl", f"-o{work / 'module.so'}"]
    subprocess.run(command, input=MODULE, text=True, check=True)


def by_gate(selection: str, folder: Path, *, work: Path) -> tuple[str, str]:
    def gate(*arguments: str) -> tuple[str, str]:
        command = [sys.executable, "-m", "gate", *arguments, "--backend", "ggml-cpu", "-k", selection]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        lines = (done.stdout + done.stderr).strip().splitlines() or [""]
        evidence = next((line for line in lines if line.startswith("FAIL")), lines[-1])
        return {0: MISSED, 1: CAUGHT}.get(done.returncode, NO_ANSWER), f"gate {arguments[0]}: {evidence}"

    outcome, evidence = gate("run", "--ggml", str(work / "build"))
    if outcome != MISSED or (number := (folder / "fault").read_text()) == "0":
        return outcome, evidence
    git = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    git(["git", "init"])
    (folder / "gate.toml").write_text(f'ggml = "bin"\nbuild = {json.dumps(f"cp -a {work}/build/bin .")}\n')
    for switched_on in ("0", number):
        (folder / "fault").write_text(switched_on)
        git(["git", "add", "gate.toml", "fault"])
        git(["git", "-c", "user.name=gate", "-c", "user.email=gate@localhost", "commit", "-m", switched_on])
    return gate("compare", "HEAD~", "HEAD", "--no-bench")


def by_test_backend_ops(ops: str, folder: Path, *, work: Path, stock: Path) -> tuple[str, str]:
    env = os.environ | {
        "GGML_BACKEND_PATH": str(work / "module.so"),
        # The tested device gets half of this many threads, and some faults need two.
        "TEST_ARG_HARDWARE_CONCURRENCY": str(max(4, os.cpu_count() or 1)),
        "OMP_WAIT_POLICY": "passive",  # threads that spin starve each other on a small machine
    }
    command = [str(stock / "bin/test-backend-ops"), "-b", DEVICE, "-o", ops]
    summary = line = ""
    process = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with process:
        assert process.stdout
        for raw in process.stdout:
            line = COLOUR.sub("", raw.decode(errors="replace")).strip()
            if line.endswith("): FAIL"):
                process.kill()
                return CAUGHT, line
            if line.endswith("tests passed"):
                summary = line
    if process.returncode == 0:
        return MISSED, summary
    if process.returncode < 0 and process.returncode != -signal.SIGKILL:  # which is a lack of memory
        return CAUGHT, f"crashed with {signal.Signals(-process.returncode).name} after {line}"
    return NO_ANSWER, f"exit {process.returncode}: {line}"


def score(trial: Trial, *, work: Path, stock: Path) -> Result:
    fault, started_s = trial.fault, time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "fault").write_text(str(fault.number if fault else 0))
        if trial.method == GATE:
            outcome, evidence = by_gate(trial.selection, folder, work=work)
        else:
            outcome, evidence = by_test_backend_ops(trial.selection, folder, work=work, stock=stock)
    name, kind = (fault.name, fault.kind) if fault else (f"{CONTROL} of {trial.selection}", CONTROL)
    elapsed_s = round(time.monotonic() - started_s, 1)
    return Result(trial.method, trial.selection, name, kind, outcome, evidence, elapsed_s)


def plan(faults: Sequence[Fault], methods: Sequence[str], *, control: bool) -> list[Trial]:
    """List the trials, with each control just before the first fault that shares its selection."""
    trials = []
    for fault in faults:
        for method in methods:
            trial = Trial(method, fault.selection if method == GATE else fault.ops, fault)
            if control:
                trials.append(replace(trial, fault=None))
            trials.append(trial)
    return list(dict.fromkeys(trials))


def discounted(result: Result, earlier: Sequence[Result]) -> Result:
    """A catch does not count unless the same tests pass with no fault."""
    failed = {(r.method, r.selection) for r in earlier if r.kind == CONTROL and r.outcome != MISSED}
    if result.outcome == CAUGHT and (result.method, result.selection) in failed:
        return replace(result, outcome=NO_ANSWER, evidence=f"its control did not pass; {result.evidence}")
    return result


def cell(results: Sequence[Result]) -> str:
    outcomes = [result.outcome for result in results]
    text = f"{outcomes.count(CAUGHT)} of {len(outcomes)}"
    if NO_ANSWER in outcomes:
        text += f" ({outcomes.count(NO_ANSWER)} with no answer)"
    return text


def table(results: Sequence[Result], methods: Sequence[str]) -> str:
    groups = {kind: [r for r in results if r.kind == kind] for kind in KINDS}
    groups["**all faults**"] = [r for r in results if r.kind != CONTROL]
    groups["controls, with no fault"] = [r for r in results if r.kind == CONTROL]
    rows = [["Kind", *(f"Caught by {method}" for method in methods)], ["---"] * (1 + len(methods))]
    for label, group in groups.items():
        if group:
            rows.append([label, *(cell([r for r in group if r.method == method]) for method in methods)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="llama.cpp's source, with ggml 1.0; it is left unchanged")
    parser.add_argument("--work", type=Path, required=True, help="where to copy and build")
    parser.add_argument("--stock-build", type=Path, help="a build of that source, with test-backend-ops")
    parser.add_argument("--only", default="", help="only faults with this text in their name or kind")
    parser.add_argument("--method", choices=[*METHODS, "both"], default="both")
    parser.add_argument("--control", action="store_true", help="also run each selection with no fault")
    parser.add_argument("--jobs", type=int, default=1, help="how many trials to run at once")
    parser.add_argument("--json", type=Path, help="write the results here, as they arrive")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    source, work = args.source.resolve(), args.work.resolve()
    methods = METHODS if args.method == "both" else (args.method,)
    faults = [fault for fault in FAULTS if args.only in fault.name or args.only in fault.kind]
    if not faults:
        sys.exit(f"No fault has {args.only!r} in its name or kind.")
    build_with_faults(source, work)
    stock = (args.stock_build or work / "stock").resolve()
    if TEST_BACKEND_OPS in methods and not args.stock_build:
        cmake(source, stock, "test-backend-ops", "-DLLAMA_OPENSSL=OFF")

    results: list[Result] = []
    trials = plan(faults, methods, control=args.control)
    with ThreadPoolExecutor(args.jobs) as pool:
        for scored in pool.map(partial(score, work=work, stock=stock), trials):
            results.append(result := discounted(scored, results))
            outcome = result.outcome
            if result.kind == CONTROL:
                outcome = {MISSED: "passed", CAUGHT: "FAILED"}.get(outcome, outcome)
            label = f"{outcome:9} {result.method:16} {result.elapsed_s:6.1f} s  {result.name}"
            print(f"{label}: {result.evidence}", flush=True)
            if args.json:
                args.json.write_text(json.dumps([asdict(r) for r in results], indent=1) + "\n")
    print(f"\n{table(results, methods)}")


if __name__ == "__main__":
    main()
