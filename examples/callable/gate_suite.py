"""A NumPy kernel for Q4_0 weights, with a fault that real kernels have had. Run `gate run` here."""

import numpy as np

import gate


def decode_q4_0(w):
    blocks = w.reshape(len(w), -1, 18)
    scales = blocks[..., :2].copy().view(np.float16).astype(np.float32)
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
    return (scales * (codes.astype(np.float32) - 8)).reshape(len(w), -1)


@gate.kernel(op="matmul", backend="cpu", types=["Q4_0"])
def my_matmul(case, w, x, out):
    weights = decode_q4_0(w)
    out[:] = 0
    for start in range(0, case.cols - 255, 256):  # the fault: this should be range(0, case.cols, 256)
        out += x[:, start : start + 256] @ weights[:, start : start + 256].T
