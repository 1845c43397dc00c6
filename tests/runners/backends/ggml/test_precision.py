import ml_dtypes
import numpy as np
import pytest

from gate.engine.api.declaration import Route
from gate.engine.api.kernel import collecting
from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.ops.registry import Catalog
from gate.reference.block_formats import GGUF_TYPES, gguf_format
from gate.reference.floats import rounded
from gate.runners.backends.ggml import listings, suite
from gate.runners.backends.ggml.kernels import KERNELS

BACKENDS = ["ggml-cpu", "ggml-vulkan", "ggml-cuda", "ggml-rocm", "ggml-metal", "ggml-novel"]


def declared(backend):
    with collecting() as collected:
        for op in KERNELS:
            suite.declare_op(Route("ggml"), backend, op, list(map(gguf_format, GGUF_TYPES)))
    return {test.removeprefix(f"{backend}/"): entry.kernel for test, entry in collected.kernels.items()}


def product(backend, type, profile, batch):
    case = Case("matmul", type, {"rows": 8, "cols": 256, "batch": batch}, profile=profile)
    vector = VectorFactory(Catalog(), "matmul", type).of(case)
    return vector, vector.accepts(declared(backend)[f"matmul/mul_mat[{type}]"].precision(case))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_declares_the_same_tests(backend):
    assert len([test for test in declared(backend) if "padded" not in test]) == 3 * len(GGUF_TYPES) + 12


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("type", ["F16", "Q4_0", "Q6_K"])
@pytest.mark.parametrize("batch", [1, 33])
def test_no_precision_accepts_results_that_are_a_tenth_too_large(backend, type, batch):
    _, allowed = product(backend, type, "sparse", batch)

    assert allowed.contains(allowed.answer).all()
    assert not allowed.contains(1.1 * allowed.answer).all()


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize(("backend", "accepted"), [("ggml-cpu", False), ("ggml-vulkan", True)])
def test_only_a_gpu_may_hold_float32_weights_in_float16(backend, batch, accepted):
    vector, allowed = product(backend, "F32", "one_hot", batch)
    halves = rounded(vector.fmt.decode(vector.inputs["w"]), "f16")

    assert np.all(allowed.contains(vector.inputs["x"] @ halves.T)) == accepted


@pytest.mark.parametrize("profile", ["exact", "outliers"])
@pytest.mark.parametrize(("backend", "accepted"), [("ggml-cpu", False), ("ggml-cuda", True)])
def test_only_a_gpu_may_round_activations_to_fp8(backend, profile, accepted):
    vector, allowed = product(backend, "F8_E4M3", profile, 9)
    x = vector.inputs["x"].astype(np.float64)
    scale = np.abs(x).max() / 448
    held = (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale

    assert np.all(allowed.contains(held @ vector.fmt.decode(vector.inputs["w"]).T)) == accepted


def test_a_type_whose_blocks_a_fork_changed_is_named(snapshot):
    assert listings.mismatch(gguf_format("Q4_0"), listings.GgmlType(2, 32, 18)) is None
    assert listings.mismatch(gguf_format("Q4_0"), listings.GgmlType(2, 64, 34)) == snapshot
