"""The expert matmul of mixture-of-experts models."""

import numpy as np

from gate.reference.floats import Array, Interval
from gate.reference.formats import Format
from gate.reference.matmul import matmul
from gate.reference.precision import Precision


def moe(fmt: Format, packed: Array, x: Array, ids: Array, precision: Precision) -> Interval:
    """`out[t, s] = w[ids[t, s]] @ x[t]`, and zeros where the id is -1.

    packed is (experts, rows, row_bytes), x is (batch, cols) and ids is (batch, used).
    """
    answer, low, high = np.zeros((3, *ids.shape, packed.shape[1]))
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        own = matmul(fmt, packed[expert], x[tokens], precision)
        answer[tokens, slots], low[tokens, slots], high[tokens, slots] = own.answer, own.low, own.high
    return Interval(answer, low, high)
