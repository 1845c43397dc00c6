"""Each bound accepts a correct kernel and rejects a broken one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gate.engine.ops.matmul import activations
from gate.reference.block_formats import GGUF_TYPES, gguf_format, pack_floats, random_weights
from gate.reference.floats import row_quantum, truncated
from gate.reference.ops import elementwise, matmul, norm_softmax
from gate.reference.precision import Precision
from tests.support.numpy_kernels import cut_to_f16, to_f16

F32, F16, INT8 = Precision(), Precision(("f16",)), Precision(("int8",))
seeds = st.integers(0, 2**32 - 1)


def vector(type, cols, profile, seed):
    fmt, rng = gguf_format(type), np.random.default_rng(seed)
    packed = random_weights(fmt, 16, cols, profile, rng)
    return fmt, packed, fmt.decode(packed).astype(np.float32), activations(profile, 4, cols, rng)


def floats(*values):
    return np.array([values], np.float32)


@given(st.sampled_from(GGUF_TYPES), st.sampled_from(["ordinary", "outliers", "exact"]), seeds)
def test_matmul_accepts_any_order_of_summation(type, profile, seed):
    fmt, packed, w, x = vector(type, 768, profile, seed)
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
def test_int8_accepts_blocks_of_any_size_with_float16_scales_and_sums(block, profile, seed):
    fmt, packed, w, x = vector("Q4_1", 512, profile, seed)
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

    assert matmul.matmul(fmt, packed, x, Precision(accumulate="f16")).sharpness == 0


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


@given(st.floats(width=32, allow_nan=False))
def test_truncation_agrees_with_stepping_back_from_nearest(value):
    assert truncated(floats(value), "f16") == cut_to_f16(floats(value))


def test_a_rows_quantum_is_its_lowest_set_bit():
    assert list(row_quantum(np.array([[6, -20, 0], [0.75, 8, 1], [0, 0, 0]]))) == [2, 0.25, np.inf]
