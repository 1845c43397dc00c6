import numpy as np
import pytest

import gate
from gate.engine.judging.accuracy import less_accurate_cases
from tests.support.inprocess import trial
from tests.support.numpy_kernels import weights

pytestmark = pytest.mark.slow

CEILING = {
    "operands": ["int8", "f16"],
    "accumulate": "f16",
    "limits": {"rows": gate.Limit(max=33), "cols": gate.Limit(max=1024), "batch": gate.Limit(max=9)},
}


def summing(dtype, order=slice(None)):
    def kernel(case, w, x, out):
        blocks = (x[:, None] * weights(case, w)).reshape(*out.shape, -1, 32).sum(axis=-1)
        with np.errstate(all="ignore"):
            out[:] = blocks[..., order].astype(dtype).cumsum(axis=-1, dtype=dtype)[..., -1]

    return trial(kernel, "matmul", "Q8_0", **CEILING)


def test_float16_sums_are_a_clear_loss_inside_the_ceiling_and_another_order_is_none():
    base, reordered, half = (
        summing(np.float32),
        summing(np.float32, slice(None, None, -1)),
        summing(np.float16),
    )

    assert {base.outcome, reordered.outcome, half.outcome} == {"pass"}
    assert base.accuracy.typical < 1e-6 < 1e-4 < half.accuracy.typical < half.accuracy.worst
    assert len(less_accurate_cases(base.case_errors, half.case_errors)) > 20
    assert less_accurate_cases(half.case_errors, base.case_errors) == []
    assert less_accurate_cases(base.case_errors, reordered.case_errors) == []
