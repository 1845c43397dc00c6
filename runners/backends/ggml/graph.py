"""The ggml graph of one case, and where its tensors lie.

The backend gets one buffer: the frame, and behind it whatever else the op needs, such as row
indices or an intermediate result, each inside poison of its own.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gate.engine.api.launch import Buffer
from gate.engine.cases.guarded_buffers import MIN_GUARD, aligned
from gate.reference.floats import Array
from gate.runners.backends.base import KernelFault
from gate.runners.backends.ggml.library import GgmlTensor, Handle, Library

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32", "int64": "I64"}


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor that owns bytes of the buffer. A backend may reserve more, for padding or scratch."""

    tensor: GgmlTensor
    at: int
    nbytes: int
    reserved: int


@dataclass
class GgmlGraph:
    """Shapes are NumPy's, so they read backwards from ggml's `ne`."""

    library: Library
    context: Handle
    buffer_type: Handle
    frame: Array
    outputs: Sequence[Buffer]
    placed: list[PlacedTensor] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)  # by their place behind the frame
    temporaries: list[PlacedTensor] = field(default_factory=list)
    relocated: list[tuple[PlacedTensor, Buffer]] = field(default_factory=list)  # results behind the frame
    repacked: list[tuple[GgmlTensor, Array]] = field(default_factory=list)  # weights with their bytes
    results: Sequence[GgmlTensor] = ()
    nbytes: int = 0
    out_axes: Sequence[int] | None = None  # the axes of the output in the order of ggml's result
    afterwards: Callable[[], None] = lambda: None  # turns that result into the op's output

    def __post_init__(self) -> None:
        self.nbytes = len(self.frame) + MIN_GUARD

    def op(self, name: str, *arguments: Any) -> GgmlTensor:
        """Call `ggml_NAME`."""
        return self.library.api.apply(name, self.context, *arguments)

    def input(
        self, buffer: Buffer, type: str | None = None, shape: Sequence[int] | None = None
    ) -> GgmlTensor:
        """An array of the frame, as rows of `type`. `shape` regroups its rows."""
        type = type or _TYPES[buffer.dtype]
        rows = tuple(buffer.shape[:-1] if shape is None else shape)
        cols, stride = (
            self._cols(type, count * buffer.itemsize) for count in (buffer.shape[-1], buffer.stride)
        )
        padded = self._place(self.new(type, (*rows, stride)), buffer.first_byte).tensor
        return padded if stride == cols else self.view(padded, (*rows, cols))

    def permuted(self, buffer: Buffer, type: str | None = None) -> GgmlTensor:
        """An input whose two middle axes are swapped in memory, as heads and tokens are in attention."""
        stored = self.constant(buffer.view(self.frame).swapaxes(-2, -3), type or _TYPES[buffer.dtype])
        return self.op("permute", stored, 0, 2, 1, 3)

    def transposed(self, buffer: Buffer) -> GgmlTensor:
        """An input whose rows are not contiguous."""
        return self.op("transpose", self.constant(buffer.view(self.frame).swapaxes(-1, -2)))

    def sliced(self, buffer: Buffer) -> GgmlTensor:
        """An input that is some of the heads of a larger tensor, as V is of a joint QKV."""
        values = buffer.view(self.frame)
        return self.view(self.constant(np.concatenate([values, -1 - values], axis=-2)), values.shape)

    def in_place(self, buffer: Buffer) -> GgmlTensor:
        """An input that lies where the result goes, as ggml's allocator arranges if it can."""
        values = np.ascontiguousarray(buffer.view(self.frame)).reshape(-1).view(np.uint8)
        self.frame[self.outputs[0].start :][: len(values)] = values
        return self.target(_TYPES[buffer.dtype], buffer.shape)

    def target(self, type: str, shape: Sequence[int]) -> GgmlTensor:
        """The first output, for an op that is given the tensor to write."""
        return self._place(self.new(type, shape), self.outputs[0].start).tensor

    def repackable(self, buffer: Buffer, type: str) -> GgmlTensor:
        """Weights that go into a buffer of the backend's own layout, such as CPU_REPACK."""
        tensor = self.new(type, (*buffer.shape[:-1], self._cols(type, buffer.shape[-1])))
        self.repacked.append((tensor, np.ascontiguousarray(buffer.view(self.frame))))
        return tensor

    def constant(self, values: Array, type: str | None = None) -> GgmlTensor:
        """An input that the frame does not hold."""
        type = type or _TYPES[values.dtype.name]
        cols = self._cols(type, values.shape[-1] * values.itemsize)
        placed = self._append(self.new(type, (*values.shape[:-1], cols)))
        self.constants[placed.at] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return placed.tensor

    def bytes_of(self, tensor: GgmlTensor) -> Array:
        """The contents of a constant, or of an input that is no view."""
        placed = next(placed for placed in self.placed if placed.tensor is tensor)
        return self.constants.get(placed.at, self.frame[placed.at :][: placed.nbytes])

    def view(self, tensor: GgmlTensor, shape: Sequence[int], offset: int = 0) -> GgmlTensor:
        """A corner of a tensor, `offset` bytes in."""
        return self.op("view_4d", tensor, *_extents(shape), *tensor.nb[1:], offset)

    def new(self, type: str, shape: Sequence[int]) -> GgmlTensor:
        """A tensor with no bytes, as for an op that takes only its shape."""
        api = self.library.api
        return GgmlTensor.from_address(api.new_tensor_4d(self.context, self.number(type), *_extents(shape)))

    def number(self, type: str) -> int:
        if type not in self.library.types:
            raise KernelFault("unsupported", f"this libggml has no {type} type")
        return self.library.types[type].number

    def finish(self, results: Sequence[GgmlTensor]) -> None:
        """Give each node its bytes. ggml writes a result without padding, from an aligned address."""
        self.results = results
        owners = {ctypes.addressof(placed.tensor) for placed in self.placed}
        wanted = {ctypes.addressof(r.root): out for r, out in zip(results, self.outputs, strict=True)}
        for node in self.nodes:
            if node.view_src or ctypes.addressof(node) in owners:
                continue
            out = wanted.get(ctypes.addressof(node))
            if out and self._reserved(node) == self.library.api.nbytes(node):
                self._place(node, out.start)
                continue
            self.temporaries.append(self._append(node))
            if out:  # the scratch behind it would lie in the frame's guard
                self.relocated.append((self.temporaries[-1], out))
        for result in results:
            self.library.api.set_output(result)

    @property
    def nodes(self) -> list[GgmlTensor]:
        return [tensor for tensor in self._tensors() if tensor.op]

    def _tensors(self) -> Iterator[GgmlTensor]:
        address = self.library.api.get_first_tensor(self.context)
        while address:
            yield GgmlTensor.from_address(address)
            address = self.library.api.get_next_tensor(self.context, address)

    def _cols(self, type: str, row_bytes: int) -> int:
        self.number(type)
        layout = self.library.types[type]
        return row_bytes // layout.block_bytes * layout.block

    def _reserved(self, tensor: GgmlTensor) -> int:
        return int(self.library.api.backend_buft_get_alloc_size(self.buffer_type, tensor))

    def _place(self, tensor: GgmlTensor, at: int) -> PlacedTensor:
        self.placed.append(PlacedTensor(tensor, at, self.library.api.nbytes(tensor), self._reserved(tensor)))
        return self.placed[-1]

    def _append(self, tensor: GgmlTensor) -> PlacedTensor:
        placed = self._place(tensor, self.nbytes)
        self.nbytes += aligned(placed.reserved) + MIN_GUARD
        return placed


def _extents(shape: Sequence[int]) -> list[int]:
    return [*reversed(shape), 1, 1, 1, 1][:4]
