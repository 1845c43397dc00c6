"""Code that is built for Arm, under the real qemu."""

import subprocess
from functools import partial
from types import SimpleNamespace

import pytest

from gate.runners.backends.base import KernelFault
from gate.runners.backends.emulation import ArmCpu
from gate.runners.backends.ggml.emulator import Emulator
from gate.runners.backends.ggml.library import GgmlTensor, InitParams, load
from gate.runners.backends.ggml.ops.base import survives
from tests.support import toolchains
from tests.support.benchmarks import bench

pytestmark = pytest.mark.slow

KERNEL = toolchains.REPOSITORY / "tests/contract/backends/kernels/silu.c"
FOR_256_BITS = """
#include <arm_sve.h>
#include <math.h>

// It steps by 8 floats, so narrower vectors leave some out.
void ggml_vec_silu_f32(int cols, float *out, float *x) {
    for (int at = 0; at < cols; at += 8) {
        float values[8];
        for (int i = 0; i < 8 && at + i < cols; i++) values[i] = x[at + i] / (1 + exp(-(double)x[at + i]));
        svbool_t lanes = svwhilelt_b32(at, cols < at + 8 ? cols : at + 8);
        svst1(lanes, out + at, svld1(lanes, values));
    }
}
"""
PROGRAM = """
import gate

gate.program(command={command!r}, op="silu", backend="cpu",
             limits={{"rows": gate.Limit(max=2), "cols": gate.Limit(max=64)}})
"""
NARROW, WIDE, WIDEST = (f"Emulated Arm SVE-{bits} CPU" for bits in (128, 256, 512))


def build(project, source, *options):
    command = [toolchains.arm_compiler(), "-O1", "-march=armv8.2-a+sve", project.write("silu.c", source)]
    subprocess.run([*command, *options, "-lm"], cwd=project.root, check=True)


def by_card(ran, test):
    cards = {device["id"]: device["stack"]["card"] for device in ran.run["devices"]}
    return {cards[r["device"]]: r["outcome"] for r in ran.run["results"] if test in r["test"]}


def program_source():
    text = KERNEL.read_text()
    return text[: text.index("void ggml_vec")] + FOR_256_BITS + text[text.index("#ifdef PROGRAM") :]


def test_a_program_that_assumes_one_width_fails_only_on_a_narrower_one(project):
    build(project, program_source(), "-DPROGRAM", "-o", "silu")
    project.write("gate_suite.py", PROGRAM.format(command=["./silu"]))

    ran = project.run()

    assert by_card(ran, "silu") == {NARROW: "fail", WIDE: "pass", WIDEST: "pass"}, ran
    (failure,) = (result["failure"] for result in ran.run["results"] if result["failure"])
    assert project.gate("replay", failure["file"]).code == 1


def test_a_program_that_is_started_with_qemu_is_labelled_and_never_timed(project):
    command = ["qemu-aarch64", "-cpu", "max,sve-max-vq=2", "./silu"]
    project.write("silu.c", program_source())
    project.write(
        "gate.toml",
        f'build = "{toolchains.arm_compiler()} -static -march=armv8.2-a+sve -DPROGRAM silu.c -o silu -lm"',
    )
    for comment in ("", "# changed"):
        project.write("gate_suite.py", PROGRAM.format(command=command) + comment)
        project.commit()

    ran = project.compare()

    assert (ran.code, ran.run["benchmarks"]) == (0, []), ran
    assert by_card(ran, "/silu") == {"Emulated aarch64 max,sve-max-vq=2 CPU": "pass"}


@pytest.mark.ggml
def test_libggml_is_judged_at_each_width_and_a_kernel_that_assumes_one_fails_only_on_the_other(project):
    build(project, FOR_256_BITS, "-shared", "-fPIC", "-o", "silu.so")
    preloaded = {"QEMU_SET_ENV": f"LD_PRELOAD={project.root / 'silu.so'}"}
    widths = ("--backend", "ggml-cpu:0", "--backend", "ggml-cpu:1")
    selection = "/silu[F32] or /sub[F32] or (repack and /matmul/ and [Q4_0])"

    ran = project.run(
        "--ggml", toolchains.ggml_for_arm(), *widths, "-k", selection, "--env", "QEMU_SET_ENV", env=preloaded
    )

    assert by_card(ran, "/silu[") == {NARROW: "fail", WIDE: "pass"}, ran
    assert by_card(ran, "/sub[") == by_card(ran, "repack") == {NARROW: "pass", WIDE: "pass"}, ran


def test_a_crash_under_qemu_is_the_kernels(project):
    build(project, "void crash(void) { *(volatile int *)0 = 1; }", "-shared", "-o", "crash.so")
    library = Emulator(ArmCpu(128)).open(project.root / "crash.so")

    for _ in range(2):  # cleaning up after it makes further calls
        with pytest.raises(KernelFault) as raised:
            library.crash()
        assert (raised.value.kind, raised.value.fatal) == ("crash", True)


@pytest.mark.ggml
def test_a_graph_that_aborts_is_tried_in_a_copy_of_the_emulated_process():
    library = load(str(toolchains.ggml_for_arm()))
    api, graph = library.api, SimpleNamespace(library=library)
    context = api.init(InitParams(1 << 20, None, True))
    a, b = (GgmlTensor.from_address(api.new_tensor_4d(context, 0, cols, 1, 1, 1)) for cols in (2, 3))

    answers = [survives(graph, partial(api.apply, "add", context, a, other), key=None) for other in (b, a)]

    assert answers == [False, True]
    assert api.apply("add", context, b, b).shape == (1, 1, 1, 3)


ONE_TEST = r"""
#include <stdio.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count > 1) usleep(500000);
    puts("running 1 test\ntest t ... ok\n");
    puts("test result: ok. 1 passed; 0 failed; 0 ignored; 0 measured; 0 filtered out");
}
"""


@pytest.mark.parametrize("command", ["qemu-aarch64 ./check", "sh slowly.sh"])
def test_a_command_under_qemu_is_filed_as_emulated_and_is_not_timed(project, command):
    build(project, ONE_TEST, "-static", "-o", "check")
    project.write("slowly.sh", "qemu-aarch64 ./check slowly")
    test = f'[[test]]\nname = "arm"\nformat = "cargo"\ncommand = "{command}"\n'
    project.write("gate.toml", test + bench("time", command, "regex", pattern="running (.)", unit="ms"))
    project.commit()

    compared = project.compare(base="HEAD")

    assert by_card(compared, "/arm/") == {"Emulated aarch64 CPU": "pass"}
    assert compared.code == 3, compared
    assert "it ran under qemu-aarch64" in " ".join(compared.out.split())
