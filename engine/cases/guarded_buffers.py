"""Guarded buffers: one block of bytes that holds all of a case's arrays, each surrounded by poison."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gate.engine.api.launch import Buffer
from gate.engine.case import Case
from gate.engine.ops.base import Inputs, Op, Tensor
from gate.reference.block_formats import Format
from gate.reference.floats import Array

ALIGNMENT = 256  # as cudaMalloc gives, and the most that Vulkan may ask of a binding
VECTOR_BYTES = 16
MIN_GUARD = 2048
MAX_GUARD = 65_536

# Each reads as the same kind of value in float32, float16 and bfloat16. NaN survives a product with
# zero but fmax() drops it, so half of the cases use a huge number instead.
NAN_POISON = 0xFFFF
HUGE_POISON = 0x7B7B
OUTPUT_POISON = 0xFFA5  # a signalling NaN, unlike any that arithmetic produces


@dataclass(frozen=True)
class Frame:
    """A guarded buffer. `buffers` locates the inputs in order, then `out`, within `data`."""

    buffers: tuple[Buffer, ...]
    data: Array

    @property
    def out(self) -> Buffer:
        return self.buffers[-1]


@lru_cache(maxsize=1024)  # each kernel on each device asks again for the same cases
def lay_out(op: Op, fmt: Format, case: Case) -> tuple[Buffer, ...]:
    buffers: list[Buffer] = []
    for index, (name, tensor) in enumerate({**op.inputs, "out": op.out}.items()):
        after = buffers[-1].end if buffers else 0
        buffers.append(_place(name, tensor, fmt, case, after=after, variety=case.seed + index))
    return tuple(buffers)


def _place(name: str, tensor: Tensor, fmt: Format, case: Case, *, after: int, variety: int) -> Buffer:
    shape, dtype = tensor.layout(case, fmt)
    itemsize = np.dtype(dtype).itemsize
    packed = tensor.dtype == "packed"
    stride, offset = shape[-1], 0
    if case.layout == "strided" and len(shape) > 1:
        # Padding is a whole number of blocks, and leaves rows as aligned as they are without it.
        unit = math.lcm(math.gcd(stride * itemsize, VECTOR_BYTES), fmt.block_bytes if packed else itemsize)
        stride += (1 + variety % 3) * unit // itemsize
    elif case.layout == "offset":
        offset = (fmt.alignment if packed else 1) * (1 + variety % 2 * 2)
    guard = aligned(min(max(MIN_GUARD, 2 * stride * itemsize), MAX_GUARD))
    span = (offset + math.prod(shape[:-1]) * stride) * itemsize
    return Buffer(name, dtype, shape, stride, offset, after + guard, after + guard + aligned(span) + guard)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def build_frame(buffers: tuple[Buffer, ...], inputs: Inputs, *, seed: int) -> Frame:
    """Fill a guarded buffer with poison and copy the inputs in, repeating any that are too short."""
    *input_buffers, out = buffers
    data = np.empty(out.end, np.uint8)
    boundary = input_buffers[-1].end
    data[:boundary].view(np.uint16).fill(HUGE_POISON if seed % 2 else NAN_POISON)
    data[boundary:].view(np.uint16).fill(OUTPUT_POISON)
    for buffer in input_buffers:
        _repeat_into(buffer.view(data), inputs[buffer.name])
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
