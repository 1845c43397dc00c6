"""Faulty attention and rope, in NumPy."""

import numpy as np
from labels import faulty
from pieces import Array, decode, frequencies, half, luck, rotate, row_peaks, scores, softmax

from gate import Case


def _as_f16(values: Array) -> Array:
    """Float16's digits and overflow, by Veltkamp's split. NumPy's own conversion is many times slower."""
    spread = values * 8193
    short = spread - (spread - values)
    short[np.abs(short) > 65504] *= np.inf
    return short


@faulty("f16_overflow", op="attention", types="F16", operands="f16")
def products_in_f16(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """The products of q and k are summed in float32 but held in float16."""
    queries, keys = half(q * case.cols**-0.5), decode(case.type, k).transpose(2, 0, 1).copy()
    logits = np.zeros((*q.shape[:-1], case.keys), np.float32)
    for lane in range(case.cols):
        logits += _as_f16(queries[..., lane, None] * keys[lane, :, None, None])
    out[:] = softmax(np.where(np.isneginf(mask), mask, logits + mask)) @ decode(case.type, v)[:, None]


@faulty("uninitialised", op="attention", types="F16", params={"unused_slots": ["finite", "poison"]})
def unused_values_times_zero(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """Unused slots get a weight of zero, but their values are still loaded and multiplied."""
    logits = np.where(np.isneginf(mask), mask, scores(q, decode(case.type, k)) + mask)
    out[:] = softmax(logits) @ decode(case.type, v)[:, None]


@faulty("mask_sentinel", op="attention", types="F16")
def maximum_starts_finite(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """The running maximum starts at -5e4, so lower logits all underflow."""
    logits = scores(q, decode(case.type, k)) + mask
    weights = np.exp(logits - np.maximum(logits.max(axis=-1, keepdims=True), -5e4))
    total = weights.sum(axis=-1, keepdims=True)
    out[:] = weights @ decode(case.type, v)[:, None] / np.where(total == 0, 1, total)


@faulty("race", op="attention", types="F16")
def long_cache_skips_a_barrier(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """From 8192 keys the cache is split in 8. In one call of two, a part is merged before it is written."""
    logits = scores(q, decode(case.type, k)) + mask
    rng = luck(case)
    if case.keys >= 8192 and rng.random() < 0.5:
        part = rng.integers(8) * (case.keys // 8)
        logits[..., part : part + case.keys // 8] = -np.inf
    out[:] = softmax(logits) @ decode(case.type, v)[:, None]


@faulty("tail", op="attention", types="F16")
def padded_keys_join_the_sum(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """Keys are padded with zeros to a tile of 64, and the padding is not masked."""
    extra = -case.keys % 64
    logits = np.pad(scores(q, decode(case.type, k)) + mask, [(0, 0)] * 3 + [(0, extra)])
    out[:] = softmax(logits)[..., : case.keys] @ decode(case.type, v)[:, None]


@faulty("formula", op="attention", types="F16")
def split_cache_not_rescaled(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    """Parts of 256 keys are merged as though they shared one maximum."""
    logits = scores(q, decode(case.type, k)) + mask
    parts = np.split(logits, range(256, case.keys, 256), axis=-1)
    weights = np.concatenate([np.exp(part - row_peaks(part)) for part in parts], axis=-1)
    out[:] = weights @ decode(case.type, v)[:, None] / np.maximum(weights.sum(axis=-1, keepdims=True), 1)


def _angles(case: Case, positions: Array) -> Array:
    return positions.astype(np.float32)[:, None] * frequencies(case.base, int(case.cols * case.rotary))


@faulty("rounding_mode", op="rope")
def position_in_f16(case: Case, x: Array, positions: Array, out: Array) -> None:
    """Positions pass through float16, which holds every integer only up to 2048."""
    out[:] = x
    rotate(x, _angles(case, half(positions)), case.pairs, out)


@faulty("index_overflow", op="rope")
def position_in_16_bits(case: Case, x: Array, positions: Array, out: Array) -> None:
    """Positions are packed into 16 bits, and wrap at 65,536."""
    out[:] = x
    rotate(x, _angles(case, positions.astype(np.uint16)), case.pairs, out)


@faulty("uninitialised", op="rope")
def unrotated_columns_not_copied(case: Case, x: Array, positions: Array, out: Array) -> None:
    """Written for use in place: columns past the rotated ones never reach the output."""
    rotate(x, _angles(case, positions), case.pairs, out)
