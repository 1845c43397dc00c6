"""ggml's Vulkan backend on two real drivers, only one of which gets a matmul wrong."""

import pytest

from tests.support import toolchains

MATMUL = "ggml-vulkan/matmul/mul_mat[F32]"


@pytest.mark.vulkan
@pytest.mark.ggml
def test_a_failure_of_one_driver_is_found_shrunk_and_replayed(project):
    build = ("--ggml", toolchains.llama_cpp(), "--backend", "ggml-vulkan")
    project.write("gate.toml", 'env = ["GALLIVM_PERF"]')
    project.env["GALLIVM_PERF"] = "nopt"  # optimising ggml's shaders takes lavapipe minutes

    ran = project.run(*build, "-k", "mul_mat[F32]", env=toolchains.new_mesa())

    assert (ran.code, ran.outcomes) == (1, {MATMUL: "fail"}), ran
    stack = ran.run["devices"][0]["stack"]
    assert (stack["kind"], stack["driver_version"]) == ("software", "26.2.3")
    shape = ran.results[MATMUL]["failure"]["case"]["shape"]
    assert shape["batch"] == 9  # the fewest tokens that reach the tiled kernel
    assert shape["rows"] <= 2

    (saved,) = (project.root / ".gate/cases").glob("*.npz")
    assert project.gate("replay", saved, *build[:2], env=toolchains.new_mesa()).code == 1
    assert project.gate("replay", saved, *build, env=toolchains.old_mesa()).code == 0
