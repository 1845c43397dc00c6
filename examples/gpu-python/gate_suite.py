"""CuPy, PyTorch and Triton kernels. A CUDA callable gets CuPy arrays, which the other two can wrap."""

import cupy
import torch
import triton
import triton.language as tl

import gate


@gate.kernel(op="rms_norm", backend="cuda", layouts=["contiguous", "strided", "offset"])
def with_cupy(case, x, weight, out):
    out[...] = x / cupy.sqrt((x * x).mean(axis=1, keepdims=True) + case.eps) * weight


@gate.kernel(op="matmul", backend="cuda", types=["F16"], operands="f16")
def with_torch(case, w, x, out):
    w, x, out = map(torch.from_dlpack, (w.view(cupy.float16), x, out))
    out.copy_(x.half().float() @ w.float().T)


@triton.jit(do_not_specialize=["count"])
def silu_tile(x, out, count, TILE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = tl.load(x + at, mask=at < count)
    tl.store(out + at, values * tl.sigmoid(values), mask=at < count)


@gate.kernel(op="silu", backend="cuda", needs="sm_80")
def with_triton(case, x, out):
    silu_tile[(triton.cdiv(x.size, 1024),)](torch.from_dlpack(x), torch.from_dlpack(out), x.size, TILE=1024)
