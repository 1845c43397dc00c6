"""Ops that copy, convert, gather or pad."""

from typing import Any

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.base import Inputs
from gate.engine.ops.tensor import Tensor
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.ops.matmul import dequantize
from gate.reference.precision import Precision
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import GgmlTensor
from gate.runners.backends.ggml.ops.base import EVERY_TYPE, NE, Values, distinct_rows, indices, node
from gate.runners.backends.ggml.ops.elementwise import BOTH, MORE_ROWS, REPEATS, TILED

COPY: dict[str, Any] = {"arithmetic": "exact", "strided": True, "permuted": ("a",)}
ALL = (*BOTH, "bf16")
WORD = 4  # bytes in a float32


def _same(a: Array) -> Values:
    return a


node("dup", inputs={"a": NE}, **COPY)(_same)
node("cont", inputs={"a": NE}, dtypes=ALL, **COPY)(_same)
node("cont_i32", ggml_op="CONT", inputs={"a": Tensor(NE, "i32")}, out=Tensor(NE, "i32"), **COPY)(_same)


@node(
    ggml_op="TRANSPOSE",
    inputs={"a": NE},
    out=("n3", "n2", "n0", "n1"),
    dtypes=BOTH,
    graph=lambda g, a: g.op("cont", g.op("transpose", a)),
    **COPY,
)
def transpose(a: Array) -> Values:
    return a.swapaxes(-1, -2)


@node(
    ggml_op="PERMUTE",
    inputs={"a": NE},
    out=("n0", "n3", "n2", "n1"),
    graph=lambda g, a: g.op("cont", g.op("permute", a, 3, 0, 1, 2)),
    **COPY,
)
def permute(a: Array) -> Values:
    return np.moveaxis(a, -1, 0)


@node(
    ggml_op="CPY",
    inputs={"a": NE},
    out=("n3", "n2", "n0", "n1"),
    dtypes=BOTH,
    graph=lambda g, a, case: g.op("cpy", a, g.op("transpose", g.target(case.type, g.outputs[0].shape))),
    in_models=False,
    **COPY,
)
def cpy_into_columns(a: Array) -> Values:
    """As into a transposed V cache."""
    return a.swapaxes(-1, -2)


def _reshape_graph(g: GgmlGraph, a: GgmlTensor, n3: int, n2: int, n1: int, n0: int) -> GgmlTensor:
    """A copy into another shape, as into a cache."""
    return g.op("cpy", g.op("reshape_2d", a, n0 * n1, n2 * n3), g.target("F32", (n3 * n2 * n1, n0)))


node("reshape", inputs={"a": NE}, graph=_reshape_graph, arithmetic="exact")(_same)


def _cast(source: str, target: str, a: Tensor | None = None) -> None:
    node(
        f"cpy_{source}_{target}",
        ggml_op="CPY",
        inputs={"a": a or Tensor(NE, source)},
        out=Tensor(NE, target),
        graph=lambda g, a: g.op("cpy", a, g.target(target.upper(), a.shape)),
        **COPY,
    )(np.trunc if target == "i32" else _same)


for _source, _target in [
    ("f32", "f32"),
    ("f32", "f16"),
    ("f32", "bf16"),
    ("f16", "f32"),
    ("f16", "f16"),
    ("bf16", "f32"),
]:
    _cast(_source, _target)
_cast("i32", "f32", Tensor(NE, "i32", low=-(2**24), high=2**24))
_cast("f32", "i32", Tensor(NE, "f32", low=-1e4, high=1e4))


@node(
    inputs={"a": NE},
    out=TILED,
    dims=MORE_ROWS,
    params=REPEATS,
    graph=lambda g, a, case: g.op("repeat", a, g.new(case.type, Tensor(TILED).shape(case))),
    arithmetic="exact",
    dtypes=BOTH,
)
def repeat(a: Array, r3: int, r2: int, r1: int, r0: int) -> Values:
    return np.tile(a, (r3, r2, r1, r0))


@node(
    inputs={"a": TILED},
    dims=MORE_ROWS,
    params=REPEATS,
    graph=lambda g, a, case: g.op("repeat_back", a, g.new("F32", Tensor(NE).shape(case))),
)
def repeat_back(a: Array, case: Case) -> Values:
    split = a.reshape(case.r3, case.n3, case.r2, case.n2, case.r1, case.n1, case.r0, case.n0)
    return split.sum(axis=(0, 2, 4, 6))


def _concat(axis: int) -> None:
    def along(size: str) -> tuple[str, ...]:
        return tuple(size if name == f"n{axis}" else name for name in NE)

    node(
        f"concat_{axis}",
        ggml_op="CONCAT",
        inputs={"a": NE, "b": along("more")},
        out=along(f"n{axis} + more"),
        dims={"more": 130 if axis < 2 else 5},
        graph=lambda g, a, b: g.op("concat", a, b, axis),
        dtypes=BOTH,
        **COPY,
    )(lambda a, b: np.concatenate([a, b], axis=3 - axis))


for _axis in range(4):
    _concat(_axis)


def _gather(table: Array, ids: Array) -> Values:
    return np.take_along_axis(table, ids[..., None], axis=2)


def _decoded_bound(case: Case, fmt: Format, arrays: Inputs, precision: Precision) -> list[Interval]:
    rows = _gather(arrays["table"], arrays["ids"])
    decoded = dequantize(fmt, rows.reshape(-1, rows.shape[-1]), precision)
    return [
        Interval(
            *(part.reshape(*rows.shape[:-1], -1) for part in (decoded.answer, decoded.low, decoded.high))
        )
    ]


