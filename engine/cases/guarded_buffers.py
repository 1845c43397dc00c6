"""Guarded buffers: one block of bytes that holds all of a case's arrays, each surrounded by poison."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gate.engine.api.launch import Buffer
from gate.engine.case import Case
from gate.engine.ops.base import Inputs, Op
from gate.engine.ops.tensor import PACKED, Tensor
from gate.reference.block_formats import Format
from gate.reference.dtypes import F32, SPELLINGS
from gate.reference.floats import Array

ALIGNMENT = 256  # as cudaMalloc gives, and the most that Vulkan may ask of a binding
VECTOR_BYTES = 16
MIN_GUARD = 2048
MAX_GUARD = 65_536

# Each reads as the same kind of value in every float type. NaN survives a product with
# zero but fmax() drops it, so half of the cases use a huge number instead.
NAN_POISON = 0xFFFF
HUGE_POISON = 0x7B7B
OUTPUT_POISON = F32.poison


@dataclass(frozen=True)
class Frame:
    """A guarded buffer. `buffers` locates the inputs in order, then the other outputs, within `data`."""

    buffers: tuple[Buffer, ...]
    data: Array

    @property
    def outputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role != "in"]


@lru_cache(maxsize=1024)  # each kernel on each device asks again for the same cases
def lay_out(op: Op, fmt: Format, case: Case) -> tuple[Buffer, ...]:
    buffers: list[Buffer] = []
    viewed = op.viewed_inputs(case)
    for index, (name, tensor) in enumerate(op.arrays.items()):
        after = buffers[-1].end if buffers else 0
        buffer = _place(name, tensor, fmt, case, after=after, variety=case.seed + index)
        if name in op.outputs:
            buffer = replace(buffer, role="inout" if name in op.inputs else "out")
        buffers.append(_as_view(buffer, case) if name in viewed else buffer)
    return tuple(buffers)


def _place(name: str, tensor: Tensor, fmt: Format, case: Case, *, after: int, variety: int) -> Buffer:
    shape, dtype = tensor.layout(case, fmt)
    itemsize = np.dtype(dtype.storage).itemsize
    packed = tensor.dtype == PACKED
    stride, offset = math.prod(shape[-1:]), 0
    if case.layout == "strided" and len(shape) > 1:
        # Padding is a whole number of blocks, and leaves rows as aligned as they are without it.
        unit = math.lcm(math.gcd(stride * itemsize, VECTOR_BYTES), fmt.block_bytes if packed else itemsize)
        stride += (1 + variety % 3) * unit // itemsize
    elif case.layout == "offset":
        offset = (fmt.alignment if packed else 1) * (1 + variety % 2 * 2)
    guard = aligned(min(max(MIN_GUARD, 2 * stride * itemsize), MAX_GUARD))
    span = (offset + math.prod(shape[:-1]) * stride) * itemsize
    start = after + guard
    return Buffer(name, dtype.long_name, shape, stride, offset, start, start + aligned(span) + guard)


def _as_view(buffer: Buffer, case: Case) -> Buffer:
    """The same memory, with the last two axes swapped, or the first axis backward or repeated."""
    strides, offset = list(buffer.strides), 0
    if case.layout == "transposed":
        strides[-2:] = 1, buffer.shape[-2]
    elif case.layout == "reversed":
        strides[0], offset = -strides[0], strides[0] * (buffer.shape[0] - 1)
    else:
        strides[0] = 0
    return replace(buffer, stride=strides[-2:][0], offset=offset, view_strides=tuple(strides))


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def build_frame(buffers: tuple[Buffer, ...], inputs: Inputs, *, seed: int) -> Frame:
    """Fill a guarded buffer with poison and copy the inputs in, repeating any that are too short."""
    data, start = np.empty(buffers[-1].end, np.uint8), 0
    for buffer in buffers:
        poison = HUGE_POISON if seed % 2 else NAN_POISON
        if buffer.role == "out":
            poison = SPELLINGS[buffer.dtype].poison
        data[start : buffer.end].view(np.uint16).fill(poison)
        if buffer.role != "out":
            _repeat_into(buffer.view(data), inputs[buffer.name])
        start = buffer.end
    return Frame(buffers, data)


def _repeat_into(target: Array, sample: Array) -> None:
    """Fill by doubling, so that a long array needs no second copy of itself."""
    filled = [slice(0, extent) for extent in sample.shape]
    target[tuple(filled)] = sample
    for axis, extent in enumerate(target.shape):
        done = sample.shape[axis]
        while done < extent:
            count = min(done, extent - done)
            source, destination = list(filled), list(filled)
            source[axis], destination[axis] = slice(0, count), slice(done, done + count)
            target[tuple(destination)] = target[tuple(source)]
            done += count
        filled[axis] = slice(0, extent)
