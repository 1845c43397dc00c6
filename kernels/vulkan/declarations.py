"""How each shader is dispatched, and what it needs."""

from functools import partial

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
    WIDEST_SPAN,
    ceil_div,
    groups,
    has_aligned_spans,
    span_variant,
    type_number,
)

WORKGROUP = 64
PLAIN_TILE = 16  # half the side of a tile, as M and N are in gemm.comp
ROUNDED_FLOAT16 = ("shaderFloat16", "shaderRoundingModeRTEFloat16")

vulkan = partial(gate.kernel, backend="vulkan", layouts=LAYOUTS)


def _placed(*buffers: Buffer) -> list[Buffer | int]:
    """Each buffer to bind, followed by the offset and stride that make up its `Place` in the shader."""
    return [arg for buffer in buffers for arg in (buffer, buffer.offset, buffer.stride)]


@vulkan(
    op="convert",
    types="F16",
    source="spirv/convert.spv",
    needs=[*ROUNDED_FLOAT16, "storageBuffer16BitAccess"],
)
@vulkan(op="convert", name="convert_plain", types=["F16", "BF16"], source="spirv/convert_plain.spv")
def convert(case: Case, x: Buffer, out: Buffer) -> Launch:
    args = (x, out, x.offset, out.offset, case.cols)
    return Launch(grid=groups(case.cols, WORKGROUP), args=args, constants={0: case.type == "BF16"})


@vulkan(op="gelu", name="gelu", source="spirv/activation.spv")
@vulkan(op="silu", name="silu", source="spirv/activation.spv")
def activation(case: Case, x: Buffer, out: Buffer) -> Launch:
    args = (*_placed(x, out), case.rows, case.cols)
    return Launch(grid=groups(out.size, WORKGROUP), args=args, constants={0: case.op == "gelu"})


@vulkan(op="softmax", source="spirv/softmax.spv")
def softmax(case: Case, x: Buffer, out: Buffer) -> Launch:
    return Launch(grid=groups(case.rows), args=(*_placed(x, out), case.rows, case.cols))


@vulkan(op="rms_norm", source="spirv/rms_norm.spv")
def rms_norm(case: Case, x: Buffer, weight: Buffer, out: Buffer) -> Launch:
    return Launch(grid=groups(case.rows), args=(*_placed(x, weight, out), case.rows, case.cols, case.eps))


@vulkan(op="dequantize", types=TYPES, source="spirv/dequantize.spv")
def dequantize(case: Case, w: Buffer, out: Buffer) -> Launch:
    grid = groups(case.rows * ceil_div(case.cols, RUN), WORKGROUP)
    return Launch(grid=grid, args=(*_placed(w, out), case.rows, case.cols), constants={0: type_number(case)})


