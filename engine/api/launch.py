"""What a kernel or launch function uses while it runs: buffers, launches and the current device."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from gate.engine.errors import UsageError
from gate.engine.hardware.devices import Device
from gate.reference.dtypes import dtype_named

Scalar = bool | int | float | np.generic

_calls: list[tuple[Device, list[str]]] = []  # each call in progress, with the variants it has named


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array on the device, as a launch function gets it. Pass it in the `args` of a `gate.Launch`.

    - `name`: the op's name for the array, such as `"x"` or `"out"`.
    - `dtype`: its element type, such as `"float32"` or `"bfloat16"`. A packed array is `"uint8"`.
    - `shape`: its size along each axis, in elements. `size` is their product.
    - `stride`: the elements from one row to the next. `strides` has that step for every axis, which the
      `transposed`, `reversed` and `broadcast` layouts need.
    - `offset`: the elements from an aligned address to the first one. A CUDA pointer already includes it;
      a shader must add it.
    - `role`: `"in"`, `"out"` or `"inout"`.
    - `start`, `end`, `view_strides`: for gate's own use. The first two are the byte positions, in the case's
      guarded buffer, of that aligned address and of the end of the poison behind the array.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    stride: int
    offset: int
    start: int
    end: int
    role: Literal["in", "out", "inout"] = "in"
    view_strides: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type that holds an element's bits."""
        known = dtype_named(self.dtype)
        return np.dtype(known.storage if known else self.dtype)

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def first_byte(self) -> int:
        return self.start + self.offset * self.itemsize

    @property
    def end_of_elements(self) -> int:
        """The byte after the element with the highest address."""
        last = sum((size - 1) * max(step, 0) for size, step in zip(self.shape, self.strides, strict=True))
        return self.first_byte + (last + 1) * self.itemsize

    @cached_property
    def strides(self) -> tuple[int, ...]:
        strides = [1, self.stride]
        for extent in reversed(self.shape[1:-1]):
            strides.append(strides[-1] * extent)
        return self.view_strides or tuple(reversed(strides[: len(self.shape)]))

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(step * self.itemsize for step in self.strides)

    def view(self, data: Any) -> Any:
        """This array's stored bits, inside the bytes of a guarded buffer on the host."""
        return np.ndarray(self.shape, self.storage, data, self.first_byte, self.byte_strides)


@dataclass(frozen=True, eq=False)
class Scratch:
    """Device memory that carries data from one launch to the next. Pass it in the `args` of each.

    - `nbytes`: its size. It starts filled with poison, not zeros.
    """

    nbytes: int


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One launch of a CUDA kernel, or one dispatch of a shader.

    - `grid`: the number of blocks or workgroups, as one to three integers.
    - `args`: buffers, `gate.Scratch` and numbers. CUDA gets them as the kernel's parameters. Vulkan binds
      the buffers in order from binding 0 of set 0, and packs the numbers in order as push constants.
      A Python int is passed as 32 bits and a float as float32. NumPy scalars keep their type.
    - `block`: the threads in a block or workgroup, as one to three integers. For a shader, it sets the
      specialisation constants that `local_size_x_id` and the like name. A fixed size must equal it.
    - `shared_bytes`: CUDA only. The size of dynamic shared memory.
    - `entry`: the function to launch, which may be a template instance such as `matvec<4>`. The default is
      the declared name in CUDA, and `main` in a shader.
    - `source`: another file to launch, as a path from the declared source's folder.
    - `defines`: preprocessor macros, for CUDA and GLSL.
    - `constants`: Vulkan only. Specialisation constants, by id.
    """

    grid: int | Sequence[int]
    args: Sequence[Buffer | Scratch | Scalar]
    block: int | Sequence[int] | None = None
    shared_bytes: int = 0
    entry: str | None = None
    source: str | None = None
    defines: Mapping[str, object] = field(default_factory=dict)
    constants: Mapping[int, Scalar] = field(default_factory=dict)


def three(extents: int | Sequence[int]) -> tuple[int, int, int]:
    """A grid or block as (x, y, z)."""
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


class Unsupported(Exception):
    """Raise `gate.Unsupported("why")` to decline a case, where `needs` and `limits` cannot express why.

    A test whose kernel declines every case is `unsupported`.
    """


def device() -> Device:
    """Return the device that the current case runs on, inside a kernel or launch function.

    It has a `name`, an `architecture`, `features` and `properties`, as `gate devices --json` lists them.
    """
    if not _calls:
        raise RuntimeError("gate.device() works only inside a kernel or launch function")
    return _calls[-1][0]


def variant(name: str) -> None:
    """Record which of a kernel's code paths handles the current case. Outside gate it does nothing.

    - `name`: the code path, such as `"fallback"`. The test's result counts the cases of each.
    """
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
