"""Python callables on a card that only PyTorch reaches. `rocm`, `xpu` and `mps` are each one TorchBackend."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from gate.engine.api.declaration import Kernel
from gate.engine.errors import DeviceUnavailable, InfrastructureError
from gate.engine.hardware.devices import Device
from gate.reference.dtypes import SPELLINGS
from gate.reference.floats import Array
from gate.runners.backends import callables
from gate.runners.backends.base import Call, KernelFault, users_code
from gate.runners.backends.sampling import MAX_CALLS, copies_for
from gate.runners.system import hardware


@dataclass(frozen=True)
class TorchBackend:
    name: str
    vendor: str
    device_type: str  # PyTorch's name for it
    is_built_in: Callable[[Any], bool]  # given the module `torch`
    describe: Callable[[Any, int], Device]  # given that, and a device's index

    def devices(self, target: Sequence[str] = ()) -> list[Device]:
        if not hardware.may_have_card_of(self.vendor):  # importing PyTorch takes seconds
            raise DeviceUnavailable(f"no {self.vendor} GPU was found")
        try:
            import torch
        except ImportError as error:
            raise DeviceUnavailable(f"PyTorch does not load ({str(error).strip()[:200]})") from None
        if not self.is_built_in(torch):
            raise DeviceUnavailable(f"PyTorch {torch.__version__} is not built for {self.name}")
        module = getattr(torch, self.device_type)
        if not module.is_available():
            raise DeviceUnavailable(f"PyTorch finds no {self.name} device")
        known = hardware.reachable(self.name, ())
        described = (hardware.complete(self.describe(torch, i), known) for i in range(module.device_count()))
        return [replace(device, compiler=f"PyTorch {torch.__version__}") for device in described]

    def open_device(self, target: Sequence[str], index: int, *, sanitized: bool) -> "TorchExecutor":
        if index >= len(devices := self.devices()):
            raise DeviceUnavailable(f"{self.name} device {index} is gone")
        return TorchExecutor(devices[index], self.device_type)


class TorchExecutor:
    def __init__(self, device: Device, device_type: str) -> None:
        import torch

        self.device, self._torch, self._module = device, torch, getattr(torch, device_type)
        self._place = torch.device(device_type, device.index)
        if device.index:  # Triton launches on the current device
            self._module.set_device(device.index)

    def missing_features(self, kernel: Kernel) -> list[str]:
        if kernel.source:
            return ["a program that launches it, since gate only compiles HIP sources"]
        return [need for need in kernel.needs if need not in self.device.features]

    def run(self, call: Call) -> None:
        frame = self._upload(call.data)
        views = self._views(call, frame)
        # Triton compiles when first called, and again for new shapes, and does not say when.
        with call.compiling(), users_code(fatal=True):
            callables.run(call, views, self._place.type)
            self._module.synchronize()
            call.data[:] = frame.cpu().numpy()

    @contextmanager
    def timer(self, call: Call, *, graphs: bool) -> Iterator["_SynchronisedTimer"]:
        frames = [self._upload(call.data) for _ in range(copies_for(len(call.data), self.device))]
        with users_code(fatal=True):
            with call.compiling():
                calls = [callables.timed(call, self._views(call, frame)) for frame in frames]
                calls[0]()
            yield _SynchronisedTimer(calls, self._module.synchronize)

    def _upload(self, data: Array) -> Any:
        try:
            frame = self._torch.from_numpy(data).to(self._place, copy=True)
            self._module.synchronize()  # the kernel may use streams of its own
        except RuntimeError as error:
            cause = str(error).splitlines()[0][:200]
            raise InfrastructureError(
                f"{len(data) >> 20} MiB could not be copied to the card: {cause}"
            ) from None
        return frame

    def _views(self, call: Call, frame: Any) -> list[Any]:
        """Each is a tensor of its own, or autograd would take a write to one for a write to all."""
        views = []
        for buffer in call.buffers:
            dtype = getattr(self._torch, SPELLINGS[buffer.dtype].long_name)
            try:
                view = frame.new_empty(0, dtype=dtype)
            except (TypeError, RuntimeError):  # as Metal lacks float64
                raise KernelFault("unsupported", f"PyTorch has no {buffer.dtype} on this device") from None
            first = buffer.first_byte // buffer.itemsize
            views.append(view.set_(frame.untyped_storage(), first, buffer.shape, buffer.strides))
        return views


@dataclass(frozen=True)
class _SynchronisedTimer:
    """The time includes any gaps that the host leaves between launches."""

    calls: Sequence[Callable[[], object]]
    synchronise: Callable[[], None]
    method = "wall clock around a batch"
    max_calls = MAX_CALLS

    def seconds(self, batches: Sequence[range]) -> list[float]:
        return list(map(self._time, batches))

    def _time(self, batch: range) -> float:
        self.synchronise()
        began = time.perf_counter()
        for index in batch:
            self.calls[index % len(self.calls)]()
        self.synchronise()
        return time.perf_counter() - began
