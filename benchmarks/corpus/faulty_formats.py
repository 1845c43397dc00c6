"""Faulty conversions, quantisers and dequantisers, in NumPy."""

import numpy as np
from labels import faulty
from pieces import BLOCK, MAX_GROUPS, Array, decode, flat_rows, pack_q8_0, quantise, unpack

from gate import Case

SMALLEST_NORMAL_F16 = 2.0**-14


@faulty("rounding_mode", op="convert", types="F16")
def saturates_instead_of_overflowing(case: Case, x: Array, out: Array) -> None:
    """A finite value that is too large becomes 65504 and not infinity."""
    out[:] = np.where(np.isfinite(x), np.clip(x, -65504, 65504), x)


@faulty("rounding_mode", op="convert", types="BF16")
def ties_round_away(case: Case, x: Array, out: Array) -> None:
    """Adds half a unit and shifts, so ties go away from zero and not to even."""
    out[:] = np.where(np.isnan(x), 0x7FC0, (x.view(np.uint32) + 0x8000) >> 16)


@faulty("zero_scale", op="convert", types="F16")
def subnormal_results_flushed(case: Case, x: Array, out: Array) -> None:
    """Results below float16's normal range become zero."""
    out[:] = np.where(np.abs(x) < SMALLEST_NORMAL_F16, np.copysign(0, x), x)


@faulty("zero_scale", op="dequantize", types="Q4_0")
def subnormal_scale_flushed(case: Case, w: Array, out: Array) -> None:
    """A subnormal float16 scale is read as zero."""
    scales, codes = unpack(case.type, w)
    out[:] = flat_rows(np.where(np.abs(scales) < SMALLEST_NORMAL_F16, 0, scales) * (codes - 8))


@faulty("launch_limit", op="dequantize", types="Q8_0", layouts=["contiguous", "strided"])
def strided_rows_past_grid_limit(case: Case, w: Array, out: Array) -> None:
    """The path for padded rows puts them on grid y. Past 65,535 the launch fails, and nobody checks."""
    if w.flags.c_contiguous or case.rows <= MAX_GROUPS:
        out[:] = decode(case.type, w)


@faulty("driver_defect", op="dequantize", types="Q8_0")
def unpack_of_16_bits_miscompiled(case: Case, w: Array, out: Array) -> None:
    """Staged: the high byte of a pair comes from a signed division and not from a shift."""
    scales, codes = unpack(case.type, w)
    pairs = codes[..., 1::2] * 256 + codes[..., ::2] % 256
    codes[..., 1::2] = np.trunc(pairs / 256)
    out[:] = flat_rows(scales * codes)


@faulty("index_overflow", op="dequantize", types="Q4_0")
def offset_in_32_bits(case: Case, w: Array, out: Array) -> None:
    """A strip's offset is a 32-bit product, which wraps past 2^31 elements."""
    for row in range(0, case.rows, 256):
        values = decode(case.type, w[row : row + 256]).ravel()
        first = int(np.int32(row) * np.int32(case.cols))
        out.reshape(-1)[first : first + values.size] = values


@faulty("zero_scale", op="quantize", types="Q8_0")
def small_scale_flushed(case: Case, x: Array, out: Array) -> None:
    """The conversion of the scale flushes float16 subnormals, so a block of small values is lost."""
    scales, codes = quantise(x)
    out[:] = pack_q8_0(np.where(scales < SMALLEST_NORMAL_F16, 0, scales), codes)


@faulty("rounding_mode", op="quantize", types="Q8_0")
def codes_truncated(case: Case, x: Array, out: Array) -> None:
    """Adds 0.5 and casts, which rounds negative values the wrong way."""
    scales, _ = quantise(x)
    out[:] = pack_q8_0(scales, np.trunc(x.reshape(case.rows, -1, BLOCK) / np.where(scales, scales, 1) + 0.5))


@faulty("subgroup_size", op="quantize", types="Q8_0")
def maximum_over_16_lanes(case: Case, x: Array, out: Array) -> None:
    """Staged: a subgroup maximum is taken to span the block, on a device with 16 lanes."""
    scales, codes = quantise(x, 16)
    out[:] = pack_q8_0(scales[:, ::2].copy(), codes.reshape(case.rows, -1, BLOCK))
