"""Plant faults in copies of Liger's and fla's kernels, and count how many gate and assert_close catch.

    python benchmarks/planted.py --jobs 14 --json planted.json
    python benchmarks/planted.py --only "short loop" --method gate
    python benchmarks/planted.py --check

The copies are temporary. gate's smoke cases run in one process, and end at their first finding.
That the unmodified kernels pass gate is for libraries.py to show.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from detection_runs import by_gate
from planted_faults import FAULTS, KINDS, Check, Fault
from planted_tolerances import LIBRARY_TESTS, Sizes, Tensors

from gate import Case
from gate.engine.api.launch import calling
from gate.engine.case import SMOKE
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging import kernel_under_test
from gate.runners import backends
from gate.runners.backends.base import Call, KernelFault
from gate.runners.worker.handlers import load_suite

EXAMPLES = Path(__file__).resolve().parents[1] / "examples/libraries"
METHODS = ("gate", "assert_close")
DTYPES = {"f16": "float16", "f32": "float32", "bf16": "bfloat16"}  # in the order that gate tries them
LIMIT_S = 200
NOT_COMPILED = re.compile(r"CompilationError|CompileTimeAssertion|UnsupportedLanguage|PassManager::run")
BAD_ACCESS = re.compile(r"illegal memory access|misaligned address")

_CHILDREN = multiprocessing.get_context("forkserver")
_CHILDREN.set_forkserver_preload(["torch", "triton", "hypothesis.strategies", "detection_runs"])

Row = dict[str, Any]


@cache
def suite_of(name: str) -> Any:
    return load_suite(str(EXAMPLES / name / "gate_suite.py"))


def in_mlp(activation: Callable[..., Any], x: Any, gate: Any, up: Any, down: Any) -> Any:
    return activation(x @ gate, x @ up) @ down


class Trial:
    """A check's function and reference, with inputs of one dtype and shape."""

    def __init__(self, check: Check, dtype: str, sizes: Sizes, device: str) -> None:
        import numpy as np
        import torch

        declared = suite_of(check.suite).kernels[check.test(dtype)]
        op, self.test = suite_of(check.suite).ops[declared.check.name], LIBRARY_TESTS[check]
        params = {name: sizes.get(name, values[0]) for name, values in op.description.params.items()}
        case = Case(op.description.name, dtype.upper(), sizes, params)
        self.function, self.reference = partial(declared.function, case), partial(op.reference, case)
        self.backward, self.device = op.description.backward, device

        torch.manual_seed(0)
        randn = partial(torch.randn, dtype=getattr(torch, DTYPES[dtype]), device=device)
        self.inputs: Tensors = {}
        for name, tensor in op.description.inputs.items():
            if tensor.below:
                self.inputs[name] = torch.randint(sizes[tensor.below], tensor.shape(case), device=device)
                self.inputs[name][3::4] = tensor.low
            else:
                self.inputs[name] = randn(tensor.shape(case))
        for name, values in (op.fill(case, np.random.default_rng(0)) if op.fill else {}).items():
            self.inputs[name] = torch.as_tensor(values).to(self.inputs[name])
        if self.test.prepare:
            self.inputs |= self.test.prepare(self.inputs)
        if hidden := sizes.get("hidden"):
            self.function, self.reference = partial(in_mlp, self.function), partial(in_mlp, self.reference)
            wide = (hidden, case.cols)
            shapes = {"x": (case.rows, hidden), "gate": wide, "up": wide, "down": wide[::-1]}
            self.inputs = {name: randn(shape) for name, shape in shapes.items()}
            self.backward = tuple(shapes)
        self.dtype = randn(()).dtype

    def results(self, function: Callable[..., Any], *, float32: bool = False) -> Tensors:
        """The outputs and gradients. Everything is copied, since the kernels work in place."""
        import torch

        inputs = {
            name: (x.float() if float32 else x).clone().requires_grad_(name in self.backward)
            for name, x in self.inputs.items()
        }
        returned = function(*inputs.values())
        outputs = [y for y in (returned if isinstance(returned, tuple) else [returned]) if y is not None]
        results = {f"out{index}": y.detach().clone() for index, y in enumerate(outputs)}
        torch.manual_seed(1)
        draw = torch.ones if self.test.unit_upstream else torch.randn
        upstream = [draw(y.shape, dtype=self.dtype, device=self.device).to(y.dtype) for y in outputs]
        gradients = torch.autograd.grad(outputs, [inputs[name] for name in self.backward], upstream)
        return results | {f"grad_{name}": g for name, g in zip(self.backward, gradients, strict=True)}

    def expected(self) -> Tensors:
        import torch

        with torch.device(self.device):  # attention's reference makes a mask
            results = self.results(self.reference, float32=self.test.float32_reference)
        if self.test.float32_reference:
            return {name: values.to(self.dtype) for name, values in results.items()}
        return results


