"""How a suite describes the launch of a CUDA kernel or a shader.

What a kernel can ask and tell while a worker runs it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gate.engine.errors import UsageError
from gate.engine.hardware.devices import Device


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array on the device, inside its poison. Strides and offsets count elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    stride: int  # from one row to the next
    offset: int  # from an aligned address to the first element; a CUDA pointer already includes it
    start: int  # the aligned address, in bytes from the start of the frame
    end: int  # where the poison behind the array ends, likewise

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def first_byte(self) -> int:
        return self.start + self.offset * self.itemsize

    @property
    def end_of_elements(self) -> int:
        """The byte after the last element."""
        elements = (math.prod(self.shape[:-1]) - 1) * self.stride + self.shape[-1]
        return self.first_byte + elements * self.itemsize

    @property
    def byte_strides(self) -> tuple[int, ...]:
        strides = [1, self.stride]
        for extent in reversed(self.shape[1:-1]):
            strides.append(strides[-1] * extent)
        return tuple(step * self.itemsize for step in reversed(strides[: len(self.shape)]))

    def view(self, frame: Any) -> Any:
        """This array inside the bytes of a frame on the host."""
        return np.ndarray(self.shape, self.dtype, frame, self.first_byte, self.byte_strides)


@dataclass(frozen=True, eq=False)
class Scratch:
    """Device memory that carries data from one launch to the next. It starts as poison."""

    nbytes: int


Scalar = bool | int | float | np.generic


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One launch. A Python int is passed as 32 bits and a float as float32; NumPy scalars keep their type.

    CUDA gets `args` as the kernel's parameters. Vulkan binds the buffers in order from binding 0
    of set 0, and packs the scalars in order as push constants.
    """

    grid: int | Sequence[int]  # blocks, or workgroups
    args: Sequence[Buffer | Scratch | Scalar]
    block: int | Sequence[int] | None = None  # CUDA: threads in a block
    shared_bytes: int = 0  # CUDA: dynamic shared memory
    entry: str | None = None  # default: the declared name in CUDA, "main" in a shader
    source: str | None = None  # default: the declared source; a path beside it
    defines: Mapping[str, object] = field(default_factory=dict)  # preprocessor macros
    constants: Mapping[int, Scalar] = field(default_factory=dict)  # Vulkan: specialisation constants


def three(extents: int | Sequence[int]) -> tuple[int, int, int]:
    given = list(extents) if isinstance(extents, Iterable) else [extents]
    if not 1 <= len(given) <= 3 or not all(isinstance(extent, int | np.integer) for extent in given):
        raise UsageError(f"a grid or block is one to three integers, not {extents!r}")
    x, y, z = (int(extent) for extent in [*given, 1, 1][:3])
    return x, y, z


def as_scalar(value: object) -> np.generic:
    if isinstance(value, np.generic):
        return value
    if isinstance(value, float):
        return np.float32(value)
    if isinstance(value, int):
        if not -(2**31) <= value < 2**32:
            raise UsageError(f"{value} does not fit in 32 bits: pass numpy.int64({value})")
        return np.int32(value) if value < 2**31 else np.uint32(value)
    raise UsageError(f"a launch argument is a buffer, a gate.Scratch or a number, not {type(value).__name__}")


_calls: list[tuple[Device, list[str]]] = []


class Unsupported(Exception):
    """Raise this to decline a case, for a reason that `needs` and `limits` cannot express."""


def device() -> Device:
    """The device that the current case runs on."""
    if not _calls:
        raise RuntimeError("gate.device() works only inside a kernel or launch function")
    return _calls[-1][0]


def variant(name: str) -> None:
    """Record which of a kernel's code paths handles the current case. Outside gate it does nothing."""
    if _calls:
        _calls[-1][1].append(str(name))


@contextmanager
def calling(on: Device) -> Iterator[list[str]]:
    """Yield the list that collects the variants named during a call."""
    _calls.append((on, []))
    try:
        yield _calls[-1][1]
    finally:
        _calls.pop()
