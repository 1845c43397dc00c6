"""How each CUDA kernel is launched, and what it needs."""

import math
from functools import partial

import numpy as np

import gate
from gate import Buffer, Case, Launch
from gate.kernels.shared import (
    BLOCK_TYPES,
    CACHE_TYPES,
    INT8_BLOCK,
    INT8_BLOCK_BYTES,
    LAYOUTS,
    MAX_MATVEC_THREADS,
    MAX_TOKENS,
    RUN,
    STAGERS,
    TYPES,
    WIDEST_HEAD,
    ceil_div,
    groups,
    has_aligned_spans,
    is_aligned,
    round_up,
    span_variant,
    type_number,
)

THREADS, WARP, TILE = 128, 32, 64
MATVEC_ROWS = 2 * STAGERS // WARP  # of a block in matvec.cu
PACKED_TILE, PACKED_DEPTH, PACKED_STAGES = 128, 64, 3  # as in gemm_packed.cu
WITHOUT_ASYNC_COPIES = ("sm_70", "sm_72", "sm_75")

cuda = partial(gate.kernel, backend="cuda", layouts=LAYOUTS)


def _macros(case: Case, **switches: bool) -> dict[str, int]:
    return {"TYPE": type_number(case)} | {name: 1 for name, wanted in switches.items() if wanted}


@cuda(op="convert", types="F16", source="elementwise.cu")
@cuda(op="convert", types="BF16", source="elementwise.cu", needs="sm_80")
def convert(case: Case, x: Buffer, out: Buffer, *, plain: bool = False) -> Launch:
    macros = _macros(case, TO_BF16=case.type == "BF16", PLAIN=plain)
    args = (x, out, np.uint64(case.cols))
    return Launch(entry="convert", grid=groups(case.cols, THREADS), block=THREADS, args=args, defines=macros)


@cuda(op="gelu", name="gelu", source="elementwise.cu")
@cuda(op="silu", name="silu", source="elementwise.cu")
def activation(case: Case, x: Buffer, out: Buffer) -> Launch:
    args = (x, x.stride, out, out.stride, case.rows, case.cols)
    return Launch(grid=groups(out.size, THREADS), block=THREADS, args=args)


@cuda(op="softmax", source="rows.cu")
def softmax(case: Case, x: Buffer, out: Buffer) -> Launch:
    args = (x, x.stride, out, out.stride, case.rows, case.cols)
    return Launch(grid=groups(case.rows), block=THREADS, args=args)


@cuda(op="rms_norm", source="rows.cu")
def rms_norm(case: Case, x: Buffer, weight: Buffer, out: Buffer) -> Launch:
    args = (x, x.stride, weight, out, out.stride, case.rows, case.cols, case.eps)
    return Launch(grid=groups(case.rows), block=THREADS, args=args)


@cuda(op="dequantize", types=TYPES, source="dequantize.cu")
def dequantize(case: Case, w: Buffer, out: Buffer) -> Launch:
    grid = groups(case.rows * ceil_div(case.cols, RUN), THREADS)
    args = (w, w.stride, out, out.stride, case.rows, case.cols)
    return Launch(grid=grid, block=THREADS, args=args, defines=_macros(case))


@cuda(op="quantize", types="Q8_0", source="quantize.cu")
def quantize(case: Case, x: Buffer, out: Buffer) -> Launch:
    args = (x, x.stride, out, out.stride, case.rows, case.cols)
    return Launch(grid=groups(x.size, THREADS), block=THREADS, args=args)


