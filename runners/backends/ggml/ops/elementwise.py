"""Functions of one element, gated linear units, and arithmetic between two tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gate.reference.floats import Array
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import GgmlTensor
from gate.runners.backends.ggml.ops.base import NE, Values, indices, node, ranged, sigmoid

BOTH = ("f32", "f16")
TILED = ("n3 * r3", "n2 * r2", "n1 * r1", "n0 * r0")  # NE, repeated along each axis
REPEATS = {"r0": [1, 1, 3], "r2": [1, 3], "r3": [1, 2]}
MORE_ROWS = {"n1": 9, "r1": 130}


def silu(x: Array) -> Values:
    return x * sigmoid(x)


def gelu(x: Array) -> Values:
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x))) / 2


def gelu_erf(x: Array) -> Values:
    from scipy.special import erf

    return x * (1 + erf(x / 2**0.5)) / 2


def gelu_quick(x: Array) -> Values:
    return x * sigmoid(1.702 * x)


def relu(x: Array) -> Values:
    return np.maximum(x, 0)


def _hardsigmoid(x: Array) -> Values:
    return np.clip(x / 6 + 0.5, 0, 1)


def _unary(name: str, function: Callable[..., Any], *, a: Any = NE, **keywords: Any) -> None:
    node(name, inputs={"a": a}, in_place=True, **keywords)(function)


_EXACT = {
    "abs": np.abs,
    "sgn": np.sign,
    "neg": np.negative,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}
for _name, _function in _EXACT.items():
    _unary(_name, _function, arithmetic="exact", strided=True)
_unary("relu", relu, arithmetic="exact", strided=True, dtypes=BOTH)
_unary("step", lambda a: a > 0, arithmetic="exact", strided=True)
_unary("round", lambda a: np.sign(a) * np.floor(np.abs(a) + 0.5), arithmetic="exact", strided=True)
_unary("tanh", np.tanh, strided=True)
_unary("sigmoid", sigmoid, strided=True)
_unary("elu", lambda a: np.where(a > 0, a, np.exp(np.minimum(a, 0)) - 1), strided=True)
_unary("silu_4d", silu, ggml_op="SILU", strided=True, dtypes=BOTH)
_unary("gelu_4d", gelu, ggml_op="GELU", strided=True, arithmetic="gelu")
_unary("gelu_quick", gelu_quick, strided=True, arithmetic="gelu")
_unary("gelu_erf", gelu_erf, strided=True)
_unary("hardsigmoid", _hardsigmoid, strided=True)
_unary("hardswish", lambda a: a * _hardsigmoid(a), strided=True)
_unary("exp", np.exp, strided=True)
_unary("expm1", lambda a: np.exp(a) - 1, strided=True)
_unary("softplus", lambda a: np.logaddexp(a, 0), strided=True)
_unary("sqr", np.square, strided=True)
_unary("sqrt", np.sqrt, a=ranged(NE, 0), strided=True)
_unary("log", np.log, a=ranged(NE, 1e-6), strided=True)
_unary("sin", np.sin, a=ranged(NE, -100, 100), strided=True)
_unary("cos", np.cos, a=ranged(NE, -100, 100), strided=True)


def _scale_graph(g: GgmlGraph, a: GgmlTensor, factor: float, bias: float) -> GgmlTensor:
    return g.op("scale_bias", a, factor, bias) if bias else g.op("scale", a, factor)


_unary(
    "scale",
    lambda a, factor, bias: a * factor + bias,
    params={"factor": [2.0, 0.088, 0.0], "bias": [0.0, 0.0, -1.5]},
    op_params=["factor", "bias"],
    graph=_scale_graph,
)
_unary(
    "leaky_relu",
    lambda a, slope: np.where(a > 0, a, a * slope),
    params={"slope": [0.1]},
    op_params=["slope"],
    graph=lambda g, a, slope: g.op("leaky_relu", a, slope, False),
)
_unary(
    "fill",
    lambda a, value: np.full(a.shape, value),
    params={"value": [0.0, -2.5]},
    op_params=["value"],
    arithmetic="exact",
    dtypes=BOTH,
)


# In some versions its result is a view of its input, so it is always in place.
@node(
    inputs={"a": NE},
    params={"low": [-0.5, 2.0**-14], "high": [0.75, 7.0], "view": ["in_place"]},
    op_params=["low", "high"],
    arithmetic="exact",
    dtypes=BOTH,
)
def clamp(a: Array, low: float, high: float) -> Values:
    return np.clip(a, low, high)


@node(inputs={"a": NE}, params={"alpha_n": [0.8], "alpha_p": [0.25], "beta": [0.5], "eps": [-1e-6]})
def xielu(a: Array, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Values:
    negative = (np.exp(np.minimum(a, eps)) - 1 - a) * (beta + np.logaddexp(alpha_n, 0))
    return np.where(a > 0, np.logaddexp(alpha_p, 0) * a * a, negative) + beta * a


@node(inputs={"grad": NE, "a": NE})
def silu_back(grad: Array, a: Array) -> Values:
    gate = sigmoid(a)
    return grad * gate * (1 + a * (1 - gate))


@node(inputs={"grad": NE, "a": NE})
def sigmoid_back(grad: Array, a: Array) -> Values:
    gate = sigmoid(a)
    return grad * gate * (1 - gate)


def _glu(name: str, activation: Callable[[Array], Array], **keywords: Any) -> None:
    """The gate and the values come as two tensors, or as the halves of one."""

    def halves(a: Array, swapped: int) -> Values:
        gate, up = np.split(a, 2, axis=-1)[:: -1 if swapped else 1]
        return activation(gate) * up

    node(
        name,
        inputs={"gate": NE, "up": NE},
        graph=lambda g, gate, up: g.op(f"{name}_split", gate, up),
        strided=True,
        **keywords,
    )(lambda gate, up: activation(gate) * up)
    node(
        f"{name}_halves",
        ggml_op=name.upper(),
        inputs={"a": (*NE[:3], "2 * n0")},
        params={"swapped": [0, 1]},
        op_params=[None, "swapped"],
        graph=lambda g, a, swapped: g.op(f"{name}_swapped" if swapped else name, a),
        strided=True,
        **keywords,
    )(halves)


_glu("reglu", relu)
_glu("swiglu", silu)
_glu("geglu", gelu, arithmetic="gelu")
_glu("geglu_quick", gelu_quick, arithmetic="gelu")
_glu("geglu_erf", gelu_erf)


@node(
    inputs={"gate": NE, "up": NE},
    params={"alpha": [1.702], "limit": [7.0, 0.5]},
    op_params=[None, None, "alpha", "limit"],
    strided=True,
)
def swiglu_oai(gate: Array, up: Array, alpha: float, limit: float) -> Values:
    gate = np.minimum(gate, limit)
    return gate * sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + 1)


@node(
    inputs={"gate": NE, "up": NE},
    params={"limit": [7.0, 0.5]},
    op_params=[None, None, None, "limit"],
    strided=True,
)
def swiglu_clamp(gate: Array, up: Array, limit: float) -> Values:
    return silu(np.minimum(gate, limit)) * np.clip(up, -limit, limit)


def _binary(name: str, function: np.ufunc, b: Any = NE) -> None:
    views = {"strided": True, "in_place": True, "permuted": ("a", "b"), "transposed": ("b",)}
    node(name, inputs={"a": NE, "b": b}, dtypes=BOTH, **views)(function)
    node(
        f"{name}_broadcast",
        ggml_op=name.upper(),
        inputs={"a": TILED, "b": b},
        out=TILED,
        dims=MORE_ROWS,
        params=REPEATS,
        graph=lambda g, a, b: g.op(name, a, b),
        dtypes=BOTH if name == "add" else ("f32",),
        **views,
    )(lambda a, b, r3, r2, r1, r0: function(a, np.tile(b, (r3, r2, r1, r0))))


_binary("add", np.add)
_binary("sub", np.subtract)
_binary("mul", np.multiply)
_binary("div", np.divide, ranged(NE, 1 / 64))


@node(
    inputs={"a": ("n1", "used", "n0"), "bias": ("experts", "n0"), "ids": indices(("n1", "used"), "experts")},
    out=("n1", "used", "n0"),
    dims={"experts": 130},
    in_place=True,
)
def add_id(a: Array, bias: Array, ids: Array) -> Values:
    return a + bias[ids]
