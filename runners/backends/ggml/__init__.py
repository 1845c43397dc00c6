"""Any libggml build. A route's target is the build's folder, then the backend that it leads to."""

from collections.abc import Sequence
from dataclasses import replace

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device
from gate.runners.backends.base import BackendSpec
from gate.runners.backends.emulation import NEON_CPU, SVE_CPUS, ArmCpu, needs_emulation
from gate.runners.backends.ggml.devices import GgmlDevice, find_all
from gate.runners.backends.ggml.executor import GgmlExecutor
from gate.runners.backends.ggml.library import Library, load

SPEC = BackendSpec()


def devices(target: Sequence[str]) -> list[Device]:
    folder, backend = target
    if cpus := _emulated_cpus(folder, backend):
        return [_emulated(folder, cpus, index)[1].device for index in range(len(cpus))]
    return [entry.device for entry in find_all(load(folder), backend)]


def open_device(target: Sequence[str], index: int, *, sanitized: bool) -> GgmlExecutor:
    folder, backend = target
    if cpus := _emulated_cpus(folder, backend):
        return GgmlExecutor(*_emulated(folder, cpus, index))
    library = load(folder)
    entries = find_all(library, backend)
    if index >= len(entries):
        raise DeviceUnavailable(f"{backend} device {index} is gone")
    return GgmlExecutor(library, entries[index], sanitized=sanitized)


def _emulated_cpus(folder: str, backend: str) -> Sequence[ArmCpu]:
    """None for a native build. One for SVE alone would crash on a CPU without it."""
    library = load(folder)
    if not needs_emulation(library.build.base):
        return ()
    if backend != "ggml-cpu":
        raise DeviceUnavailable("the build is for Arm, and only its CPU backend is emulated")
    if "SVE" not in find_all(library, backend)[0].device.build_flags.split():
        return (NEON_CPU,)
    has_variants = len(library.build.backends.get(backend, ())) > 1
    return (*SVE_CPUS, NEON_CPU) if has_variants else SVE_CPUS


def _emulated(folder: str, cpus: Sequence[ArmCpu], index: int) -> tuple[Library, GgmlDevice]:
    library = load(folder, cpus[index])
    entry = find_all(library, "ggml-cpu")[0]
    return library, replace(
        entry, device=cpus[index].describe(replace(entry.device, index=index, features=()))
    )
