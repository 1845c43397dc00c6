"""Devices, and the versions of their drivers. Versions have an order only within one driver family."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from gate.engine.errors import UsageError

UNIDENTIFIED = "unidentified device"  # where a command ran, when nothing shows which device that was
CUDA_ARCHITECTURE = re.compile(r"sm_(\d{2,3})([af]?)")
AMD_ARCHITECTURE = re.compile(r"gfx\d{1,2}[0-9a-f]{2}")

DeviceKind = Literal["gpu", "software", "cpu"]
DriverVersion = tuple[int, ...]

_ALIASES = {
    "hip": "rocm",
    "mtl": "metal",
    "level-zero": "sycl",
    "oneapi": "sycl",
    "xpu": "sycl",
    "mps": "metal",
}
_COMPARISONS: dict[str, Callable[[DriverVersion, DriverVersion], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_RANGE = re.compile(r"\s*([A-Za-z][\w ()-]*?)\s*((?:(?:[<>=!]=|[<>]| )\s*\d+(?:\.\d+)*\s*,?\s*)*)")
_BOUND = re.compile(r"([<>=!]=|[<>])?\s*(\d+(?:\.\d+)*)")
# As each names itself to Vulkan, so that reported and measured stacks share a family.
_MESA_DRIVERS = {"software": "llvmpipe", "AMD": "radv", "Intel": "Intel open-source"}
# Versions whose shape gives their family away: the card's vendor, the shape, the family and the version.
_SHAPES = (
    ("software", r"(\d\d\.\d\.\d+)", "Mesa llvmpipe", r"\1"),
    ("AMD", r"(20\d\d\.Q\d\.\d+).*", "AMDVLK", r"\1"),
    ("AMD", r"(\d\d\.\d+\.\d+) \(\d\d\.0\.[\d.]+\)", "AMD Windows", r"\1"),
    ("AMD", r"(\d\.\d+)\.\d{5}(?:-\w+)?", "ROCm", r"\1"),
    ("Intel", r"(?:(?:\d\d\.0\.)?101\.)?(\d{4})", "Intel Windows", r"101.\1"),
    ("Intel", r"(\d\d\.\d+\.\d{5}\.\d+)", "Intel compute-runtime", r"\1"),
)


@dataclass(frozen=True)
class Device:
    """A device as its backend describes it."""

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
    features: tuple[str, ...] = ()  # what it offers to a kernel's `needs`
    card_bytes: int = 0  # all of its memory, where `memory_bytes` is only what one allocation may have
    is_emulated: bool = False  # then it is never timed
    properties: dict[str, Any] = field(default_factory=dict)  # for launch functions, such as subgroup_size

    @property
    def total_bytes(self) -> int:
        return self.card_bytes or self.memory_bytes

    @property
    def id(self) -> str:
        return f"{self.backend}:{self.index}" + (f"/{self.via}" if self.via else "")


def architecture_named(spelling: str) -> str:
    """Such as sm_75, for which 75 will do, or gfx1100. Raises ValueError for anything else."""
    for name in (spelling, f"sm_{spelling}"):
        if CUDA_ARCHITECTURE.fullmatch(name) or AMD_ARCHITECTURE.fullmatch(name):
            return name
    raise ValueError(f"{spelling!r} is not an architecture such as sm_75 or gfx1100")


def api_of(backend: str) -> str:
    """One word for the spellings of a backend: ggml-hip, HIP and ROCm are all "rocm"."""
    name = backend.lower().removeprefix("ggml-")
    return _ALIASES.get(name, name)


def parse_version(text: str) -> DriverVersion | None:
    """Each part is an integer, so 535.309 follows 535.54. Mesa's "26.0.0-devel" precedes 26.0.0."""
    if not (match := re.match(r"\d+(?:\.\d+)*", text)):
        return None
    *leading, last = map(int, match[0].split("."))
    return (*leading, last - bool(re.search(r"-(devel|rc)", text)))


