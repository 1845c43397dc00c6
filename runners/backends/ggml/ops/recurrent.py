"""State-space models, linear attention, and DeepSeek's hyper-connections.

A scan's result is its outputs and then its last state, flattened into one tensor.
"""

from typing import Any

import numpy as np

from gate.engine.case import Case
from gate.engine.ops.tensor import Tensor
from gate.reference.floats import Array
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import GgmlTensor
from gate.runners.backends.ggml.ops.base import Values, aligned, node, ranged, sigmoid, softmax, survives

CONV: dict[str, Any] = {
    "inputs": {"x": ("sequences", "channels", "tokens + taps - 1"), "kernel": ("channels", "taps")},
    "out": ("sequences", "tokens", "channels"),
    "dims": {"channels": 1536, "tokens": 130, "sequences": 4},
    "params": {"taps": [4, 3]},
    "regimes": aligned(channels=128),
}
STREAMS = 4  # of a hyper-connection


@node(**CONV)
def ssm_conv(x: Array, kernel: Array) -> Values:
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel.shape[1], axis=-1, subok=True)
    return (windows * kernel[:, None]).sum(-1).swapaxes(-1, -2)


def _joined(outputs: list[Array], state: Array) -> Values:
    return np.concatenate([np.stack(outputs, axis=1).ravel(), state.ravel()])


def _selective_scan(
    states: Array, x: Array, dt: Array, a: Array, b: Array, c: Array, ids: Array, case: Case
) -> Values:
    state, outputs, dt = states[ids], [], np.logaddexp(dt, 0)[..., None, None]
    b, c = (each.repeat(case.per_group, axis=2)[:, :, :, None] for each in (b, c))
    for t in range(case.tokens):
        state = state * np.exp(dt[:, t] * a[:, None]) + b[:, t] * (x[:, t, :, :, None] * dt[:, t])
        outputs.append((state * c[:, t]).sum(-1))
    return _joined(outputs, state)


def _ssm_scan(name: str, decays: str | int, sizes: dict[str, list[int]], **keywords: Any) -> None:
    heads, mixing = "groups * per_group", ranged(("sequences", "tokens", "groups", "state"), -2, 2)
    node(
        name,
        ggml_op="SSM_SCAN",
        inputs={
            "states": ranged(("slots", heads, "width", "state"), -4, 4),
            "x": ranged(("sequences", "tokens", heads, "width"), -4, 4),
            "dt": ranged(("sequences", "tokens", heads), -6, 2),
            "a": ranged((heads, decays), -4, -0.01),
            "b": mixing,
            "c": mixing,
            "ids": Tensor(("sequences",), "i32", below="slots"),
        },
        out=(f"sequences * {heads} * width * (tokens + state)",),
        params=sizes,
        graph=lambda g, *tensors: g.op("ssm_scan", *tensors, 1),
        sliced=("x", "b", "c"),
        **keywords,
    )(_selective_scan)


_SEQUENCES = {"tokens": 33, "sequences": 3}
_ssm_scan(
    "ssm_scan",
    1,
    {"state": [128], "width": [16, 64], "groups": [1, 2]},
    dims=_SEQUENCES | {"slots": 3, "per_group": 4},
)
_ssm_scan(
    "ssm_scan_mamba1",
    "state",
    {"state": [16], "width": [1], "groups": [1]},
    dims=_SEQUENCES | {"slots": 3, "per_group": 512},
    multiple_of={"per_group": 8},
    regimes=aligned(per_group=128),
)


def _delta_graph(g: GgmlGraph, *tensors: GgmlTensor, case: Case) -> GgmlTensor:
    if survives(g, lambda: g.op("gated_delta_net", *tensors, 1), key="gated_delta_net takes a 4D state"):
        return g.op("gated_delta_net", *tensors, 1)
    *others, state = tensors
    flat = g.op("reshape_3d", state, state.ne[0] * state.ne[1] * state.ne[2], 1, case.sequences)
    return g.op("gated_delta_net", *others, flat)


def _unit_keys(case: Case, rng: np.random.Generator) -> dict[str, Array]:
    """The rule is stable only for keys of unit length, which a model gives it."""
    k = rng.standard_normal((case.sequences, case.tokens, case.key_heads, case.width))
    return {"k": k / np.linalg.norm(k, axis=-1, keepdims=True)}


_TOKENS = ("sequences", "tokens", "key_heads * copies")


@node(
    inputs={
        "q": ranged(("sequences", "tokens", "key_heads", "width"), -1, 1),
        "k": ("sequences", "tokens", "key_heads", "width"),
        "v": ranged((*_TOKENS, "width"), -4, 4),
        "gate": ranged((*_TOKENS, "1 + (width - 1) * per_channel"), -2, 0),
        "beta": ranged((*_TOKENS, 1), 0, 1),
        "state": ranged(("sequences", _TOKENS[2], "width", "width"), -2, 2),
    },
    out=("sequences * key_heads * copies * width * (tokens + width)",),
    dims=_SEQUENCES | {"key_heads": 3},
    params={"width": [32, 16, 64], "copies": [1, 2], "per_channel": [0, 1]},
    fill=_unit_keys,
    graph=_delta_graph,
    sliced=("q", "k", "v"),
)
def gated_delta_net(
    q: Array, k: Array, v: Array, gate: Array, beta: Array, state: Array, case: Case
) -> Values:
    """The state is stored transposed: a row for each channel of v."""
    q, k = (np.tile(each, (1, 1, case.copies, 1))[..., None] for each in (q, k))
    outputs = []
    for t in range(case.tokens):
        state = state * np.exp(gate[:, t, :, None])
        delta = (v[:, t, :, :, None] - state @ k[:, t]) * beta[:, t, :, None]
        state = state + delta * k[:, t].swapaxes(-1, -2)
        outputs.append((state @ q[:, t])[..., 0] / case.width**0.5)
    return _joined(outputs, state)


