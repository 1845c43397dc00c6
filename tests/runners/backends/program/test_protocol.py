"""The worker's end of the protocol, in this process."""

import os
from contextlib import closing, contextmanager

import numpy as np
import pytest

import gate
from gate.engine.api.kernel import collecting
from gate.engine.api.launch import calling
from gate.engine.api.program import Program
from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError
from gate.engine.ops.registry import Catalog
from gate.runners.backends import program as backend
from gate.runners.backends.base import Call, KernelFault
from gate.runners.backends.program.executor import request
from tests.support import toolchains
from tests.support.processes import have_ended, started_in

CASE = Case("silu", "F32", {"rows": 2, "cols": 3})
CRASHES = [
    *("garbage", "mid_reply", "segfault", "orphan", "close_stdout", "wrong_number", "truncate", "grow"),
    *("flood_line", "flood_lines", "flood_phases"),
]


def declare(**keywords):
    with collecting() as suite:
        gate.program(**{"command": ["x"], "op": "silu", "backend": "rocm"} | keywords)
    return next(iter(suite.kernels.values()))


def call_of(case, phases=None, **keywords):
    @contextmanager
    def compiling():
        (phases if phases is not None else []).append("compiling")
        yield
        (phases if phases is not None else []).append("running")

    frame = VectorFactory(Catalog(), case.op, case.type).of(case).frame()
    return Call(declare(op=case.op, **keywords), case, frame.buffers, frame.data, compiling)


@pytest.fixture
def target(fake, tmp_path):
    def make(*arguments, greeting_timeout_s=60):
        return Program("rocm", str(tmp_path), greeting_timeout_s, (fake, *arguments)).route.target

    return make


def opened(target):
    return closing(backend.open_device(target, 0, sanitized=False))


def assert_silu(call):
    x, out = (buffer.view(call.data) for buffer in call.buffers)
    np.testing.assert_allclose(out, x / (1 + np.exp(-x)), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "expected"), [("good", []), ("chatty", []), ("compiles", ["compiling", "running"])]
)
def test_one_process_serves_case_after_case(target, tmp_path, mode, expected):
    phases = []
    with opened(target(mode)) as executor, calling(executor.device) as variants:
        for case in (CASE.resized(cols=4000), CASE):
            executor.run(call := call_of(case, phases))
            assert_silu(call)

    assert (variants, phases, len(started_in(tmp_path))) == (["scalar", "scalar"], expected, 1)


def test_a_system_without_memfd_uses_a_file_with_no_name(target, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)

    with opened(target("good")) as executor:
        executor.run(call := call_of(CASE))

    assert_silu(call)


def test_the_documented_request_is_the_one_that_is_sent():
    case = Case("matmul", "Q4_0", {"rows": 8, "cols": 64, "batch": 2})

    sent = request(7, call_of(case, types="Q4_0", name="matmul_q4_0"))

    assert sent in (toolchains.REPOSITORY / "docs/reference/program-protocol.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *((mode, "crash") for mode in CRASHES),
        ("failed", "launch_error"),
        ("compile_error", "compile_error"),
    ],
)
def test_a_fault_is_explained_and_ends_the_program(target, tmp_path, mode, kind, snapshot):
    with opened(target(mode)) as executor:
        with pytest.raises(KernelFault) as fault:
            executor.run(call_of(CASE))

        assert fault.value.kind == kind
        assert str(fault.value) == snapshot
        assert have_ended(started_in(tmp_path))


def test_a_declined_case_leaves_the_program_running(target, tmp_path):
    with opened(target("unsupported")) as executor:
        for _ in range(2):
            with pytest.raises(KernelFault, match="for a reason") as fault:
                executor.run(call_of(CASE))

    assert fault.value.kind == "unsupported" and len(started_in(tmp_path)) == 1


@pytest.mark.parametrize(("mode", "message"), [("error", "for a reason"), ("killed", "out of memory")])
def test_an_infrastructure_error_is_not_blamed_on_the_kernel(target, mode, message):
    with opened(target(mode)) as executor, pytest.raises(InfrastructureError, match=message):
        executor.run(call_of(CASE))


def test_a_program_that_comes_back_on_another_device_is_refused(target):
    with opened(target("changes_device")) as executor:
        with pytest.raises(KernelFault):
            executor.run(call_of(CASE))
        with pytest.raises(DeviceUnavailable, match=r"Card \d+ .* Card \d+"):
            executor.run(call_of(CASE))


