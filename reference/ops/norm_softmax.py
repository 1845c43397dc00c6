"""Ops that reduce along the rows of a matrix."""

import numpy as np

from gate.reference.floats import FLOAT16_MAX, FLOAT16_MIN, FLOAT32_MAX, Array, Interval, gamma
from gate.reference.ops.elementwise import stored
from gate.reference.precision import Precision, float_operand


def softmax(x: Array, precision: Precision) -> Interval:
    """x may hold -inf, and a row of nothing else gives zeros."""
    held = float_operand(x, precision)
    logit_error = np.where(np.isfinite(x), held.radius * 2, 0.0)
    answer, relative = softmax_with_error(held.exact, logit_error, precision)
    with np.errstate(invalid="ignore"):
        return stored(answer, answer * relative, precision)


def softmax_with_error(logits: Array, logit_error: Array, precision: Precision) -> tuple[Array, Array]:
    """Softmax along the last axis, and a bound on its relative error."""
    live = np.isfinite(logits)
    peak = np.where(live.any(axis=-1, keepdims=True), logits.max(axis=-1, keepdims=True), 0.0)
    weights = np.exp(logits - peak)
    answer = weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1.0)

    # The error of each exponent. Vulkan allows exp (3 + 2|t|) units, and the subtraction adds |t|.
    # Kernels that scale by log2(e) first, or subtract a log-sum, round x and the peak themselves.
    finite = np.where(live, logits, peak)
    exponent_error = precision.ulp * (3 + 3 * (peak - finite) + np.abs(finite) + np.abs(peak)) + logit_error
    # The difference, its exponential and the sum may each be held in a narrower type.
    exponent_error = exponent_error + precision.intermediate_error * (2 + peak - finite)
    growth = np.exp(np.minimum(exponent_error, 100.0))
    # An online softmax may rescale its sum at every element: an exp, a product and the addition.
    summing = gamma(5 * np.count_nonzero(live, axis=-1, keepdims=True) + 3, precision.ulp)
    smallest_sum = (answer / growth).sum(axis=-1, keepdims=True)
    largest_sum = (answer * growth).sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = growth * np.maximum(1 / smallest_sum, largest_sum) * (1 + summing) - 1
    relative = np.where(live, relative, 0.0)
    out_of_range = ~np.isfinite(logit_error)
    if precision.accumulate == "f16":
        out_of_range = out_of_range | (np.abs(finite) > FLOAT16_MAX)
    return answer, np.where(out_of_range.any(axis=-1, keepdims=True), np.inf, relative)


def rms_norm(x: Array, weight: Array, eps: float, precision: Precision) -> Interval:
    """`x * weight / sqrt(mean(x ** 2) + eps)` along rows."""
    held, gain = float_operand(x, precision), float_operand(weight, precision)
    mean_square = (held.exact**2).mean(axis=-1, keepdims=True) + eps
    answer = held.exact * gain.exact / np.sqrt(mean_square)

    with np.errstate(invalid="ignore", divide="ignore"):
        x_magnitude = np.abs(held.exact) + held.error
        largest = (x_magnitude**2).mean(axis=-1, keepdims=True) + eps
        # A square meets its product, the additions, the mean's division (2.5 units), and eps twice.
        square_error = largest * (1 + gamma(x.shape[-1] + 5, precision.ulp)) - mean_square
        square_error += 3 * precision.smallest
        # In a narrower type: the square, the mean and its sum with eps; then the root and the quotient.
        square_error += largest * gamma(3, precision.intermediate_error)
        if precision.compute == "f16":
            square_error += 2 * FLOAT16_MIN
        smallest_root = np.sqrt(np.maximum(mean_square - square_error, 0.0))
        # Then a root (Vulkan allows 4.5 units), a division (2.5) and two products.
        top = x_magnitude * (np.abs(gain.exact) + gain.error) * (1 + gamma(9, precision.ulp))
        top = top * (1 + gamma(2, precision.intermediate_error))
        if precision.compute == "f16":
            top = top + FLOAT16_MIN * np.abs(gain.exact) * smallest_root
        radius = top / smallest_root - np.abs(answer)
    limit = FLOAT16_MAX if precision.accumulate == "f16" else FLOAT32_MAX
    return stored(answer, np.where(largest * x.shape[-1] > limit, np.inf, radius), precision)
