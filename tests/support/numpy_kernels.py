"""Correct float32 kernels for tests to break."""

import numpy as np

from gate.kernels.cpu.blocks import decode


def weights(case, w):
    return decode(case.type, w)


def matmul(case, w, x, out):
    out[:] = x @ weights(case, w).T


def silu(case, x, out):
    out[:] = x / (1 + np.exp(np.minimum(-x, 80)))


def drops_partial_superblock(case, w, x, out):
    whole = case.cols // 256 * 256
    out[:] = x[:, :whole] @ weights(case, w)[:, :whole].T


def to_f16(values):
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


def cut_to_f16(values):
    """Toward zero, as some Vulkan drivers convert."""
    with np.errstate(over="ignore"):
        nearest = values.astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.float16(0)), nearest)
