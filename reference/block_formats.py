"""How weights are packed: GGUF's float and block formats, and random weights in any of them.

The `gguf` package decodes most. Test weights are random bytes with patched scale fields: random codes
reach values that no quantiser emits, and need no encoder for the format.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from gate.reference.dtypes import DTYPES
from gate.reference.floats import FLOAT16_MAX, FLOAT16_MIN, Array

SUPERBLOCK = 256

ScaleKind = Literal["f16", "e8m0", "ue4m3", "f16_in_nibbles"]
CodeBits = tuple[tuple[int, int, int], ...]  # each is (first byte, end byte, mask)
WeightDistribution = Literal[
    "ordinary",
    "exact",  # small integers times powers of two
    "banded",  # exact, and each row is zero outside one block
    "outliers",
    "large",  # in the hundreds, and of one sign where the format allows
    "common",  # up to 15, as a model's values are
    "zero_blocks",
    "subnormal",  # scales below float16's normal range
    "extreme_codes",  # blocks filled with one byte, such as 0xFF
]

_BAND = 32  # columns in the band of a float format, which has no blocks to follow


@dataclass(frozen=True)
class Scale:
    """A field of a block that multiplies its values."""

    at: int  # bytes from the start of the block
    kind: ScaleKind = "f16"


@dataclass(frozen=True, eq=False)
class Format:
    """`block` values packed into `block_bytes` bytes. A plain float type has blocks of one."""

    name: str
    block: int
    block_bytes: int
    decode_blocks: Callable[[Array], Array]  # uint8 (n, block_bytes) -> float32 (n, block)
    scales: tuple[Scale, ...] = ()
    code_bits: CodeBits = ()  # where values are `scale * code + offset`, the bits that hold codes
    encode_blocks: Callable[[Array], Array] | None = None  # makes test data where `scales` is unknown
    mixes: int = 1  # each value is an orthonormal mix of this many stored ones

    @property
    def alignment(self) -> int:
        """The alignment in bytes that a block's fields need."""
        return math.gcd(self.block_bytes, 4)

    def row_bytes(self, cols: int) -> int:
        if cols % self.block:
            raise ValueError(
                f"a row of {cols} values cuts off a {self.name} block: use a multiple of {self.block}"
            )
        return cols // self.block * self.block_bytes

    def decode(self, packed: Array) -> Array:
        """Turn uint8 (..., row_bytes) into float64 (..., cols)."""
        with np.errstate(all="ignore"):
            values = self.decode_blocks(self._blocks(packed))
            return np.asarray(values, dtype=np.float64).reshape(*packed.shape[:-1], -1)

    def offsets(self, packed: Array) -> Array | None:
        """The part of each value that kernels may factor out of a sum: its value at code zero."""
        if not self.code_bits:
            return None
        blocks = self._blocks(packed).copy()
        for start, stop, mask in self.code_bits:
            blocks[:, start:stop] &= ~np.uint8(mask)
        return self.decode(blocks.reshape(packed.shape))

    def _blocks(self, packed: Array) -> Array:
        if packed.shape[-1] % self.block_bytes:
            raise ValueError(f"a row of {packed.shape[-1]} bytes cuts off a {self.name} block")
        return np.ascontiguousarray(packed).reshape(-1, self.block_bytes)


def _f16_scales(*offsets: int) -> tuple[Scale, ...]:
    return tuple(Scale(at) for at in offsets)


def _whole_bytes(start: int, stop: int) -> CodeBits:
    return ((start, stop, 0xFF),)


_IQ1_S_INDEX_BITS = tuple((at, at + 1, 0x0F if at % 2 else 0xFF) for at in range(34, 50))

