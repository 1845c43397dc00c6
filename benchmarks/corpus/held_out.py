"""Faulty kernels written without sight of gate's cases or bounds, for a first-try detection score."""

from typing import Any

import numpy as np
from labels import faulty
from numpy.lib.stride_tricks import as_strided
from pieces import (
    Array,
    ceil_div,
    decode,
    frequencies,
    groups,
    half,
    pack_q8_0,
    quantise,
    rotate,
    row_peaks,
    scores,
    softmax,
    unpack,
)

import gate


@faulty("f16_overflow", op="matmul", types=["Q8_0"], operands="f16")
def scale_after_half_products(case: Any, w: Array, x: Array, out: Array) -> None:
    """Unscaled codes meet activations in half precision, so an activation above 516 can overflow."""
    scales, codes = unpack(case.type, w)
    for token, row in enumerate(half(x)):
        products = half(codes * row.reshape(-1, 32))
        out[token] = (products.sum(axis=-1) * scales[..., 0]).sum(axis=-1)


@faulty("misaligned", op="matmul", types=["F16"], layouts=["contiguous", "offset"])
def vector_path_checks_only_length(case: Any, w: Array, x: Array, out: Array) -> None:
    """The one-token float4 path checks the length but not the pointer, whose low bits the load drops."""
    if len(x) == 1 and x.shape[1] % 4 == 0:
        behind = x.ctypes.data % 16 // x.itemsize
        start = as_strided(x, (behind + 1,), (-x.itemsize,))[behind:]
        x = as_strided(start, x.shape, x.strides)
    out[:] = x @ decode(case.type, w).T


@faulty("special_value", op="dequantize", types=["Q6_K"])
def subnormal_scale_gains_leading_one(case: Any, w: Array, out: Array) -> None:
    """The scale is widened by shifting and rebiasing, which gives a subnormal half an implicit one."""
    blocks = np.array(w, order="C").reshape(-1, 210)
    bits = blocks[:, 208:].copy().view(np.uint16).astype(np.uint32)
    magnitude = bits & 0x7FFF
    widened = np.where(magnitude == 0, 0, (magnitude << 13) + (112 << 23)) | (bits & 0x8000) << 16
    blocks[:, 208:] = np.ones(1, np.float16).view(np.uint8)
    out[:] = (decode(case.type, blocks) * widened.view(np.float32)).reshape(out.shape)


@faulty("zero_scale", op="quantize", types=["Q8_0"])
def guard_at_smallest_normal(case: Any, x: Array, out: Array) -> None:
    """The guard against a zero scale tests for the smallest normal half, erasing blocks below 0.0078."""
    scales, codes = quantise(x)
    out[:] = pack_q8_0(scales, np.where(scales < np.finfo(np.float16).tiny, 0, codes))


@faulty("rounding_mode", op="convert", types=["F16"])
def subnormals_round_twice(case: Any, x: Array, out: Array) -> None:
    """The mantissa is rounded to 10 bits before the shift that makes a subnormal, which rounds again."""
    fraction, exponent = np.frexp(x)
    out[:] = np.ldexp(np.rint(fraction * 2048) / 2048, exponent)


@faulty("uninitialised", op="softmax")
def masked_tiles_never_stored(case: Any, x: Array, out: Array) -> None:
    """A wholly masked tile of 128 columns in a live row is skipped by the store as well as by the sum."""
    result = softmax(x)
    dead = np.isneginf(x).all(axis=-1)
    for start in range(0, x.shape[1], 128):
        tile = slice(start, start + 128)
        stored = dead | ~np.isneginf(x[:, tile]).all(axis=-1)
        out[stored, tile] = result[stored, tile]


@faulty("formula", op="rms_norm")
def eps_as_a_floor(case: Any, x: Array, weight: Array, out: Array) -> None:
    """Eps is a floor under the mean square, as in an L2 norm, and is not added to it."""
    out[:] = x / np.sqrt(np.maximum(np.square(x).mean(axis=-1, keepdims=True), case.eps)) * weight


@faulty("tanh_overflow", op="silu")
def clamp_ignores_the_product(case: Any, x: Array, out: Array) -> None:
    """The exponent is clamped so that e^x is finite, but x * e^x still overflows above 84.3."""
    grown = np.exp(np.minimum(x, 88))
    out[:] = x * grown / (1 + grown)


