"""Correct building blocks for the corpus's kernels."""

from collections import Counter
from typing import Any

import gguf
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gate import Case

Array = NDArray[Any]

BLOCK = 32
MAX_GROUPS = 65_535

np.seterr(all="ignore")  # a GPU does not warn either

_calls: Counter[Case] = Counter()


def luck(case: Case) -> np.random.Generator:
    """Random numbers for a simulated race. They differ for each call, case and seed, but a run repeats."""
    _calls[case] += 1
    return np.random.default_rng([case.seed, _calls[case]])


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def groups(count: int, size: int = 1) -> int:
    """The grid of a kernel that loops over whatever the grid does not cover."""
    return min(ceil_div(count, size), MAX_GROUPS)


def half(x: Array) -> Array:
    """Float32 values after a trip through float16."""
    return x.astype(np.float16).astype(np.float32)


def decode(type: str, packed: Array) -> Array:
    flat = np.ascontiguousarray(packed).reshape(1, -1)
    return gguf.dequantize(flat, gguf.GGMLQuantizationType[type]).reshape(*packed.shape[:-1], -1)


def unpack(type: str, packed: Array) -> tuple[Array, Array]:
    """Scales (rows, blocks, 1) and stored codes (rows, blocks, 32) of Q4_0 or Q8_0, in float32."""
    blocks = np.ascontiguousarray(packed).reshape(len(packed), -1, {"Q4_0": 18, "Q8_0": 34}[type])
    scales, body = blocks[..., :2].view(np.float16), blocks[..., 2:]
    codes = body.view(np.int8) if type == "Q8_0" else np.concatenate([body & 15, body >> 4], axis=-1)
    return scales.astype(np.float32), codes.astype(np.float32)


def quantise(x: Array, block: int = BLOCK) -> tuple[Array, Array]:
    """Scales (rows, blocks, 1) and int8 codes (rows, blocks, block), in float32."""
    blocks = x.reshape(len(x), -1, block)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    return scales, np.rint(blocks / np.where(scales == 0, 1, scales))


def pack_q8_0(scales: Array, codes: Array) -> Array:
    fields = [scales.astype(np.float16).view(np.uint8), codes.astype(np.int8).view(np.uint8)]
    return np.concatenate(fields, axis=-1).reshape(len(codes), -1)


def flat_rows(blocks: Array) -> Array:
    return blocks.reshape(len(blocks), -1)


def overrun(array: Array, length: int) -> Array:
    """The array as a pointer sees it, with `length` elements in each row whatever lies there."""
    return as_strided(array, (*array.shape[:-1], length), array.strides)


def as_if_dense(array: Array) -> Array:
    """A matrix as a kernel sees it that takes the row length for the stride."""
    return as_strided(array, array.shape, (array.shape[1] * array.itemsize, array.itemsize))


def row_peaks(x: Array) -> Array:
    """Each row's maximum, or zero where the whole row is masked."""
    peak = x.max(axis=-1, keepdims=True)
    return np.where(np.isneginf(peak), 0, peak)


def softmax(x: Array) -> Array:
    weights = np.exp(x - row_peaks(x))
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1)


def inverse_rms(x: Array, eps: float) -> Array:
    return 1 / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + eps)


def gelu_argument(x: Array) -> Array:
    return 0.7978845608 * x * (1 + 0.044715 * x * x)


def scores(q: Array, keys: Array) -> Array:
    """Scaled logits (kv_heads, group, batch, keys), from decoded keys (kv_heads, keys, cols)."""
    return q @ keys[:, None].swapaxes(-1, -2) * q.shape[-1] ** -0.5


def frequencies(base: float, rotated: int) -> Array:
    return (base ** (-np.arange(0, rotated, 2) / rotated)).astype(np.float32)


def rotate(x: Array, angles: Array, pairs: str, out: Array) -> None:
    """Turn the leading pairs of each head by angles (batch, pairs), and leave the rest of `out` alone."""
    count = angles.shape[1]
    first, second = slice(0, count), slice(count, 2 * count)
    if pairs == "adjacent":
        first, second = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos


def route(type: str, w: Array, x: Array, ids: Array, out: Array) -> None:
    """The expert matmul, with zeros where an id is negative."""
    out[ids < 0] = 0
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        out[tokens, slots] = x[tokens] @ decode(type, w[expert]).T
