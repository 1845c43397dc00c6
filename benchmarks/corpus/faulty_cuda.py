"""Faulty CUDA kernels."""

from collections.abc import Callable
from typing import Any

from labels import Function, faulty
from pieces import ceil_div

from gate import Buffer, Case, Launch

THREADS, WARP = 256, 32


def cuda(kind: str, source: str, **declaration: Any) -> Callable[[Function], Function]:
    return faulty(kind, backend="cuda", source=f"cuda/{source}.cu", **declaration)


def _flat(entry: str, x: Buffer, out: Buffer, *, per_thread: int = 1) -> Launch:
    grid = ceil_div(x.size, THREADS * per_thread)
    return Launch(entry=entry, grid=grid, block=THREADS, args=(x, out, x.size))


def _warp_for_each_output(entry: str, case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return Launch(entry=entry, grid=out.size, block=WARP, args=(w, x, out, case.rows, case.cols))


@cuda("tail", "elementwise", op="gelu")
def no_bounds_check(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Every thread of the last block stores, whether or not it has an element."""
    return _flat("gelu_unguarded", x, out)


@cuda("misaligned", "elementwise", op="silu", layouts=["contiguous", "offset"])
def float4_from_any_pointer(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Loads float4 without asking whether the pointer is aligned."""
    return _flat("silu_float4", x, out, per_thread=4)


@cuda("rounding_mode", "elementwise", op="convert", types="F16")
def wrong_rounding_intrinsic(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Calls __float2half_rz."""
    return _flat("convert_toward_zero", x, out)


@cuda("architecture", "elementwise", op="silu")
def body_compiled_out(case: Case, x: Buffer, out: Buffer) -> Launch:
    """The body exists only for the architectures that its author listed, which end at Turing."""
    return _flat("silu_listed_architectures", x, out)


@cuda("launch_limit", "elementwise", op="silu")
def rows_on_grid_y(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Grid y is the row count, and CUDA allows 65,535."""
    grid = (ceil_div(case.cols, THREADS), case.rows)
    return Launch(entry="silu_by_rows", grid=grid, block=THREADS, args=(x, out, case.cols))


@cuda("launch_limit", "rows", op="softmax")
def row_cached_in_shared_memory(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Asks for shared memory to hold the whole row, however long."""
    args = (x, out, case.cols)
    return Launch(entry="softmax_cached", grid=case.rows, block=WARP, shared_bytes=4 * case.cols, args=args)


@cuda("race", "rows", op="rms_norm")
def missing_syncthreads(case: Case, x: Buffer, weight: Buffer, out: Buffer) -> Launch:
    """Warps read each other's partial sums with no barrier after the stores."""
    args = (x, weight, out, case.cols, case.eps)
    return Launch(entry="rms_norm_no_barrier", grid=case.rows, block=THREADS, args=args)


@cuda("f16_overflow", "rows", op="rms_norm", operands="f16", needs="sm_53")
def half_squares(case: Case, x: Buffer, weight: Buffer, out: Buffer) -> Launch:
    """Squares with __hmul, which overflows from 256 up."""
    args = (x, weight, out, case.cols, case.eps)
    return Launch(entry="rms_norm_half_squares", grid=case.rows, block=WARP, args=args)


@cuda("tail", "matmul", op="matmul", types="Q8_0")
def odd_block_dropped(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    """Takes two blocks a step, and forgets the last of an odd number."""
    return _warp_for_each_output("matmul_block_pairs", case, w, x, out)


@cuda("subgroup_size", "matmul", op="matmul", types="Q8_0")
def reduction_for_64_lanes(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    """Written for wavefronts of 64: the shuffles never cross between the block's two warps."""
    args = (w, x, out, case.rows, case.cols)
    return Launch(entry="matmul_wave64", grid=out.size, block=2 * WARP, args=args)
