"""gate's ops in ggml's terms, built as llama.cpp builds them."""

import re
from collections.abc import Callable

import numpy as np

from gate.engine.cases import Case
from gate.engine.context import device
from gate.engine.launch import Buffer
from gate.runners.backends.base import KernelFault
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.models import CUDA_FAMILY

ROPE_MODES = {"adjacent": 0, "halves": 2}  # GGML_ROPE_TYPE_NORMAL and GGML_ROPE_TYPE_NEOX
PRECISION_F32 = 10  # GGML_PREC_F32 in every version that has flash attention for the GPU
OLD_MASK_ROWS = 64  # ggml 0.9.4 and earlier may assert that the mask has a multiple of this many rows


def cpy(case: Case, x: Buffer, out: GgmlGraph) -> None:
    out.store("cpy", case.type, x.shape, out.input(x), ...)


def set_rows(case: Case, x: Buffer, out: GgmlGraph) -> None:
    """This is how values enter the KV cache."""
    rows = out.constant(np.arange(case.rows, dtype=np.int64))
    out.store("set_rows", case.type, x.shape, ..., out.input(x), rows)


def get_rows(case: Case, w: Buffer, out: GgmlGraph) -> None:
    out.result("get_rows", out.input(w, case.type), out.constant(np.arange(case.rows, dtype=np.int32)))


def mul_mat(case: Case, w: Buffer, x: Buffer, out: GgmlGraph) -> None:
    _decline_unmodelled(case)
    out.result("mul_mat", out.input(w, case.type), out.input(x))


def mul_mat_id(case: Case, w: Buffer, x: Buffer, ids: Buffer, out: GgmlGraph) -> None:
    _decline_unmodelled(case)
    out.result("mul_mat_id", out.input(w, case.type), out.input(x, shape=(case.batch, 1)), out.input(ids))


def soft_max(case: Case, x: Buffer, out: GgmlGraph) -> None:
    _decline_masked_rows(x, out)
    out.result("soft_max", out.input(x))


def rms_norm(case: Case, x: Buffer, weight: Buffer, out: GgmlGraph) -> None:
    """Two nodes, which most backends fuse."""
    out.result("mul", out.temporary("rms_norm", out.input(x), case.eps), out.input(weight))


def gelu(case: Case, x: Buffer, out: GgmlGraph) -> None:
    out.result("gelu", out.input(x))


def silu(case: Case, x: Buffer, out: GgmlGraph) -> None:
    out.result("silu", out.input(x))


def rope_ext(case: Case, x: Buffer, positions: Buffer, out: GgmlGraph) -> None:
    rotated, mode = int(case.cols * case.rotary), ROPE_MODES[case.pairs]
    no_yarn = (1.0, 0.0, 1.0, 32.0, 1.0)  # freq_scale, ext_factor, attn_factor, beta_fast, beta_slow
    tensors = (out.input(x), out.input(positions), None)
    out.result("rope_ext", *tensors, rotated, mode, 4096, case.base, *no_yarn)


def flash_attn_ext(case: Case, q: Buffer, k: Buffer, v: Buffer, mask: Buffer, out: GgmlGraph) -> None:
    _decline_masked_rows(mask, out)
    halves = mask.view(out.frame).astype(np.float16)
    if [int(part) for part in re.findall(r"\d+", out.library.version)] <= [0, 9, 4]:
        halves = np.pad(halves, [(0, -case.batch % OLD_MASK_ROWS), (0, 0)], constant_values=-np.inf)
    queries = out.input(q, shape=(case.kv_heads * case.group, case.batch))
    cache = (out.input(k, case.type), out.input(v, case.type))
    result = out.result("flash_attn_ext", queries, *cache, out.constant(halves), case.cols**-0.5, 0.0, 0.0)
    out.library.api.prec_set_acc(result, PRECISION_F32)
    out.out_axes = (2, 0, 1, 3)  # tokens first, then heads


def _decline_masked_rows(logits: Buffer, graph: GgmlGraph) -> None:
    """gate wants zeros from such a row. ggml promises nothing, and its debug build asserts against one."""
    if np.isneginf(logits.view(graph.frame)).all(axis=-1).any():
        raise KernelFault("unsupported", "ggml does not define the softmax of a row that is all -inf")


def _decline_unmodelled(case: Case) -> None:
    """Leave out the products that ggml-cuda may round in a way that no declared precision describes."""
    on = device()
    if on.backend not in CUDA_FAMILY:
        return
    if case.type in ("MXFP4", "NVFP4") and case.batch > 1 and on.architecture.startswith("sm_12"):
        raise KernelFault("unsupported", "gate cannot bound the FP4 activations that ggml uses on this card")
    if case.type == "BF16" and (case.op, case.batch, case.cols % 2) != ("matmul", 1, 0):
        raise KernelFault("unsupported", "gate cannot bound the bfloat16 result that ggml asks of cuBLAS")


# Each takes the frame's inputs, and in place of `out` the graph that is to compute it.
KERNELS: dict[str, tuple[Callable[..., None], ...]] = {
    "convert": (cpy,),
    "dequantize": (get_rows,),
    "matmul": (mul_mat,),
    "softmax": (soft_max,),
    "rms_norm": (rms_norm,),
    "gelu": (gelu,),
    "silu": (silu,),
    "quantize": (cpy, set_rows),
    "rope": (rope_ext,),
    "moe": (mul_mat_id,),
    "attention": (flash_attn_ext,),
}
