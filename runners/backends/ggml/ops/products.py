"""Batched and broadcast matrix products. Those with weights have the built-in matmul's bounds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.base import Inputs
from gate.engine.ops.tensor import Tensor
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.ops.matmul import estimated_matmul, matmul
from gate.reference.precision import Precision
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.kernels import decline_fp4_activations
from gate.runners.backends.ggml.library import GgmlTensor
from gate.runners.backends.ggml.ops.base import EVERY_TYPE, Values, distinct_rows, node, ranged

MODEL_VALUES = "model"  # the distribution of a case that comes from a real model
SIZES = {"rows": 260, "cols": 1100, "batch": 40, "n2": 4, "n3": 2, "spare": 9, "used": 4}
WEIGHTS: dict[str, Any] = {"dims": SIZES, "types": EVERY_TYPE, "arithmetic": "product"}


def product_bound(case: Case) -> Callable[[Format, Array, Array, Precision], Interval]:
    """A worst-case bound would accept zeros for most of a model's products."""
    return estimated_matmul if case.profile == MODEL_VALUES else matmul


def _batched_bound(case: Case, fmt: Format, arrays: Inputs, precision: Precision) -> list[Interval]:
    x = arrays["x"].reshape(case.n3, case.r3, case.n2, case.r2 * case.batch, case.cols)
    parts = np.empty((3, *x.shape[:-1], case.rows))
    precision = replace(precision, activation_peak=float(np.abs(x).max()))
    for i3, copy, i2 in np.ndindex(x.shape[:3]):
        part = product_bound(case)(fmt, arrays["w"][i3, i2], x[i3, copy, i2], precision)
        parts[:, i3, copy, i2] = part.answer, part.low, part.high
    return [Interval(*parts.reshape(3, *arrays["x"].shape[:-1], case.rows))]


def _product_graph(name: str) -> Callable[..., GgmlTensor]:
    def graph(g: GgmlGraph, *tensors: GgmlTensor, case: Case) -> GgmlTensor:
        decline_fp4_activations(case)
        return g.op(name, *tensors)

    return graph


_BATCHED = ("n3 * r3", "n2 * r2", "batch")
node(
    "mul_mat_4d",
    ggml_op="MUL_MAT",
    inputs={"w": Tensor(("n3", "n2", "rows", "cols"), "packed"), "x": (*_BATCHED, "cols")},
    out=(*_BATCHED, "rows"),
    params={"r2": [1, 2, 4], "r3": [1, 1, 2]},
    bound=_batched_bound,
    graph=_product_graph("mul_mat"),
    permuted=("w", "x"),
    **WEIGHTS,
)(lambda w, x: None)


def experts_bound(case: Case, fmt: Format, w: Array, x: Array, ids: Array, precision: Precision) -> Interval:
    """x is (batch, used or 1, cols)."""
    parts, x = np.empty((3, *ids.shape, case.rows)), np.broadcast_to(x, (*ids.shape, case.cols))
    for expert in np.unique(ids):
        part = product_bound(case)(fmt, w[expert], x[ids == expert], precision)
        parts[:, ids == expert] = part.answer, part.low, part.high
    return Interval(*parts)


def fill_experts(case: Case, rng: np.random.Generator) -> Inputs:
    return {"ids": distinct_rows(rng, (case.batch, case.used), case.used + case.spare - 1)}


EXPERTS = Tensor(("used + spare - 1", "rows", "cols"), "packed")
IDS = Tensor(("batch", "used"), "i32")
node(
    "mul_mat_id_3d",
    ggml_op="MUL_MAT_ID",
    # In a down projection, each of a token's experts has activations of its own.
    inputs={"w": EXPERTS, "x": ("batch", "used - (used - 1) * shared", "cols"), "ids": IDS},
    out=("batch", "used", "rows"),
    params={"shared": [0, 0, 1]},
    fill=fill_experts,
    bound=lambda case, fmt, a, precision: [experts_bound(case, fmt, a["w"], a["x"], a["ids"], precision)],
    graph=_product_graph("mul_mat_id"),
    **WEIGHTS,
)(lambda w, x, ids: None)


@node(
    inputs={"a": ("n3", "n2", "n1", "rows"), "b": ("n3", "n2 * r2", "n1", "batch")},
    out=("n3", "n2 * r2", "batch", "rows"),
    dims={"rows": 260, "batch": 40},
    params={"r2": [1, 2]},
    graph=lambda g, a, b: g.op("out_prod", a, b),
    arithmetic="half",
)
def out_prod(a: Array, b: Array, r2: int) -> Values:
    return b.swapaxes(-1, -2) @ a.repeat(r2, axis=1)


def _fill_triangle(case: Case, rng: np.random.Generator) -> Inputs:
    size = case.n1
    below = np.tril(rng.uniform(-1, 1, (case.n3, case.n2, size, size)), -1) / size**0.5
    return {"a": below + np.eye(size) * rng.uniform(1, 2, size)}


@node(
    inputs={"a": ("n3", "n2", "n1", "n1"), "b": ranged(("n3", "n2", "n1", "batch"), -8, 8)},
    out=("n3", "n2", "n1", "batch"),
    dims={"n1": 65, "batch": 65},
    fill=_fill_triangle,
    graph=lambda g, a, b: g.op("solve_tri", a, b, True, True, False),
)
def solve_tri(a: Array, b: Array, n1: int) -> Values:
    x = np.zeros(b.shape)
    for row in range(n1):
        known = (a[..., row : row + 1, :row] @ x[..., :row, :])[..., 0, :] if row else 0
        x[..., row, :] = (b[..., row, :] - known) / a[..., row, row, None]
    return x