_HEADS = ("sequences * tokens", "heads", "width")
_VECTORS, _DECAY = ranged(_HEADS, -2, 2), ranged(_HEADS, 0, 1)
_STATE = ranged(("sequences", "heads * width * width"), -2, 2)
_LINEAR: dict[str, Any] = {
    "out": ("sequences * heads * width * (tokens + width)",),
    "dims": {"tokens": 17, "sequences": 3, "heads": 3},
}


def _by_token(case: Case, *arrays: Array) -> list[Array]:
    return [a.reshape(case.sequences, case.tokens, case.heads, case.width, 1) for a in arrays]


@node(
    inputs={
        "k": _VECTORS,
        "v": _VECTORS,
        "r": _VECTORS,
        "bonus": ranged(_HEADS[1:], -2, 2),
        "decay": _DECAY,
        "state": _STATE,
    },
    params={"width": [64]},
    graph=lambda g, *tensors: g.op("rwkv_wkv6", *tensors),
    **_LINEAR,
)
def rwkv_wkv6(k: Array, v: Array, r: Array, bonus: Array, decay: Array, state: Array, case: Case) -> Values:
    k, v, r, decay = _by_token(case, k, v, r, decay)
    state, outputs = state.reshape(case.sequences, case.heads, case.width, case.width), []
    for t in range(case.tokens):
        outer = k[:, t] * v[:, t].swapaxes(-1, -2)
        outputs.append((r[:, t] * (outer * bonus[..., None] + state)).sum(-2))
        state = state * decay[:, t] + outer
    return _joined(outputs, state)


@node(
    inputs={"k": _VECTORS, "v": _VECTORS, "q": _VECTORS, "decay": _DECAY, "state": _STATE},
    params={"width": [64], "scale": [0.125]},
    graph=lambda g, *tensors, scale: g.op("gated_linear_attn", *tensors, scale),
    **_LINEAR,
)
def gated_linear_attn(k: Array, v: Array, q: Array, decay: Array, state: Array, case: Case) -> Values:
    k, v, q, decay = _by_token(case, k, v, q, decay)
    state, outputs = state.reshape(case.sequences, case.heads, case.width, case.width), []
    for t in range(case.tokens):
        state = state * decay[:, t] + k[:, t] * v[:, t].swapaxes(-1, -2)
        outputs.append((q[:, t] * case.scale * state).sum(-2))
    return _joined(outputs, state)


_MIXES = (2 + STREAMS) * STREAMS
_STREAMED = ("n1", STREAMS, "n0")


@node(
    inputs={
        "mixes": ranged(("n1", _MIXES), -8, 8),
        "scale": ranged((3,), -1, 1),
        "base": ranged((_MIXES,), -2, 2),
    },
    out=("n1", STREAMS, STREAMS),
    params={"eps": [1e-6], "rounds": [1, 20]},
    op_params=["eps", "rounds"],
)
def dsv4_hc_comb(mixes: Array, scale: Array, base: Array, eps: float, rounds: int) -> Values:
    """Sinkhorn's normalisation of a softmax."""
    logits = mixes[:, 2 * STREAMS :] * scale[2] + base[2 * STREAMS :]
    comb = softmax(logits.reshape(-1, STREAMS, STREAMS)) + eps
    for axis in [1, *[2, 1] * (rounds - 1)]:
        comb = comb / (comb.sum(axis, keepdims=True) + eps)
    return comb


@node(inputs={"x": _STREAMED, "weights": ("n1", STREAMS)}, out=("n1", "n0"))
def dsv4_hc_pre(x: Array, weights: Array) -> Values:
    return (x * weights[..., None]).sum(1)


@node(
    ggml_op="DSV4_HC_PRE",
    inputs={"x": _STREAMED, "gate": _STREAMED},
    out=("n1", "n0"),
    params={"scale": [0.25]},
    op_params=["scale"],
    graph=lambda g, x, gate, scale: g.op("dsv4_hc_pre_gated", x, gate, scale),
)
def dsv4_hc_pre_gated(x: Array, gate: Array, scale: float) -> Values:
    return scale * (x * sigmoid(gate)).sum(1)


@node(
    inputs={
        "x": ("n1", "n0"),
        "residual": _STREAMED,
        "post": ("n1", STREAMS),
        "comb": ("n1", STREAMS, STREAMS),
    },
    out=_STREAMED,
    params={"has_comb": [True, False]},
    graph=lambda g, x, residual, post, comb, has_comb: g.op(
        "dsv4_hc_post", x, residual, post, comb if has_comb else None
    ),
)
def dsv4_hc_post(x: Array, residual: Array, post: Array, comb: Array, has_comb: bool) -> Values:
    return x[:, None] * post[..., None] + (comb.swapaxes(1, 2) @ residual if has_comb else residual)
