"""Any libggml build. A route's target is the build's folder, then the backend that it leads to."""

from collections.abc import Sequence

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device
from gate.runners.backends.base import BackendSpec
from gate.runners.backends.ggml.devices import find_all
from gate.runners.backends.ggml.executor import GgmlExecutor
from gate.runners.backends.ggml.library import load

SPEC = BackendSpec()


def devices(target: Sequence[str]) -> list[Device]:
    folder, backend = target
    return [entry.device for entry in find_all(load(folder), backend)]


def open_device(target: Sequence[str], index: int, *, sanitized: bool) -> GgmlExecutor:
    folder, backend = target
    library = load(folder)
    entries = find_all(library, backend)
    if index >= len(entries):
        raise DeviceUnavailable(f"{backend} device {index} is gone")
    return GgmlExecutor(library, entries[index], sanitized=sanitized)
