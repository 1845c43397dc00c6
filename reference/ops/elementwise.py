"""Conversion and activation functions."""

import math

import numpy as np

from gate.reference.floats import FLOAT16_MAX, FLOAT16_MIN, FLOAT32_MIN_NORMAL, ULP, Array, Interval, rounded
from gate.reference.precision import Operand, Precision, float_operand

# Both activations are x times a gate between 0 and 1, which kernels compute through exp or tanh. Vulkan
# allows exp (3 + 2|t|) units and division 2.5; CUDA allows less. Times the gate's slope, and with the
# roundings of its argument and of the final product, that stays under 8 units of 1. It is an absolute
# error: 1 + tanh(t) cancels, and correct float32 GELU is 30% off at x = -5.
GATE_ULPS = 8
# Held in a narrower type, the gate's argument meets at most 6 roundings, which move the gate by under 1/4
# of one each. The gate itself meets 3 more.
GATE_ROUNDINGS = 5
FAST_TANH_ERROR = 2.0**-11  # absolute, of tanh.approx
STEEPEST_SLOPE = 1.13  # of GELU; SiLU's is 1.10


def convert(x: Array, to: str) -> Interval:
    """Round to nearest even. Only a value that is subnormal in float32 may be flushed to zero."""
    answer = rounded(x, to.lower())
    flushed = np.where(np.abs(x) < FLOAT32_MIN_NORMAL, 0.0, answer)
    return Interval(answer, np.minimum(answer, flushed), np.maximum(answer, flushed))


def gelu(x: Array, precision: Precision) -> Interval:
    """The tanh form, written as x * sigmoid(2t), which does not cancel."""
    held = float_operand(x, precision)
    t = math.sqrt(2 / math.pi) * (held.exact + 0.044715 * held.exact**3)
    return _gated(held, 2 * t, precision)


def silu(x: Array, precision: Precision) -> Interval:
    held = float_operand(x, precision)
    return _gated(held, held.exact, precision)


def _gated(x: Operand, logit: Array, precision: Precision) -> Interval:
    answer = x.exact * np.exp(-np.logaddexp(0.0, -logit))
    gate_error = GATE_ULPS * precision.ulp + GATE_ROUNDINGS * precision.intermediate_error
    if precision.fast_math:
        gate_error += FAST_TANH_ERROR
    radius = gate_error * np.abs(x.exact) + STEEPEST_SLOPE * x.error
    return stored(answer, radius, precision)


def stored(answer: Array, radius: Array, precision: Precision) -> Interval:
    """Widen a bound for a result that may pass through the operands' type on its way out."""
    radius = radius + 2 * precision.smallest
    for kind in precision.narrow_floats:
        radius = radius + ULP[kind] / 2 * (np.abs(answer) + radius)
        if kind == "f16":
            radius = radius + FLOAT16_MIN / 2
    if precision.uses_float16:
        radius = np.where(np.abs(answer) + radius > FLOAT16_MAX, np.inf, radius)
    return Interval.around(answer, radius)
