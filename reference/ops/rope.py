"""Rotary position embedding."""

import numpy as np

from gate.reference.floats import FLOAT16_MIN, FLOAT32_ULP, ULP, Array, Interval, gamma
from gate.reference.ops.elementwise import stored
from gate.reference.precision import Precision, float_operand

SINE_ERROR = 2.0**-11  # absolute; all that Vulkan promises of sin and cos


def rope(
    x: Array, positions: Array, precision: Precision, *, base: float, rotated: int, pairs: str
) -> Interval:
    """Turn pair i of the first `rotated` columns by `position * base ** (-2i / rotated)`.

    x is (batch, heads, cols). Pairs are "adjacent" (2i, 2i + 1) or "halves" (i, i + rotated / 2).
    """
    held = float_operand(x, precision)
    pair = np.arange(rotated // 2)
    first, second = (2 * pair, 2 * pair + 1) if pairs == "adjacent" else (pair, pair + rotated // 2)
    octaves = 2 * pair / rotated * np.log2(base)
    angle = positions[:, None, None] * 2.0**-octaves
    # Angles are float32 whatever the operands are. A frequency comes from i products with a rounded
    # ratio, or from exp2(log2(base) * t): 3 + 2 units an octave for exp2, and 6 an octave for its argument.
    angle_error = np.abs(angle) * gamma(8 + 4 * pair + 8 * octaves, FLOAT32_ULP) + SINE_ERROR
    angle_error = angle_error + sum(ULP[kind] / 2 for kind in precision.narrow_floats)  # a table in that type

    a, b = held.exact[..., first], held.exact[..., second]
    answer, radius = held.exact.copy(), held.error
    answer[..., first] = a * np.cos(angle) - b * np.sin(angle)
    answer[..., second] = a * np.sin(angle) + b * np.cos(angle)
    operand_error = radius[..., first] + radius[..., second]
    magnitude = np.abs(a) + np.abs(b) + operand_error
    pair_error = operand_error + magnitude * (angle_error + gamma(3, precision.ulp))
    pair_error += magnitude * precision.intermediate_error  # each product may be held in a narrower type
    if precision.compute == "f16":
        pair_error += FLOAT16_MIN
    radius[..., first] = radius[..., second] = pair_error
    return stored(answer, radius, precision)
