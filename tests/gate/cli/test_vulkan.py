"""Real shaders on two real versions of Mesa's software driver."""

import pytest

from tests.support import toolchains
from tests.support.suites import closing_notes, shader_project

pytestmark = pytest.mark.slow

TEST = "vulkan/convert/to_f16[F16]"


def test_story_1_a_named_backend_with_no_device_has_no_answer(project, snapshot):
    ran = project.run("--backend", "vulkan")

    assert (ran.code, ran.run["results"]) == (3, [])
    assert [entry["backend"] for entry in ran.run["untested"] if entry["required"]] == ["vulkan"]
    assert closing_notes(ran) == snapshot


@pytest.mark.vulkan
def test_a_software_device_is_labelled_and_is_no_gpu(project, snapshot):
    ran = project.run("-k", "silu", "--backend", "vulkan", env=toolchains.new_mesa())
    listed = project.gate("devices", env=toolchains.new_mesa())

    assert ran.code == 0
    assert closing_notes(ran) == snapshot
    assert ran.run["devices"][0]["stack"]["kind"] == "software"
    assert "llvmpipe (software device)" in listed.out
    assert "Mesa llvmpipe 26.2.3" in listed.out
    assert "cuda is unusable" in listed.out


@pytest.mark.vulkan
def test_a_mistyped_constant_id_does_not_test_the_shaders_default(project, snapshot):
    project.copy_example("glsl")
    suite = project.root / "gate_suite.py"
    suite.write_text(suite.read_text().replace("constants={0: 64}", "constants={7: 64}"))

    ran = project.run("-k", "matmul", env=toolchains.new_mesa() | toolchains.with_glslc())

    assert ran.code == 1
    assert {result["reason"] for result in ran.results.values()} == snapshot


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        pytest.param({"keywords": 'needs="shaderFlaot16"'}, "error", id="unknown need"),
        pytest.param({"keywords": 'options="-Dcount=+"'}, "fail", id="compile error"),
        pytest.param({"grid": "case.cols"}, "fail", id="large grid"),
        pytest.param({"grid": "case.cols / 1"}, "fail", id="float grid"),
        pytest.param({"args": "[x, out, float(case.cols)]"}, "fail", id="float for an integer"),
        pytest.param({"args": "[x, case.cols]"}, "fail", id="missing buffer"),
        pytest.param({"args": "[x, gate.Scratch(2), case.cols + 1]"}, "fail", id="write past scratch"),
    ],
)
def test_a_wrong_shader_or_launch_is_explained(project, change, outcome, snapshot):
    shader_project(project, **change)

    result = project.run("--backend", "vulkan", env=toolchains.new_mesa()).results[TEST]

    assert result["outcome"] == outcome
    assert result["reason"] == snapshot


@pytest.mark.vulkan
def test_the_validation_layer_catches_what_the_output_does_not_show(project):
    shader_project(project)
    shader = project.root / "to_f16.comp"
    unoffered = "spirv_execution_mode(capabilities = [4465], 4460, 64);  // DenormFlushToZero\nvoid main() {"
    shader.write_text(shader.read_text().replace("void main() {", unoffered))

    plain = project.run("--backend", "vulkan", env=toolchains.old_mesa())
    checked = project.run("--backend", "vulkan", "--sanitizer", "validation", env=toolchains.old_mesa())

    assert (plain.code, checked.code) == (0, 1), (plain, checked)
    assert checked.results[TEST]["failure"]["kind"] == "sanitizer"
    assert (
        project.gate("replay", checked.results[TEST]["failure"]["file"], env=toolchains.old_mesa()).code == 1
    )


@pytest.mark.vulkan
@pytest.mark.parametrize(("rows", "outcome"), [(63, "pass"), (64, "fail")])
def test_shared_memory_must_fit_the_device_at_the_launchs_constants(project, rows, outcome):
    """Lavapipe has 32 KiB."""
    shader_project(project)
    suite, shader = project.root / "gate_suite.py", project.root / "to_f16.comp"
    tile = """
        layout(constant_id = 0) const uint ROWS = 1;
        shared vec2 tile[ROWS > 8 ? ROWS + 1 : 1][gl_WorkGroupSize.x / 4];
        shared float unused[9000];
        void main() {
            if (count == 0) tile[count][count].x = 1;"""
    shader.write_text(shader.read_text().replace("void main() {", tile))
    suite.write_text(suite.read_text().replace("gate.Launch(", f"gate.Launch(constants={{0: {rows}}}, "))

    assert project.run("--backend", "vulkan", env=toolchains.new_mesa()).outcomes[TEST] == outcome


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("mesa", "outcome"), [(toolchains.old_mesa, "unsupported"), (toolchains.new_mesa, "pass")]
)
def test_a_newer_capability_is_enabled_where_the_driver_has_it(project, mesa, outcome):
    shader_project(project)
    shader = project.root / "to_f16.comp"
    rotated = shader.read_text().replace("float16_t(x[i])", "float16_t(x[subgroupRotate(i, 0)])")
    shader.write_text(rotated.replace("#ifdef", "#extension GL_KHR_shader_subgroup_rotate : require\n#ifdef"))

    env = mesa() | toolchains.new_validation_layer()
    ran = project.run("--backend", "vulkan", "--sanitizer", "validation", env=env)

    assert ran.outcomes[TEST] == outcome, ran


