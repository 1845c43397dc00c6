"""Each bound accepts a correct kernel and rejects a broken one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gate.engine.ops.matmul import activations
from gate.reference.block_formats import GGUF_TYPES, gguf_format, pack_floats, random_weights
from gate.reference.floats import row_quantum, truncated
from gate.reference.ops import attention, elementwise, matmul, norm_softmax, rope
from gate.reference.precision import Precision
from tests.support.numpy_kernels import cut_to_f16, to_f16

F32, F16, INT8 = Precision(), Precision(("f16",)), Precision(("int8",))
seeds = st.integers(0, 2**32 - 1)


def vector(type, cols, distribution, seed):
    fmt, rng = gguf_format(type), np.random.default_rng(seed)
    packed = random_weights(fmt, 16, cols, distribution, rng)
    return fmt, packed, fmt.decode(packed).astype(np.float32), activations(distribution, 4, cols, rng)


def floats(*values):
    return np.array([values], np.float32)


@given(st.sampled_from(GGUF_TYPES), st.sampled_from(["ordinary", "outliers", "exact"]), seeds)
def test_matmul_accepts_any_order_of_summation(type, distribution, seed):
    fmt, packed, w, x = vector(type, 768, distribution, seed)
    terms = x[:, None] * w

    allowed = matmul.matmul(fmt, packed, x, F32)

    for ordered in (terms, terms[..., ::-1], np.sort(terms)):
        assert allowed.contains(np.cumsum(ordered, axis=-1, dtype=np.float32)[..., -1]).all()
    assert not allowed.contains(terms.sum(axis=-1) * 1.01).all()


@given(st.sampled_from(["Q4_0", "Q4_1", "Q4_K", "Q6_K"]), seeds)
def test_matmul_accepts_a_factored_offset_where_the_weight_is_zero(type, seed):
    fmt, packed, w, x = vector(type, 256, "ordinary", seed)
    offset = fmt.offsets(packed).astype(np.float32)

    assert matmul.matmul(fmt, packed, x, F32).contains(x @ (w - offset).T + x @ offset.T).all()


@pytest.mark.slow
@given(st.sampled_from([F32, F16]), st.integers(0, 4095), seeds)
def test_an_exact_case_shows_one_dropped_element_in_a_long_row(precision, column, seed):
    fmt, packed, w, x = vector("Q4_0", 4096, "exact", seed)
    allowed = matmul.matmul(fmt, packed, x, precision)
    assert allowed.contains(x @ w.T).all()

    x[:, column] = 0

    assert not allowed.contains(x @ w.T).all()


@pytest.mark.parametrize(
    ("result", "accepted"), [(1 + 3 * 2**-12, True), (1 + 2**-10, True), (1.0, False), (1 + 2**-9, False)]
)
def test_a_float16_operand_lies_between_exact_and_nearest(result, accepted):
    one = pack_floats(floats(1), "F16")

    assert (
        matmul.matmul(gguf_format("F16"), one, floats(1 + 3 * 2**-12), F16).contains(floats(result)).all()
        == accepted
    )


@given(st.sampled_from(["Q4_0", "Q5_K", "Q8_0", "F32"]), seeds)
def test_float16_operands_pass_only_where_they_are_declared(type, seed):
    fmt, packed, w, x = vector(type, 256, "ordinary", seed)
    x[:, 4:] = 0
    result = to_f16(x) @ to_f16(w).T

    assert matmul.matmul(fmt, packed, x, F16).contains(result).all()
    assert not matmul.matmul(fmt, packed, x, F32).contains(result).all()


@given(st.sampled_from([32, 256]), st.sampled_from(["ordinary", "outliers"]), seeds)
def test_int8_accepts_blocks_of_any_size_with_float16_scales_and_sums(block, distribution, seed):
    fmt, packed, w, x = vector("Q4_1", 512, distribution, seed)
    offset = fmt.offsets(packed).astype(np.float32)
    blocks = x.reshape(4, -1, block)
    step = np.abs(blocks).max(axis=2, keepdims=True) / 127
    held = (np.rint(blocks / step) * to_f16(step)).reshape(4, -1)
    sums = to_f16(x.reshape(4, -1, 32).sum(axis=2))

    assert (
        matmul.matmul(fmt, packed, x, INT8).contains(held @ (w - offset).T + sums @ offset[:, ::32].T).all()
    )


def test_a_tensor_core_may_cut_a_product_of_subnormals_where_it_would_cut_one_of_normals():
    w, x = floats(1, 2**-16 + 2**-24), floats(2**-24, 2**-24)

    allowed = matmul.matmul(gguf_format("F16"), pack_floats(w, "F16"), x, F16)

    assert allowed.contains(floats(2**-24)).all()  # the second product lies below 2^-14 * 2^-25
    assert not allowed.contains(floats(0)).any()


def test_a_block_sum_past_float16_is_a_fault_for_int8_and_out_of_range_for_q8_1():
    fmt, packed, _, _ = vector("Q4_1", 32, "ordinary", 0)
    x = np.full((1, 32), 2048, np.float32)

    assert not matmul.matmul(fmt, packed, x, INT8).contains(np.float32(np.inf)).any()
    assert matmul.matmul(fmt, packed, x, Precision(("q8_1",))).unbounded.all()


def test_a_long_float16_sum_of_ordinary_values_judges_nothing():
    fmt, packed, _, x = vector("Q4_0", 4096, "ordinary", 0)

    assert matmul.matmul(fmt, packed, x, Precision(accumulate="f16")).tightness == 0


@pytest.mark.parametrize(
    ("value", "type", "answer"),
    [
        (1 + 3 * 2**-12, "F16", 1.0009765625),
        (1 + 2**-11, "F16", 1.0),
        (1 + 3 * 2**-11, "F16", 1.001953125),
        (65519.9, "F16", 65504.0),
        (65520.0, "F16", np.inf),
        (1.5 * 2**-24, "F16", 2**-23),
        (1 + 3 * 2**-9, "BF16", 1.0078125),
    ],
)
def test_convert_rounds_to_nearest_even_with_no_tolerance(value, type, answer):
    allowed = elementwise.convert(floats(value), type)

    assert allowed.low == allowed.high == answer


def test_gelu_allows_for_cancellation_and_rejects_the_erf_form():
    x = floats(-5, 2.5)
    tanh_form = 0.5 * x * (1 + np.tanh(np.float32(0.7978845608) * (x + np.float32(0.044715) * x**3)))

    allowed = elementwise.gelu(x, F32)

    assert allowed.contains(tanh_form).all()
    assert not allowed.contains(floats(0, 2.4844758)).all()


def test_softmax_gives_zeros_for_a_masked_row_and_rejects_a_finite_sentinel():
    x = np.array([[-np.inf, -np.inf], [-6e4, -np.inf]], np.float32)

    allowed = norm_softmax.softmax(x, F32)

    assert allowed.contains(np.array([[0, 0], [1, 0]])).all()
    assert not allowed.contains(np.array([[np.nan, 0.5], [0, 1]])).any()


def test_rms_norm_adds_eps_inside_the_root():
    x = floats(1e-3, -1e-3)

    allowed = norm_softmax.rms_norm(x, np.ones(2, np.float32), 1e-5, F32)

    assert allowed.contains(x / np.sqrt(np.float32(1.1e-5))).all()
    assert not allowed.contains(x / np.float32(1e-3 + 1e-5)).any()


@given(seeds)
def test_quantize_accepts_rounding_and_rejects_truncated_codes(seed):
    x = activations("ordinary", 8, 32, np.random.default_rng(seed))
    step = np.abs(x).max(axis=1, keepdims=True) / 127

    assert matmul.quantize(x).contains(np.rint(x / step) * to_f16(step)).all()
    assert not matmul.quantize(x).contains(np.trunc(x / step) * to_f16(step)).all()


def float32_attention(q, k, v, mask, *, scale, hold=np.asarray):
    logits = hold(q) @ k[:, None].swapaxes(-1, -2) * np.float32(scale) + mask
    peak = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(np.isneginf(peak), 0, peak))
    return hold(weights) @ v[:, None] / np.maximum(weights.sum(axis=-1, keepdims=True), 1)


def attention_inputs(type, seed):
    """Two key-value heads of 64 columns. Query i sees 4 * i keys, so no query sees the last ones."""
    fmt, rng = gguf_format(type), np.random.default_rng(seed)
    q = rng.standard_normal((2, 2, 3, 64), np.float32)
    k, v = (random_weights(fmt, 2 * 10, 64, "ordinary", rng).reshape(2, 10, -1) for _ in range(2))
    mask = np.where(np.arange(10) < 4 * np.arange(3)[:, None], 0, -np.inf).astype(np.float32)
    return fmt, q, k, v, mask


@given(st.sampled_from(["F16", "Q8_0"]), seeds)
def test_attention_rejects_a_wrong_scale_a_dropped_key_and_swapped_heads(type, seed):
    fmt, q, packed_k, packed_v, mask = attention_inputs(type, seed)
    k, v = (fmt.decode(packed).astype(np.float32) for packed in (packed_k, packed_v))

    allowed = attention.attention(fmt, q, packed_k, packed_v, mask, F32)

    assert allowed.contains(float32_attention(q, k, v, mask, scale=1 / 8)).all()
    assert not allowed.contains(float32_attention(q, k, v, mask, scale=1.01 / 8)).all()
    assert not allowed.contains(float32_attention(q, k[:, :7], v[:, :7], mask[:, :7], scale=1 / 8)).all()
    assert not allowed.contains(float32_attention(q, k, v[::-1], mask, scale=1 / 8)).all()


@pytest.mark.slow
@given(seeds)
def test_attention_accepts_float16_operands_only_where_they_are_declared(seed):
    fmt, q, packed_k, packed_v, mask = attention_inputs("F16", seed)
    k, v = (fmt.decode(packed).astype(np.float32) for packed in (packed_k, packed_v))
    result = to_f16(float32_attention(q, k, v, mask, scale=1 / 8, hold=to_f16))

    assert attention.attention(fmt, q, packed_k, packed_v, mask, F16).contains(result).all()
    assert not attention.attention(fmt, q, packed_k, packed_v, mask, F32).contains(result).all()


def test_attention_ignores_unused_slots_and_wants_zeros_for_a_masked_query():
    fmt, q, k, v, mask = attention_inputs("F16", 0)
    clean = attention.attention(fmt, q, k, v, mask, F32)
    k[:, 8:] = v[:, 8:] = 0xFF  # NaN

    allowed = attention.attention(fmt, q, k, v, mask, F32)

    assert np.array_equal(allowed.answer, clean.answer)
    assert not allowed.answer[:, :, 0].any()
    assert not allowed.contains(np.full(q.shape, np.nan)).any()


def float32_rope(x, positions, *, rotated, pairs):
    angles = positions.astype(np.float32)[:, None, None] * np.float32(10_000) ** (
        -np.arange(0, rotated, 2, dtype=np.float32) / rotated
    )
    first, second = np.s_[..., : rotated // 2], np.s_[..., rotated // 2 : rotated]
    if pairs == "adjacent":
        first, second = np.s_[..., 0:rotated:2], np.s_[..., 1:rotated:2]
    out = x.copy()
    out[first] = x[first] * np.cos(angles) - x[second] * np.sin(angles)
    out[second] = x[first] * np.sin(angles) + x[second] * np.cos(angles)
    return out


@given(st.permutations(["adjacent", "halves"]), st.permutations([32, 64]), seeds)
def test_rope_rejects_the_other_pairing_the_other_width_and_a_rounded_position(pairings, widths, seed):
    (pairs, other_pairs), (rotated, other_width) = pairings, widths
    x = np.random.default_rng(seed).standard_normal((3, 2, 64), np.float32)
    positions = np.array([1, 2049, 60_001], np.int32)

    allowed = rope.rope(x, positions, F32, base=10_000.0, rotated=rotated, pairs=pairs)

    assert allowed.contains(float32_rope(x, positions, rotated=rotated, pairs=pairs)).all()
    assert not allowed.contains(float32_rope(x, positions, rotated=rotated, pairs=other_pairs)).all()
    assert not allowed.contains(float32_rope(x, positions, rotated=other_width, pairs=pairs)).all()
    assert not allowed.contains(float32_rope(x, to_f16(positions), rotated=rotated, pairs=pairs)).all()


@given(st.sampled_from(["Q4_0", "Q4_K", "F16"]), seeds)
def test_moe_rejects_swapped_slots_and_an_id_of_minus_one_used_as_an_index(type, seed):
    fmt, packed, w, x = vector(type, 256, "ordinary", seed)
    ids = np.array([[0, 3], [2, 2], [1, -1], [3, 0]], np.int32)  # expert 2 twice, and one skipped slot
    indexed = np.einsum("tsrc,tc->tsr", w.reshape(4, 4, 256)[ids], x)
    correct = np.where(ids[..., None] < 0, 0, indexed)

    allowed = matmul.moe(fmt, packed.reshape(4, 4, -1), x, ids, F32)

    assert allowed.contains(correct).all()
    assert not allowed.contains(indexed).all()
    assert not allowed.contains(correct[:, ::-1]).all()
    assert not allowed.contains(correct * 1.01).all()


@given(st.floats(width=32, allow_nan=False))
def test_truncation_agrees_with_stepping_back_from_nearest(value):
    assert truncated(floats(value), "f16") == cut_to_f16(floats(value))


def test_a_rows_quantum_is_its_lowest_set_bit():
    assert list(row_quantum(np.array([[6, -20, 0], [0.75, 8, 1], [0, 0, 0]]))) == [2, 0.25, np.inf]
