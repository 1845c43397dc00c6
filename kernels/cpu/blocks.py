"""Decoding GGUF weights: each run of 16 is `scale * code + bias`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Runs = tuple[Array, Array, Array]  # codes (n, block), and scale and bias (n, runs or 1)

IQ4_NL_CODES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
MXFP4_CODES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16).astype(np.float32)


def _planes(data: Array, *, bits: int, width: int) -> Array:
    """Each `width` bytes hold 8 / bits planes of `width` fields, the lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = (data.reshape(len(data), -1, 1, width) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(len(data), -1)


def _nibbles(blocks: Array) -> Array:
    return _planes(blocks[:, -16:], bits=4, width=16)


def _five_bits(blocks: Array) -> Array:
    return np.asarray(_nibbles(blocks) | _planes(blocks[:, -20:-16], bits=1, width=1) << 4)


def _centred(codes: Array, scale: Array, centre: int) -> Runs:
    return codes, scale, -centre * scale


def _mxfp4(blocks: Array) -> Runs:
    scale = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return _centred(MXFP4_CODES[_nibbles(blocks)], scale, 0)


def _q2_k(blocks: Array) -> Runs:
    codes = _planes(blocks[:, 16:80], bits=2, width=32)
    scales, mins = blocks[:, :16] & 15, blocks[:, :16] >> 4
    return codes, _half(blocks, 80) * scales, -_half(blocks, 82) * mins


def _q3_k(blocks: Array) -> Runs:
    codes = _planes(blocks[:, 32:96], bits=2, width=32) | _planes(blocks[:, :32], bits=1, width=32) << 2
    scales = _planes(blocks[:, 96:104], bits=4, width=8) | _planes(blocks[:, 104:108], bits=2, width=4) << 4
    return _centred(codes, _half(blocks, 108) * (scales.astype(np.int8) - 32), 4)


def _with_six_bit_scales(blocks: Array, codes: Array) -> Runs:
    scales, mins, low = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([scales & 63, (low & 15) | (scales >> 6) << 4]).repeat(2, axis=1)
    mins = np.hstack([mins & 63, (low >> 4) | (mins >> 6) << 4]).repeat(2, axis=1)
    return codes, _half(blocks, 0) * scales, -_half(blocks, 2) * mins


def _q5_k(blocks: Array) -> Runs:
    codes = _planes(blocks[:, 48:], bits=4, width=32) | _planes(blocks[:, 16:48], bits=1, width=32) << 4
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: Array) -> Runs:
    codes = _planes(blocks[:, :128], bits=4, width=64) | _planes(blocks[:, 128:192], bits=2, width=32) << 4
    return _centred(codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), 32)


# type: (bytes in a block, its decoder)
_BLOCKS: dict[str, tuple[int, Callable[[Array], Runs]]] = {
    "Q4_0": (18, lambda b: _centred(_nibbles(b), _half(b, 0), 8)),
    "Q4_1": (20, lambda b: (_nibbles(b), _half(b, 0), _half(b, 2))),
    "Q5_0": (22, lambda b: _centred(_five_bits(b), _half(b, 0), 16)),
    "Q5_1": (24, lambda b: (_five_bits(b), _half(b, 0), _half(b, 2))),
    "Q8_0": (34, lambda b: _centred(b[:, 2:].view(np.int8), _half(b, 0), 0)),
    "IQ4_NL": (18, lambda b: _centred(IQ4_NL_CODES[_nibbles(b)], _half(b, 0), 0)),
    "MXFP4": (17, _mxfp4),
    "Q2_K": (84, _q2_k),
    "Q3_K": (110, _q3_k),
    "Q4_K": (144, lambda b: _with_six_bit_scales(b, _planes(b[:, 16:], bits=4, width=32))),
    "Q5_K": (176, _q5_k),
    "Q6_K": (210, _q6_k),
}


def decode(type: str, packed: Array) -> Array:
    """uint8 (rows, row_bytes) to float32 (rows, cols)."""
    packed = np.ascontiguousarray(packed)
    if type == "BF16":
        return (packed.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if type in ("F32", "F16"):
        return packed.view(np.float32 if type == "F32" else np.float16).astype(np.float32)
    block_bytes, decoder = _BLOCKS[type]
    codes, scale, bias = decoder(packed.reshape(-1, block_bytes))
    runs: Array = codes.reshape(len(codes), -1, 16) * scale[:, :, None] + bias[:, :, None]
    return runs.reshape(len(packed), -1)