def is_close(actual: Any, expected: Any, tolerance: tuple[float, float] | float) -> bool:
    actual, expected = actual.float(), expected.float()
    if isinstance(tolerance, tuple):
        return bool(actual.allclose(expected, atol=tolerance[0], rtol=tolerance[1]))
    error = actual - expected
    ratio = error.square().mean().sqrt() / (expected.square().mean().sqrt() + 1e-8)
    return bool(error.abs().max() <= 1e-6 or ratio < tolerance)


def compare(check: Check, device: str = "cuda") -> Iterator[Row]:
    """Say for each configuration which results are not close. An exception ends it."""
    test = LIBRARY_TESTS[check]
    for dtype, tolerance in test.tolerances.items():
        for sizes in test.shapes:
            row: Row = {"configuration": " ".join([dtype, *(f"{k}={v}" for k, v in sizes.items())])}
            try:
                trial = Trial(check, dtype, sizes, device)
                expected, actual = trial.expected(), trial.results(trial.function)
                wrong = [name for name in expected if not is_close(actual[name], expected[name], tolerance)]
            except Exception as error:
                yield row | {"error": f"{type(error).__name__}: {error}"[:500]}
                return
            yield row | {"wrong": wrong}


@contextmanager
def packages_with(fault: Fault | None) -> Iterator[Path]:
    """A folder that holds the mutated package, if there is a fault."""
    with tempfile.TemporaryDirectory(prefix="planted-", ignore_cleanup_errors=True) as folder:
        if fault:
            copy = Path(folder, fault.check.package.name)
            shutil.copytree(fault.check.package, copy, copy_function=os.symlink, ignore=_bytecode_of(fault))
            (copy / fault.file).unlink()
            (copy / fault.file).write_text(fault.mutated_file(), encoding="utf-8")
        yield Path(folder)


def _bytecode_of(fault: Fault) -> Callable[..., set[str]]:
    return shutil.ignore_patterns(f"{Path(fault.file).stem}.*.pyc*")


def in_a_child(method: Callable[[Check], Iterator[Row]], check: Check, fault: Fault | None) -> list[Row]:
    """A new process for each fault, since a bad access ends a CUDA context."""
    with packages_with(fault) as folder:
        child = _CHILDREN.Process(target=_write_rows, args=(method, check, folder))
        (folder / "rows").touch()
        child.start()
        child.join(LIMIT_S)
        child.kill()
        child.join()
        rows = [json.loads(line) for line in (folder / "rows").read_text().splitlines()]
    if child.exitcode:
        rows.append(
            {"configuration": "", "error": f"it ended with {child.exitcode}; the limit is {LIMIT_S} s"}
        )
    return rows


def _write_rows(method: Callable[[Check], Iterator[Row]], check: Check, folder: Path) -> None:
    sys.path.insert(0, str(folder))
    with (folder / "rows").open("w") as file:
        for row in method(check):
            print(json.dumps(row), file=file, flush=True)


