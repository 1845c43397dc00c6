"""gate's ops as ggml graphs, built as llama.cpp builds them.

The backend gets one buffer: the frame, and behind it whatever else the op needs, such as row
indices or an intermediate result, each inside poison of its own.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gate.engine.api.launch import Buffer, device
from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import MIN_GUARD, aligned
from gate.reference.floats import Array
from gate.runners.backends.base import KernelFault
from gate.runners.backends.ggml.library import Handle, Library
from gate.runners.backends.ggml.precision import CUDA_FAMILY

_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64"}
ROPE_MODES = {"adjacent": 0, "halves": 2}  # GGML_ROPE_TYPE_NORMAL and GGML_ROPE_TYPE_NEOX
PRECISION_F32 = 10  # GGML_PREC_F32 in every version that has flash attention for the GPU
OLD_MASK_ROWS = 64  # ggml 0.9.4 and earlier may assert that the mask has a multiple of this many rows


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor that owns bytes of the buffer."""

    tensor: Handle
    at: int
    nbytes: int


@dataclass
class GgmlGraph:
    """The graph of one case. Shapes are NumPy's, so they read backwards from ggml's `ne`."""

    library: Library
    context: Handle
    frame: Array
    out: Buffer
    placed: list[PlacedTensor] = field(default_factory=list)
    views: list[Handle] = field(default_factory=list)
    nodes: list[Handle] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)  # by their place behind the frame
    temporaries: list[PlacedTensor] = field(default_factory=list)
    nbytes: int = 0
    out_axes: Sequence[int] | None = None  # the axes of `out` in the order of ggml's result

    def __post_init__(self) -> None:
        self.nbytes = len(self.frame) + MIN_GUARD

    def input(self, buffer: Buffer, type: str | None = None, shape: Sequence[int] | None = None) -> Handle:
        """An array of the frame, as rows of `type`. `shape` regroups its rows."""
        type = type or _TYPES[buffer.dtype]
        layout = self.library.types[type]
        rows = tuple(buffer.shape[:-1] if shape is None else shape)
        cols, stride = (
            count * buffer.itemsize // layout.block_bytes * layout.block
            for count in (buffer.shape[-1], buffer.stride)
        )
        padded = self._place(self._new(type, (*rows, stride)), buffer.first_byte).tensor
        if stride == cols:
            return padded
        extents = _extents((*rows, cols))
        strides = [buffer.stride * buffer.itemsize * math.prod(extents[1:axis]) for axis in (1, 2, 3)]
        self.views.append(self.library.api.view_4d(self.context, padded, *extents, *strides, 0))
        return self.views[-1]

    def constant(self, values: Array) -> Handle:
        """An input that ggml needs and the frame does not hold."""
        placed = self._append(self._new(_TYPES[values.dtype.name], values.shape))
        self.constants[placed.at] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return placed.tensor

    def temporary(self, function: str, *arguments: Any) -> Handle:
        """Apply an op whose result only feeds another."""
        self.temporaries.append(self._append(self._apply(function, *arguments)))
        return self.temporaries[-1].tensor

    def result(self, function: str, *arguments: Any) -> Handle:
        """Apply the op that makes `out`. ggml writes it without padding, from an aligned address."""
        return self._place(self._apply(function, *arguments), self.out.start).tensor

    def store(self, function: str, type: str, shape: Sequence[int], *arguments: Any) -> None:
        """Apply an op that writes into `out`, which stands in its arguments as `...`."""
        target = self._place(self._new(type, shape), self.out.start).tensor
        self.views.append(self._apply(function, *(target if arg is ... else arg for arg in arguments)))

    def _apply(self, function: str, *arguments: Any) -> Handle:
        self.nodes.append(getattr(self.library.api, function)(self.context, *arguments))
        return self.nodes[-1]

    def _new(self, type: str, shape: Sequence[int]) -> Handle:
        if type not in self.library.types:
            raise KernelFault("unsupported", f"this libggml has no {type} type")
        number = self.library.types[type].number
        return int(self.library.api.new_tensor_4d(self.context, number, *_extents(shape)))

    def _place(self, tensor: Handle, at: int) -> PlacedTensor:
        self.placed.append(PlacedTensor(tensor, at, self.library.api.nbytes(tensor)))
        return self.placed[-1]

    def _append(self, tensor: Handle) -> PlacedTensor:
        placed = self._place(tensor, self.nbytes)
        self.nbytes += aligned(placed.nbytes) + MIN_GUARD
        return placed


def _extents(shape: Sequence[int]) -> list[int]:
    return [*reversed(shape), 1, 1, 1][:4]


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
    """gate expects zeros from a fully masked row. ggml promises nothing, and asserts in a debug build."""
    if np.isneginf(logits.view(graph.frame)).all(axis=-1).any():
        raise KernelFault("unsupported", "ggml does not define the softmax of a row that is all -inf")


def _decline_unmodelled(case: Case) -> None:
    """Leave out the products that ggml-cuda may round in a way that no declared precision describes."""
    card = device()
    if card.backend not in CUDA_FAMILY:
        return
    if case.type in ("MXFP4", "NVFP4") and case.batch > 1 and card.architecture.startswith("sm_12"):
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
