"""Correct but unusual matrix products, in NumPy."""

from functools import partial

import ml_dtypes
import numpy as np
from pieces import BLOCK, Array, decode, flat_rows, half, quantise, unpack

import gate
from gate import Case

matmul = partial(gate.kernel, op="matmul", backend="cpu", types="Q4_0")


def _block_products(a: Array, b: Array) -> Array:
    """The dot product of each block, (blocks, batch, rows), from (batch, blocks, n) and (rows, blocks, n)."""
    return np.ascontiguousarray(a.transpose(1, 0, 2)) @ np.ascontiguousarray(b.transpose(1, 2, 0))


def _by_blocks(x: Array) -> Array:
    return x.reshape(len(x), -1, BLOCK)


@matmul()
def backwards_one_term_at_a_time(case: Case, w: Array, x: Array, out: Array) -> None:
    weights = decode(case.type, w)[:, ::-1]
    step = max(1, (1 << 18) // weights.size)
    for start in range(0, case.batch, step):
        terms = x[start : start + step, None, ::-1] * weights
        out[start : start + step] = np.cumsum(terms, axis=-1)[..., -1]


@matmul()
def split_k_in_any_order(case: Case, w: Array, x: Array, out: Array) -> None:
    """As with atomic additions, the parts arrive in another order on each call."""
    weights = decode(case.type, w)
    out[:] = 0
    for start in np.random.default_rng().permutation(range(0, case.cols, 96)):
        out += x[:, start : start + 96] @ weights[:, start : start + 96].T


@matmul()
def offset_factored_out(case: Case, w: Array, x: Array, out: Array) -> None:
    """Two long sums that cancel only at the end."""
    scales, codes = unpack(case.type, w)
    out[:] = x @ flat_rows(scales * codes).T - 8 * (_by_blocks(x).sum(axis=-1) @ scales[..., 0].T)


@matmul(operands="f16")
def f16_codes_with_f32_scales(case: Case, w: Array, x: Array, out: Array) -> None:
    scales, codes = unpack(case.type, w)
    out[:] = (_block_products(_by_blocks(half(x)), codes - 8) * scales.transpose(1, 2, 0)).sum(axis=0)


@matmul(operands="f16")
def decoded_in_f16(case: Case, w: Array, x: Array, out: Array) -> None:
    """Scale times code, and the subtraction of the offset, each round to float16."""
    scales, codes = unpack(case.type, w)
    out[:] = half(x) @ flat_rows(half(half(scales * codes) - half(8 * scales))).T


@matmul(operands="bf16")
def bf16_operands(case: Case, w: Array, x: Array, out: Array) -> None:
    a, b = (values.astype(ml_dtypes.bfloat16).astype(np.float32) for values in (x, decode(case.type, w)))
    out[:] = a @ b.T


@matmul(operands="f16", accumulate="f16")
def f16_accumulator(case: Case, w: Array, x: Array, out: Array) -> None:
    """As a tensor core does it: the sum is rounded after every 16 terms."""
    a, b = (half(values).reshape(len(values), -1, 16) for values in (x, decode(case.type, w)))
    out[:] = np.cumsum(_block_products(a, b).astype(np.float16), axis=0, dtype=np.float16)[-1]


@matmul(operands="int8", activation_block=BLOCK)
def int8_blocks_of_32(case: Case, w: Array, x: Array, out: Array) -> None:
    scales, codes = unpack(case.type, w)
    x_scales, x_codes = quantise(x)
    out[:] = (_block_products(x_codes, codes - 8) * _block_products(half(x_scales), scales)).sum(axis=0)


@matmul(types="Q4_K", operands="int8", activation_block=256)
def int8_blocks_of_256(case: Case, w: Array, x: Array, out: Array) -> None:
    x_scales, x_codes = quantise(x, 256)
    dots = _block_products(x_codes, decode(case.type, w).reshape(case.rows, -1, 256))
    out[:] = (dots * x_scales.transpose(1, 0, 2)).sum(axis=0)


@matmul(operands="int8", activation_block=BLOCK)
def int8_with_f16_block_sum(case: Case, w: Array, x: Array, out: Array) -> None:
    """The sum of a block's codes is at most 4064, so float16 rounds it but cannot overflow."""
    scales, codes = unpack(case.type, w)
    x_scales, x_codes = quantise(x)
    dots = _block_products(x_codes, codes) - 8 * half(x_codes.sum(axis=-1)).T[..., None]
    out[:] = (dots * _block_products(half(x_scales), scales)).sum(axis=0)


@matmul(op="moe", params={"ids": ["distinct", "duplicated", "skipping"]})
def every_expert_then_gather(case: Case, w: Array, x: Array, ids: Array, out: Array) -> None:
    every = (x @ decode(case.type, w).reshape(-1, case.cols).T).reshape(case.batch, case.experts, -1)
    out[:] = np.where(ids[..., None] < 0, 0, np.take_along_axis(every, ids[..., None], axis=1))