@dataclass(frozen=True)
class DriverRange:
    family: str
    bounds: tuple[tuple[str, DriverVersion], ...]

    def contains(self, family: str, version: str) -> bool:
        """A bound compares as many parts as it has: `== 580` and `<= 580` both take in 580.95.05."""
        if not set(self.family.lower().split()) <= set(family.lower().split()):
            return False
        parts = parse_version(version)
        return all(
            parts is not None and _COMPARISONS[sign]((*parts, 0, 0, 0)[: len(bound)], bound)
            for sign, bound in self.bounds
        )


def parse_range(text: str) -> DriverRange:
    if len(text) > 200 or not (match := _RANGE.fullmatch(text)):
        raise UsageError(f'cannot read {text[:200]!r}; name the family first, as in "NVIDIA >= 535, < 580"')
    bounds = tuple((sign or "==", parse_version(number) or ()) for sign, number in _BOUND.findall(match[2]))
    return DriverRange(match[1], bounds)


def identify(spelling: str, *, vendor: str = "", backend: str = "") -> tuple[str, str]:
    """The family and version of a driver as someone wrote it down. What cannot be known is empty."""
    text = " ".join(spelling[:200].split())
    if mesa := re.search(
        r"(?:mesa|radv|anv|lavapipe|llvmpipe)\W*(\d+\.\d+(?:\.\d+)?(?:-devel|-rc\d+)?)", text, re.I
    ):
        return f"Mesa {_MESA_DRIVERS.get(vendor, '') if 'vulkan' in backend else ''}".strip(), mesa[1]
    if vendor == "NVIDIA" or "nvidia" in text.lower():
        if version := _nvidia_version(text):
            return "NVIDIA", version
    elif known := _by_shape(text.removeprefix(f"{vendor} "), vendor, backend):
        return known
    if named := re.fullmatch(r"(?:(\D*?) )?v?(\d.*)", text):
        return named[1] or "", named[2]
    return text, ""


def _nvidia_version(text: str) -> str:
    if windows := re.search(r"\b\d\d\.\d+\.1(\d)\.(\d\d)(\d\d)\b", text):  # its last five digits
        return f"{windows[1]}{windows[2]}.{windows[3]}"
    if packed := _packed(text):  # 10, 8, 8 and 6 bits
        patch = packed >> 6 & 0xFF
        return f"{packed >> 22}.{packed >> 14 & 0xFF:02}" + (f".{patch:02}" if patch else "")
    if not (plain := re.search(r"(?<![\d.])([1-9]\d\d)(?:[.,](\d+)(\.\d+)?)?(?![\d.])", text)):
        return ""
    # A spreadsheet takes 565.90 for a number, and drops its zero.
    return plain[1] + (f".{plain[2]:0<2}{plain[3] or ''}" if plain[2] else "")


def _by_shape(text: str, vendor: str, backend: str) -> tuple[str, str] | None:
    for maker, pattern, family, version in _SHAPES:
        if maker == vendor and (match := re.fullmatch(pattern, text)):
            return family, match.expand(version)
    if packed := _packed(text):
        if vendor == "Intel":
            return "Intel Windows", f"{packed >> 14}.{packed & 0x3FFF}"
        return vendor, f"{packed >> 22}.{packed >> 12 & 0x3FF}.{packed & 0xFFF}"
    if "vulkan" in backend and (molten := re.fullmatch(r"0\.2\.(\d{4})", text)):
        decimal = 2 << 12 | int(molten[1])  # MoltenVK packs its version in decimal, and tools misread that
        return "MoltenVK", f"{decimal // 10000}.{decimal // 100 % 100}.{decimal % 100}"
    if re.fullmatch(r"\d+(?:\.\d+)*", text):
        if backend == "rocm" and (parse_version(text) or ()) < (15,):  # a higher one is a display driver's
            return "ROCm", text
        if backend == "metal":
            return "macOS", text
    return None


def _packed(text: str) -> int:
    """The number, if the text is Vulkan's packed driverVersion, and otherwise 0."""
    return int(text, 0) if re.fullmatch(r"[1-9]\d{6,9}|0x[0-9a-fA-F]{6,8}", text) else 0
