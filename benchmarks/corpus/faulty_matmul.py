"""Faulty matrix products, in NumPy."""

import time

import numpy as np
from labels import faulty
from numpy.lib.stride_tricks import as_strided
from pieces import (
    BLOCK,
    Array,
    as_if_dense,
    ceil_div,
    decode,
    flat_rows,
    half,
    luck,
    overrun,
    quantise,
    unpack,
)

from gate import Case

INT8 = {"operands": "int8", "activation_block": BLOCK}

_pool = {"scratch": np.zeros(0, np.float32)}


@faulty("tail", op="matmul", types="Q4_0")
def partial_superblock_dropped(case: Case, w: Array, x: Array, out: Array) -> None:
    """Rows longer than 256 go in steps of 256, and the remainder is forgotten."""
    done = case.cols // 256 * 256 or case.cols
    out[:] = x[:, :done] @ decode(case.type, w)[:, :done].T


@faulty("tail", op="matmul", types="Q4_0")
def activations_read_past_the_row(case: Case, w: Array, x: Array, out: Array) -> None:
    """The last tile's weights are zeroed, but its activations are loaded whole, and NaN times 0 is NaN."""
    extra = -case.cols % 256
    out[:] = overrun(x, case.cols + extra) @ np.pad(decode(case.type, w), [(0, 0), (0, extra)]).T


@faulty("tail", op="matmul", types="Q8_0")
def tail_test_uses_group_size(case: Case, w: Array, x: Array, out: Array) -> None:
    """The prefill path has tiles of 64, and skips its bounds checks when cols is a multiple of 32."""
    cols = ceil_div(case.cols, 64) * 64 if case.batch >= 32 else case.cols
    out[:] = overrun(x, cols) @ decode(case.type, overrun(w, cols // BLOCK * 34)).T


@faulty("tail", op="matmul", types="Q4_0")
def row_pair_overruns(case: Case, w: Array, x: Array, out: Array) -> None:
    """For one token a thread stores two rows, even when the second does not exist."""
    if case.batch == 1 and case.rows % 2:
        overrun(out, case.rows + 1)[0, -1] = 0
    out[:] = x @ decode(case.type, w).T


@faulty("f16_overflow", op="matmul", types="Q4_0", **INT8)
def block_sum_in_f16(case: Case, w: Array, x: Array, out: Array) -> None:
    """The sum of each block of activations, which multiplies the offset, is stored as float16."""
    scales, codes = unpack(case.type, w)
    x_scales, x_codes = quantise(x)
    sums = half((x_scales * x_codes).sum(axis=-1))
    out[:] = flat_rows(half(x_scales) * x_codes) @ flat_rows(scales * codes).T - 8 * sums @ scales[..., 0].T


@faulty("zero_scale", op="matmul", types="Q8_0", **INT8)
def zero_block_divides_by_zero(case: Case, w: Array, x: Array, out: Array) -> None:
    """Codes stay in floating point, and an all-zero block of activations gives 0 / 0."""
    blocks = x.reshape(case.batch, -1, BLOCK)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    out[:] = flat_rows(np.rint(blocks / scales) * scales) @ decode(case.type, w).T


@faulty("rounding_mode", op="matmul", types="Q8_0", operands="f16")
def activations_truncated(case: Case, w: Array, x: Array, out: Array) -> None:
    """Activations are converted to float16 toward zero."""
    nearest = x.astype(np.float16)
    truncated = np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, np.float16(0)), nearest)
    out[:] = truncated.astype(np.float32) @ half(decode(case.type, w)).T


@faulty("uninitialised", op="matmul", types="Q4_0")
def scratch_keeps_stale_tail(case: Case, w: Array, x: Array, out: Array) -> None:
    """Activations are padded to 512 in pooled scratch that is zeroed only when it grows."""
    padded = ceil_div(case.cols, 512) * 512
    if _pool["scratch"].size < case.batch * padded:
        _pool["scratch"] = np.zeros(case.batch * padded, np.float32)
    scratch = _pool["scratch"][: case.batch * padded].reshape(case.batch, padded)
    scratch[:, : case.cols] = x
    weights = np.pad(decode(case.type, w).ravel(), (0, 512))  # a row's padding is the start of the next
    out[:] = scratch @ as_strided(weights, (case.rows, padded), (4 * case.cols, 4)).copy().T


@faulty("uninitialised", op="matmul", types="Q4_0")
def split_k_adds_to_output(case: Case, w: Array, x: Array, out: Array) -> None:
    """Long rows are split, and each part is added to an output that nobody cleared."""
    weights = decode(case.type, w)
    if case.cols < 4096:
        out[:] = x @ weights.T
        return
    for start in range(0, case.cols, 1024):
        out += x[:, start : start + 1024] @ weights[:, start : start + 1024].T


@faulty("stride", op="matmul", types="Q4_0", layouts=["contiguous", "strided"])
def output_stride_ignored(case: Case, w: Array, x: Array, out: Array) -> None:
    """Both inputs honour their strides, and the output is taken to be dense."""
    as_if_dense(out)[:] = x @ decode(case.type, w).T


@faulty("race", op="matmul", types="Q4_0")
def split_k_loses_updates(case: Case, w: Array, x: Array, out: Array) -> None:
    """Two halves of a long row add to the output without atomics. By chance, 1 in 1000 pairs collide."""
    weights, cut = decode(case.type, w), case.cols // 2 if case.cols >= 1024 else 0
    collided = luck(case).random(out.shape) < 1e-3
    out[:] = np.where(collided, 0, x[:, :cut] @ weights[:, :cut].T) + x[:, cut:] @ weights[:, cut:].T


@faulty("architecture", op="matmul", types="Q8_0")
def misdetected_card_takes_bf16_path(case: Case, w: Array, x: Array, out: Array) -> None:
    """The card is classed with ones that have matrix cores, so prefill runs in bfloat16, undeclared."""
    if case.batch > 8:
        x = ((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    out[:] = x @ decode(case.type, w).T


@faulty("watchdog", op="matmul", types="Q8_0")
def waits_for_a_tile_never_launched(case: Case, w: Array, x: Array, out: Array) -> None:
    """Past 128 tokens the fix-up waits for every tile, but the launch rounded the tile count down."""
    while case.batch > 128 and case.batch // 128 < ceil_div(case.batch, 128):
        time.sleep(0.1)
    out[:] = x @ decode(case.type, w).T