_GATHER: dict[str, Any] = {"ggml_op": "GET_ROWS", "dims": {"picks": 130}, "strided": True}
_PICKS, _PICKED = indices(("n3", "n2", "picks"), "n1"), ("n3", "n2", "picks", "n0")
node(
    "get_rows_4d",
    inputs={"table": Tensor(NE, "packed"), "ids": _PICKS},
    out=_PICKED,
    types=EVERY_TYPE,
    arithmetic="exact",
    bound=_decoded_bound,
    **_GATHER,
)(_gather)
node(
    "get_rows_i32",
    inputs={"table": Tensor(NE, "i32"), "ids": _PICKS},
    out=Tensor(_PICKED, "i32"),
    arithmetic="exact",
    **_GATHER,
)(_gather)


@node(
    inputs={"grad": ("picks", "n0"), "ids": indices(("picks",), "n1")},
    out=("n1", "n0"),
    dims={"picks": 130},
    graph=lambda g, grad, ids, n1, n0: g.op("get_rows_back", grad, ids, g.new("F32", (n1, n0))),
)
def get_rows_back(grad: Array, ids: Array, n1: int) -> Values:
    return (np.arange(n1)[:, None] == ids) @ grad


def _scatter(rows: Array, ids: Array, cache: Array) -> Values:
    cache = cache.copy()
    np.put_along_axis(
        cache,
        np.tile(ids, (len(cache) // len(ids), cache.shape[1] // ids.shape[1], 1))[..., None],
        rows,
        axis=2,
    )
    return cache


def _set_rows(name: str, ids: str, rows: str | None, dtypes: tuple[str, ...]) -> None:
    cache = ("n3 * r3", "n2 * r2", "n1 + spare - 1", "n0")
    node(
        name,
        ggml_op="SET_ROWS",
        inputs={"rows": Tensor((*cache[:2], "n1", "n0"), rows), "ids": Tensor(NE[:3], ids), "cache": cache},
        out={"cache": cache},
        dims={"spare": 40, "n2": 3, "n3": 2},
        params={"r2": [1, 2], "r3": [1, 2]},
        fill=lambda c, rng: {"ids": distinct_rows(rng, (c.n3, c.n2, c.n1), c.n1 + c.spare - 1)},
        graph=lambda g, rows, ids, cache: g.op("set_rows", cache, rows, ids),
        arithmetic="exact",
        strided=True,
        dtypes=dtypes,
    )(_scatter)


_set_rows("set_rows_4d", "i64", "f32", ALL)
_set_rows("set_rows_i32", "i32", "f32", BOTH)
_set_rows("set_rows_halves", "i32", None, ("f16",))

_INSIDE = ("n3", "n2 + 1", "n1 + skip", "n0 + 2 * skip")


def _paste(name: str, keeps: int) -> None:
    def reference(a: Array, b: Array, skip: int) -> Values:
        out = a.copy()
        out[:, 1:, skip:, skip:-skip] = b + keeps * a[:, 1:, skip:, skip:-skip]
        return out

    node(
        name,
        inputs={"a": _INSIDE, "b": NE},
        out=_INSIDE,
        graph=lambda g, a, b, skip: g.op(name, a, b, *a.nb[1:], a.nb[2] + skip * (a.nb[1] + WORD)),
        arithmetic="float" if keeps else "exact",
        in_models=False,
    )(reference)


_paste("set", 0)
_paste("acc", 1)


@node(inputs={"a": ("n3", "n2", 1, "n1")}, out=("n3", "n2", "n1", "n1"), arithmetic="exact")
def diag(a: Array) -> Values:
    return a * np.eye(a.shape[-1])


@node(
    inputs={"a": ("n3", "n2", "n1", "n1")},
    out=("n3", "n2", "n1", "n1"),
    params={"part": [0, 1, 2, 3]},
    op_params=["part"],
    arithmetic="exact",
)
def tri(a: Array, part: int) -> Values:
    """The upper triangle with and without the diagonal, and then the lower."""
    return np.triu(a, part) if part < 2 else np.tril(a, 2 - part)


@node(
    inputs={"a": NE},
    out=("n3 + p3", "n2 + p2", "n1 + p1", "n0 + p0"),
    params={"p0": [0, 1, 29], "p1": [3, 0], "p2": [0, 1], "p3": [0, 1], "circular": [0]},
    op_params=[None, "p0", None, "p1", None, "p2", None, "p3", "circular"],
    closed=["circular"],
    **COPY,
)
def pad(a: Array, p0: int, p1: int, p2: int, p3: int) -> Values:
    return np.pad(a, [(0, p3), (0, p2), (0, p1), (0, p0)])


@node(
    inputs={"a": (*NE[:3], "n0 + 9")},
    out=(*NE[:3], "n0 + 9 + left + right"),
    params={"left": [0, 9], "right": [3, 1]},
    arithmetic="exact",
)
def pad_reflect_1d(a: Array, left: int, right: int) -> Values:
    return np.pad(a, [(0, 0)] * 3 + [(left, right)], "reflect")


_ROLLED = ("n3 + 1", "n2 + 1", "n1 + 2", "n0 + 3")


@node(
    inputs={"a": _ROLLED},
    out=_ROLLED,
    params={"s0": [3, -2, 0], "s1": [0, -2, 1], "s2": [0, 1], "s3": [0, -1]},
    arithmetic="exact",
)
def roll(a: Array, s0: int, s1: int, s2: int, s3: int) -> Values:
    return np.roll(a, (s3, s2, s1, s0), (0, 1, 2, 3))