def test_the_handshake_describes_the_device(target):
    handshake = (
        "gate 1\r\ndevice AMD Radeon RX 7900 XTX\nkind gpu\narchitecture gfx1100\ndriver ROCm\n"
        "driver_version 6.2\nmemory_bytes 4096\nfeatures WMMA fp16\nready\n"
    )
    with opened(target("good", handshake)) as executor:
        device = executor.device
        missing = executor.missing_features(declare(needs=["wmma", "gfx1100", "fp8"]).kernel)

    assert (device.id, device.name, device.kind) == ("rocm:0/fake", "AMD Radeon RX 7900 XTX", "gpu")
    assert (device.driver_family, device.driver_version, device.max_array_bytes) == ("ROCm", "6.2", 4096)
    assert missing == ["fp8"]


def test_a_later_cuda_architecture_meets_an_earlier_need(target):
    with opened(target("good", "gate 1\ndevice RTX 3090\nkind gpu\narchitecture sm_86\nready\n")) as executor:
        assert executor.missing_features(declare(needs=["sm_75", "sm_100"]).kernel) == ["sm_100"]


def test_each_device_is_named_by_its_own_process(target):
    devices = backend.devices(target("two_devices"))

    assert [(device.id, device.name) for device in devices] == [
        ("rocm:0/fake", "Card 0"),
        ("rocm:1/fake", "Card 1"),
    ]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llvmpipe (LLVM 15.0.6, 256 bits)", "software"),
        ("SwiftShader Device (Subzero)", "software"),
        ("Intel(R) Xeon(R) Gold 6338", "cpu"),
        ("13th Gen Intel(R) Core(TM) i7-13700K", "cpu"),
        ("cpu-haswell-AMD Ryzen 7 7840U w/ Radeon 780M Graphics", "cpu"),
        ("AMD Ryzen 9 7950X 16-Core Processor (RADV RAPHAEL_MENDOCINO)", "gpu"),
        ("Apple M2 Max", "gpu"),
        ("NVIDIA A100 Tensor Core GPU", "gpu"),
    ],
)
def test_a_devices_name_outweighs_its_claim_to_be_a_gpu(target, name, kind):
    (device,) = backend.devices(target("good", f"gate 1\nkind gpu\ndevice {name}\nready\n"))

    assert device.kind == kind


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["no_library"], id="exits"),
        pytest.param(["good", "Usage: fake\n"], id="first line"),
        pytest.param(["good", "gate 2\n"], id="version"),
        pytest.param(["good", "gate 1\ndevice X\nready\n"], id="no kind"),
        pytest.param(["good", "gate 1\nkind gpu\nready\n"], id="no name"),
        pytest.param(["good", "gate 1\nkind cpu\nkind gpu\n"], id="repeated key"),
        pytest.param(["good", "gate 1\nfeature x\n"], id="unknown key"),
        pytest.param(["good", "gate 1\ndevice a\x1b[2Jb\n"], id="control character"),
        pytest.param(["good", "gate 1\nkind cpu\nmemory_bytes -1\nready\n"], id="negative number"),
        pytest.param(["good", "gate 1\nkind cpu\ndevices 1000\nready\n"], id="many devices"),
    ],
)
def test_a_bad_handshake_is_an_error_and_not_a_missing_device(target, tmp_path, arguments, snapshot):
    with pytest.raises(InfrastructureError) as error:
        backend.devices(target(*arguments))

    assert not isinstance(error.value, DeviceUnavailable)
    assert str(error.value) == snapshot
    assert have_ended(started_in(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["silent", "handshake_flood"])
def test_a_handshake_has_a_time_limit(target, mode):
    with pytest.raises(InfrastructureError, match=r"0\.3 s") as error:
        backend.devices(target(mode, greeting_timeout_s=0.3))

    assert len(str(error.value)) < 300


def test_a_program_may_say_that_it_has_no_device(target):
    with pytest.raises(DeviceUnavailable, match="no AMD card"):
        backend.devices(target("good", "gate 1\nno_device no AMD card\n"))


def test_a_script_is_named_for_itself_and_not_its_interpreter(tmp_path):
    (tmp_path / "serve.js").touch()

    assert Program("webgpu", str(tmp_path), 1, ("node", "serve.js")).name == "serve.js"
    assert Program("webgpu", str(tmp_path), 1, ("build/kernels", "serve.js")).name == "kernels"


@pytest.mark.parametrize(
    "keywords",
    [
        {"command": "a --b"},
        {"command": []},
        {"command": ["a", 1]},
        {"backend": "a b"},
        {"greeting_timeout_s": 0},
    ],
)
def test_a_bad_declaration_names_its_keyword(keywords):
    with pytest.raises(UsageError, match=f"^{next(iter(keywords))} "):
        declare(**keywords)
