"""rocm, xpu and mps, with another device standing in. The contract suite has their faults and timing."""

from types import SimpleNamespace

import pytest

from gate.engine.errors import DeviceUnavailable
from gate.runners.backends import mps, rocm, xpu
from gate.runners.system import hardware
from tests.support import stand_in, toolchains

SUITE = """
import gate, torch

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * x * scale

    @staticmethod
    def backward(ctx, given):
        x, scale = ctx.saved_tensors
        return 2 * x * scale * given, (x * x * given).float().sum(0).to(x.dtype)

def overruns(x, scale):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x * x * scale)
    past = out.data_ptr() + out.nbytes
    if out.is_cpu:
        __import__("ctypes").memset(past, 0, 1)
    else:
        __import__("cupy").cuda.runtime.memset(past, 0, 1)
    return out

def square(x, scale):
    return x * x * scale

common = dict(reference=square, arrays="torch", inputs={"x": ["rows", "cols"], "scale": ["cols"]},
              dims={"rows": 4, "cols": 33})
gate.check(Square, backend=["rocm", "mps"], dtypes="bf16",
           layouts=["contiguous", "strided", "broadcast"], **common)
gate.check(overruns, backend="rocm", **common)
"""


@pytest.mark.slow
@pytest.mark.torch
def test_one_check_runs_on_several_backends_with_its_gradients_and_guards(project):
    toolchains.torch()
    project.write("gate_suite.py", SUITE)
    del project.env["CUDA_VISIBLE_DEVICES"]

    ran = project.run(env=stand_in.environment(project.root.parent))

    assert ran.outcomes == {
        "rocm/square/Square[BF16]": "pass",
        "mps/square/Square[BF16]": "pass",
        "rocm/square/overruns[F32]": "fail",
    }, ran
    assert ran.results["rocm/square/overruns[F32]"]["failure"]["kind"] == "stray_write"


@pytest.mark.slow
def test_a_backend_that_is_not_here_has_no_answer_and_one_without_pytorch_arrays_is_refused(project):
    suite = "import gate\n@gate.kernel(op='silu', backend=['xpu', 'mps'], {})\ndef silu(case, x, out): ..."
    project.write("gate_suite.py", suite.format("arrays='torch'"))
    ran = project.run()
    assert (ran.code, [entry["backend"] for entry in ran.run["untested"]]) == (3, ["xpu", "mps"]), ran

    project.write("gate_suite.py", suite.format(""))
    assert project.gate("run").code == 2


@pytest.mark.torch
@pytest.mark.parametrize("module", [rocm, xpu, mps])
def test_another_vendors_pytorch_offers_no_device(module, monkeypatch):
    toolchains.torch()
    monkeypatch.setattr(hardware, "may_have_card_of", bool)

    with pytest.raises(DeviceUnavailable):
        module.devices()


def test_a_job_on_another_vendors_card_gets_no_intel_card(monkeypatch):
    monkeypatch.setattr(xpu, "BACKEND", SimpleNamespace(devices=lambda target: ["Arc"]))
    monkeypatch.setenv("GATE_CARD_UUID", "aaa")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "0")
    assert xpu.devices() == ["Arc"]

    monkeypatch.delenv("ZE_AFFINITY_MASK")
    with pytest.raises(DeviceUnavailable):
        xpu.devices()


def test_an_amd_cards_architecture_leaves_out_its_options():
    properties = SimpleNamespace(
        name="AMD Instinct MI210",
        gcnArchName="gfx90a:sramecc+:xnack-",
        total_memory=1,
        multi_processor_count=104,
    )
    torch = SimpleNamespace(cuda=SimpleNamespace(get_device_properties=lambda index: properties))

    assert rocm.describe(torch, 0).features == ("gfx90a",)
