"""Resolving what a launch function returns into launches on one block of bytes, for any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from gate.engine.api.launch import Buffer, Launch, Scratch, as_scalar, three, variant
from gate.engine.cases.guarded_buffers import MIN_GUARD, NAN_POISON, aligned
from gate.engine.errors import UsageError
from gate.reference.floats import Array
from gate.runners.backends.base import Call, KernelFault, users_code


@dataclass(frozen=True)
class ResolvedLaunch:
    """A gate.Launch with its source, sizes and arguments in the form that a driver takes."""

    source: Path
    entry: str | None
    grid: tuple[int, int, int]
    block: tuple[int, int, int] | None
    shared_bytes: int
    args: tuple[Buffer | np.generic, ...]
    defines: tuple[tuple[str, str], ...]
    constants: tuple[tuple[int, bytes], ...]


class Staging:
    """The frame, extended by prepared inputs and scratch, each inside its own poison."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._end = call.buffers[-1].end
        self._extras: dict[Buffer, Array | None] = {}
        self._scratch: dict[Scratch, Buffer] = {}
        outputs = [buffer for buffer in call.buffers if buffer.role == "out"]
        with users_code("launch_error"):
            launches = call.declared.function(call.case, *self._inputs(), *outputs)
            listed = list(launches) if isinstance(launches, list | tuple) else [launches]
            if not listed or not all(isinstance(launch, Launch) for launch in listed):
                raise UsageError(f"with source=, the function returns gate.Launch(...), not {launches!r}")
            self.steps = [self._step(launch) for launch in listed]

    def _inputs(self) -> list[Buffer]:
        buffers = [buffer for buffer in self._call.buffers if buffer.role != "out"]
        if self._call.declared.prepare is None:
            return list(buffers)
        arrays = [buffer.view(self._call.data) for buffer in buffers]
        return [
            buffer if new is old else self._add(f"the prepared {buffer.name}", np.ascontiguousarray(new))
            for buffer, old, new in zip(buffers, arrays, self._call.prepared(arrays), strict=True)
        ]

    def _add(self, name: str, content: Array | int) -> Buffer:
        """Append an array, or this many bytes of scratch."""
        if isinstance(content, int):
            array, shape, dtype = None, (content,), "uint8"
        else:
            array, shape, dtype = content, content.shape, str(content.dtype)
        buffer = Buffer(name, dtype, shape, shape[-1], 0, self._end + MIN_GUARD, 0)
        self._end = buffer.start + aligned(buffer.size * buffer.itemsize) + MIN_GUARD
        buffer = replace(buffer, end=self._end)
        self._extras[buffer] = array
        return buffer

    def _argument(self, value: object) -> Buffer | np.generic:
        if isinstance(value, Scratch):
            if value.nbytes < 1:
                raise UsageError(f"a Scratch of {value.nbytes} bytes is too small")
            if value not in self._scratch:
                self._scratch[value] = self._add("scratch", int(value.nbytes))
            return self._scratch[value]
        return value if isinstance(value, Buffer) else as_scalar(value)

    def _step(self, launch: Launch) -> ResolvedLaunch:
        source = _source_of(self._call.declared.kernel.source or "", launch.source)
        variant(launch.entry or source.stem)
        return ResolvedLaunch(
            source,
            launch.entry,
            three(launch.grid),
            None if launch.block is None else three(launch.block),
            launch.shared_bytes,
            tuple(map(self._argument, launch.args)),
            tuple((name, str(int(v) if isinstance(v, bool) else v)) for name, v in launch.defines.items()),
            tuple((int(index), as_scalar(value).tobytes()) for index, value in launch.constants.items()),
        )

    def content(self) -> Array:
        """The bytes to upload."""
        given = self._call.data
        if not self._extras:
            return given
        data = np.empty(self._end, np.uint8)
        data[: len(given)] = given
        data[len(given) :].view(np.uint16).fill(NAN_POISON)
        for buffer, array in self._extras.items():
            if array is not None:
                buffer.view(data)[...] = array
        return data

    @contextmanager
    def frame(self) -> Iterator[Array]:
        """Yield the content. The backend leaves the device's result in it."""
        given, data = self._call.data, self.content()
        yield data
        if data is not given:
            given[:] = data[: len(given)]
        for buffer in self._extras:
            before = data[buffer.start - MIN_GUARD : buffer.start]
            behind = data[buffer.end_of_elements : buffer.end]
            if min(before.min(), behind.min()) != NAN_POISON & 0xFF:
                size = buffer.size * buffer.itemsize
                raise KernelFault("stray_write", f"wrote outside {buffer.name}, which has {size} bytes")


@lru_cache(maxsize=256)  # paths are slow to make, and every case asks
def _source_of(declared: str, beside: str | None) -> Path:
    return Path(declared).parent / beside if beside else Path(declared)


def check_grid(grid: tuple[int, ...], limits: tuple[int, ...], what: str = "grid") -> None:
    """Refuse a launch past the device's limits, which some drivers accept and others run in part."""
    for axis, extent, limit in zip("xyz", grid, limits, strict=True):
        if not 0 <= extent <= limit:
            raise KernelFault("launch_error", f"{what} {axis} is {extent}, and the device allows {limit}")