@pytest.mark.vulkan
def test_a_capability_that_gate_cannot_enable_is_unsupported(project):
    shader_project(project)
    shader = project.root / "to_f16.comp"
    shader.write_text(shader.read_text().replace("[4467]", "[4467, 5414]"))

    assert project.run("--backend", "vulkan", env=toolchains.new_mesa()).outcomes[TEST] == "unsupported"


@pytest.mark.vulkan
def test_a_kernel_can_be_held_to_the_bits_of_one_on_another_backend(project):
    shader_project(project, 'matches="cpu/with_numpy"')
    test = f"{TEST}:matches:cpu/with_numpy"
    assert project.run(env=toolchains.new_mesa()).outcomes[test] == "pass"

    suite = project.root / "gate_suite.py"
    suite.write_text(suite.read_text().replace("out[:] = x", "out[:] = x + 0"))  # -0 becomes +0
    ran = project.run(env=toolchains.new_mesa())

    assert list(ran.outcomes.values()) == ["pass", "pass", "fail"]
    assert ran.results[test]["failure"]["kind"] == "mismatch"
    assert "0x8000" in ran.results[test]["reason"]
    assert "cpu/convert/with_numpy" in ran.results[test]["reason"]
    assert project.gate("replay", ran.results[test]["failure"]["file"], env=toolchains.new_mesa()).code == 1


SIZED_SHADER = """#version 450
layout(constant_id = 0) const uint BLOCK_SIZE = 32;
layout(SIZES) in;
layout(binding = 0) writeonly buffer O { float o[]; };
void main() {
    // The last invocation is there only if the workgroup has the size that the shader believes.
    if (gl_LocalInvocationID == uvec3(BLOCK_SIZE, gl_WorkGroupSize.yz) - 1)
        o[0] = BLOCK_SIZE * gl_WorkGroupSize.y * gl_WorkGroupSize.z;
}
"""
SIZED_SUITE = """
import gate

@gate.op(dims={{"n": 1}}, inputs={{"x": ["n"]}}, out=["n"])
def invocations(case, x):
    return x * 0 + 32

for name, (sizes, options, launch) in {launches}.items():
    @gate.kernel(op="invocations", backend="vulkan", name=name, source="sized.comp", options=options)
    def sized(case, x, out, sizes=sizes, launch=launch):
        return gate.Launch(grid=1, args=[out], defines={{"SIZES": sizes}}, **launch)
"""


@pytest.mark.vulkan
def test_block_sets_the_workgroup_size_through_specialisation_constants(project, snapshot):
    by_id, fixed = "local_size_x_id=0,local_size_y_id=1,local_size_z_id=2", "local_size_x=32"
    vulkan_1_3 = ["--target-env=vulkan1.3", "-O"]
    right = {
        "built_in": (by_id, ["-O"], {"block": (4, 2, 4)}),
        "local_size_id": (by_id, vulkan_1_3, {"block": (4, 2, 4)}),
        "constants": (by_id, [], {"constants": {0: 16, 1: 2}}),
        "fixed": (fixed, [], {"block": 32}),
    }
    wrong = {
        "unset": (by_id, vulkan_1_3, {}),
        "contradicted": (by_id, [], {"block": 32, "constants": {0: 16}}),
        "not_as_fixed": (fixed, [], {"block": 64}),
        "empty": (by_id, [], {"block": 0}),
        "too_wide": (by_id, [], {"constants": {0: 4096}}),
        "too_many": (by_id, [], {"block": (64, 64)}),
    }
    project.write("sized.comp", SIZED_SHADER)
    project.write("gate_suite.py", SIZED_SUITE.format(launches=right | wrong))

    ran = project.run("--backend", "vulkan", env=toolchains.new_mesa() | toolchains.with_glslc())

    results = {name: ran.results[f"vulkan/invocations/{name}[F32]"] for name in right | wrong}
    assert [name for name, result in results.items() if result["outcome"] == "pass"] == list(right), ran
    assert {results[name]["failure"]["kind"] for name in wrong} == {"launch_error"}
    assert {name: results[name]["reason"] for name in wrong} == snapshot
