"""Masked grouped-query attention over a packed cache."""

import numpy as np

from gate.reference.block_formats import Format
from gate.reference.floats import FLOAT16_MAX, FLOAT16_MIN, FLOAT32_ULP, ULP, Array, Interval, gamma
from gate.reference.ops.elementwise import stored
from gate.reference.ops.matmul import DECODE_ROUNDINGS, product
from gate.reference.ops.norm_softmax import softmax_with_error
from gate.reference.precision import Precision, weight_operand

NEGLIGIBLE_WEIGHT = float(np.exp(-20))  # flash attention kernels flush weights below this to zero
# Against overflow, a kernel may hold its weights and sums this many times smaller until the end, as ggml's
# FATTN_KQ_MAX_OFFSET does. Whatever a subnormal float16 loses meanwhile is enlarged by as much.
HEADROOM = 8
ORDINARY_VALUE = 16  # models hold values of this size throughout a long cache


def attention(fmt: Format, q: Array, k: Array, v: Array, mask: Array, precision: Precision) -> Interval:
    """`softmax(q @ k.T / sqrt(cols) + mask) @ v`; a query with every key masked gives zeros.

    q is (kv_heads, group, batch, cols), k and v are (kv_heads, keys, row_bytes), and mask is (batch, keys).
    """
    unused = np.asarray(np.isneginf(mask).all(axis=0))[:, None]  # such slots may hold anything
    heads = [
        _head(fmt, q[head], np.where(unused, 0, k[head]), np.where(unused, 0, v[head]), mask, precision)
        for head in range(len(q))
    ]
    answer, radius = (np.stack(part).reshape(q.shape) for part in zip(*heads, strict=True))
    return stored(answer, radius, precision)


def _head(
    fmt: Format, q: Array, k: Array, v: Array, mask: Array, precision: Precision
) -> tuple[Array, Array]:
    """The answer and its radius, for the queries that share one key-value head."""
    group, _, cols = q.shape
    queries, mask = q.reshape(-1, cols), np.tile(mask.astype(np.float64), (group, 1))
    keys, values = weight_operand(fmt, k, precision), weight_operand(fmt, v, precision)
    rounding = sum(ULP[kind] / 2 for kind in precision.narrow_floats)
    underflow = FLOAT16_MIN if precision.uses_float16 else 0.0

    scores = product(keys, queries, precision, blocked=fmt.block > 1)
    scale, live = cols**-0.5, np.isfinite(mask)
    live_keys = live.sum(axis=1, keepdims=True)
    score_error = np.maximum(scores.high - scores.answer, scores.answer - scores.low)
    # The scale may be rounded, and applied to q before q is rounded; an int8 q then has a new scale.
    rescaling = 2 * rounding + (ULP["f16"] if precision.quantises else 0.0) + 4 * precision.ulp
    score_error += (rescaling * np.abs(queries) + underflow / scale) @ keys.magnitude.T
    logits = scale * scores.answer + mask
    logit_error = scale * score_error + (rounding + precision.ulp) * np.abs(np.where(live, mask, 0.0))
    weights, relative = softmax_with_error(logits, np.where(live, logit_error, 0.0), precision)

    with np.errstate(invalid="ignore"):
        # Weights are an operand of the second product, and may be summed after they are rounded.
        weight_error = weights * ((1 + relative) * (1 + 2 * rounding) - 1)
        weight_error += np.where(live, HEADROOM * underflow / 2 + NEGLIGIBLE_WEIGHT, 0.0)
        # An online softmax may rescale the sum at each key, and then add to it.
        summing = gamma(2 * live_keys + 2, precision.ulp) + gamma(DECODE_ROUNDINGS, FLOAT32_ULP)
        largest = weights + weight_error
        radius = weight_error @ np.abs(values.exact) + largest @ values.error
        radius += summing * (largest @ values.magnitude)
        # However wrong the weights are, they add up to one: the result stays within the values' size.
        answer = weights @ values.exact
        largest_value = (values.magnitude + values.error).max(axis=0)
        max_radius = np.abs(answer) + largest_value * (1 + 2 * rounding + 3 * summing)
        # So it is finite, too. A kernel whose float16 sum would overflow must scale that sum.
        is_ordinary = largest_value <= ORDINARY_VALUE
        max_radius = np.where(is_ordinary, np.minimum(max_radius, FLOAT16_MAX / 2), max_radius)
        radius = np.where(np.isfinite(radius), np.minimum(radius, max_radius), np.inf)
    return answer, radius + HEADROOM * live_keys * precision.smallest  # two roundings for each key
