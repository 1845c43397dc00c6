"""gate's built-in ops as ggml graphs, built as llama.cpp builds them."""

from collections.abc import Callable

import numpy as np

from gate.engine.api.launch import Buffer, device
from gate.engine.case import Case
from gate.runners.backends.base import KernelFault
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import GgmlTensor

ROPE_MODES = {"adjacent": 0, "halves": 2}  # GGML_ROPE_TYPE_NORMAL and GGML_ROPE_TYPE_NEOX
OLD_MASK_ROWS = 64  # ggml 0.9.4 and earlier may assert that the mask has a multiple of this many rows


def cpy(case: Case, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    return out.op("cpy", out.input(x), out.target(case.type, x.shape))


def cpy_3d(case: Case, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    """The same rows as several matrices."""
    count = next((count for count in (3, 2) if case.rows % count == 0), case.rows)
    rows = (count, case.rows // count)
    return out.op("cpy", out.input(x, shape=rows), out.target(case.type, (*rows, case.cols)))


def set_rows(case: Case, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    """This is how values enter the KV cache."""
    rows = out.constant(np.arange(case.rows, dtype=np.int64))
    return out.op("set_rows", out.target(case.type, x.shape), out.input(x), rows)


def get_rows(case: Case, w: Buffer, out: GgmlGraph) -> GgmlTensor:
    return out.op("get_rows", out.input(w, case.type), out.constant(np.arange(case.rows, dtype=np.int32)))


def mul_mat(case: Case, w: Buffer, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    decline_fp4_activations(case)
    return out.op("mul_mat", out.input(w, case.type), out.input(x))


def mul_mat_repacked(case: Case, w: Buffer, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    return out.op("mul_mat", out.repackable(w, case.type), out.input(x))


def mul_mat_id(case: Case, w: Buffer, x: Buffer, ids: Buffer, out: GgmlGraph) -> GgmlTensor:
    decline_fp4_activations(case)
    return out.op("mul_mat_id", out.input(w, case.type), out.input(x, shape=(case.batch, 1)), out.input(ids))


def mul_mat_id_repacked(case: Case, w: Buffer, x: Buffer, ids: Buffer, out: GgmlGraph) -> GgmlTensor:
    tokens = out.input(x, shape=(case.batch, 1))
    return out.op("mul_mat_id", out.repackable(w, case.type), tokens, out.input(ids))


def soft_max(case: Case, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    _decline_masked_rows(x, out)
    return out.op("soft_max", out.input(x))


def rms_norm(case: Case, x: Buffer, weight: Buffer, out: GgmlGraph) -> GgmlTensor:
    """Two nodes, which most backends fuse."""
    return out.op("mul", out.op("rms_norm", out.input(x), case.eps), out.input(weight))


def gelu(case: Case, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    return out.op("gelu", out.input(x))


def silu(case: Case, x: Buffer, out: GgmlGraph) -> GgmlTensor:
    return out.op("silu", out.input(x))


def rope_ext(case: Case, x: Buffer, positions: Buffer, out: GgmlGraph) -> GgmlTensor:
    rotated, mode = int(case.cols * case.rotary), ROPE_MODES[case.pairs]
    no_yarn = (1.0, 0.0, 1.0, 32.0, 1.0)  # freq_scale, ext_factor, attn_factor, beta_fast, beta_slow
    tensors = (out.input(x), out.input(positions), None)
    return out.op("rope_ext", *tensors, rotated, mode, 4096, float(case.base), *no_yarn)


def flash_attn_ext(case: Case, q: Buffer, k: Buffer, v: Buffer, mask: Buffer, out: GgmlGraph) -> GgmlTensor:
    _decline_masked_rows(mask, out)
    queries = out.input(q, shape=(case.kv_heads * case.group, case.batch))
    cache = (out.input(k, case.type), out.input(v, case.type))
    halves = out.constant(mask.view(out.frame).astype(np.float16))
    out.out_axes = (2, 0, 1, 3)  # tokens first, then heads
    return flash_attention(out, queries, *cache, halves, case.cols**-0.5, 0.0, 0.0)


def flash_attention(
    graph: GgmlGraph, q: GgmlTensor, k: GgmlTensor, v: GgmlTensor, mask: GgmlTensor | None, *numbers: float
) -> GgmlTensor:
    """With float32 scores, as llama.cpp asks. `numbers` are the scale, the largest bias and the soft cap."""
    library = graph.library
    if mask and library.version_numbers <= (0, 9, 4):
        halves = graph.bytes_of(mask).view(np.float16).reshape(mask.shape)
        padding = [(0, 0), (0, 0), (0, -mask.ne[1] % OLD_MASK_ROWS), (0, 0)]
        mask = graph.constant(np.pad(halves, padding, constant_values=-np.inf))
    result = graph.op("flash_attn_ext", q, k, v, mask, *numbers)
    # The number has changed once, before ggml had versions. Zero asks for the default in every version.
    library.api.prec_set_acc(result, library.constant("GGML_PREC_F32") or (10 if library.version else 0))
    return result


def _decline_masked_rows(logits: Buffer, graph: GgmlGraph) -> None:
    """gate expects zeros from a fully masked row. ggml promises nothing, and asserts in a debug build."""
    if np.isneginf(logits.view(graph.frame)).all(axis=-1).any():
        raise KernelFault("unsupported", "ggml does not define the softmax of a row that is all -inf")


def decline_fp4_activations(case: Case) -> None:
    if case.type in ("MXFP4", "NVFP4") and case.batch > 1 and device().architecture.startswith("sm_12"):
        raise KernelFault("unsupported", "gate cannot bound the FP4 activations that ggml uses on this card")


# Each takes the frame's inputs, and in place of `out` the graph that is to compute it.
KERNELS: dict[str, tuple[Callable[..., GgmlTensor], ...]] = {
    "convert": (cpy,),
    "dequantize": (get_rows,),
    "matmul": (mul_mat,),
    "softmax": (soft_max,),
    "rms_norm": (rms_norm,),
    "gelu": (gelu,),
    "silu": (silu,),
    "quantize": (cpy, cpy_3d, set_rows),
    "rope": (rope_ext,),
    "moe": (mul_mat_id,),
    "attention": (flash_attn_ext,),
}
REPACKED: dict[str, Callable[..., GgmlTensor]] = {"matmul": mul_mat_repacked, "moe": mul_mat_id_repacked}