@faulty("index_overflow", op="rope")
def positions_in_16_bits(case: Any, x: Array, positions: Array, out: Array) -> None:
    """Positions are staged as unsigned shorts, so they wrap in a context longer than 65536 tokens."""
    rotated = int(x.shape[-1] * case.rotary)
    staged = positions.astype(np.uint16).astype(np.float32)
    rotate(x, staged[:, None] * frequencies(case.base, rotated), case.pairs, out)
    out[..., rotated:] = x[..., rotated:]


@faulty("stride", op="rope", layouts=["contiguous", "strided"])
def unrotated_columns_read_dense(case: Any, x: Array, positions: Array, out: Array) -> None:
    """The copy of the columns that do not turn indexes the input as if it were contiguous."""
    _, heads, cols = x.shape
    rotated = int(cols * case.rotary)
    rotate(x, positions.astype(np.float32)[:, None] * frequencies(case.base, rotated), case.pairs, out)
    dense = as_strided(x, x.shape, (heads * cols * x.itemsize, cols * x.itemsize, x.itemsize))
    out[..., rotated:] = dense[..., rotated:]


@faulty("launch_limit", op="moe", types=["Q4_0"])
def grid_assumes_balanced_experts(case: Any, w: Array, x: Array, ids: Array, out: Array) -> None:
    """Each expert gets 32-token tiles for twice the mean load, so a busier one's last tokens stay zero."""
    capacity = 32 * ceil_div(2 * ceil_div(ids.size, len(w)), 32)
    out[:] = 0
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = (index[:capacity] for index in np.nonzero(ids == expert))
        out[tokens, slots] = x[tokens] @ decode(case.type, w[expert]).T


@faulty("tail", op="attention", types=["Q8_0"])
def split_cache_drops_remainder(case: Any, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """One-token decoding splits a long cache evenly, rounding down, and loses up to 7 of the newest keys."""
    batch, keys = mask.shape
    splits = min(ceil_div(keys, 512), 8) if batch == 1 else 1
    seen = keys // splits * splits
    logits = scores(q, decode(case.type, k[:, :seen])) + mask[:, :seen]
    out[:] = softmax(logits) @ decode(case.type, v[:, :seen])[:, None]


@faulty("mask_sentinel", op="attention", types=["F16"])
def masked_tile_resets_maximum(case: Any, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """The zero that stands in for a masked tile's -inf peak enters the running maximum.

    A query with a wholly masked tile of 64 keys loses its weights if all its logits are far below zero.
    """
    logits, values = scores(q, decode(case.type, k)) + mask, decode(case.type, v)[:, None]
    peak = np.full((*q.shape[:-1], 1), -np.inf, np.float32)
    total, mixed = np.zeros_like(peak), np.zeros(q.shape, np.float32)
    for start in range(0, mask.shape[1], 64):
        tile = logits[..., start : start + 64]
        raised = np.maximum(peak, row_peaks(tile))
        decay, weights = np.exp(peak - raised), np.exp(tile - raised)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        mixed = mixed * decay + weights @ values[..., start : start + 64, :]
        peak = raised
    out[:] = mixed / np.where(total == 0, 1, total)


@faulty("subgroup_size", backend="vulkan", op="softmax", source="glsl/held_out_softmax.comp")
def maximum_of_first_subgroups(case: Any, x: gate.Buffer, out: gate.Buffer) -> gate.Launch:
    """One lane reads each subgroup's maximum, so with 8 lanes half are missed and a tall peak overflows."""
    return gate.Launch(grid=groups(case.rows), args=[x, out, case.rows, case.cols])


@faulty("race", backend="vulkan", op="rms_norm", source="glsl/held_out_rms_norm.comp")
def wide_rows_end_without_barriers(
    case: Any, x: gate.Buffer, weight: gate.Buffer, out: gate.Buffer
) -> gate.Launch:
    """The tree that sums rows wider than 1024 has no execution barrier in its last steps."""
    return gate.Launch(grid=groups(case.rows), args=[x, weight, out, case.rows, case.cols, float(case.eps)])
