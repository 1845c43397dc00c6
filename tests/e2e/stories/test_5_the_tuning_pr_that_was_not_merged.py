"""New tile sizes for gfx1151 lift pp128 from 181 to 314 tokens a second on one model, and cost elsewhere.

The other rates are made up, and a script stands in for the card. NVRTC's and RADV's counts are real.
"""

import re

import pytest

from tests.e2e.stories.helpers import findings, jsonl, line_with
from tests.support import toolchains
from tests.support.history import steady

pytestmark = pytest.mark.slow

SETTINGS = """
build = "cat compiler-remarks"

[[bench]]
name = "mmq"
command = "grep {model} figures"
format = "jsonl"
backend = "rocm"
grid.model = ["dense 8B", "MoE 30B"]

[cards]
wanted = ["Radeon 8060S", "Radeon 890M", "RX 7900 XTX"]
"""
REMARKS = "remark: Function Name: mul_mat_q\nremark: VGPRs: {}\nremark: ScratchSize [bytes/lane]: {}\n"
TUNED = {
    ("MoE 30B", "Q4_K", 0, 128): 314,
    ("MoE 30B", "Q4_K", 8192, 128): 220,
    ("dense 8B", "Q4_K", 0, 16): 170,
    ("dense 8B", "Q8_0", 0, 16): 150,
}


def the_change(project):
    project.write("gate.toml", SETTINGS)
    project.install_cards("Radeon 8060S")
    commits = {}
    for side, rates, resources in (("base", {}, (128, 0)), ("head", TUNED, (256, 64))):
        rows = [
            {"name": "pp", "value": rates.get((model, type, depth, batch), 181), "unit": "tok/s"}
            | {"device": "Radeon 8060S", "of": model, "axes": {"type": type, "depth": depth, "batch": batch}}
            for model in ("dense 8B", "MoE 30B")
            for type in ("Q4_K", "Q8_0")
            for depth in (0, 8192)
            for batch in (1, 16, 128)
        ]
        project.write("figures", jsonl(*rows))
        project.write("compiler-remarks", REMARKS.format(*resources))
        commits[side] = project.commit()
    return commits


def test_the_sweep_is_mixed_with_its_worst_benchmark_its_spills_and_the_untested_cards(project, snapshot):
    commits = the_change(project)

    ran = project.compare()
    comment = project.gate("publish", "--dry-run", "../run.json")

    assert (ran.code, comment.code) == (1, 1), (ran, comment)
    assert steady(findings(ran)) == snapshot(name="compared")
    assert line_with(ran.out, "Radeon 890M") == snapshot(name="wanted")
    assert steady(comment.out.rpartition("<details>")[0], **commits) == snapshot(name="comment")


def test_builds_with_different_flags_are_not_compared(project, tmp_path, snapshot):
    """A library that turns up between the two builds switches an option on. No line of the change does."""
    project.write(
        "gate.toml",
        f"""
        build = '''mkdir {tmp_path}/found && flag=OFF
                   echo GGML_HIP_ROCWMMA_FATTN:BOOL=${{flag:-ON}} > CMakeCache.txt'''

        [[bench]]
        name = "mmq"
        command = "cat figures"
        format = "jsonl"
        """,
    )
    for rate in (181, 314):
        project.write("figures", jsonl({"name": "pp128", "value": rate, "unit": "tok/s"}))
        project.commit()

    ran = project.compare()

    assert ran.code == 3, ran
    assert steady(findings(ran)) == snapshot(name="mismatch")


TILE = """
extern "C" __global__ void tiled(const float* x, float* out, int n) {{
    float kept[{size}];
    for (int i = 0; i < {size}; i++) kept[i] = expf(x[i * n]);
    __syncthreads();
    for (int i = 0; i < {size}; i++) out[i * n] = kept[i] * x[{size} - i];
}}
"""


def test_a_larger_tile_shows_its_spills_on_a_sibling_chip_that_nobody_has(project):
    project.write("gate.toml", '[compile]\narchitectures = "sm_86"')
    project.write(
        "gate_suite.py",
        """
        import gate

        @gate.kernel(op="silu", backend="cuda", source="tiled.cu", options="--maxrregcount=32")
        def tiled(case, x, out):
            return gate.Launch(grid=1, block=1, args=[x, out, case.cols])
        """,
    )
    for size in (2, 96):
        project.write("tiled.cu", TILE.format(size=size))
        project.commit()

    ran = project.compare()

    assert (ran.code, ran.outcomes) == (3, {}), ran
    assert re.search(r"^cuda/silu/tiled\[F32\] +sm_86 +\d+ to 32 +0 to [1-9]\d*$", ran.out, re.M), ran


SHADER = """#version 450
#extension GL_EXT_control_flow_attributes : require
layout(local_size_x = 1024) in;
layout(binding = 0) readonly buffer X {{ float x[]; }};
layout(binding = 1) buffer Out {{ float result[]; }};
shared float staged[{shared}];
void main() {{
    uint at = gl_LocalInvocationID.x;
    float tile[{size}];
    [[unroll]] for (uint i = 0; i < {size}; i++) tile[i] = result[at * {size} + i];
    staged[at] = x[at];
    barrier();
    for (uint k = 0; k < x.length(); k++) {{
        [[unroll]] for (uint i = 0; i < {size}; i++) tile[i] = tile[i] * staged[k] + x[k];
    }}
    [[unroll]] for (uint i = 0; i < {size}; i++) result[at * {size} + i] = tile[i];
}}
"""


def change_the_shader(project, **head):
    toolchains.radv()
    project.env |= toolchains.with_glslc()
    project.write("gate.toml", '[compile]\narchitectures = ["gfx906", "gfx1100"]')
    project.write(
        "gate_suite.py",
        """
        import gate

        @gate.kernel(op="silu", backend="vulkan", source="tiled.comp")
        def tiled(case, x, out):
            return gate.Launch(grid=1, args=[x, out])
        """,
    )
    for changed in ({}, head):
        project.write("tiled.comp", SHADER.format(**{"size": 16, "shared": 1024} | changed))
        project.commit()
    return project.compare()


def test_a_larger_tile_spills_on_one_amd_architecture_and_not_on_another(project, snapshot):
    ran = change_the_shader(project, size=96)
    comment = project.gate("publish", "--dry-run", "../run.json")

    spills = {entry["architecture"]: entry["spill_bytes"] for entry in ran.run["comparison"]["resources"]}
    assert (spills["gfx906"][0], spills["gfx906"][1] > 0, spills["gfx1100"]) == (0, True, [0, 0]), ran
    assert comment.out.partition("#### Speed")[2].partition("<details>")[0] == snapshot
    assert (ran.code, comment.code) == (3, 3)  # it compiles, and no card has tested it


def test_a_tile_that_no_longer_fits_shared_memory_fails(project, snapshot):
    ran = change_the_shader(project, shared=17_000)

    assert ran.code == 1, ran
    assert [(c["test"], c["kind"], c["reason"]) for c in ran.run["comparison"]["changes"]] == snapshot