class InProcess:
    """A backend with no worker, whose start would take longer than most faults need to show."""

    def __init__(self, declared: Any) -> None:
        self._declared = declared
        self._executor = backends.load(declared.kernel.backend).open_device([], 0, sanitized=False)
        self.device, self.missing_features = self._executor.device, self._executor.missing_features
        self.start = self.expect = self.restart = lambda *_: None

    def run(self, kernel: Any, case: Any, frame: Any, *, timeout_s: float) -> Any:
        data = frame.data.copy()
        try:
            with calling(self.device):
                self._executor.run(Call(self._declared, case, frame.buffers, data, nullcontext))
        except KernelFault as fault:
            return kernel_under_test.Fault(fault.kind, str(fault))
        return kernel_under_test.Output(data, ())


def judge(check: Check) -> Iterator[Row]:
    """Try each dtype until one catches the fault."""
    suite = suite_of(check.suite)
    for dtype in DTYPES:
        declared, began = suite.kernels[check.test(dtype)], time.monotonic()
        suite.probe(declared.kernel.op)
        vectors = VectorFactory(suite.catalog, declared.kernel.op, declared.kernel.types[0])
        backend: Any = InProcess(declared)
        subject = kernel_under_test.KernelUnderTest(declared.kernel, backend, vectors, LIMIT_S)
        verdict, reason = by_gate(subject, plan(vectors.op, vectors.fmt, SMOKE, 0))
        found = {"alarm": "caught", "pass": "missed"}.get(verdict, "error")
        if NOT_COMPILED.search(reason):
            found = "not compiled"
        yield {
            "verdict": found,
            "dtype": dtype,
            "reason": reason,
            "duration_s": round(time.monotonic() - began),
        }
        if found != "missed":
            return


def with_gate(fault: Fault) -> Row:
    runs = in_a_child(judge, fault.check, fault)
    last = {"verdict": "error", "reason": runs[-1]["error"]} if "error" in runs[-1] else runs[-1]
    return last | {"runs": runs}


def comparisons(check: Check, fault: Fault | None = None) -> list[Row]:
    return in_a_child(compare, check, fault)


def with_assert_close(fault: Fault, unmodified: Future[list[Row]]) -> Row:
    """A result counts only where the unmodified kernel gets that result right in that configuration."""
    rows = comparisons(fault.check, fault)
    excused = {row["configuration"]: row["wrong"] for row in unmodified.result() if "wrong" in row}
    evidence = {"runs": rows, "unmodified": unmodified.result()}
    for row in rows:
        if (configuration := row["configuration"]) not in excused:
            continue
        found = [name for name in row.get("wrong", []) if name not in excused[configuration]]
        if found := found or BAD_ACCESS.findall(row.get("error", ""))[:1]:
            return {"verdict": "caught", "reason": f"{', '.join(found)} at {configuration}"} | evidence
    if errors := [row["error"] for row in rows + unmodified.result() if "error" in row]:
        verdict = "not compiled" if NOT_COMPILED.search(errors[0]) else "error"
        return {"verdict": verdict, "reason": errors[0]} | evidence
    return {"verdict": "missed", "reason": ""} | evidence


def measured(chosen: Sequence[Fault], methods: Sequence[str], jobs: int) -> Iterator[Row]:
    pool = ThreadPoolExecutor(jobs)
    try:
        unmodified, tasks = {}, {}
        if "assert_close" in methods:  # queued first, since the others wait for them
            unmodified = {check: pool.submit(comparisons, check) for check in {f.check for f in chosen}}
        for fault in sorted(chosen, key=lambda fault: fault.check.suite != "fla"):  # the slowest first
            if "gate" in methods:
                tasks[pool.submit(with_gate, fault)] = fault, "gate"
            if "assert_close" in methods:
                tasks[pool.submit(with_assert_close, fault, unmodified[fault.check])] = fault, "assert_close"
        for done in as_completed(tasks):
            fault, method = tasks[done]
            row = (
                {"verdict": "error", "reason": repr(done.exception())} if done.exception() else done.result()
            )
            yield {"fault": fault.name, "kind": fault.kind, "method": method} | row
    finally:
        pool.shutdown(cancel_futures=True)


