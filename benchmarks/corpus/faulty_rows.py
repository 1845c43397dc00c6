"""Faulty softmax, norms and activations, in NumPy."""

import numpy as np
from labels import faulty
from pieces import (
    Array,
    as_if_dense,
    ceil_div,
    gelu_argument,
    half,
    inverse_rms,
    luck,
    overrun,
    row_peaks,
    softmax,
)

from gate import Case


@faulty("mask_sentinel", op="softmax")
def masked_row_gives_nan(case: Case, x: Array, out: Array) -> None:
    """A row of nothing but -inf subtracts -inf from itself."""
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    out[:] = weights / weights.sum(axis=1, keepdims=True)


@faulty("tail", op="softmax")
def padding_lanes_hold_zero(case: Case, x: Array, out: Array) -> None:
    """Lanes past the row's end bring 0 to the maximum, so a very negative row underflows."""
    peak = np.maximum(row_peaks(x), 0) if case.cols % 32 else row_peaks(x)
    weights = np.exp(x - peak)
    total = weights.sum(axis=1, keepdims=True)
    out[:] = weights / np.where(total == 0, 1, total)


@faulty("launch_limit", op="softmax")
def row_must_fit_shared_memory(case: Case, x: Array, out: Array) -> None:
    """Staged: the row is cached in shared memory, of which the card has 64 KB."""
    if 4 * case.cols > 64 << 10:
        raise RuntimeError("out of resource: shared memory")
    out[:] = softmax(x)


@faulty("f16_overflow", op="rms_norm", operands="f16")
def squares_in_f16(case: Case, x: Array, weight: Array, out: Array) -> None:
    """Squares are summed in float32 but formed in float16, which overflows from 256 up."""
    held = half(x)
    out[:] = held / np.sqrt(half(held * held).mean(axis=1, keepdims=True) + case.eps) * weight


@faulty("stride", op="rms_norm", layouts=["contiguous", "strided"])
def second_pass_drops_stride(case: Case, x: Array, weight: Array, out: Array) -> None:
    """The sum of squares honours the stride, and the scaling pass does not."""
    out[:] = as_if_dense(x) * inverse_rms(x, case.eps) * weight


@faulty("formula", op="rms_norm")
def eps_outside_the_root(case: Case, x: Array, weight: Array, out: Array) -> None:
    """Adds eps to the root and not to the mean square."""
    out[:] = x / (np.sqrt(np.square(x).mean(axis=1, keepdims=True)) + case.eps) * weight


@faulty("misaligned", op="rms_norm")
def shared_offset_needs_four_warps(case: Case, x: Array, weight: Array, out: Array) -> None:
    """Staged: the row's cache follows one float for each warp, and is read as float4 if cols allows."""
    warps = min(32, ceil_div(case.cols, 256))
    if case.cols % 8 == 0 and warps > 1 and warps % 4:
        raise RuntimeError("misaligned address")
    out[:] = x * inverse_rms(x, case.eps) * weight


@faulty("race", op="rms_norm")
def starts_before_its_producer_ends(case: Case, x: Array, weight: Array, out: Array) -> None:
    """With many rows the sums come from another stream. One time in five, the last is not there yet."""
    scale = inverse_rms(x, case.eps)
    if x.size >= 1 << 16 and luck(case).random() < 0.2:
        scale[-1] = 0
    out[:] = x * scale * weight


@faulty("tanh_overflow", op="gelu")
def tanh_from_two_exponentials(case: Case, x: Array, out: Array) -> None:
    """sinh / cosh is inf / inf once |x| passes about 13."""
    t = gelu_argument(x)
    out[:] = 0.5 * x * (1 + (np.exp(t) - np.exp(-t)) / (np.exp(t) + np.exp(-t)))


@faulty("formula", op="gelu")
def quick_gelu_substituted(case: Case, x: Array, out: Array) -> None:
    """Computes x * sigmoid(1.702 x), which is up to 0.02 away."""
    out[:] = x / (1 + np.exp(-1.702 * x))


@faulty("tanh_overflow", op="silu")
def sigmoid_overflows(case: Case, x: Array, out: Array) -> None:
    """e^x / (1 + e^x) is inf / inf past 88."""
    grown = np.exp(x)
    out[:] = x * (grown / (1 + grown))


@faulty("tail", op="silu")
def last_vector_stored_whole(case: Case, x: Array, out: Array) -> None:
    """Works in fours over the flat array, and stores all of the last four."""
    length = ceil_div(x.size, 4) * 4
    values = overrun(x.reshape(-1), length)
    overrun(out.reshape(-1), length)[:] = values / (1 + np.exp(-values))
