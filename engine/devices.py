"""A device as its backend describes it."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

UNIDENTIFIED = "unidentified device"  # where a command ran, when nothing shows which device that was

CUDA_ARCHITECTURE = re.compile(r"sm_(\d{2,3})([af]?)")

DeviceKind = Literal["gpu", "software", "cpu"]
_ALIASES = {"hip": "rocm", "mtl": "metal", "level-zero": "sycl", "oneapi": "sycl"}


@dataclass(frozen=True)
class Device:
    backend: str
    index: int
    name: str  # as the driver reports it
    kind: DeviceKind
    memory_bytes: int
    max_array_bytes: int
    uuid: str = ""  # the same on every backend that reaches one physical card
    architecture: str = ""
    driver_family: str = ""
    driver_version: str = ""
    compiler: str = ""
    build_flags: str = ""
    library: str = ""  # the version of the code under test, where that reports one
    power_profile: str = ""
    via: str = ""  # the program through which it is reached, if any
    features: tuple[str, ...] = ()  # the needs that it meets
    properties: dict[str, Any] = field(default_factory=dict)  # for launch functions, such as subgroup_size

    @property
    def id(self) -> str:
        return f"{self.backend}:{self.index}" + (f"/{self.via}" if self.via else "")


def api_of(backend: str) -> str:
    """One word for the spellings of a backend: ggml-hip, HIP and ROCm are all "rocm"."""
    name = backend.lower().removeprefix("ggml-")
    return _ALIASES.get(name, name)
