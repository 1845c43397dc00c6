"""One case as a ggml graph whose tensors lie in gate's frame.

The backend gets one buffer: the frame, and behind it whatever else the op needs, such as row
indices or an intermediate result, each inside poison of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gate.engine.frames import MIN_GUARD, aligned
from gate.engine.launch import Buffer
from gate.reference.floats import Array
from gate.runners.backends.base import KernelFault
from gate.runners.backends.ggml.api import Handle
from gate.runners.backends.ggml.library import Library

_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64"}


@dataclass(frozen=True)
class Placed:
    """A tensor that owns bytes of the buffer."""

    tensor: Handle
    at: int
    nbytes: int


@dataclass
class GgmlGraph:
    """Shapes are NumPy's, so they read backwards from ggml's `ne`."""

    library: Library
    context: Handle
    frame: Array
    out: Buffer
    placed: list[Placed] = field(default_factory=list)
    views: list[Handle] = field(default_factory=list)
    nodes: list[Handle] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)  # by their place behind the frame
    temporaries: list[Placed] = field(default_factory=list)
    nbytes: int = 0
    out_axes: Sequence[int] | None = None  # the axes of `out` in the order of ggml's result

    def __post_init__(self) -> None:
        self.nbytes = len(self.frame) + MIN_GUARD

    def input(self, buffer: Buffer, type: str | None = None, shape: Sequence[int] | None = None) -> Handle:
        """An array of the frame, as rows of `type`. `shape` regroups its rows."""
        type = type or _TYPES[buffer.dtype]
        known = self.library.types[type]
        rows = tuple(buffer.shape[:-1] if shape is None else shape)
        cols, stride = (
            count * buffer.itemsize // known.block_bytes * known.block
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
        self.views.append(self._apply(function, *(target if one is ... else one for one in arguments)))

    def _apply(self, function: str, *arguments: Any) -> Handle:
        self.nodes.append(getattr(self.library.api, function)(self.context, *arguments))
        return self.nodes[-1]

    def _new(self, type: str, shape: Sequence[int]) -> Handle:
        if type not in self.library.types:
            raise KernelFault("unsupported", f"this libggml has no {type} type")
        number = self.library.types[type].number
        return int(self.library.api.new_tensor_4d(self.context, number, *_extents(shape)))

    def _place(self, tensor: Handle, at: int) -> Placed:
        self.placed.append(Placed(tensor, at, self.library.api.nbytes(tensor)))
        return self.placed[-1]

    def _append(self, tensor: Handle) -> Placed:
        placed = self._place(tensor, self.nbytes)
        self.nbytes += aligned(placed.nbytes) + MIN_GUARD
        return placed


def _extents(shape: Sequence[int]) -> list[int]:
    return [*reversed(shape), 1, 1, 1][:4]
