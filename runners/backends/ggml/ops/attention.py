"""Rotary embeddings, masked softmax, flash attention, and the ops of sparse attention."""

import math
from typing import Any

import numpy as np

from gate.engine.api.declaration import Limit
from gate.engine.case import Case
from gate.engine.ops.base import Inputs
from gate.engine.ops.tensor import Tensor
from gate.reference.floats import FLOAT16_MIN_NORMAL, Array
from gate.reference.ops.attention import HEADROOM
from gate.runners.backends.base import KernelFault
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.kernels import flash_attention
from gate.runners.backends.ggml.library import GgmlTensor
from gate.runners.backends.ggml.ops.base import NE, Values, distinct_rows, node, ranged, softmax

NORMAL, NEOX, MROPE, INTERLEAVED_MROPE = 0, 2, 8, 40  # GGML_ROPE_TYPE_*
HEADS = ("n3", "tokens", "heads", "offset + rotated + 2 * unrotated")
ROPE_PARAMS: dict[str, list[Any]] = {
    "rotated": [64, 128, 20],
    "unrotated": [0, 0, 6],
    "offset": [0, 0, 0, 32],
    "base": [1e4, 1e6],
    "context": [4096],
    "freq_scale": [1.0, 0.25],
    "ext_factor": [0.0, 0.0, 1.0],
    "attn_factor": [1.0, 1.25],
    "beta_fast": [32.0],
    "beta_slow": [1.0],
    "unrounded": [0],
    "has_factors": [False, True],
}
_YARN = ("context", "base", "freq_scale", "ext_factor", "attn_factor", "beta_fast", "beta_slow")
_SECTIONS = ("section0", "section1", "section2", "section3")
PARTIAL_SUMS, MIN_PART = 32, 4  # how many parts a sum over keys has at most, and their least length


def rotate(a: Array, positions: Array, factors: Array, case: Case, direction: int = 1) -> Values:
    half, pair = case.rotated // 2, np.arange(case.rotated // 2)
    by_pair = positions.reshape(-1, case.tokens)[_position_of_each_pair(case)].T[:, None]
    angle = (
        by_pair * case.base ** (-pair / half) * (case.freq_scale + (1 - case.freq_scale) * _yarn_ramp(case))
    )
    if case.has_factors:
        angle = angle / factors
    size = case.attn_factor * (1 - 0.1 * math.log(case.freq_scale) if case.ext_factor else 1)
    cos, sin = size * np.cos(angle), direction * size * np.sin(angle)
    first = case.offset + (2 * pair if case.mode == NORMAL else pair)
    second, out = first + (1 if case.mode == NORMAL else half), a.copy()
    out[..., first] = a[..., first] * cos - a[..., second] * sin
    out[..., second] = a[..., first] * sin + a[..., second] * cos
    return out


