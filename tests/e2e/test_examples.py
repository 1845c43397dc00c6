"""The examples that other test folders do not run."""

import importlib.util

import pytest

from tests.support import toolchains

pytestmark = pytest.mark.slow


def test_the_callable_example_fails_until_its_fault_is_fixed(project):
    project.copy_example("callable")
    ran = project.run()
    assert ran.outcomes == {"cpu/matmul/my_matmul[Q4_0]": "fail"}
    shown = (
        (toolchains.REPOSITORY / "README.md")
        .read_text()
        .partition(" CPU: wrong value")[2]
        .partition("```")[0]
    )
    assert len(shown.splitlines()) > 5
    assert shown in ran.out

    suite = project.root / "gate_suite.py"
    suite.write_text(suite.read_text().replace("case.cols - 255", "case.cols"))
    assert project.run().code == 0


@pytest.mark.vulkan
def test_the_shader_example_passes_as_glsl_and_as_spirv(project):
    project.copy_example("shader")

    ran = project.run("--backend", "vulkan", env=toolchains.new_mesa() | toolchains.with_glslc())

    assert list(ran.outcomes.values()) == ["pass", "pass"], ran


@pytest.mark.vulkan
def test_the_glsl_example_passes_and_its_own_op_catches_a_small_error(project):
    project.copy_example("glsl")
    env, shader = toolchains.new_mesa() | toolchains.with_glslc(), project.root / "shaders/swiglu.comp"

    ran = project.run("--backend", "vulkan", env=env)
    assert list(ran.outcomes.values()) == ["pass"] * 3, ran

    shader.write_text(shader.read_text().replace("1.0 +", "1.0001 +"))
    assert list(project.run("-k", "swiglu", env=env).outcomes.values()) == ["fail"]


def test_the_cuda_example_compiles_without_a_card(project):
    project.copy_example("cuda")

    ran = project.gate("compile")

    assert ran.code == 0, ran
    assert ran.out.count("compiles, ") == 4


@pytest.mark.gpu
@pytest.mark.parametrize(("example", "tests"), [("cuda", 1), ("gpu-python", 3)])
def test_the_cuda_examples_pass_on_a_card(project, example, tests):
    toolchains.cuda_gpu()
    if example == "gpu-python" and not all(map(importlib.util.find_spec, ["torch", "triton"])):
        pytest.skip("needs PyTorch and Triton")
    project.copy_example(example)
    del project.env["CUDA_VISIBLE_DEVICES"]

    ran = project.run("--backend", "cuda:0")

    assert list(ran.outcomes.values()) == ["pass"] * tests, ran
