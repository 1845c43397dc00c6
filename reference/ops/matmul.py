"""Quantisation, dequantisation, matrix products, and the expert matmul of mixture-of-experts models."""

import numpy as np

from gate.reference.block_formats import Format
from gate.reference.floats import (
    FLOAT16_MAX,
    FLOAT16_MIN,
    FLOAT16_MIN_NORMAL,
    FLOAT32_MAX,
    FLOAT32_MIN_NORMAL,
    FLOAT32_ULP,
    ULP,
    Array,
    Interval,
    gamma,
    row_quantum,
)
from gate.reference.precision import (
    INT8_RUN,
    MAX_CODE,
    Operand,
    Precision,
    Quantised,
    Weights,
    activation_operand,
    quantised_operand,
    weight_operand,
)

DECODE_ROUNDINGS = 4  # sub-scale, code and offset, and one in gguf's own float32 decoding
TERM_ROUNDINGS = 4  # the product, two scales applied afterwards, and joining a factored offset
# A split-K kernel may store its partial sums in the `compute` type, as cuBLAS does for PyTorch. It is assumed
# to add them in float32, so a term is rounded in its partial sum and in the result.
PARTIAL_SUM_ROUNDINGS = 2
MAX_OFFSET_CODE = 64  # in a format with an offset
SPREAD = 7  # an element is outside with a chance of under 2 * exp(-SPREAD ** 2 / 2), which is 5e-11


def dequantize(fmt: Format, packed: Array, precision: Precision) -> Interval:
    weights = weight_operand(fmt, packed, precision)
    radius = weights.radius + _flush_error(weights)
    if fmt.block > 1:
        radius = radius + gamma(DECODE_ROUNDINGS, precision.ulp) * weights.magnitude
    return Interval.around(weights.exact, radius, centre=weights.centre)


def quantize(x: Array) -> Interval:
    """Bound the values that Q8_0 blocks of x decode to: within half a step, and their scale's rounding."""
    error = quantised_operand(x, Precision(("int8",), activation_block=INT8_RUN)).error
    return Interval.around(x.astype(np.float64), error)


def matmul(fmt: Format, packed: Array, x: Array, precision: Precision) -> Interval:
    """Bound `x @ w.T`, summed in any order. x is (batch, cols) and the answer (batch, rows)."""
    return product(weight_operand(fmt, packed, precision), x, precision, blocked=fmt.block > 1)


def product(w: Weights, x: Array, precision: Precision, *, blocked: bool) -> Interval:
    """Bound `x @ w.T`. `blocked` says that the weights are codes with a scale for each block."""
    held = activation_operand(x, precision)
    quantised = quantised_operand(x, precision) if precision.quantises else None
    # inf marks an operand out of range; times zero it gives NaN, which Interval also reads as unbounded.
    with np.errstate(invalid="ignore", over="ignore"):
        x_radius = held.radius if quantised is None else held.radius + quantised.error
        x_magnitude = np.abs(held.centre) + x_radius
        w_magnitude = w.magnitude + w.error
        radius = x_radius @ w_magnitude.T + x_magnitude @ (w.radius + _flush_error(w)).T
        if quantised is not None and w.offset is not None:
            radius += quantised.sum_error @ _run_peaks(w.offset).T
        if quantised is not None and blocked and "rescaled" in precision.operands:
            radius += _rescaling_error(w, x_magnitude, precision)

        total = x_magnitude @ w_magnitude.T  # no partial sum, in any order, is larger
        aligned = total
        if "f16" in precision.operands:
            aligned = _as_aligned(x_magnitude) @ _as_aligned(w_magnitude).T
        roundings = _sum_roundings(w, held, quantised, aligned, precision)
        radius += gamma(roundings, precision.ulp) * aligned + roundings * precision.smallest
        radius += gamma(DECODE_ROUNDINGS + TERM_ROUNDINGS, FLOAT32_ULP) * total
        radius += gamma(PARTIAL_SUM_ROUNDINGS, precision.intermediate_error) * total
        if precision.compute == "f16":
            radius += PARTIAL_SUM_ROUNDINGS * FLOAT16_MIN
        radius[_overflows(total + radius, x_magnitude, precision, blocked=blocked)] = np.inf
        return Interval.around(held.exact @ w.exact.T, radius, centre=held.centre @ w.centre.T)


def _rescaling_error(w: Weights, x_magnitude: Array, precision: Precision) -> Array:
    """The error of applying a run's scales to its integer sum, (batch, rows).

    A sub-scale may be applied by integer division, which loses under 2 units. A unit is x's step times the
    weights' scale, and no weight but zero is below that scale. Or the two scales may be multiplied in
    float16, where the product can be subnormal. The integer sum then multiplies its error.
    """
    runs = w.magnitude.reshape(len(w.magnitude), -1, INT8_RUN)
    least = np.where(runs.any(axis=2), np.where(runs > 0, runs, np.inf).min(axis=2), 0.0)
    x_runs = x_magnitude.reshape(len(x_magnitude), -1, INT8_RUN)
    peaks = x_runs.max(axis=2)
    truncation = 2 * (peaks / 127) @ least.T
    x_codes = 127 * x_runs.sum(axis=2) / np.where(peaks > 0, peaks, 1.0)
    underflow = FLOAT16_MIN / 2 * MAX_OFFSET_CODE * x_codes @ (least > 0).T
    return np.asarray(truncation + (underflow if precision.uses_float16 and w.offset is not None else 0.0))