@vulkan(op="quantize", types="Q8_0", source="spirv/quantize.spv")
def quantize(case: Case, x: Buffer, out: Buffer) -> Launch:
    return Launch(grid=groups(x.size // INT8_BLOCK, WORKGROUP), args=(*_placed(x, out), case.rows, case.cols))


@vulkan(
    op="attention",
    types=CACHE_TYPES,
    source="spirv/attention.spv",
    limits={"cols": gate.Limit(max=WIDEST_HEAD)},
    params={"unused_slots": ["finite", "poison"]},
)
def attention(case: Case, q: Buffer, k: Buffer, v: Buffer, mask: Buffer, out: Buffer) -> Launch:
    shape = (case.kv_heads, case.group, case.batch, case.keys, case.cols)
    args = (*_placed(k, v, q, mask, out), *shape)
    return Launch(grid=groups(q.size // case.cols), args=args, constants={0: type_number(case)})


def _by_spans(
    case: Case, w: Buffer, x: Buffer, out: Buffer, *, invocations: int, shared_bytes: int
) -> Launch:
    device = gate.device()
    properties, lanes = device.properties, device.properties["subgroup_size"]
    if properties["max_workgroup_size"] < STAGERS or properties["max_shared_bytes"] < shared_bytes:
        raise gate.Unsupported(f"needs workgroups of {STAGERS} with {shared_bytes} bytes of shared memory")
    # Remove this once SwiftShader compiles these shaders in reasonable time; 5.0 takes over 100 s for each.
    if device.driver_family.startswith("SwiftShader"):
        raise gate.Unsupported("SwiftShader takes minutes to compile it; the plain variant stands in")
    invocations = invocations if invocations <= properties["max_workgroup_size"] else STAGERS
    # A subgroup's spans must lie within the columns that are staged together.
    aligned = has_aligned_spans(case, w, x) and lanes * WIDEST_SPAN <= STAGERS * RUN
    gate.variant(span_variant(aligned))
    # Lavapipe takes twice as long to compile a second row of field-by-field decoding, and gains nothing.
    subgroup_rows = 1 if device.kind == "software" and not aligned else 2
    workgroups = ceil_div(case.rows, invocations // lanes * subgroup_rows)
    return Launch(
        grid=(min(workgroups, MAX_MATVEC_THREADS // invocations), case.batch),
        args=(*_placed(w, x, out), case.rows, case.cols, 1.0),
        constants=dict(enumerate([type_number(case), invocations, subgroup_rows, aligned])),
    )


few_tokens = partial(vulkan, op="matmul", limits={"batch": gate.Limit(max=MAX_TOKENS)})
int8 = partial(few_tokens, types=BLOCK_TYPES, operands="int8", activation_block=INT8_BLOCK)


@few_tokens(types=TYPES, source="spirv/matvec.spv", needs="subgroupArithmetic")
def matvec(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return _by_spans(case, w, x, out, invocations=2 * STAGERS, shared_bytes=19 << 10)


@int8(source="spirv/matvec_int8.spv", needs=["subgroupArithmetic", "shaderIntegerDotProduct"])
def matvec_int8(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return _by_spans(case, w, x, out, invocations=STAGERS, shared_bytes=10 << 10)


def _by_tiles(case: Case, *buffers: Buffer, invocations: int, m: int, n: int, k: int) -> Launch:
    return Launch(
        grid=groups(ceil_div(case.batch, 2 * m) * ceil_div(case.rows, 2 * n)),
        args=(*_placed(*buffers), case.rows, case.cols, case.batch),
        constants=dict(enumerate([type_number(case), invocations, m, n, k])),
    )


@vulkan(
    op="matmul",
    types=TYPES,
    source="spirv/gemm_f16.spv",
    operands="f16",
    needs=[*ROUNDED_FLOAT16, "cooperativeMatrix_f16_f32", "vulkanMemoryModel"],
)
def gemm_f16(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    properties = gate.device().properties
    tiles = [
        (shape["m"], shape["n"], shape["k"])
        for shape in properties["cooperative_matrices"]
        if (shape["operands"], shape["accumulate"]) == ("f16", "f32")
    ]
    m, n, k = max(tile for tile in tiles if max(tile) <= 32)
    # Mesa 26.2.3 crashes on any cooperative-matrix shader there. Remove this once lavapipe withdraws
    # the feature at that width, as it does for subgroups of 4, or supports it.
    if gate.device().driver_family == "Mesa llvmpipe" and properties["subgroup_size"] > n:
        raise gate.Unsupported("lavapipe's cooperative matrices need subgroups of 8")
    gate.variant(f"{m}x{n}x{k}")
    return _by_tiles(case, w, x, out, invocations=properties["subgroup_size"], m=m, n=n, k=k)


# The plain variants, for cards that lack what the kernels above need.


def _by_rows(case: Case, w: Buffer, x: list[Buffer | gate.Scratch | int], out: Buffer) -> Launch:
    args = (*_placed(w), *x, *_placed(out), case.rows, case.cols)
    grid = (groups(case.rows, WORKGROUP), case.batch)
    return Launch(grid=grid, args=args, constants={0: type_number(case)})


@few_tokens(types=TYPES, source="spirv/matvec_plain.spv")
def matvec_plain(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return _by_rows(case, w, [*_placed(x)], out)


@int8(source="spirv/matvec_int8_plain.spv")
def matvec_int8_plain(case: Case, w: Buffer, x: Buffer, out: Buffer) -> list[Launch]:
    blocks = case.cols // INT8_BLOCK
    codes = gate.Scratch(case.batch * blocks * INT8_BLOCK_BYTES)
    grid = (groups(blocks, WORKGROUP), case.batch)
    return [
        Launch(source="quantize_activations.spv", grid=grid, args=(*_placed(x), codes, blocks)),
        _by_rows(case, w, [codes, 0, blocks * INT8_BLOCK_BYTES // 4], out),
    ]


@vulkan(op="matmul", types=TYPES, source="spirv/gemm_plain.spv")
def gemm_plain(case: Case, w: Buffer, x: Buffer, out: Buffer) -> Launch:
    return _by_tiles(case, w, x, out, invocations=2 * PLAIN_TILE, m=PLAIN_TILE, n=PLAIN_TILE, k=1)
