"""How weights are packed: GGUF's float and block formats, decoded by the `gguf` package."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np

from gate.reference.floats import Array

SUPERBLOCK = 256

ScaleKind = Literal["f16", "e8m0", "ue4m3", "f16_in_nibbles"]


@dataclass(frozen=True)
class Scale:
    """A field of a block that multiplies its values."""

    at: int
    kind: ScaleKind = "f16"


@dataclass(frozen=True, eq=False)
class Format:
    """`block` values packed into `block_bytes` bytes. A plain float type has blocks of one."""

    name: str
    block: int
    block_bytes: int
    decode_blocks: Callable[[Array], Array]  # uint8 (n, block_bytes) -> float32 (n, block)
    scales: tuple[Scale, ...] = ()
    # Where values are `scale * code + offset`: the bits that hold codes, as (start, stop, mask).
    code_bits: tuple[tuple[int, int, int], ...] = ()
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


def _halves(*offsets: int) -> tuple[Scale, ...]:
    return tuple(Scale(at) for at in offsets)


def _whole_bytes(start: int, stop: int) -> tuple[tuple[int, int, int], ...]:
    return ((start, stop, 0xFF),)


_IQ1_S_INDEX_BITS = tuple((at, at + 1, 0x0F if at % 2 else 0xFF) for at in range(34, 50))

# name: (scale fields, code bits). Formats that look their codes up in a table have no offset.
_FIELDS: dict[str, tuple[tuple[Scale, ...], tuple[tuple[int, int, int], ...]]] = {
    "F32": ((), ()),
    "F16": ((), ()),
    "BF16": ((), ()),
    "Q4_0": (_halves(0), _whole_bytes(2, 18)),
    "Q4_1": (_halves(0, 2), _whole_bytes(4, 20)),
    "Q5_0": (_halves(0), _whole_bytes(2, 22)),
    "Q5_1": (_halves(0, 2), _whole_bytes(4, 24)),
    "Q8_0": (_halves(0), ()),
    "Q2_K": (_halves(80, 82), _whole_bytes(16, 80)),
    "Q3_K": (_halves(108), _whole_bytes(0, 96)),
    "Q4_K": (_halves(0, 2), _whole_bytes(16, 144)),
    "Q5_K": (_halves(0, 2), _whole_bytes(16, 176)),
    "Q6_K": (_halves(208), _whole_bytes(0, 192)),
    "TQ1_0": (_halves(52), _whole_bytes(0, 52)),
    "TQ2_0": (_halves(64), _whole_bytes(0, 64)),
    "MXFP4": ((Scale(0, "e8m0"),), ()),
    "NVFP4": (tuple(Scale(at, "ue4m3") for at in range(4)), ()),
    "IQ1_S": (_halves(0), _whole_bytes(2, 34) + _IQ1_S_INDEX_BITS),
    "IQ1_M": ((Scale(48, "f16_in_nibbles"),), ((0, 32, 0xFF), (32, 48, 0x77))),
    "IQ2_XXS": (_halves(0), ()),
    "IQ2_XS": (_halves(0), ()),
    "IQ2_S": (_halves(0), ()),
    "IQ3_XXS": (_halves(0), ()),
    "IQ3_S": (_halves(0), ()),
    "IQ4_NL": (_halves(0), ()),
    "IQ4_XS": (_halves(0), ()),
}

GGUF_TYPES = tuple(_FIELDS)


def _decode_with_gguf(name: str, blocks: Array) -> Array:
    import gguf

    # As one long row: gguf decodes 16 rows at a time, in a Python loop.
    values = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name])
    return values.reshape(len(blocks), -1)


@cache
def gguf_format(name: str) -> Format:
    import gguf

    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return Format(name, block, block_bytes, partial(_decode_with_gguf, name), *_FIELDS[name])