# name: (scale fields, code bits). Formats that look their codes up in a table have no offset.
_FIELDS: dict[str, tuple[tuple[Scale, ...], CodeBits]] = {
    "F32": ((), ()),
    "F16": ((), ()),
    "BF16": ((), ()),
    "Q4_0": (_f16_scales(0), _whole_bytes(2, 18)),
    "Q4_1": (_f16_scales(0, 2), _whole_bytes(4, 20)),
    "Q5_0": (_f16_scales(0), _whole_bytes(2, 22)),
    "Q5_1": (_f16_scales(0, 2), _whole_bytes(4, 24)),
    "Q8_0": (_f16_scales(0), ()),
    "Q2_K": (_f16_scales(80, 82), _whole_bytes(16, 80)),
    "Q3_K": (_f16_scales(108), _whole_bytes(0, 96)),
    "Q4_K": (_f16_scales(0, 2), _whole_bytes(16, 144)),
    "Q5_K": (_f16_scales(0, 2), _whole_bytes(16, 176)),
    "Q6_K": (_f16_scales(208), _whole_bytes(0, 192)),
    "TQ1_0": (_f16_scales(52), _whole_bytes(0, 52)),
    "TQ2_0": (_f16_scales(64), _whole_bytes(0, 64)),
    "MXFP4": ((Scale(0, "e8m0"),), ()),
    "NVFP4": (tuple(Scale(at, "ue4m3") for at in range(4)), ()),
    "IQ1_S": (_f16_scales(0), _whole_bytes(2, 34) + _IQ1_S_INDEX_BITS),
    "IQ1_M": ((Scale(48, "f16_in_nibbles"),), ((0, 32, 0xFF), (32, 48, 0x77))),
    "IQ2_XXS": (_f16_scales(0), ()),
    "IQ2_XS": (_f16_scales(0), ()),
    "IQ2_S": (_f16_scales(0), ()),
    "IQ3_XXS": (_f16_scales(0), ()),
    "IQ3_S": (_f16_scales(0), ()),
    "IQ4_NL": (_f16_scales(0), ()),
    "IQ4_XS": (_f16_scales(0), ()),
}


def _decode_signs(blocks: Array) -> Array:
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.asarray(blocks[:, :2].copy().view(np.float16) * (2 * bits.astype(np.float32) - 1))


def _decode_two_bits(blocks: Array) -> Array:
    codes = (blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3).reshape(len(blocks), -1)
    return np.asarray(blocks[:, :2].copy().view(np.float16) * (codes.astype(np.float32) - 1))


def _encode_e4m3(values: Array) -> Array:
    dtype = DTYPES["e4m3"]
    return dtype.encode(np.clip(values, dtype.lowest, dtype.largest))


# The gguf package cannot decode these. A suite may define a format of the same name, which then applies.
NEWER_FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("Q1_0", 128, 18, _decode_signs, _f16_scales(0), _whole_bytes(2, 18)),
        Format("Q2_0", 64, 18, _decode_two_bits, _f16_scales(0), _whole_bytes(2, 18)),
        Format("F8_E4M3", 1, 1, DTYPES["e4m3"].decode, encode_blocks=_encode_e4m3),
    )
}
GGUF_TYPES = (*_FIELDS, *NEWER_FORMATS)


def _decode_with_gguf(name: str, blocks: Array) -> Array:
    import gguf

    # As one long row: gguf decodes 16 rows at a time, in a Python loop.
    values = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name])
    return values.reshape(len(blocks), -1)


@cache
def gguf_format(name: str) -> Format:
    if name in NEWER_FORMATS:
        return NEWER_FORMATS[name]
    import gguf

    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return Format(name, block, block_bytes, partial(_decode_with_gguf, name), *_FIELDS[name])


@cache
def float_format(name: str) -> Format:
    """A plain float type, such as BF16, as a format with blocks of one."""
    dtype = DTYPES[name.lower()]
    return Format(
        name, 1, np.dtype(dtype.storage).itemsize, lambda blocks: dtype.decode(blocks.view(dtype.storage))
    )


def random_weights(
    fmt: Format, rows: int, cols: int, distribution: WeightDistribution, rng: np.random.Generator
) -> Array:
    """Return uint8 (rows, row_bytes) that decodes to finite values."""
    row_bytes = fmt.row_bytes(cols)
    if fmt.scales:
        return _block_weights(fmt, rows, cols, distribution, rng).reshape(rows, row_bytes)
    values = _float_weights(rows, cols, max(fmt.block, _BAND), distribution, rng).astype(np.float32)
    if (fmt.name, distribution) == ("F8_E4M3", "subnormal"):
        values *= 2**8  # from float16's subnormals to its own
    if fmt.encode_blocks:
        return fmt.encode_blocks(values.reshape(-1, fmt.block)).reshape(rows, row_bytes)
    return pack_floats(values, fmt.name)


def pack_floats(values: Array, name: str) -> Array:
    return np.ascontiguousarray(DTYPES[name.lower()].encode(values)).view(np.uint8)


