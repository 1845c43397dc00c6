"""`gate run --model` on conda-forge's llama.cpp."""

import pytest

from gate.runners.run.model import shapes_in
from tests.runners.backends.ggml.test_builds import CPU, compile_library
from tests.support import models, toolchains

TEST = "ggml-cpu/model/tiny"
SHORT_SWIGLU = """
    #include <math.h>
    void ggml_vec_swiglu_f32(int n, float *y, const float *x, const float *g) {
        for (int i = 0; i < n; i++) y[i] = x[i] / (1 + expf(-x[i])) * (i < 64 ? g[i] : 1);
    }
"""


@pytest.fixture
def run_model(project):
    model = models.write_llama(project.root / "tiny.gguf")
    options = ("--ggml", toolchains.llama_cpp(), *CPU, "--model", model, "-k", "model")
    return lambda env=None: project.run(*options, env=env)


@pytest.mark.ggml
def test_each_node_of_a_model_is_judged(run_model):
    ran = run_model()

    assert (ran.code, ran.outcomes) == (0, {TEST: "pass"}), ran
    judged = ran.results[TEST]["variants"]
    assert judged["SWIGLU"] == 4 * models.LAYERS  # the prompt and three steps
    assert judged["MUL_MAT"] == 4 * (7 * models.LAYERS + 1)


@pytest.mark.ggml
def test_the_first_wrong_node_is_named_shrunk_and_replayed_without_the_model(project, run_model, tmp_path):
    preload = {"LD_PRELOAD": str(compile_library(tmp_path / "fault.so", SHORT_SWIGLU, "-lm"))}

    ran = run_model(preload)

    assert (ran.code, ran.outcomes) == (1, {TEST: "fail"}), ran
    assert "ffn_swiglu-0" in ran.results[TEST]["reason"]
    failure = ran.results[TEST]["failure"]
    assert failure["case"]["shape"] == {"n3": 1, "n2": 1, "n1": 1, "n0": 65}
    (project.root / "tiny.gguf").unlink()
    assert project.gate("replay", failure["file"], env=preload).code == 1
    assert project.gate("replay", failure["file"]).code == 0


@pytest.mark.ggml
@pytest.mark.parametrize("size", [0, 100, 5000], ids=["empty", "cut in its header", "cut in its weights"])
def test_a_damaged_model_is_bad_usage(project, run_model, size):
    model = project.root / "tiny.gguf"
    model.write_bytes(model.read_bytes()[:size])

    ran = run_model()

    assert ran.code == 2, ran
    assert "tiny.gguf" in ran.err and "Traceback" not in ran.err


def test_a_models_weights_give_shapes(tmp_path):
    shapes = shapes_in(models.write_llama(tmp_path / "tiny.gguf"))

    sizes = {(shape["rows"], shape["cols"]) for shape in shapes["matmul"]["Q4_0"]}
    assert sizes == {(128, 64), (64, 64), (32, 64), (96, 64), (64, 96)}
