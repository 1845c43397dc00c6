"""A product through cuBLAS, which is timed to learn a card's peaks. It is never judged."""

from typing import Any

import numpy as np

from gate.engine.api.kernel import kernel
from gate.engine.case import Case


def as_float16(case: Case, w: Any, x: Any) -> tuple[Any, Any]:
    return w.view(np.float16), x.astype(np.float16)


@kernel(op="matmul", backend="cuda", types="F16", prepare=as_float16)
def gemm(case: Case, w: Any, x: Any, out: Any) -> None:
    x.dot(w.T)