def _yarn_ramp(case: Case) -> Values:
    """How far each pair keeps its unscaled frequency."""
    if not case.ext_factor:
        return 0.0
    low, high = (
        case.rotated * math.log(case.context / (2 * math.pi * turns)) / (2 * math.log(case.base))
        for turns in (case.beta_fast, case.beta_slow)
    )
    if not case.unrounded:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(0, low), min(case.rotated - 1, high)
    ramp = 1 - np.clip((np.arange(case.rotated // 2) - low) / max(0.001, high - low), 0, 1)
    return case.ext_factor * ramp


def _position_of_each_pair(case: Case) -> list[int]:
    """M-RoPE gives each token four positions, and shares the pairs among them."""
    if not case.mode & MROPE:
        return [0] * (case.rotated // 2)
    sections = [getattr(case, name) for name in _SECTIONS]
    owners = [index for index, size in enumerate(sections) for _ in range(size)]
    if case.mode == INTERLEAVED_MROPE:
        owners = [at % 3 if at < 3 * sections[at % 3] else 3 for at in range(len(owners))]
    return [owners[pair % len(owners)] for pair in range(case.rotated // 2)]


def rope_graph(
    g: GgmlGraph, a: GgmlTensor, positions: GgmlTensor, factors: GgmlTensor, case: Case, back: str = ""
) -> GgmlTensor:
    is_old = g.library.version_numbers <= (0, 9, 4) and not g.library.constant("GGML_ROPE_TYPE_IMROPE")
    if case.mode == INTERLEAVED_MROPE and is_old:  # it would ignore that bit of the mode
        raise KernelFault("unsupported", "this version of ggml has no interleaved M-RoPE")
    tensors = (a, positions, factors if case.has_factors else None)
    numbers = (case.mode, *(case.params[name] for name in _YARN))
    if case.mode & MROPE:
        result = g.op(
            f"rope_multi{back}", *tensors, case.rotated, [case.params[n] for n in _SECTIONS], *numbers
        )
    else:
        result = g.op(f"rope_ext{back}", *tensors, case.rotated, *numbers)
    if case.offset:
        g.library.api.rope_set_offset(result, case.offset)
    if case.unrounded:
        g.library.api.rope_set_truncate(result, False)
    return result


def rope_inputs(positions: str = "tokens") -> dict[str, Any]:
    return {
        "a": HEADS,
        "positions": Tensor((positions,), "i32", low=0, high=4096),
        "factors": Tensor(("rotated // 2",), "f32", low=1, high=8),
    }


ROPE: dict[str, Any] = {"out": HEADS, "dims": {"tokens": 130, "heads": 33, "n3": 2}, "strided": True}
_ROPE_WORDS = [None, "rotated", "mode", "unrounded", *_YARN, *_SECTIONS, "offset"]
_PLAIN = ROPE_PARAMS | {"mode": [NORMAL, NEOX]}
_MULTI = (
    ROPE_PARAMS
    | {"mode": [MROPE, INTERLEAVED_MROPE]}
    | dict(zip(_SECTIONS, ([4], [3, 1], [3], [0]), strict=True))
)
for _name, _positions, _params in [("rope_4d", "tokens", _PLAIN), ("rope_multi", "4 * tokens", _MULTI)]:
    node(
        _name,
        ggml_op="ROPE",
        inputs=rope_inputs(_positions),
        params=_params,
        op_params=_ROPE_WORDS,
        closed=["mode"],
        graph=rope_graph,
        in_place=True,
        dtypes=("f32", "f16") if _params is _PLAIN else ("f32",),
        **ROPE,
    )(rotate)
node(
    "rope_back",
    inputs=rope_inputs(),
    params=_PLAIN,
    op_params=_ROPE_WORDS,
    closed=["mode"],
    graph=lambda g, a, positions, factors, case: rope_graph(g, a, positions, factors, case, "_back"),
    **ROPE,
)(lambda a, positions, factors, case: rotate(a, positions, factors, case, -1))


def _weights(logits: Array, mask: Array, sinks: Array, case: Case) -> Values:
    """logits is (n3, heads, queries, keys). A sink is a further logit of each head, which has no value."""
    heads = logits.shape[1]
    if case.max_bias:  # ALiBi: the mask holds distances, and each head has a slope
        whole = 1 << heads.bit_length() - 1
        steps = [head + 1 if head < whole else head - whole + 0.5 for head in range(heads)]
        mask = mask * 2.0 ** (-case.max_bias * np.array(steps) / whole)[:, None, None]
    logits = logits + mask
    if not case.has_sinks:
        return softmax(logits)
    sink = np.broadcast_to(sinks[:, None, None], (*logits.shape[:-1], 1), subok=True)
    return softmax(np.concatenate([logits, sink], axis=-1))[..., :-1]


def _mask(case: Case, rng: np.random.Generator, queries: int, keys: int) -> Inputs:
    """Causal, windowed or random. Each query sees some key."""
    last = np.arange(queries) + max(0, keys - queries)
    behind = np.minimum(last, keys - 1)[:, None] - np.arange(keys)
    kinds = [
        behind >= 0,
        (behind >= 0) & (behind < 1 + keys // 4),
        rng.random((case.n3, 1, queries, keys)) < 0.5,
    ]
    live = np.broadcast_to(kinds[case.seed % 3] | (behind == 0), (case.n3, 1, queries, keys))
    return {"mask": np.where(live, -np.abs(behind) * bool(case.params.get("max_bias")), -np.inf)}


def _soft_max_graph(
    g: GgmlGraph, a: GgmlTensor, mask: GgmlTensor, sinks: GgmlTensor, case: Case
) -> GgmlTensor:
    result = g.op("soft_max_ext", a, mask, case.scale, case.max_bias)
    if case.has_sinks:
        g.library.api.soft_max_add_sinks(result, sinks)
    return result


_BIASES: dict[str, list[Any]] = {"max_bias": [0.0, 0.0, 8.0], "has_sinks": [False, False, True]}
node(
    "soft_max_4d",
    ggml_op="SOFT_MAX",
    inputs={"a": NE},
    params={"scale": [1.0, 0.125]},
    op_params=["scale"],
    graph=lambda g, a, scale: g.op("soft_max_ext", a, None, scale, 0.0),
    in_place=True,
)(lambda a, scale: softmax(a * scale))
for _dtype in ("f32", "f16"):
    node(
        f"soft_max_mask_{_dtype}",
        ggml_op="SOFT_MAX",
        inputs={"a": NE, "mask": Tensor(("n3", 1, "n1", "n0"), _dtype), "sinks": ("n2",)},
        params={"scale": [1.0, 0.125], **_BIASES},
        op_params=["scale", "max_bias"],
        fill=lambda case, rng: _mask(case, rng, case.n1, case.n0),
        graph=_soft_max_graph,
        in_place=True,
    )(lambda a, mask, sinks, case: _weights(a * case.scale, mask, sinks, case))


def _attend(q: Array, k: Array, v: Array, mask: Array, sinks: Array, case: Case) -> Values:
    if not case.has_mask:
        mask = np.zeros(mask.shape)
    seen = np.flatnonzero(np.isfinite(mask).any(axis=(0, 1, 2)))  # most of a new cache is unused
    k, v, mask = k[:, :, seen], v[:, :, seen], mask[..., seen]
    logits = q @ k.repeat(case.group, axis=1).swapaxes(-1, -2) * case.scale
    if case.softcap:
        logits = case.softcap * np.tanh(logits / case.softcap)
    weights, v = _weights(logits, mask, sinks, case), v.repeat(case.group, axis=1)
    out = weights @ v
    return np.swapaxes(out + (_running_sums_error(weights, v) + _headroom_error(out)), 1, 2)


def _headroom_error(out: Array) -> Values:
    """Zero, with what sums that are held scaled down lose where they are subnormal in float16."""
    subnormal = np.minimum(np.abs(out), FLOAT16_MIN_NORMAL)
    return (subnormal * 1.0 - subnormal) * HEADROOM


def _running_sums_error(weights: Array, v: Array) -> Values:
    """Zero, with the rounding errors of a running sum over the keys, which a kernel may keep in float16."""
    keys = v.shape[2]
    step = min(keys, max(MIN_PART, -(-keys // PARTIAL_SUMS)))
    used = keys - keys % step
    by_part = weights[..., :used].reshape(*weights.shape[:-1], -1, step).swapaxes(2, 3)
    running = (by_part @ v[:, :, :used].reshape(*v.shape[:2], -1, step, v.shape[3])).cumsum(axis=2)
    return (running * 1.0 - running).sum(axis=2) * step**0.5  # a part has `step` roundings


def _flash_graph(
    g: GgmlGraph, q: GgmlTensor, k: GgmlTensor, v: GgmlTensor, mask: GgmlTensor, sinks: GgmlTensor, case: Case
) -> GgmlTensor:
    masking = (mask, case.scale, case.max_bias) if case.has_mask else (None, case.scale, 0.0)
    result = flash_attention(g, q, k, v, *masking, case.softcap)
    if case.has_sinks:
        g.library.api.flash_attn_ext_add_sinks(result, sinks)
    return result


def _flash(name: str, widths: dict[str, list[int]], regimes: dict[str, dict[str, Limit]]) -> None:
    values = "value_width" if "value_width" in widths else "width"
    node(
        name,
        ggml_op="FLASH_ATTN_EXT",
        inputs={
            "q": ranged(("n3", "kv_heads * group", "batch", "width"), -4, 4),
            "k": Tensor(("n3", "kv_heads", "keys", "width"), "f16", low=-2, high=2),
            "v": Tensor(("n3", "kv_heads", "keys", values), "f16", low=-4, high=4),
            "mask": Tensor(("n3", 1, "batch", "keys"), "f16"),
            "sinks": ranged(("kv_heads * group",), -4, 8),
        },
        out=("n3", "batch", "kv_heads * group", values),
        dims={"n3": 2, "kv_heads": 3, "group": 8, "batch": 130, "keys": 1024},
        params={
            **widths,
            "has_mask": [True, True, False],
            "scale": [0.125, 0.05],
            "softcap": [0.0, 0.0, 5.0],
            **_BIASES,
        },
        op_params=["scale", "max_bias", "softcap"],
        fill=lambda case, rng: _mask(case, rng, case.batch, case.keys),
        regimes=regimes,
        graph=_flash_graph,
        arithmetic="half",
        permuted=("q", "k", "v"),
    )(_attend)


# llama.cpp pads its cache to 256 keys. Kernels split a long cache for one token, and tile a prompt's tokens.
_ONE_HEAD = dict.fromkeys(("n3", "kv_heads"), Limit(max=1))
_DECODE = _ONE_HEAD | {"batch": Limit(max=1), "keys": Limit(min=512, multiple_of=256)}
_PROMPT = _ONE_HEAD | {"group": Limit(max=2), "batch": Limit(min=64), "keys": Limit(max=70)}
_PADDED = {"n3": Limit(max=1), "keys": Limit(max=256, multiple_of=256), "batch": Limit(max=9)}
_flash(
    "flash_attn_4d",
    {"width": [64, 128, 80, 256]},
    {"aligned": _PADDED, "decode": _DECODE, "prompt": _PROMPT},
)
_flash(
    "flash_attn_unlike",
    {"width": [192], "value_width": [128]},
    {"aligned": _PADDED | _ONE_HEAD | {"group": Limit(multiple_of=8), "batch": Limit(max=3)}},
)


@node(
    inputs={
        "q": Tensor(("n3", "batch", "heads", "width"), "f32", low=-4, high=4),
        "k": Tensor(("n3", "keys", 1, "width"), low=-2, high=2),
        "weights": Tensor(("n3", 1, "batch", "heads"), "f32", low=-1, high=1),
        "mask": Tensor(("n3", 1, "batch", "keys"), "f16"),
    },
    out=Tensor(("n3", 1, "batch", "keys"), "f32"),
    dims={"n3": 2, "batch": 9, "keys": 260},
    params={"heads": [32, 64, 3], "width": [128]},
    fill=lambda case, rng: _mask(case, rng, case.batch, case.keys),
    arithmetic="half",
    dtypes=("f32", "f16"),
)
def lightning_indexer(q: Array, k: Array, weights: Array, mask: Array) -> Values:
    scores = np.maximum(q @ k[:, None, :, 0].swapaxes(-1, -2), 0)  # (n3, batch, heads, keys)
    return (weights[:, 0, :, None] @ scores).swapaxes(1, 2) + mask


@node(
    inputs={"mask": (*NE[:3], "picks + n0 - 1"), "ids": Tensor((*NE[:3], "picks"), "i32")},
    out=(*NE[:3], "picks + n0 - 1"),
    dims={"picks": 70},
    fill=lambda c, rng: {"ids": distinct_rows(rng, (c.n3, c.n2, c.n1, c.picks), c.picks + c.n0 - 1)},
    graph=lambda g, mask, ids: g.op("top_k_mask", mask, ids, None, None, None),
    arithmetic="exact",
    dtypes=("f32", "f16"),
)
def top_k_mask(mask: Array, ids: Array) -> Values:
    out = np.full(mask.shape, -np.inf)
    np.put_along_axis(out, ids, np.take_along_axis(mask, ids, -1), -1)
    return out