def estimated_matmul(fmt: Format, packed: Array, x: Array, precision: Precision) -> Interval:
    """A tighter range than `matmul`'s, for a model's own values, whose rounding errors are independent.

    Errors of at most e_i then add up to under SPREAD * sqrt(sum(e_i ** 2)), by Hoeffding's inequality.
    """
    proved, w = matmul(fmt, packed, x, precision), weight_operand(fmt, packed, precision)
    held, cols = activation_operand(x, precision), x.shape[1]
    with np.errstate(invalid="ignore", over="ignore"):
        x_error, squares = held.error, np.square(w.magnitude)
        variance = np.square(held.exact) @ np.square(w.error).T
        if precision.quantises:
            quantised = quantised_operand(x, precision)
            x_error = x_error + quantised.error
            if w.offset is not None:
                variance += np.square(quantised.sum_error) @ np.square(_run_peaks(w.offset)).T
        variance += np.square(x_error) @ squares.T
        if precision.accumulate == "f16":  # each addition rounds a partial sum of about this size
            partial_sum = np.abs(proved.answer) + np.sqrt(np.square(held.exact) @ squares.T)
            variance += cols * np.square(precision.ulp / 2 * partial_sum + FLOAT16_MIN)
        # Float32's errors, and those that do not average out, keep their worst case.
        total = np.abs(held.exact) @ w.magnitude.T
        relative = gamma(cols + DECODE_ROUNDINGS + TERM_ROUNDINGS, FLOAT32_ULP)
        radius = SPREAD * np.sqrt(variance) + cols * precision.smallest
        radius += (relative + gamma(PARTIAL_SUM_ROUNDINGS, precision.intermediate_error)) * total
        radius += sum(2 * ULP[kind] for kind in precision.narrow_floats) * np.abs(proved.answer)
        if fmt.block > 1 and "rescaled" in precision.operands:
            radius += _rescaling_error(w, np.abs(held.exact), precision)
        if precision.accumulate == "f16":
            radius[np.abs(proved.answer) + radius > FLOAT16_MAX / 2] = np.inf
    estimate = Interval.around(proved.answer, radius)
    return Interval(
        proved.answer, np.maximum(proved.low, estimate.low), np.minimum(proved.high, estimate.high)
    )


def _flush_error(w: Weights) -> Array:
    """A scale that is subnormal in float32 may be flushed to zero, and its block with it."""
    return np.where(w.magnitude < MAX_CODE * FLOAT32_MIN_NORMAL, w.magnitude, 0.0)


def _as_aligned(magnitude: Array) -> Array:
    """The magnitude that a tensor core sees when it lines products up and cuts off their low bits.

    It adds the operands' exponent fields without normalising, so a subnormal counts as the smallest normal.
    """
    return np.where(magnitude > 0, np.maximum(magnitude, FLOAT16_MIN_NORMAL), 0.0)


def _run_peaks(values: Array) -> Array:
    return np.asarray(np.abs(values).reshape(len(values), -1, INT8_RUN).max(axis=2))


def _sum_roundings(
    w: Weights, x: Operand, quantised: Quantised | None, total: Array, precision: Precision
) -> Array:
    """How many roundings a term can meet on its way into the sum, (batch, rows).

    Adding zero rounds nothing, so only non-zero terms count. And when every term is a multiple of
    one power of two, and their total fits the accumulator's digits, no order of summation rounds.
    """
    x_terms = np.count_nonzero(np.ones_like(x.exact) if w.mixed else x.exact, axis=1)
    terms = np.minimum(x_terms[:, None], np.count_nonzero(w.magnitude, axis=1))
    roundings = np.where(terms > 0, terms + TERM_ROUNDINGS, 0)

    quantum = row_quantum(x.exact)[:, None] * w.quantum
    x_unchanged = np.asarray(~x.radius.any(axis=1))
    if quantised is not None:
        x_unchanged &= quantised.lossless
    exact = x_unchanged[:, None] & ~w.radius.any(axis=1) & (total * precision.ulp <= quantum)
    if precision.accumulate == "f16":
        exact &= quantum >= FLOAT16_MIN
    # An int8 scale comes from a division that may be inexact, so only the integer dot products,
    # of 16 values or more, are sure to be exact.
    return np.where(exact, 0 if quantised is None else np.minimum(terms, x.exact.shape[1] // 16), roundings)


def _overflows(total: Array, x_magnitude: Array, precision: Precision, *, blocked: bool) -> Array:
    if precision.accumulate == "f32":
        return total > (FLOAT16_MAX if precision.compute == "f16" else FLOAT32_MAX)
    overflows = total > FLOAT16_MAX
    if blocked:  # a run's codes may be summed before its scale is applied
        run_sums = x_magnitude.reshape(len(x_magnitude), -1, INT8_RUN).sum(axis=2)
        overflows |= MAX_CODE * run_sums.max(axis=1, keepdims=True) > FLOAT16_MAX
    return overflows


def moe(fmt: Format, packed: Array, x: Array, ids: Array, precision: Precision) -> Interval:
    """`out[t, s] = w[ids[t, s]] @ x[t]`, and zeros where the id is -1.

    packed is (experts, rows, row_bytes), x is (batch, cols) and ids is (batch, used).
    """
    answer, low, high = np.zeros((3, *ids.shape, packed.shape[1]))
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        part = matmul(fmt, packed[expert], x[tokens], precision)
        answer[tokens, slots], low[tokens, slots], high[tokens, slots] = part.answer, part.low, part.high
    return Interval(answer, low, high)
