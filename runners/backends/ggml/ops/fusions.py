"""Runs of nodes that backends turn into one kernel, in the form that llama.cpp builds them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.base import Inputs
from gate.engine.ops.tensor import Tensor
from gate.reference.block_formats import Format
from gate.reference.floats import FLOAT32_ULP, Array, Interval
from gate.reference.ops.elementwise import GATE_ULPS, STEEPEST_SLOPE
from gate.reference.ops.matmul import matmul
from gate.reference.precision import Precision
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import GgmlTensor
from gate.runners.backends.ggml.ops.attention import (
    HEADS,
    NEOX,
    NORMAL,
    ROPE_PARAMS,
    rope_graph,
    rope_inputs,
    rotate,
)
from gate.runners.backends.ggml.ops.base import NE, Function, Values, distinct_rows, node, sigmoid, softmax
from gate.runners.backends.ggml.ops.elementwise import silu
from gate.runners.backends.ggml.ops.products import EXPERTS, IDS, SIZES, experts_bound, fill_experts
from gate.runners.backends.ggml.ops.recurrent import CONV, ssm_conv
from gate.runners.backends.ggml.ops.reductions import rms_norm

EPS = 1e-6
ROW = ("n0",)


def fused(name: str = "", **keywords: Any) -> Callable[[Function], Function]:
    return node(name, ggml_op="FUSED", **keywords)


@fused(
    inputs={"a": NE, "weight": ROW, "residual": NE},
    graph=lambda g, a, weight, residual: g.op("add", g.op("mul", g.op("rms_norm", a, EPS), weight), residual),
    strided=True,
)
def rms_norm_mul_add(a: Array, weight: Array, residual: Array) -> Values:
    return rms_norm(a, EPS) * weight + residual


def _norm_by_head_graph(g: GgmlGraph, a: GgmlTensor, weight: GgmlTensor, is_reused: bool) -> GgmlTensor:
    normed = g.op("rms_norm", a, EPS)
    scaled = g.op("mul", normed, weight)
    return g.op("sub", scaled, normed) if is_reused else scaled


@fused(
    inputs={"a": NE, "weight": NE[1:]},
    params={"is_reused": [False, True]},  # the norm then has a second reader, which a fusion must not forget
    graph=_norm_by_head_graph,
    strided=True,
)
def rms_norm_by_head(a: Array, weight: Array, is_reused: bool) -> Values:
    normed = rms_norm(a, EPS)
    return normed * weight - normed if is_reused else normed * weight


@fused(
    inputs={"a": NE, "residual": NE, "weight": ROW},
    graph=lambda g, a, residual, weight: g.op("mul", g.op("rms_norm", g.op("add", a, residual), EPS), weight),
)
def add_rms_norm_mul(a: Array, residual: Array, weight: Array) -> Values:
    return rms_norm(a + residual, EPS) * weight


@fused(
    inputs=dict.fromkeys("abcd", NE),
    graph=lambda g, a, b, c, d: g.op("add", g.op("add", g.op("add", a, b), c), d),
)
def add_chain(a: Array, b: Array, c: Array, d: Array) -> Values:
    return a + b + c + d


@fused(inputs={"a": NE}, graph=lambda g, a: g.op("scale", g.op("tanh", g.op("scale", a, 1 / 32)), 32.0))
def soft_cap(a: Array) -> Values:
    return 32 * np.tanh(a / 32)


@fused(inputs={"a": NE, "b": NE}, graph=lambda g, a, b: g.op("mul", g.op("sigmoid", a), b))
def sigmoid_mul(a: Array, b: Array) -> Values:
    return sigmoid(a) * b


@fused(**CONV, graph=lambda g, x, kernel: g.op("silu", g.op("ssm_conv", x, kernel)))
def ssm_conv_silu(x: Array, kernel: Array) -> Values:
    return silu(ssm_conv(x, kernel))


_ONE_SEQUENCE = (1, *HEADS[1:])
_CACHE = Tensor(("tokens + spare - 1", f"heads * ({HEADS[3]})"), "f16")


def _rope_into_cache_graph(g: GgmlGraph, *tensors: GgmlTensor, case: Case) -> GgmlTensor:
    a, positions, factors, weight, slots, cache = tensors
    if case.has_norm:
        a = g.op("mul", g.op("rms_norm", a, EPS), weight)
    turned = rope_graph(g, a, positions, factors, case)
    rows = g.op("view_2d", turned, cache.ne[0], case.tokens, turned.nb[2], 0)
    return g.op("set_rows", cache, rows, slots)


@fused(
    inputs=rope_inputs()
    | {"a": _ONE_SEQUENCE, "weight": HEADS[3:], "slots": Tensor(("tokens",), "i64"), "cache": _CACHE},
    out={"cache": _CACHE},
    dims={"tokens": 40, "heads": 9, "spare": 9},
    params=ROPE_PARAMS | {"mode": [NORMAL, NEOX], "offset": [0], "has_norm": [False, True]},
    fill=lambda case, rng: {"slots": distinct_rows(rng, (case.tokens,), case.tokens + case.spare - 1)},
    graph=_rope_into_cache_graph,
)
def rope_into_cache(
    a: Array, positions: Array, factors: Array, weight: Array, slots: Array, cache: Array, case: Case
) -> Values:
    normed = rms_norm(a, EPS) * weight if case.has_norm else a
    cache[slots] = rotate(normed, positions, factors, case).reshape(case.tokens, -1)
    return cache


def _routing_graph(g: GgmlGraph, logits: GgmlTensor, case: Case) -> tuple[GgmlTensor, GgmlTensor]:
    probabilities = g.op("soft_max", logits)
    by_expert = g.op("reshape_3d", probabilities, 1, case.experts, case.tokens)
    ids = g.view(g.op("argsort", probabilities, 1), (case.tokens, case.used))
    weights = g.op("get_rows", by_expert, ids)
    if case.normalised:
        weights = g.op("reshape_2d", weights, case.used, case.tokens)
        total = g.op("clamp", g.op("sum_rows", weights), 2.0**-14, float("inf"))
        weights = g.op("reshape_3d", g.op("div", weights, total), 1, case.used, case.tokens)
    return weights, g.op("cont", ids)


def _spread_logits(case: Case, rng: np.random.Generator) -> Inputs:
    """No two experts tie."""
    return {"logits": distinct_rows(rng, (case.tokens, case.experts), case.experts) * 8 / case.experts - 4}


@fused(
    inputs={"logits": ("tokens", "experts")},
    out={"weights": ("tokens", "used"), "ids": Tensor(("tokens", "used"), "i32")},
    dims={"tokens": 260},
    params={"experts": [8, 32, 128, 60, 256], "used": [2, 1, 8], "normalised": [True, False]},
    fill=_spread_logits,
    graph=_routing_graph,
)
def top_k_routing(logits: Array, used: int, normalised: bool) -> tuple[Array, Array]:
    ids = np.argsort(-logits)[:, :used]
    weights = np.take_along_axis(softmax(logits), ids, -1)
    return weights / weights.sum(-1, keepdims=True) if normalised else weights, ids


def _centre_and_radius(bound: Interval) -> tuple[Array, Array]:
    return bound.answer, np.maximum(bound.high - bound.answer, bound.answer - bound.low)


def _plus(product: Interval, bias: Array) -> Interval:
    answer, radius = _centre_and_radius(product)
    return Interval.around(answer + bias, radius + 2 * FLOAT32_ULP * (np.abs(answer) + radius + np.abs(bias)))


def _gated(gate: Interval, up: Interval) -> Interval:
    (g, g_error), (u, u_error) = _centre_and_radius(gate), _centre_and_radius(up)
    with np.errstate(invalid="ignore"):
        error = STEEPEST_SLOPE * g_error + (GATE_ULPS + 1) * FLOAT32_ULP * np.abs(g)
        return Interval.around(silu(g) * u, error * (np.abs(u) + u_error) + np.abs(silu(g)) * u_error)


def _gate_up_bound(case: Case, fmt: Format, arrays: Inputs, precision: Precision) -> list[Interval]:
    return [_gated(*(matmul(fmt, arrays[name], arrays["x"], precision) for name in ("gate", "up")))]


def _experts_bound(case: Case, fmt: Format, arrays: Inputs, precision: Precision) -> list[Interval]:
    x, ids = arrays["x"], arrays["ids"]
    gate, up = (
        _plus(experts_bound(case, fmt, arrays[name], x, ids, precision), arrays[f"{name}_bias"][ids])
        for name in ("gate", "up")
    )
    return [_gated(gate, up)]


def _experts_graph(g: GgmlGraph, *tensors: GgmlTensor) -> GgmlTensor:
    gate, up, gate_bias, up_bias, x, ids = tensors
    biased = (
        g.op("add_id", g.op("mul_mat_id", w, x, ids), b, ids) for w, b in ((gate, gate_bias), (up, up_bias))
    )
    return g.op("swiglu_split", *biased)


# Backends fuse these for a few tokens at most.
_PRODUCT: dict[str, Any] = {"types": ("F16", "Q4_0", "Q8_0", "Q4_K"), "arithmetic": "product"}
_DENSE = {"rows": SIZES["rows"], "cols": SIZES["cols"], "batch": 3}
_W, _X, _Y = Tensor(("rows", "cols"), "packed"), ("batch", "cols"), ("batch", "rows")
fused(
    "mul_mat_bias",
    inputs={"w": _W, "x": _X, "bias": ("rows",)},
    out=_Y,
    dims=_DENSE,
    bound=lambda case, fmt, a, precision: [_plus(matmul(fmt, a["w"], a["x"], precision), a["bias"])],
    graph=lambda g, w, x, bias: g.op("add", g.op("mul_mat", w, x), bias),
    **_PRODUCT,
)(lambda: None)
fused(
    "gate_up",
    inputs={"gate": _W, "up": _W, "x": _X},
    out=_Y,
    dims=_DENSE,
    bound=_gate_up_bound,
    graph=lambda g, gate, up, x: g.op("swiglu_split", g.op("mul_mat", gate, x), g.op("mul_mat", up, x)),
    **_PRODUCT,
)(lambda: None)
fused(
    "gate_up_experts",
    inputs={"gate": EXPERTS, "up": EXPERTS}
    | dict.fromkeys(("gate_bias", "up_bias"), EXPERTS.axes[:2])
    | {"x": ("batch", 1, "cols"), "ids": IDS},
    out=("batch", "used", "rows"),
    dims=_DENSE | {"used": 4, "spare": 5},
    fill=fill_experts,
    bound=_experts_bound,
    graph=_experts_graph,
    **_PRODUCT,
)(lambda: None)