def _block_gains(distribution: WeightDistribution, rows: int, blocks: int, rng: np.random.Generator) -> Array:
    """The rough size of the largest value in each block, (rows, blocks)."""
    shape = (rows, blocks)
    if distribution in ("exact", "banded"):
        gains: Array = rng.choice([2.0, 4.0], shape)
        # The band starts in the last block, where tails go wrong, and moves left from row to row.
        band = np.arange(blocks) == (-1 - np.arange(rows)[:, None]) % blocks
        return gains * band if distribution == "banded" else gains
    gains = rng.uniform(0.25, 1.0, shape)
    if distribution == "outliers":
        return gains * np.where(rng.random(shape) < 0.1, 60.0, 0.1)
    if distribution == "zero_blocks":
        return gains * (rng.random(shape) < 0.5)
    if distribution == "common":
        return np.full(shape, 15.0)
    return gains * (1024.0 if distribution == "large" else 1.0)


def _float_weights(
    rows: int, cols: int, band: int, distribution: WeightDistribution, rng: np.random.Generator
) -> Array:
    gains = _block_gains(distribution, rows, -(-cols // band), rng).repeat(band, axis=1)[:, :cols]
    signs = rng.choice([-1.0, 1.0], gains.shape)
    if distribution in ("exact", "banded"):
        values = signs * rng.integers(1, 16, gains.shape) * gains / 16
    elif distribution == "subnormal":
        values = signs * rng.integers(1, 1024, gains.shape) * FLOAT16_MIN
    elif distribution == "extreme_codes":
        values = signs * (2 - 2.0**-7)
    else:
        values = rng.uniform(0.25 if distribution == "large" else -1.0, 1.0, gains.shape) * gains
    return np.asarray(values)


def _block_weights(
    fmt: Format, rows: int, cols: int, distribution: WeightDistribution, rng: np.random.Generator
) -> Array:
    gains = _block_gains(distribution, rows, cols // fmt.block, rng).ravel()
    count = len(gains)
    blocks = rng.integers(0, 256, (count, fmt.block_bytes), dtype=np.uint8)
    if distribution == "extreme_codes":
        blocks[:] = rng.choice(np.array([0x00, 0x7F, 0x80, 0x88, 0xFF], np.uint8), (count, 1))
    for field in fmt.scales:
        scales: Array = gains / _peak(fmt, field)
        if distribution in ("exact", "banded"):
            scales = gains / 2.0 ** np.ceil(np.log2(_peak(fmt, field)))
        elif distribution == "subnormal":
            scales = rng.integers(1, 1024, count) * FLOAT16_MIN
        if distribution != "large":
            scales = scales * rng.choice([-1.0, 1.0], count)
        _write_scale(blocks, field, scales)
        if distribution == "subnormal" and field.kind == "e8m0":  # its own smallest codes, in a few blocks
            blocks[rng.random(count) < 0.25, field.at] = rng.integers(0, 2)
    return blocks


@cache
def _peak(fmt: Format, field: Scale) -> float:
    """The largest value that a block can hold when this scale is one and the others are zero."""
    blocks = np.random.default_rng(0).integers(0, 256, (512, fmt.block_bytes), dtype=np.uint8)
    for other in fmt.scales:
        _write_scale(blocks, other, np.full(len(blocks), float(other == field)))
    return float(np.abs(fmt.decode(blocks)).max())


def _write_scale(blocks: Array, field: Scale, scales: Array) -> None:
    at = field.at
    if field.kind == "e8m0":
        exponents = np.log2(np.maximum(np.abs(scales), 2.0**-127))
        blocks[:, at] = np.rint(exponents) + 127
        blocks[scales == 0, at + 1 :] = 0  # no code means zero, so zero the values instead
    elif field.kind == "ue4m3":
        blocks[:, at] = DTYPES["e4m3"].encode(np.minimum(np.abs(scales), 448))
        blocks[(scales != 0) & (blocks[:, at] == 0), at] = 1
    else:
        bits = np.clip(scales, -FLOAT16_MAX, FLOAT16_MAX).astype(np.float16).view(np.uint16)
        if field.kind == "f16":
            blocks[:, at], blocks[:, at + 1] = bits & 0xFF, bits >> 8
        else:  # IQ1_M keeps a nibble of its scale at the top of each of four 16-bit words
            for word in range(4):
                top = at + 2 * word + 1
                blocks[:, top] = blocks[:, top] & 0x0F | (bits >> 4 * word & 0x0F) << 4
