"""Built-in ops with half-precision arrays, and the cases that public bug reports called for."""

import ml_dtypes
import numpy as np
import pytest

import gate
from tests.support.inprocess import trial

f32 = np.float32
SMALL = {"rows": gate.Limit(max=20), "cols": gate.Limit(max=600)}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def gemm(case, w, x, out):
    out[:] = x.astype(f32) @ w.view(ml_dtypes.bfloat16).astype(f32).T


def test_a_bf16_product_passes_and_one_that_truncates_its_result_does_not():
    def truncating(case, w, x, out):
        exact = x.astype(f32) @ w.view(ml_dtypes.bfloat16).astype(f32).T
        out.view(np.uint16)[:] = exact.view(np.uint32) >> 16

    declaration = {"dtypes": "bf16", "limits": SMALL | {"batch": gate.Limit(max=9)}}

    result = trial(gemm, "matmul", "bfloat16", compute="f32", **declaration)

    assert (result.test, result.outcome) == ("cpu/matmul/kernel[BF16,BF16]", "pass")
    assert trial(truncating, "matmul", "BF16", compute="f32", **declaration).outcome == "fail"


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_llamas_norm_rounds_twice_which_only_the_default_precision_allows(dtype):
    def llama(case, x, weight, out):
        wide = x.astype(f32)
        out[:] = weight * (wide / np.sqrt((wide * wide).mean(1, keepdims=True) + f32(case.eps))).astype(
            x.dtype
        )

    assert trial(llama, "rms_norm", dtypes=dtype, limits=SMALL).outcome == "pass"
    assert trial(llama, "rms_norm", dtypes=dtype, limits=SMALL, compute="f32").outcome == "fail"


def test_a_kernel_may_decline_zeros_for_a_masked_row():
    def softmax(case, x, out):
        weights = np.exp(x - x.max(1, keepdims=True))
        out[:] = weights / weights.sum(1, keepdims=True)

    assert trial(softmax, "softmax", limits=SMALL).outcome == "fail"
    assert trial(softmax, "softmax", limits=SMALL, declines="masked_rows").outcome == "pass"


@pytest.mark.parametrize(("headroom", "outcome"), [(1, "fail"), (8, "pass")])
def test_a_float16_sum_of_ordinary_values_may_not_overflow(headroom, outcome):
    def attention(case, q, k, v, mask, out):
        keys, values = (cache.view(np.float16).astype(f32)[:, None] for cache in (k, v))
        logits = q @ keys.swapaxes(2, 3) * case.cols**-0.5 + mask
        weights = np.exp(logits - np.nan_to_num(logits.max(-1, keepdims=True), neginf=0)) / headroom
        total = (weights @ values).astype(np.float16)
        out[:] = total / np.maximum(weights.sum(-1, keepdims=True), 1e-9)

    limits = dict.fromkeys(("kv_heads", "group", "batch"), gate.Limit(max=1))

    assert (
        trial(attention, "attention", "F16", operands="f16", accumulate="f16", limits=limits).outcome
        == outcome
    )


def test_a_prompt_follows_one_token_on_the_same_weights():
    repacked = set()

    def stateful(case, w, x, out):
        out[:] = x @ w.view(f32).T
        if case.batch == 1:
            repacked.add(w.tobytes())
        elif case.batch > 8 and w.tobytes() in repacked:
            out[:] = 0

    failure = trial(stateful, "matmul", "F32", limits=SMALL, on_restart=repacked.clear).failure

    assert (failure.after.batch, failure.case.batch) == (1, 9)
