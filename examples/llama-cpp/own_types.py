"""A fork's own type, tested on every backend of the build. Q1_0 stands in for it here."""

import numpy as np

import gate
import gate.ggml


def decode(blocks):
    """ggml's Q1_0: a float16 scale, then a bit for the sign of each of 128 values."""
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(bits, scales, -scales)


def encode(values):
    scales = np.abs(values).mean(axis=1, keepdims=True).astype(np.float16)
    return np.hstack([scales.view(np.uint8), np.packbits(values >= 0, axis=1, bitorder="little")])


gate.block_format("Q1_0", block=128, block_bytes=18, decode=decode, encode=encode)
gate.ggml.declare("build")
