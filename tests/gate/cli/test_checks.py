"""`gate.check` as a user meets it: real workers, PyTorch on the CPU, and Triton's interpreter."""

import pytest

from tests.support import toolchains

pytestmark = pytest.mark.slow

TRITON = """
import torch, triton, triton.language as tl
import gate

@triton.jit
def scale(x, y, n, MASKED: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, 3 * tl.load(x + at, mask=at < n, other=0), mask=at < n + (0 if MASKED else 1))

def launch(x, masked):
    y = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), masked)
    return y

class Right(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: launch(x, True))
    backward = staticmethod(lambda ctx, given: launch(given, True))

class Overruns(Right):
    backward = staticmethod(lambda ctx, given: launch(given, False))

def triple(x):
    return 3 * x

for function in (Right, Overruns):
    gate.check(
        function, reference=triple, backend=BACKEND, arrays="torch", inputs={"x": ["n"]}, dims={"n": 1100},
        dtypes="f16", backward=True,
    )
"""

NUMPY = """
import sys
import numpy as np
import gate

def moments(x):
    assert "torch" not in sys.modules
    return x.mean(1), (x * x).mean(1)

def mine(x):
    wide = x.astype(np.float32)
    return moments(wide[:, :COLS] if x.shape[1] > COLS else wide)

COLS = 64
gate.check(
    mine, reference=moments, backend="cpu", inputs={"x": ["rows", "cols"]}, dims={"rows": 2, "cols": 40},
    dtypes="f16", out={"mean": "f32", "square": "f32"}, compute="f32",
)
"""

CUPY = """
import cupy
import gate

store = cupy.RawKernel('extern "C" __global__ void store(float *y, int at) { y[at] = 0; }', "store")

def double(x):
    return 2 * x

def overruns(x):
    y = 2 * x
    store((1,), (1,), (y, cupy.int32(y.size)))
    return y

def forgets(x):
    return cupy.empty_like(x)

for function in (double, overruns, forgets):
    sizes = {"inputs": {"x": ["n"]}, "dims": {"n": 100}}
    gate.check(function, reference=double, backend="cuda", dtypes=["f32", "bf16"], **sizes)
"""

TIMED = """
import gate

def silu(x):
    return x * x.sigmoid()

def waits(x):
    return silu(x) if x.detach()[0].item() else silu(x)

for function in (silu, waits):
    gate.check(
        function, reference=silu, backend="cuda", arrays="torch", inputs={"x": ["n"]}, dims={"n": 64},
        dtypes="bf16", backward=True,
    )
"""


def kinds(ran):
    return {test: result["failure"] and result["failure"]["kind"] for test, result in ran.results.items()}


def use_the_card(project):
    toolchains.cuda_gpu()
    del project.env["CUDA_VISIBLE_DEVICES"]


@pytest.mark.torch
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_triton_kernel_passes_as_it_is_and_its_twins_overrun_is_caught(project, backend):
    toolchains.torch()
    if backend == "cuda":
        use_the_card(project)
    project.write("gate_suite.py", TRITON.replace("BACKEND", repr(backend)))

    ran = project.run(env={"TRITON_INTERPRET": str(int(backend == "cpu"))})

    assert ran.code == 1, ran
    assert kinds(ran) == {
        f"{backend}/triple/Right[F16]": None,
        f"{backend}/triple/Overruns[F16]": "stray_write",
    }
    assert ran.outcomes[f"{backend}/triple/Right[F16]"] == "pass"


@pytest.mark.gpu
def test_what_cupy_allocates_is_guarded(project):
    use_the_card(project)
    project.write("gate_suite.py", CUPY)

    ran = project.run()

    expected = {"double": None, "overruns": "stray_write", "forgets": "unwritten"}
    assert kinds(ran) == {
        f"cuda/double/{name}[{t}]": kind for name, kind in expected.items() for t in ("F32", "BF16")
    }
    assert ran.outcomes["cuda/double/double[BF16]"] == "pass"


@pytest.mark.gpu
def test_a_check_is_timed_in_a_graph_unless_it_waits_for_the_host(project):
    use_the_card(project)
    project.write("gate_suite.py", TIMED)
    project.commit()

    ran = project.compare("--time-cap", "1", base="HEAD")

    methods = {name.partition("[")[0]: cell["method"] for name, cell in ran.benchmarks.items()}
    assert (methods["cuda/silu/silu"], methods["cuda/silu/waits"]) == ("CUDA graph", "CUDA events"), ran


def test_a_failure_is_saved_replayed_and_blamed_on_its_change_and_a_looser_check_is_lost_coverage(project):
    test = "cpu/moments/mine[F16]"
    project.write("gate_suite.py", NUMPY)
    project.commit()
    project.git("switch", "--quiet", "--create", "change")
    project.write("gate_suite.py", NUMPY.replace("COLS = 64", "COLS = 32").replace(', compute="f32"', ""))
    project.commit()

    compared = project.compare("--no-bench")
    saved = compared.results[test]["failure"]["file"]
    broken = project.gate("replay", saved)
    project.git("switch", "--quiet", "main")

    changes = {change["kind"] for change in compared.run["comparison"]["changes"]}
    assert (compared.code, changes) == (1, {"new_failure", "loosened"}), compared
    assert compared.results[test]["failure"]["case"]["shape"] == {"rows": 1, "cols": 33}
    assert (broken.code, project.gate("replay", saved).code) == (1, 0), broken


def test_a_reference_that_cannot_be_traced_is_bad_usage(project, snapshot):
    project.write("gate_suite.py", NUMPY.replace("x.mean(1), ", "np.median(x, 1), "))

    ran = project.run()

    assert (ran.code, ran.err) == (2, snapshot)