def line(row: Row) -> str:
    detail = f"{row.get('dtype', '')} {' '.join(row['reason'].split())[:200]}"
    return f"{row['method']} {row['verdict']}: {row['fault']} ({row['kind']}) {detail}"


def markdown(rows: Sequence[Row], methods: Sequence[str]) -> str:
    lines = ["| Kind | Faults | gate | assert_close |", "|---|--:|--:|--:|"]
    for kind in (*KINDS, "all"):
        of_kind = [row for row in rows if kind in (row["kind"], "all")]
        caught = [row["method"] for row in of_kind if row["verdict"] == "caught"]
        counts = " | ".join(str(caught.count(method)) if method in methods else "-" for method in METHODS)
        lines.append(f"| {kind} | {len({row['fault'] for row in of_kind})} | {counts} |")
    if unjudged := [line(row) for row in rows if row["verdict"] not in ("caught", "missed")]:
        lines += ["", "Not judged, and not counted as caught:", *unjudged]
    return "\n".join(lines)


def compile_mutant(fault: Fault, dtype: str) -> None:
    """Call the check on CPU tensors. Nothing is launched, and the mutant is compiled for an H100."""
    import triton
    from triton.backends.compiler import GPUTarget

    module_name = ".".join([fault.check.package.name, *Path(fault.file).with_suffix("").parts])
    module, run, compiled = importlib.import_module(module_name), triton.JITFunction.run, []

    def compile_only(kernel: Any, *args: Any, **keywords: Any) -> None:
        if kernel.__name__ == fault.function:
            mutant = triton.JITFunction(kernel.fn)
            mutant._unsafe_update_src(fault.edited(kernel.src))
            compiled.append(run(mutant, *args, **keywords | {"warmup": True}))

    def first_config(tuner: Any, *args: Any, **keywords: Any) -> None:
        tuner.fn.run(*args, **keywords, **tuner.configs[0].all_kwargs())

    small = {"rows": 5, "cols": 600, "vocab": 100, "batch": 1, "seq": 5, "heads": 3, "dim": 64}
    trial = Trial(fault.check, dtype, small, "cpu")
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(triton.runtime.Autotuner, "run", first_config),
        patch.object(module, "infer_device", lambda: "cuda", create=True),
    ):
        trial.results(trial.function)
    if not compiled:
        raise ValueError(f"the check does not launch {fault.function}")


def verify(chosen: Sequence[Fault]) -> int:
    broken = 0
    for fault in chosen:
        try:
            fault.mutated_file()
            for dtype in DTYPES:
                compile_mutant(fault, dtype)
            print(f"ok {fault.name}", flush=True)
        except Exception as error:
            broken += 1
            print(f"BROKEN {fault.name}: {type(error).__name__}: {error}", flush=True)
    print(f"{len(chosen) - broken} of {len(chosen)} faults match once and compile")
    return 1 if broken else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="of a fault's name or kind")
    parser.add_argument("--method", choices=[*METHODS, "both"], default="both")
    parser.add_argument("--json", type=Path, help="write every result here, as each one ends")
    parser.add_argument("--check", action="store_true", help="only match and compile; needs no GPU")
    args = parser.parse_args()
    chosen = [fault for fault in FAULTS if args.only in fault.name or args.only in fault.kind]
    if not chosen:
        parser.error(f"no fault's name or kind contains {args.only!r}")
    if args.check:
        return verify(chosen)
    methods, rows = METHODS if args.method == "both" else [args.method], []
    for row in measured(chosen, methods, args.jobs):
        rows.append(row)
        print(line(row), flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1) + "\n")
    print(f"\n{markdown(rows, methods)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