@cuda(
    op="attention",
    types=CACHE_TYPES,
    source="attention.cu",
    limits={"cols": gate.Limit(max=WIDEST_HEAD)},
    params={"unused_slots": ["finite", "poison"]},
)
def attention(case: Case, q: Buffer, k: Buffer, v: Buffer, mask: Buffer, out: Buffer) -> Launch:
    shape = (case.kv_heads, case.group, case.batch, case.keys, case.cols)
    arrays: list[Buffer | int] = [arg for buffer in (q, k, v, mask, out) for arg in (buffer, buffer.stride)]
    grid = groups(q.size // case.cols)
    return Launch(grid=grid, block=THREADS, args=(*arrays, *shape), defines=_macros(case))


def _by_spans(case: Case, w: Buffer, x: Buffer, out: Buffer, *, int8: bool) -> Launch:
    aligned = has_aligned_spans(case, w, x)
    gate.variant(span_variant(aligned))
    return Launch(
        entry="matvec",
        grid=(min(groups(case.rows, MATVEC_ROWS), MAX_MATVEC_THREADS // STAGERS), case.batch),
        block=STAGERS,
        args=(w, w.stride, x, x.stride, out, out.stride, case.rows, case.cols),
        defines=_macros(case, INT8=int8) | {"ALIGNED": aligned},
    )


few_tokens = partial(cuda, op="matmul", limits={"batch": gate.Limit(max=MAX_TOKENS)})
int8 = partial(few_tokens, types=BLOCK_TYPES, operands="int8", activation_block=INT8_BLOCK)


@few_tokens(types=TYPES, source="matvec.cu", needs="sm_30")
def matvec(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return _by_spans(case, w, x, out, int8=False)


@int8(source="matvec.cu", needs="sm_61")
def matvec_int8(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return _by_spans(case, w, x, out, int8=True)


def _fused(case: Case, w: Buffer, x: Buffer, out: Buffer, *, plain: bool) -> Launch:
    grid = groups(ceil_div(case.rows, TILE) * ceil_div(case.batch, TILE))
    args = (w, w.stride, x, x.stride, out, out.stride, case.rows, case.cols, case.batch)
    return Launch(entry="gemm", grid=grid, block=THREADS, args=args, defines=_macros(case, PLAIN=plain))


def _packed(matrix: Buffer, type: str, cols: int) -> tuple[Buffer | gate.Scratch, list[Launch]]:
    """The matrix as whole tiles of float16, and the launch that converts it if it needs that."""
    rows, stride = matrix.shape[0], matrix.stride * matrix.itemsize
    padded = (round_up(rows, PACKED_TILE), round_up(cols, PACKED_DEPTH))
    if type == "F16" and padded == (rows, cols) and stride == 2 * cols and is_aligned(matrix):
        return matrix, []
    halves = gate.Scratch(2 * math.prod(padded))
    pack = Launch(
        source="pack.cu",
        entry="pack",
        grid=groups(math.prod(padded) // RUN, THREADS),
        block=THREADS,
        args=(matrix, stride, halves, rows, cols, *padded),
        defines={"TYPE": TYPES.index(type)},
    )
    return halves, [pack]


@cuda(op="matmul", types=TYPES, source="gemm.cu", operands="f16", needs="sm_70")
def gemm_f16(case: Case, w: Buffer, x: Buffer, out: Buffer) -> list[Launch]:
    # For a few tokens, a second copy of the weights would cost more than the product.
    if case.batch <= MAX_TOKENS or gate.device().architecture in WITHOUT_ASYNC_COPIES:
        return [_fused(case, w, x, out, plain=False)]
    w_halves, pack_w = _packed(w, case.type, case.cols)
    x_halves, pack_x = _packed(x, "F32", case.cols)
    product = Launch(
        source="gemm_packed.cu",
        entry="gemm_packed",
        grid=ceil_div(case.rows, PACKED_TILE) * ceil_div(case.batch, PACKED_TILE),
        block=THREADS,
        shared_bytes=PACKED_STAGES * 2 * PACKED_TILE * PACKED_DEPTH * 2,
        args=(w_halves, x_halves, out, out.stride, case.rows, round_up(case.cols, PACKED_DEPTH), case.batch),
    )
    return [*pack_w, *pack_x, product]


# The plain variants, for cards that lack what the kernels above need.
cuda(op="convert", name="convert_plain", types=["F16", "BF16"], source="elementwise.cu")(
    partial(convert, plain=True)
)


@few_tokens(types=TYPES, source="matvec_plain.cu")
def matvec_plain(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    args = (w, w.stride, x, x.stride, out, out.stride, case.rows, case.cols)
    grid = (groups(case.rows, THREADS), case.batch)
    return Launch(grid=grid, block=THREADS, args=args, defines=_macros(case))


@int8(source="matvec_plain.cu")
def matvec_int8_plain(case: Case, w: Buffer, x: Buffer, out: Buffer) -> list[Launch]:
    blocks = case.cols // INT8_BLOCK
    codes = gate.Scratch(case.batch * blocks * INT8_BLOCK_BYTES)
    launch = partial(Launch, block=THREADS, defines=_macros(case, INT8=True))
    return [
        launch(
            entry="quantize_activations",
            grid=(groups(blocks, THREADS), case.batch),
            args=(x, x.stride, codes, blocks),
        ),
        launch(
            grid=(groups(case.rows, THREADS), case.batch),
            args=(w, w.stride, codes, out, out.stride, case.rows, case.cols),
        ),
    ]


@cuda(op="matmul", types=TYPES, source="gemm.cu")
def gemm_plain(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return _fused(case, w, x, out, plain=True)
