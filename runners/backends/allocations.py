"""Guards on the memory that a kernel allocates for itself through PyTorch or CuPy.

Each new array lies between guard bands, and an uninitialised one starts as poison. So an unmodified library's
overruns and uninitialised reads show. PyTorch's own operators allocate out of sight, and are not guarded.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from gate.engine.cases.guarded_buffers import MAX_GUARD, MIN_GUARD, OUTPUT_POISON, aligned
from gate.reference.dtypes import F32, dtype_named
from gate.runners.backends.base import KernelFault

MAX_HELD_BYTES = 512 << 20  # then they are checked and let go: an autotuner allocates for each trial
MAX_HELD = 1000

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_INITIALISED = {
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full"),
    *("clone", "_to_copy", "constant_pad_nd", "cat"),
}


@dataclass(frozen=True)
class _Allocation:
    block: Any  # bytes on the device: a guard, the array, and a guard
    start: int
    end: int
    poison: int
    description: str

    def overrun(self, before: np.ndarray[Any, Any], behind: np.ndarray[Any, Any]) -> str | None:
        pattern = np.full(MAX_GUARD, self.poison, np.uint16).view(np.uint8)
        if len(changed := np.flatnonzero(behind != pattern[self.end % 2 :][: len(behind)])):
            where = f"{changed[0]:,} bytes beyond" if changed[0] else "just past"
            return f"wrote {where} the end of {self.description}"
        if (before != pattern[: len(before)]).any():
            return f"wrote before the start of {self.description}"
        return None


@dataclass
class _Guards:
    concatenate: Any  # joins blocks of bytes, and brings them to the host
    held: list[_Allocation] = field(default_factory=list)
    held_bytes: int = 0
    overrun: str | None = None

    def add(self, allocation: _Allocation) -> None:
        if self.held_bytes > MAX_HELD_BYTES or len(self.held) >= MAX_HELD:
            self.check()
        self.held.append(allocation)
        self.held_bytes += len(allocation.block)

    def check(self) -> None:
        held, self.held, self.held_bytes = self.held, [], 0
        if not held:
            return
        bands = [band for each in held for band in (each.block[: each.start], each.block[each.end :])]
        on_host = iter(np.split(self.concatenate(bands), np.cumsum([len(band) for band in bands])))
        for allocation in held:
            overrun = allocation.overrun(next(on_host), next(on_host))
            self.overrun = self.overrun or overrun


@contextmanager
def guarding(device_type: str) -> Iterator[None]:
    """Guard what is allocated on one type of device. Raises KernelFault after a stray write."""
    every: list[_Guards] = []
    with ExitStack() as stack:
        if "torch" in sys.modules:
            every.append(stack.enter_context(_torch_mode()(device_type)).guards)
        if device_type == "cuda" and "cupy" in sys.modules:
            every.append(stack.enter_context(_guarding_cupy()))
        yield
    for guards in every:
        guards.check()
        if guards.overrun:
            raise KernelFault("stray_write", guards.overrun)


def synchronise(tensor: Any) -> None:
    """Wait for every stream of the tensor's device."""
    if tensor.device.type != "cpu":
        getattr(sys.modules["torch"], tensor.device.type).synchronize()


def _span(nbytes: int, row_bytes: int) -> tuple[int, int]:
    """Where an array starts in its block, and the block's size."""
    guard = aligned(min(max(MIN_GUARD, 2 * row_bytes), MAX_GUARD))
    return guard, guard + aligned(nbytes) + guard


@contextmanager
def _guarding_cupy() -> Iterator[_Guards]:
    import cupy

    allocate = cupy.cuda.get_allocator()

    def concatenate(bands: list[Any]) -> Any:
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.using_allocator(allocate):
            return cupy.concatenate(bands).get()

    def guarded(nbytes: int) -> Any:
        start, size = _span(nbytes, 0)
        block = cupy.ndarray(size, np.uint8, allocate(size))
        block.view(np.uint16).fill(OUTPUT_POISON)
        guards.add(
            _Allocation(block, start, start + nbytes, OUTPUT_POISON, f"its own array of {nbytes:,} bytes")
        )
        return block.data + start

    guards = _Guards(concatenate)
    with cupy.cuda.using_allocator(guarded):
        yield guards


@cache
def _torch_mode() -> Any:
    import torch

    from gate.reference.tracing.torch_tracer import QuickDispatchMode

    def concatenate(bands: list[Any]) -> Any:
        synchronise(bands[0])
        return torch.cat(bands).cpu().numpy()

    class GuardingMode(QuickDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, device_type: str) -> None:
            super().__init__()
            self.guards, self._device_type, self._addresses = _Guards(concatenate), device_type, set[int]()

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            """Otherwise `torch.compile` would run the function uncompiled, and that would be judged."""
            return True

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs, name = kwargs or {}, getattr(op, "_opname", "")
            resized = args[0] if name in ("resize_", "resize_as_") else kwargs.get("out")
            if name.startswith("resize") and resized.data_ptr() in self._addresses:
                resized.set_(resized.clone())  # a guarded tensor cannot grow
            result = op(*args, **kwargs)
            is_new = (name in _UNINITIALISED or name in _INITIALISED) and resized is None
            if not is_new or type(result) is not torch.Tensor or result.layout != torch.strided:
                return result
            if result.device.type != self._device_type or not result.numel() or result.is_quantized:
                return result
            guarded = self._like(result)
            return guarded if name in _UNINITIALISED else guarded.copy_(result)

        def _like(self, tensor: Any) -> Any:
            nbytes, shape = tensor.untyped_storage().nbytes(), tuple(tensor.shape)
            start, size = _span(nbytes, shape[-1] * tensor.itemsize if shape else 0)
            poison = (dtype_named(tensor.dtype) or F32).poison
            words = torch.full((size // 2,), poison - (1 << 16), dtype=torch.int16, device=tensor.device)
            description = f"its own {str(tensor.dtype).removeprefix('torch.')} tensor of shape {shape}"
            self.guards.add(_Allocation(words.view(torch.uint8), start, start + nbytes, poison, description))
            if tensor.is_mps:  # a Metal buffer is a handle, and cannot be sliced
                first = start // tensor.itemsize
                return tensor.new_empty(0).set_(words.untyped_storage(), first, shape, tensor.stride())
            storage = words.untyped_storage()[start : start + nbytes]
            self._addresses.add(storage.data_ptr())
            return tensor.new_empty(0).set_(storage, 0, shape, tensor.stride())

    return GuardingMode
