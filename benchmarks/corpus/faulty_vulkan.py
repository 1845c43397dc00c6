"""Faulty GLSL shaders. The subgroup faults need a device with fewer than 32 lanes, such as lavapipe."""

from collections.abc import Callable
from typing import Any

from labels import Function, faulty
from pieces import ceil_div, groups

from gate import Buffer, Case, Launch

WORKGROUP = 64


def shader(kind: str, source: str, **declaration: Any) -> Callable[[Function], Function]:
    return faulty(kind, backend="vulkan", source=f"glsl/{source}.comp", **declaration)


@shader("rounding_mode", "convert_toward_zero", op="convert", types="F16")
def conversion_toward_zero(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Converts toward zero, as some drivers do unless a shader asks for another mode."""
    return Launch(grid=groups(case.cols, WORKGROUP), args=(x, out, case.cols))


@shader("race", "softmax_reuses_shared", op="softmax")
def shared_array_reused_too_soon(case: Case, x: Buffer, out: Buffer) -> Launch:
    """No barrier stands between reading the maximum and storing the partial sums over it."""
    return Launch(grid=groups(case.rows), args=(x, out, case.rows, case.cols))


@shader("mask_sentinel", "softmax_sentinel", op="softmax")
def mask_replaced_by_sentinel(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Logits are clamped at -5e4 to keep infinities out of the arithmetic."""
    return Launch(grid=groups(case.rows), args=(x, out, case.rows, case.cols))


@shader("subgroup_size", "rms_norm_32_lanes", op="rms_norm")
def subgroup_taken_for_32_lanes(case: Case, x: Buffer, weight: Buffer, out: Buffer) -> Launch:
    """One subgroupAdd is taken to cover a workgroup of 32."""
    return Launch(grid=groups(case.rows), args=(x, weight, out, case.rows, case.cols, case.eps))


@shader("tail", "matmul_in_fours", op="matmul", types="F32")
def remainder_of_four_dropped(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    """The loop is unrolled by four and has no remainder."""
    return Launch(grid=groups(out.size, WORKGROUP), args=(w, x, out, case.rows, case.cols, case.batch))


@shader("tanh_overflow", "gelu_overflow", op="gelu")
def tanh_from_one_exponential(case: Case, x: Buffer, out: Buffer) -> Launch:
    """(e^2t - 1) / (e^2t + 1) is inf / inf once x passes about 10."""
    return Launch(grid=groups(x.size, WORKGROUP), args=(x, out, x.size))


@shader("launch_limit", "silu_by_rows", op="silu")
def rows_as_workgroups_in_y(case: Case, x: Buffer, out: Buffer) -> Launch:
    """One workgroup in y for each row, of which a device need allow only 65,535."""
    return Launch(grid=(ceil_div(case.cols, WORKGROUP), case.rows), args=(x, out, case.cols))


@shader("misaligned", "silu_vec4", op="silu", layouts=["contiguous", "offset"])
def vector_index_drops_offset(case: Case, x: Buffer, out: Buffer) -> Launch:
    """Loads through a vec4 view and divides the offset by four, which loses its remainder."""
    return Launch(grid=groups(x.size, WORKGROUP), args=(x, out, x.offset, out.offset, x.size))


@shader("special_value", "dequantize_snorm", op="dequantize", types="Q8_0")
def code_minus_128_clamped(case: Case, w: Buffer, out: Buffer) -> Launch:
    """Unpacks with unpackSnorm4x8, which reads the code -128 as -127."""
    return Launch(grid=groups(out.size, WORKGROUP), args=(w, out, out.size))


@shader("stride", "dequantize_dense", op="dequantize", types="F32", layouts=["contiguous", "strided"])
def source_stride_ignored(case: Case, w: Buffer, out: Buffer) -> Launch:
    """Honours the output's stride and takes the source to be dense."""
    return Launch(grid=groups(out.size, WORKGROUP), args=(w, out, out.stride, case.cols, out.size))
