"""Correct but unusual kernels for every op but the matrix products, in NumPy."""

from functools import partial

import numpy as np
from pieces import BLOCK, Array, decode, gelu_argument, half, pack_q8_0, rotate, row_peaks, scores

import gate
from gate import Case

LOG2_E = 1.4426950408889634
LOWEST = np.finfo(np.float32).min

cpu = partial(gate.kernel, backend="cpu")


@cpu(op="softmax")
def online(case: Case, x: Array, out: Array) -> None:
    peak, total = np.full((case.rows, 1), LOWEST), np.zeros((case.rows, 1), np.float32)
    for tile in np.split(x, range(128, case.cols, 128), axis=1):
        higher = np.maximum(peak, tile.max(axis=1, keepdims=True))
        total = total * np.exp(peak - higher) + np.exp(tile - higher).sum(axis=1, keepdims=True)
        peak = higher
    out[:] = np.exp(x - peak) * (1 / np.maximum(total, 1))


@cpu(op="softmax")
def log_sum_exp(case: Case, x: Array, out: Array) -> None:
    peak = row_peaks(x)
    out[:] = np.exp(x - (peak + np.log(np.maximum(np.exp(x - peak).sum(axis=1, keepdims=True), 1))))


@cpu(op="softmax")
def scaled_for_exp2_first(case: Case, x: Array, out: Array) -> None:
    scaled = x * LOG2_E
    weights = np.exp2(scaled - row_peaks(scaled))
    out[:] = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)


@cpu(op="rms_norm")
def running_sum_and_weight_first(case: Case, x: Array, weight: Array, out: Array) -> None:
    total = np.cumsum(x * x, axis=1)[:, -1:]
    out[:] = x * weight * (np.sqrt(np.float32(case.cols)) / np.sqrt(total + case.cols * case.eps))


@cpu(op="gelu")
def sigmoid_form(case: Case, x: Array, out: Array) -> None:
    out[:] = x / (1 + np.exp2(-2 * LOG2_E * gelu_argument(x)))


@cpu(op="silu")
def tanh_form(case: Case, x: Array, out: Array) -> None:
    out[:] = x / 2 * np.tanh(x / 2) + x / 2


@cpu(op="quantize", types="Q8_0")
def reciprocal_and_ties_away(case: Case, x: Array, out: Array) -> None:
    blocks = x.reshape(case.rows, -1, BLOCK)
    peaks = np.abs(blocks).max(axis=-1, keepdims=True)
    scaled = blocks * np.where(peaks == 0, 0, 127 / peaks)
    out[:] = pack_q8_0(peaks * (1 / 127), np.trunc(scaled + np.copysign(0.5, scaled)))


@cpu(op="rope")
def iterated_angles(case: Case, x: Array, positions: Array, out: Array) -> None:
    """Each pair's angle is the last one's times a rounded ratio."""
    rotated = int(case.cols * case.rotary)
    factors = np.full((case.batch, rotated // 2), case.base ** (-2 / rotated), np.float32)
    factors[:, 0] = positions
    out[:] = x
    rotate(x, np.cumprod(factors, axis=1), case.pairs, out)


@cpu(op="attention", types="F16", operands="f16")
def flash_with_f16_weights(case: Case, q: Array, k: Array, v: Array, mask: Array, out: Array) -> None:
    logits, values = scores(half(q), decode(case.type, k)) + mask, decode(case.type, v)[:, None]
    peak = np.full((*q.shape[:-1], 1), LOWEST)
    total, mixed = np.zeros_like(peak), np.zeros_like(q)
    for start in range(0, case.keys, 64):
        tile = logits[..., start : start + 64]
        higher = np.maximum(peak, tile.max(axis=-1, keepdims=True))
        weights, decay = np.exp2((tile - higher) * LOG2_E), np.exp2((peak - higher) * LOG2_E)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        mixed = mixed * decay + half(weights) @ values[..., start : start + 64, :]
        peak = higher
    out[:] = half(mixed / np.maximum(total, 1))
