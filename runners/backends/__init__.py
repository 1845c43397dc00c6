"""The modules through which a worker reaches a device. Each follows base.BackendModule."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import cast

from gate.engine.api.declaration import Kernel
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError, unknown
from gate.engine.hardware.devices import Device, api_of
from gate.runners.backends.base import BackendModule
from gate.runners.system import hardware

# gate's own backends. name: (takes a Python callable, the suffixes of the sources that it takes)
BACKENDS = {
    "cuda": (True, (".cu",)),
    "vulkan": (False, (".comp", ".glsl", ".spv")),
    "cpu": (True, ()),
}
# These reach backends of any name, through code that the project brings.
OPEN_ROUTES = ("program", "ggml")


def load(module: str) -> BackendModule:
    if module not in (*BACKENDS, *OPEN_ROUTES):
        raise UsageError(unknown("backend", module, BACKENDS))
    try:
        return cast(BackendModule, import_module(f"gate.runners.backends.{module}"))
    except (ImportError, OSError) as error:
        raise DeviceUnavailable(str(error)) from None


def vulkan_devices() -> list[Device]:
    with suppress(InfrastructureError):
        return list(load("vulkan").devices(()))
    return []


def identify(device: Device) -> Device:
    """Fill in what a device's own route does not report. It may load a driver, so only a worker calls it."""
    vulkan = vulkan_devices() if api_of(device.backend) == "vulkan" else []
    return hardware.complete(device, hardware.reachable(device.backend, vulkan))


def check(kernel: Kernel) -> None:
    """Refuse a declaration that no machine could run, which would otherwise stay untested for ever."""
    if kernel.route.module in OPEN_ROUTES:
        return
    if kernel.backend not in BACKENDS:
        advice = "gate.program reaches any other"
        raise UsageError(f"{kernel.declared_at}: {unknown('backend', kernel.backend, BACKENDS)} ({advice})")
    takes_callable, suffixes = BACKENDS[kernel.backend]
    if takes_callable if kernel.source is None else Path(kernel.source).suffix.lower() in suffixes:
        return
    forms = ["a Python callable"] * takes_callable + [f"a source= ending in {', '.join(suffixes)}"] * bool(
        suffixes
    )
    raise UsageError(f"{kernel.declared_at}: the {kernel.backend} backend takes {' or '.join(forms)}")
