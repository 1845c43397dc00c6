"""The registry of backends. Each name is a module of this package that follows base.BackendModule."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import cast

from gate.engine.api.declaration import Kernel
from gate.engine.errors import InfrastructureError, UsageError, unknown
from gate.engine.hardware.devices import Device, api_of
from gate.runners.backends.base import BackendModule, BackendSpec, Sanitizer
from gate.runners.system import hardware

BACKENDS = ("cuda", "vulkan", "cpu", "rocm", "xpu", "mps")  # those that `gate.kernel(backend=...)` takes
ADAPTERS = ("program", "ggml")  # these reach a backend of any name, through code that the project brings


def load(name: str) -> BackendModule:
    if name not in (*BACKENDS, *ADAPTERS):
        raise UsageError(unknown("backend", name, BACKENDS))
    return cast(BackendModule, import_module(f"gate.runners.backends.{name}"))


def spec_of(name: str) -> BackendSpec:
    """What a backend can do. A name that is not registered, such as a program's "opencl", can do nothing."""
    return load(name).SPEC if name in (*BACKENDS, *ADAPTERS) else BackendSpec()


def backends_here() -> list[str]:
    """Those that this machine's cards could use."""
    return [
        name
        for name in BACKENDS
        if not spec_of(name).vendor or hardware.may_have_card_of(spec_of(name).vendor)
    ]


def card_backends() -> dict[str, BackendSpec]:
    """The backends that reach graphics cards, by name."""
    return {name: spec_of(name) for name in BACKENDS if spec_of(name).pin}


def sanitizer_for(backend: str, tool: str) -> Sanitizer | None:
    """The sanitizer of the device's API, so that ggml-cuda gets CUDA's. If it lacks `tool`, its first."""
    spec = spec_of(api_of(backend))
    if not (tool and spec.sanitizer):
        return None
    return spec.sanitizer(tool if tool in spec.sanitizer_tools else spec.sanitizer_tools[0])


def identify(device: Device) -> Device:
    """Fill in what a device's own route does not report. It may load a driver, so only a worker calls it."""
    try:
        vulkan = load("vulkan").devices(()) if api_of(device.backend) == "vulkan" else []
    except InfrastructureError:
        vulkan = []
    return hardware.complete(device, hardware.reachable(device.backend, vulkan))


def check(kernel: Kernel) -> None:
    """Refuse a declaration that no machine could run, which would otherwise stay untested for ever."""
    if kernel.route.module in ADAPTERS and kernel.route.target:
        return
    if kernel.backend not in BACKENDS:
        advice = "for any other, use gate.program"
        raise UsageError(f"{kernel.declared_at}: {unknown('backend', kernel.backend, BACKENDS)} ({advice})")
    spec = spec_of(kernel.backend)
    if kernel.arrays and (kernel.source or kernel.arrays not in spec.arrays):
        choice = " or ".join(spec.arrays) if spec.arrays and not kernel.source else "no Python"
        raise UsageError(f"{kernel.declared_at}: this {kernel.backend} kernel takes {choice} arrays")
    if spec.arrays == ("torch",) and not (kernel.arrays or kernel.source):
        raise UsageError(f'{kernel.declared_at}: the {kernel.backend} backend needs arrays="torch"')
    if spec.arrays if kernel.source is None else Path(kernel.source).suffix.lower() in spec.suffixes:
        return
    forms = ["a Python callable"] if spec.arrays else []
    if spec.suffixes:
        forms.append(f"a source= ending in {', '.join(spec.suffixes)}")
    raise UsageError(f"{kernel.declared_at}: the {kernel.backend} backend takes {' or '.join(forms)}")


def ggml_folders(kernels: Iterable[Kernel]) -> set[str]:
    """The libggml builds that these kernels run in."""
    return {kernel.route.target[0] for kernel in kernels if kernel.route.module == "ggml"}
