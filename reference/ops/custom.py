"""The proved bound for a user's own op, from its answer and the size of the terms behind it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gate.reference.floats import Array, Interval, gamma
from gate.reference.ops.elementwise import stored
from gate.reference.precision import Precision, float_operand


@dataclass(frozen=True)
class Answer:
    """What the reference of a `gate.op` may return, to get a worst-case bound in place of an estimate.

    - `value`: the exact result, in the shape of `out`.
    - `size`: for each element, the sum of the absolute values of its terms. The default is `abs(value)`.
      For a factor that can vanish, such as a sigmoid, use its largest value: the result's own size
      would demand digits that no `exp` has.
    - `roundings`: the most arithmetic operations that one term passes through, in the worst order.
    """

    value: Array
    size: Array | float | None = None
    roundings: Array | int = 1


def bound(answer: Answer, inputs: Sequence[Array], precision: Precision) -> Interval:
    """Assumes that a term holds each input at most twice, as a product or a square does."""
    value = np.asarray(answer.value, np.float64)
    size = np.broadcast_to(np.abs(value if answer.size is None else answer.size), value.shape)
    relative = 1 + gamma(answer.roundings, max(precision.ulp, precision.intermediate_error))
    for array in inputs if precision.narrow_floats else ():
        held = float_operand(array, precision)
        worst = np.max(held.error / np.where(held.exact == 0, 1.0, np.abs(held.exact)))
        relative = relative * (1 + worst) ** 2
    with np.errstate(invalid="ignore"):
        return stored(value, (relative - 1) * size + answer.roundings * precision.smallest, precision)
