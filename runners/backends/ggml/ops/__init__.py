"""ggml's ops in ggml's own four dimensions. Each is a NumPy reference and, if it needs one, a graph."""

from gate.runners.backends.ggml.ops import (  # noqa: F401 (importing declares their ops)
    attention,
    convolution,
    elementwise,
    fusions,
    layout,
    products,
    recurrent,
    reductions,
)
from gate.runners.backends.ggml.ops.base import NODE_OPS, NodeOp

__all__ = ["NODE_OPS", "NodeOp"]
