"""Sums, norms, losses and sorting along a row."""

from typing import Any

import numpy as np

from gate.engine.ops.tensor import Tensor
from gate.reference.floats import Array
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import GgmlTensor
from gate.runners.backends.ggml.ops.base import NE, ROWS, Values, node, ranged, softmax

NORM: dict[str, Any] = {
    "inputs": {"a": NE},
    "params": {"eps": [1e-6, 1e-5, 0.1]},
    "op_params": ["eps"],
    "in_place": True,
}
VIEWS: dict[str, Any] = {"strided": True, "permuted": ("a",)}
MATRIX = ("n1", "n0")

node("sum", inputs={"a": NE}, out=(1,), strided=True)(lambda a: a.sum().reshape(1))
node("sum_rows", inputs={"a": NE}, out=ROWS, **VIEWS)(lambda a: a.sum(-1, keepdims=True))
node("mean", inputs={"a": NE}, out=ROWS, **VIEWS)(lambda a: a.mean(-1, keepdims=True))


@node(inputs={"a": NE}, **VIEWS)
def cumsum(a: Array) -> Values:
    """A parallel scan may add later elements in and take them out again, as ggml-cuda's does."""
    whole_row = np.abs(a).sum(-1, keepdims=True)
    return a.cumsum(-1) + whole_row - whole_row


@node(
    inputs={"a": Tensor(MATRIX, "i32", low=0, high=2), "b": Tensor(MATRIX, "i32", low=0, high=2)},
    out=Tensor((1,), "i64"),
    arithmetic="exact",
)
def count_equal(a: Array, b: Array) -> Values:
    return np.asarray((a == b).sum())


@node(**NORM, **VIEWS)
def norm(a: Array, eps: float) -> Values:
    """The variance is taken in one pass, as on the GPUs. That loses digits if the mean is large."""
    mean = a.mean(-1, keepdims=True)
    return (a - mean) / np.sqrt((a * a).mean(-1, keepdims=True) - mean * mean + eps)


@node("rms_norm_4d", ggml_op="RMS_NORM", **NORM, **VIEWS)
def rms_norm(a: Array, eps: float) -> Values:
    return a / np.sqrt((a * a).mean(-1, keepdims=True) + eps)


@node(**NORM, **VIEWS)
def l2_norm(a: Array, eps: float) -> Values:
    return a / np.maximum(np.sqrt((a * a).sum(-1, keepdims=True)), eps)


_GROUPED = ("n3", "groups * n2", "n1", "n0")


@node(
    inputs={"a": _GROUPED},
    out=_GROUPED,
    params={"groups": [1, 2, 5], "eps": [1e-6]},
    op_params=["groups", "eps"],
)
def group_norm(a: Array, groups: int, eps: float) -> Values:
    rows = a.reshape(len(a), groups, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    return rms_norm(centred, eps).reshape(a.shape)


@node(inputs={"grad": NE, "a": NE}, params={"eps": [1e-6, 0.1]})
def rms_norm_back(grad: Array, a: Array, eps: float) -> Values:
    square = (a * a).mean(-1, keepdims=True) + eps
    return (grad - a * (a * grad).mean(-1, keepdims=True) / square) / np.sqrt(square)


@node(
    inputs={"grad": NE, "weights": ranged(NE, 0, 1)},
    params={"scale": [1.0, 0.1]},
    graph=lambda g, grad, weights, scale: g.op("soft_max_ext_back", grad, weights, scale, 0.0),
)
def soft_max_back(grad: Array, weights: Array, scale: float) -> Values:
    return scale * weights * (grad - (grad * weights).sum(-1, keepdims=True))


_LOGITS = {"logits": NE, "labels": ranged(NE, 0, 1)}


@node(inputs=_LOGITS, out=(1,))
def cross_entropy_loss(logits: Array, labels: Array) -> Values:
    shifted = logits - logits.max(-1, keepdims=True)
    losses = -(labels * (shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))).sum(-1)
    return losses.mean().reshape(1)


@node(inputs={"grad": (1,), **_LOGITS})
def cross_entropy_loss_back(grad: Array, logits: Array, labels: Array) -> Values:
    return (softmax(logits) - labels) * grad / labels[..., 0].size


def _picked(a: Array, ids: Array) -> Values:
    """The values that indices pick, so that a tie may go either way. A repeated or invalid one gives NaN."""
    ids = ids.reshape(*a.shape[:-1], -1)
    is_valid = (ids >= 0) & (ids < a.shape[-1])
    is_valid &= (np.diff(np.sort(ids), axis=-1) != 0).all(-1, keepdims=True)
    return np.where(is_valid, np.take_along_axis(a, np.where(is_valid, ids, 0), -1), np.nan)


@node(
    inputs={"a": MATRIX},
    out={"picked_value": ("n1",)},
    arithmetic="exact",
    canonical=lambda a, ids: _picked(a, ids)[:, 0],
)
def argmax(a: Array) -> Values:
    return np.asarray(a.max(-1))


@node(
    inputs={"a": NE},
    out={"picked_values": NE},
    params={"descending": [1, 0]},
    op_params=["descending"],
    arithmetic="exact",
    canonical=_picked,
)
def argsort(a: Array, descending: int) -> Values:
    return np.sort(a)[..., :: -1 if descending else 1]


def _top_k_graph(g: GgmlGraph, a: GgmlTensor, k: int) -> GgmlTensor:
    g.library.api.find("argsort_top_k")  # before that function came, ggml_top_k was a view of a sort
    return g.op("top_k", a, k)


@node(
    inputs={"a": (*NE[:3], "k + n0 - 1")},
    out={"picked_values": (*NE[:3], "k")},
    dims={"k": 70},
    graph=_top_k_graph,
    arithmetic="exact",
    canonical=lambda a, ids: np.sort(_picked(a, ids)),  # they may come in any order
)
def top_k(a: Array, k: int) -> Values:
    return np.sort(a)[..., -k:]
