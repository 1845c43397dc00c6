"""A 3-bit format for KV caches: 128 values are rotated, so that no outlier is left, and then quantised.

A block is 50 bytes: its root mean square as float16, then three planes of 128 bits that index LEVELS.
This file defines the format in float64, and shares no code with the kernels.
"""

import numpy as np

BLOCK, BLOCK_BYTES = 128, 50
LEVELS = np.array([-2.152, -1.344, -0.756, -0.245, 0.245, 0.756, 1.344, 2.152], np.float32)  # for a normal

_INDEX = np.arange(BLOCK)
WALSH_HADAMARD = (-1.0) ** np.bitwise_count(_INDEX[:, None] & _INDEX) / np.sqrt(BLOCK)  # its own inverse


def encode(values):
    rotated = values @ WALSH_HADAMARD
    scale = np.sqrt((rotated**2).mean(axis=1, keepdims=True))
    codes = np.searchsorted((LEVELS[1:] + LEVELS[:-1]) / 2, rotated / np.where(scale == 0, 1, scale))
    planes = [np.packbits(codes >> bit & 1, axis=1, bitorder="little") for bit in range(3)]
    return np.hstack([scale.astype(np.float16).view(np.uint8), *planes])


def decode(blocks):
    scale = blocks[:, :2].copy().view(np.float16).astype(np.float64)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(-1, 3, BLOCK)
    return scale * LEVELS[bits[:, 0] + 2 * bits[:, 1] + 4 * bits[:, 2]] @ WALSH_HADAMARD
