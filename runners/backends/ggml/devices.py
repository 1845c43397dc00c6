"""Finding a ggml build's libraries and devices. libggml names a device, and gate fills in the rest."""

import ctypes
import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

from gate.engine.errors import DeviceUnavailable, UsageError
from gate.engine.hardware.devices import Device
from gate.runners import backends
from gate.runners.backends import cpu, vulkan
from gate.runners.backends.ggml.library import Feature, Handle, Library, text

VISIBLE_DEVICES = "GGML_VK_VISIBLE_DEVICES"
CPU_DEVICE_TYPE = 0  # the other members of that enum have moved between versions
ON_CPU = ("ggml-cpu", "ggml-blas", "ggml-zendnn")
# Where libggml lies in the folder that the user names, and where its backends lie from there.
_LIBRARY_FOLDERS = (".", "bin", "lib", "lib64", "lib/*-linux-*", "src", "ggml/src", "build/bin", "build/src")
_BACKEND_FOLDERS = (".", "ggml-*", "ggml", "ggml/*")
_MODULE_FOLDERS = ("bin", "libexec")  # an install may keep dynamically loaded backends apart

_LIBRARY = re.compile(r"libggml(?:-(?P<part>[\w.+-]+?))?(?:(?:\.\d+)*\.dylib|\.so(?:\.\d+)*)")
_ALIASES = {"hip": "rocm", "mtl": "metal", "htp": "hexagon"}  # a file and its registry may differ in name
RPC = "ggml-rpc"  # it forwards to other machines, and has no kernels of its own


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
    address = library.api.backend_reg_get_proc_address(registry, b"ggml_backend_get_features")
    if not address:
        return ""
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(Feature), ctypes.c_void_p)(address)(registry)
    features = takewhile(lambda feature: feature.name, (listed[index] for index in count()))
    return " ".join(f"{text(flag.name)}={text(flag.value)}".removesuffix("=1") for flag in features)


@dataclass(frozen=True)
class Build:
    main: Path  # libggml, which holds the registry of backends
    base: Path  # libggml-base, which holds types and graphs; in a build without one, libggml
    backends: dict[str, list[Path]]  # several files, where a backend is built for several CPUs


def backend_name(spelling: str) -> str:
    name = re.sub(r"[^\w.+]", "", spelling.lower().partition("-")[0])
    return f"ggml-{_ALIASES.get(name, name)}"


def find_build(folder: Path) -> Build:
    if not folder.is_dir():
        if folder.exists():
            raise UsageError(f"{folder} is a file; name the build folder that holds libggml")
        raise UsageError(f"{folder} is not there; build libggml in it, or add `build` steps to gate.toml")
    homes = _folders(folder, _LIBRARY_FOLDERS)
    home = next((home for home in homes if "" in _libraries([home])), None)
    if home is None:
        advice = "name llama.cpp's build folder or install prefix, built with -DBUILD_SHARED_LIBS=ON"
        if any((home / "libggml.a").exists() for home in homes):
            advice = "this build is static, so configure it with -DBUILD_SHARED_LIBS=ON"
        raise UsageError(f"{folder} holds no libggml.so or libggml.dylib: {advice}")
    parts = _libraries([*_folders(home, _BACKEND_FOLDERS), *_folders(folder, _MODULE_FOLDERS)])
    main = parts.pop("")
    base = parts.pop("base", main)
    backends: dict[str, list[Path]] = {}
    for part, path in parts.items():
        backends.setdefault(backend_name(part), []).append(path)
    return Build(main, base, backends)


def is_ggml_library(path: Path) -> bool:
    return _LIBRARY.fullmatch(path.name) is not None


def _folders(root: Path, patterns: Iterable[str]) -> list[Path]:
    paths = [path for p in patterns for path in (sorted(root.glob(p)) if "*" in p else [root / p])]
    return [path for path in paths if path.is_dir()]


def _libraries(folders: Iterable[Path]) -> dict[str, Path]:
    """Each library by what follows "libggml-". The shortest name links to the version that was built last."""
    libraries: dict[str, Path] = {}
    for folder in folders:
        for path in sorted(folder.glob("libggml*"), key=lambda path: (len(path.name), path.name)):
            if (match := _LIBRARY.fullmatch(path.name)) and path.is_file():
                libraries.setdefault(match["part"] or "", path.resolve())
    return libraries
