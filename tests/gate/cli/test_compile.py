import json

import pytest

from tests.support import toolchains

pytestmark = pytest.mark.slow

SOURCE = """
extern "C" __global__ void waits(const float* x, float* out, int n) {
    __nanosleep(1);
    float kept[96];
    for (int i = 0; i < 96; i++) kept[i] = expf(x[i * n]);
    __syncthreads();
    for (int i = 0; i < 96; i++) out[i * n] = kept[i] * x[95 - i];
}
"""
SUITE = """
import gate

@gate.kernel(op="silu", backend="cuda", source="waits.cu", options="--maxrregcount=32", {needs})
def waits(case, x, out):
    return gate.Launch(grid=1, block=1, args=[x, out, case.cols])
"""


def compile_for(project, *arguments):
    ran = project.gate("compile", *arguments, "--json", "compiled.json")
    ran.run = json.loads((project.root / "compiled.json").read_text())
    return ran, {(entry["test"], entry["architecture"]): entry for entry in ran.run["compilations"]}


def test_the_run_file_holds_needs_registers_and_spills_and_no_result(project, snapshot):
    project.write("waits.cu", SOURCE)
    test = "cuda/silu/waits[F32]"

    project.write("gate_suite.py", SUITE.format(needs='needs="sm_70"'))
    ran, compiled = compile_for(project, "--arch", "sm_61,sm_75")
    assert ran.code == 0
    assert compiled[test, "sm_61"]["status"] == "needs"
    assert "sm_70" in compiled[test, "sm_61"]["reason"]
    assert compiled[test, "sm_75"]["registers"] == 32
    assert compiled[test, "sm_75"]["spill_bytes"] > 0
    assert (ran.run["results"], ran.run["devices"]) == ([], [])
    assert ran.out.strip().splitlines()[-1] == snapshot


def test_compiling_nothing_has_no_answer(project):
    project.write("waits.cu", SOURCE)
    project.write("gate_suite.py", SUITE.format(needs='needs="sm_80"'))

    assert compile_for(project, "--arch", "sm_75")[0].code == 3
    assert compile_for(project, "--arch", "sm_990")[0].code == 3


def test_dynamic_shared_memory_must_fit_each_architecture(project):
    project.write("waits.cu", SOURCE)
    project.write(
        "gate_suite.py", SUITE.format(needs="").replace("block=1,", "block=1, shared_bytes=80 << 10,")
    )

    ran, compiled = compile_for(project, "--arch", "sm_75,sm_80")

    assert ran.code == 1
    assert [(c["status"], c["shared_bytes"]) for c in compiled.values()] == [
        ("compile_error", None),
        ("compiles", 80 << 10),
    ]


TRITON = """
import gate, torch, triton
import triton.language as tl
from liger_kernel.ops import LigerSiLUMulFunction

@triton.autotune([triton.Config({}, num_warps=warps) for warps in (32, 4)], key=[])
@triton.jit
def twice(x, out, n):
    at = tl.arange(0, SIZE)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

def tuned(a, b):
    twice[(1,)](a, out := torch.empty_like(a), a.numel())
    return out

def insists(a, b):
    assert a.is_cuda

def swiglu(a, b):
    return torch.nn.functional.silu(a) * b

for function in (LigerSiLUMulFunction, tuned, insists, swiglu):
    gate.check(function, reference=swiglu, backend=["cuda", "rocm"], arrays="torch",
               inputs={"a": ["rows", "cols"], "b": ["rows", "cols"]}, dims={"rows": 2, "cols": 512})
"""


@pytest.mark.torch
def test_triton_kernels_compile_for_both_vendors_with_their_registers(project):
    toolchains.torch()
    project.write("gate_suite.py", TRITON.replace("SIZE", "1024"))
    project.env["TRITON_INTERPRET"] = "1"

    ran, compiled = compile_for(project, "--arch", "gfx942,sm_80")

    statuses = {
        "LigerSiLUMulFunction": "compiles",
        "tuned": "compiles",
        "insists": "needs",
        "swiglu": "needs",
    }
    assert {key: entry["status"] for key, entry in compiled.items()} == {
        (f"{backend}/swiglu/{name}[F32]", architecture): status
        for backend, architecture in (("rocm", "gfx942"), ("cuda", "sm_80"))
        for name, status in statuses.items()
    }, ran
    used = [(c["registers"] > 0, c["spill_bytes"]) for c in compiled.values() if c["status"] == "compiles"]
    assert used == [(True, 0)] * 4
    assert compiled["rocm/swiglu/LigerSiLUMulFunction[F32]", "gfx942"]["occupancy"] > 0

    project.write("gate_suite.py", TRITON.replace("SIZE", "1000"))  # no power of two
    ran, compiled = compile_for(project, "--arch", "gfx1100", "-k", "tuned")
    assert (ran.code, [entry["status"] for entry in compiled.values()]) == (1, ["compile_error"]), ran


HIP = """
#include <hip/hip_runtime.h>
template <int N> __global__ void reverse(const float* x, float* out) {
    __shared__ float kept[N];
    kept[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    out[threadIdx.x] = kept[N - 1 - threadIdx.x];
}
"""


@pytest.mark.parametrize(
    ("floats", "status", "shared_bytes"), [(64, "compiles", 256), (20_000, "compile_error", None)]
)
def test_a_hip_source_compiles_if_its_shared_memory_fits(project, floats, status, shared_bytes):
    project.write("reverse.hip", HIP)
    project.write(
        "gate_suite.py",
        f"""
        import gate

        @gate.kernel(op="silu", backend="rocm", source="reverse.hip")
        def reverse(case, x, out):
            return gate.Launch(entry="reverse<{floats}>", grid=1, block=64, args=[x, out])
        """,
    )
    project.env |= toolchains.hiprtc()

    ran, compiled = compile_for(project, "--arch", "gfx1100")

    (entry,) = compiled.values()
    assert (entry["status"], entry["shared_bytes"], entry["compiler"]) == (
        status,
        shared_bytes,
        "hipRTC 6.3",
    ), ran


def test_an_architecture_that_this_mesa_lacks_has_no_answer(project):
    toolchains.radv()

    ran, compiled = compile_for(project, "--arch", "gfx1201", "-k", "softmax")

    assert (ran.code, [entry["status"] for entry in compiled.values()]) == (3, ["error"]), ran


def test_a_libggml_project_is_compiled_by_its_own_command_with_no_other_build(project):
    project.write("gate.toml", 'ggml = "build"')
    assert project.gate("compile").code == 2

    project.write("gate.toml", 'ggml = "build"\n[compile]\ncommand = "test {number} = 1100"')
    _, compiled = compile_for(project, "--arch", "gfx1100,gfx1030")

    assert [entry["status"] for entry in compiled.values()] == ["compiles", "compile_error"]
