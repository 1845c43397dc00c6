"""The CPU kernels, which let a machine with no GPU see gate work."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController

import gate
from gate import Case
from gate.kernels.cpu.blocks import Array, decode
from gate.kernels.shared import CACHE_TYPES, LAYOUTS, TYPES

STRIP_ELEMENTS = 1 << 18  # decoded at a time, so that they stay in the cache

BLAS = ThreadpoolController()

cpu = partial(gate.kernel, backend="cpu", layouts=LAYOUTS)


def _strips(case: Case) -> Iterator[slice]:
    height = max(1, STRIP_ELEMENTS // case.cols)
    return (slice(row, row + height) for row in range(0, case.rows, height))


def _round_off(value: Array, bits: Array | int) -> Array:
    """Drop the low bits, rounding to nearest even."""
    return np.asarray((value + (1 << (bits - 1)) - 1 + (value >> bits & 1)) >> bits)


@cpu(op="convert", types=["F16", "BF16"])
def convert(case: Case, x: Array, out: Array) -> None:
    """In integers, since the reference uses NumPy's own conversion."""
    bits = x.view(np.int32)
    size = np.minimum(bits & 0x7FFFFFFF, 0x7F800000)
    if case.type == "BF16":
        narrow = _round_off(size, 16)
    else:
        normal = np.minimum(_round_off(size - (112 << 23), 13), 0x7C00)
        subnormal = _round_off(size & 0x7FFFFF | 0x800000, np.clip(126 - (size >> 23), 1, 25))
        narrow = np.where(size >> 23 >= 113, normal, subnormal)
    out.view(np.uint16)[:] = np.where(np.isnan(x), 0x7FFF, narrow) | bits >> 16 & 0x8000


@cpu(op="dequantize", types=TYPES)
def dequantize(case: Case, w: Array, out: Array) -> None:
    for strip in _strips(case):
        out[strip] = decode(case.type, w[strip])


@cpu(op="matmul", types=TYPES)
def matmul(case: Case, w: Array, x: Array, out: Array) -> None:
    with BLAS.limit(limits=1):  # its idle threads would spin on the cores that a software driver needs
        for strip in _strips(case):
            out[:, strip] = x @ decode(case.type, w[strip]).T


def _softmax(x: Array) -> Array:
    peak = x.max(axis=-1, keepdims=True)
    weights = np.exp(x - np.where(np.isneginf(peak), 0, peak))
    return np.asarray(weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1))


@cpu(op="softmax")
def softmax(case: Case, x: Array, out: Array) -> None:
    out[:] = _softmax(x)


@cpu(op="rms_norm")
def rms_norm(case: Case, x: Array, weight: Array, out: Array) -> None:
    out[:] = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + case.eps) * weight


@cpu(op="gelu")
def gelu(case: Case, x: Array, out: Array) -> None:
    out[:] = 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


@cpu(op="silu")
def silu(case: Case, x: Array, out: Array) -> None:
    out[:] = x / (1 + np.exp(np.minimum(-x, 80)))


@cpu(op="quantize", types="Q8_0")
def quantize(case: Case, x: Array, out: Array) -> None:
    blocks = x.reshape(case.rows, -1, 32)
    scale = np.abs(blocks).max(axis=2, keepdims=True) / 127
    codes = np.rint(blocks / np.where(scale == 0, 1, scale)).astype(np.int8)
    packed = np.concatenate([scale.astype(np.float16).view(np.uint8), codes.view(np.uint8)], axis=2)
    out[:] = packed.reshape(case.rows, -1)


@cpu(op="attention", types=CACHE_TYPES, params={"unused_slots": ["finite", "poison"]})
def attention(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    used = np.isfinite(mask).any(axis=0)
    if not used.any():
        out[:] = 0
        return
    with BLAS.limit(limits=1):
        for head in range(case.kv_heads):
            logits = q[head] @ decode(case.type, k[head, used]).T * case.cols**-0.5 + mask[:, used]
            out[head] = _softmax(logits) @ decode(case.type, v[head, used])
