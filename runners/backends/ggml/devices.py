"""Finding a ggml backend's devices. libggml gives only a name and a size, so gate fills in the rest."""

import ctypes
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device
from gate.runners import backends
from gate.runners.backends import cpu, vulkan
from gate.runners.backends.ggml.library import Handle, Library, text

VISIBLE_DEVICES = "GGML_VK_VISIBLE_DEVICES"
CPU_DEVICE_TYPE = 0  # the other members of that enum have moved between versions
ON_CPU = ("ggml-cpu", "ggml-blas", "ggml-zendnn")


@dataclass(frozen=True)
class GgmlDevice:
    registry: Handle
    handle: Handle
    device: Device


def find_all(library: Library, backend: str) -> list[GgmlDevice]:
    api = library.api
    physical = _vulkan_devices() if backend == "ggml-vulkan" else []
    registry = library.registry(backend)
    entries = []
    for index in range(api.backend_reg_dev_count(registry)):
        handle = api.backend_reg_dev_get(registry, index)
        name = text(api.backend_dev_description(handle))
        if backend in ON_CPU or api.backend_dev_type(handle) == CPU_DEVICE_TYPE:
            device = _cpu_device(name if backend == "ggml-blas" else "ggml")
        elif same_card := next((card for card in physical if card.name.strip() == name), None):
            physical.remove(same_card)
            device = backends.identify(same_card)
        else:
            device = _card(library, backend, index, handle, name)
        flags = _build_flags(library, registry)
        device = replace(device, backend=backend, index=index, library=library.description, build_flags=flags)
        entries.append(GgmlDevice(registry, handle, device))
    if not entries:
        raise DeviceUnavailable("it found no device")
    return entries


def _vulkan_devices() -> list[Device]:
    """The devices that ggml may pick, in its order. Call this before the backend starts.

    Left alone, ggml passes over software devices even where there is no other.
    """
    try:
        devices = vulkan.devices()
    except DeviceUnavailable:
        return []
    if all(device.kind == "software" for device in devices):
        os.environ.setdefault(VISIBLE_DEVICES, "0")
    chosen = [int(index) for index in re.findall(r"\d+", os.environ.get(VISIBLE_DEVICES, ""))]
    return sorted(devices, key=lambda card: chosen.index(card.index) if card.index in chosen else len(chosen))


def _cpu_device(driver_family: str) -> Device:
    return replace(cpu.devices()[0], driver_family=driver_family, driver_version="", compiler="")


def _card(library: Library, backend: str, index: int, handle: Handle, name: str) -> Device:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    library.api.backend_dev_memory(handle, ctypes.byref(free), ctypes.byref(total))
    memory = total.value or cpu.devices()[0].memory_bytes  # a device that shares the host's may not say
    device = Device(backend, index, name, "gpu", memory_bytes=memory, max_array_bytes=memory)
    identity = _cuda_uuid(index) if backend == "ggml-cuda" else None  # it tells two identical cards apart
    return backends.identify(replace(device, uuid=identity or ""))


def _cuda_uuid(index: int) -> str | None:
    """ggml numbers its CUDA devices as the driver does."""
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        device, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index)
        if not (failed or driver.cuDeviceGetUuid(identity, device)):
            return str(uuid.UUID(bytes=identity.raw))
    return None


def _build_flags(library: Library, registry: Handle) -> str:
    """The features that a backend was compiled with, such as "AVX2 F16C" or "ARCHS=750,860"."""
    if not (get_features := library.procedure(registry, "get_features", ctypes.c_void_p, ctypes.c_void_p)):
        return ""
    words = [
        text(library.process.text_at(pointer)) for pointer in library.pointers_at(get_features(registry))
    ]
    return " ".join(
        f"{name}={value}".removesuffix("=1") for name, value in zip(words[::2], words[1::2], strict=False)
    )
