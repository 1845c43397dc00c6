"""A project's own block format and its own op. Run `gate run` here."""

import numpy as np
import turbo3

import gate

TURBO3 = gate.block_format(
    "TURBO3", block=128, block_bytes=50, decode=turbo3.decode, encode=turbo3.encode, mixes=128
)


@gate.op(
    dims={"rows": 64, "cols": 1024},
    multiple_of={"cols": 128},
    inputs={"x": ["rows", "cols"]},
    out=["rows", "cols"],
)
def rotate(case, x):
    blocks = x.reshape(-1, 128)
    size = np.abs(blocks) @ np.abs(turbo3.WALSH_HADAMARD)
    return gate.Answer(
        (blocks @ turbo3.WALSH_HADAMARD).reshape(x.shape), size.reshape(x.shape), roundings=130
    )


def butterflies(values):
    """The fast Walsh-Hadamard transform of each 128 values, in float32."""
    result = values
    for width in (1, 2, 4, 8, 16, 32, 64):
        pairs = result.reshape(-1, 2, width)
        result = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return result.reshape(values.shape) * np.float32(128**-0.5)


def still_rotated(packed):
    blocks = packed.reshape(-1, 50)
    bits = blocks[:, 2:].reshape(-1, 3, 16, 1) >> np.arange(8, dtype=np.uint8) & 1
    codes = (bits[:, 0] | bits[:, 1] << 1 | bits[:, 2] << 2).reshape(-1, 128)
    values = turbo3.LEVELS[codes] * blocks[:, :2].copy().view(np.float16)
    return values.reshape(*packed.shape[:-1], -1)


@gate.kernel(op="rotate", backend="cpu")
def fast_rotate(case, x, out):
    out[:] = butterflies(x)


@gate.kernel(op="dequantize", backend="cpu", types=[TURBO3])
def dequantize(case, w, out):
    out[:] = butterflies(still_rotated(w))


@gate.kernel(op="attention", backend="cpu", types=[TURBO3])
def attention(case, q, k, v, mask, out):
    """The cache stays rotated: the query is rotated to meet it, and the output is rotated back."""
    keys, values = still_rotated(k)[:, None], still_rotated(v)[:, None]
    logits = butterflies(q) @ keys.swapaxes(2, 3) * case.cols**-0.5 + mask
    peak = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(np.isneginf(peak), 0, peak))
    out[:] = butterflies(weights @ values / np.maximum(weights.sum(axis=-1, keepdims=True), 1))
