"""The cards that are installed, for completing what a device reports and explaining one that is missed.

NVIDIA cards come from NVML, AMD and Intel cards from sysfs, and a Mac's from system_profiler.
"""

import grp
import json
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device, api_of

OWN_API = {"NVIDIA": "cuda", "AMD": "rocm", "Intel": "sycl"}
_VENDOR_OF_API = {api: vendor for vendor, api in OWN_API.items()}
_PCI_VENDORS = {"1002": "AMD", "8086": "Intel"}
_UNLISTED_CARDS = ("/dev/dxg", "/etc/nv_tegra_release")  # WSL and Jetson list their cards only in part
_FILLED = ("uuid", "architecture", "driver_family", "driver_version", "compiler", "power_profile")
_VULKAN_DRIVERS = {"NVIDIA": "the graphics libraries of NVIDIA's driver", "Apple": "MoltenVK"}
VULKAN_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")


@dataclass(frozen=True)
class NvidiaCard:
    driver_version: str = ""
    architecture: str = ""
    power_profile: str = ""


def nvml_driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def nvml_card(uuid: str) -> NvidiaCard:
    """What NVML knows of a card; for a MIG slice or a Jetson, some fields stay empty."""
    version = nvml_driver_version()
    architecture = power = ""
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        architecture = "sm_{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
        power = f"{pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) // 1000} W limit"
    return NvidiaCard(version or "", architecture, power)


def runs_on_cpu(backend: str) -> bool:
    return api_of(backend) in ("cpu", "blas")


def complete(device: Device, known: Sequence[Device]) -> Device:
    """Fill in what a device does not say of itself. If several cards fit, only what they all share."""
    if runs_on_cpu(device.backend):
        return replace(device, kind="cpu", architecture=device.architecture or platform.machine())
    if cards.resolve(device.name).vendor == "software":
        device = replace(device, kind="software")
    elif device.kind == "cpu":
        return device
    fits = fitting(device, known)
    filled: dict[str, Any] = {
        name: getattr(device, name) or _shared([getattr(fit, name) for fit in fits]) for name in _FILLED
    }
    if filled["driver_family"] != _shared([fit.driver_family for fit in fits]):
        filled["driver_version"] = device.driver_version  # a version means nothing in another family
    if pci_id := _shared([fit.properties.get("pci_id", "") for fit in fits]):
        filled["properties"] = {"pci_id": pci_id} | device.properties
    if any(fit.kind == "software" for fit in fits):
        filled["kind"] = "software"
    return replace(device, **filled)


def _shared(values: list[str]) -> str:
    return values[0] if len(set(values)) == 1 else ""


def fitting(device: Device, known: Sequence[Device]) -> list[Device]:
    """The known devices that this could be. Indices are no help, since each API has its own order."""
    if same := [other for other in known if device.uuid and other.uuid == device.uuid]:
        return same
    card, pci_id = cards.resolve(device.name), device.properties.get("pci_id")
    possible = [
        other
        for other in known
        if cards.resolve(other.name).vendor == card.vendor
        and (not pci_id or other.properties.get("pci_id") in (None, pci_id))
    ]
    # One card under two Vulkan drivers has two names, each of which is its driver's own.
    if exact := [other for other in possible if other.backend == "vulkan" and other.name == device.name]:
        return exact
    if not card.resolved:
        return possible
    named = [other for other in possible if cards.resolve(other.name).name == card.name]
    if named or card.vendor == "NVIDIA":
        return named
    return [other for other in possible if not cards.resolve(other.name).resolved]


def lacks(name: str, known: Sequence[Device]) -> bool:
    """Whether a card of this name is certainly not here. `known` is what `reachable` found."""
    card = cards.resolve(name)
    if card.vendor not in (*OWN_API, "Apple") or any(Path(mark).exists() for mark in _UNLISTED_CARDS):
        return False
    here = (cards.resolve(device.name) for device in (*known, *installed()))
    return not any(device.vendor == card.vendor and _may_be_one_card(card, device) for device in here)


def may_have_card_of(vendor: str) -> bool:
    is_unlisted = vendor != "Apple" and Path("/dev/dxg").exists()  # WSL
    return is_unlisted or any(cards.resolve(card.name).vendor == vendor for card in installed())


def _may_be_one_card(printed: cards.Card, listed: cards.Card) -> bool:
    if printed.name.partition(" MIG ")[0] == listed.name.partition(" MIG ")[0]:
        return True
    return cards.may_be(printed, listed.name) or cards.may_be(listed, printed.name)


def reachable(backend: str, vulkan: Sequence[Device]) -> list[Device]:
    """The devices here that a backend could use. `vulkan` is what a worker found, if one was asked."""
    api = api_of(backend)
    if api != "vulkan":
        vendor = _VENDOR_OF_API.get(api)
        return [card for card in installed() if vendor in (None, cards.resolve(card.name).vendor)]
    # The system knows only the kernel's driver, and a Vulkan result depends on the one above it.
    system = [
        card if card.driver_family == "NVIDIA" else replace(card, driver_family="", driver_version="")
        for card in installed()
    ]
    return [_with_architecture(card, system) for card in vulkan] or system


def _with_architecture(device: Device, system: Sequence[Device]) -> Device:
    architecture = _shared([other.architecture for other in fitting(device, system)])
    return replace(device, architecture=device.architecture or architecture)


@cache
def installed() -> tuple[Device, ...]:
    if platform.system() != "Darwin":
        return (*nvidia_cards(), *sysfs_cards(Path("/")))
    with suppress(OSError, subprocess.SubprocessError):
        command = ["/usr/sbin/system_profiler", "-json", "SPDisplaysDataType", "SPSoftwareDataType"]
        return tuple(mac_cards(subprocess.run(command, capture_output=True, text=True, timeout=30).stdout))
    return ()


def _card(name: str, *, pci_id: str = "", bus: str = "", node: str = "", **known: Any) -> Device:
    properties = {key: value for key, value in (("pci_id", pci_id), ("bus", bus), ("node", node)) if value}
    return Device("", 0, name, "gpu", memory_bytes=0, max_array_bytes=0, properties=properties, **known)


def nvidia_cards() -> Iterator[Device]:
    if nvml_driver_version() is None:
        return
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # a scheduler may hide some of a node's cards
                card = _nvidia_card(handle := pynvml.nvmlDeviceGetHandleByIndex(index))
                yield from list(_mig_slices(handle, card)) or [card]


def _mig_slices(handle: object, card: Device) -> Iterator[Device]:
    """Once a card is split, CUDA reaches only its slices."""
    with suppress(pynvml.NVMLError):
        is_split = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle) if is_split else 0):
            with suppress(pynvml.NVMLError):  # most places hold no slice
                part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                uuid = pynvml.nvmlDeviceGetUUID(part).removeprefix("MIG-")
                yield replace(card, name=pynvml.nvmlDeviceGetName(part), uuid=uuid)


def cuda_name_of(device: Device) -> str:
    """As CUDA_VISIBLE_DEVICES takes it."""
    return f"{'MIG' if ' MIG ' in device.name else 'GPU'}-{device.uuid}"


def _nvidia_card(handle: object) -> Device:
    uuid, pci_id = pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-"), ""
    with suppress(pynvml.NVMLError):
        both = pynvml.nvmlDeviceGetPciInfo(handle).pciDeviceId
        pci_id = f"{both & 0xFFFF:04x}:{both >> 16:04x}"
    card = nvml_card(uuid)
    return _card(
        pynvml.nvmlDeviceGetName(handle),
        pci_id=pci_id,
        uuid=uuid,
        architecture=card.architecture,
        driver_family="NVIDIA",
        driver_version=card.driver_version,
        power_profile=card.power_profile,
    )


def sysfs_cards(root: Path) -> Iterator[Device]:
    for node in sorted(root.glob("sys/class/drm/renderD*")):
        folder = node / "device"
        ids = (read_text(folder / name).removeprefix("0x") for name in ("vendor", "device", "revision"))
        vendor, chip, revision = ids
        if vendor not in _PCI_VENDORS:
            continue
        uevent = dict(re.findall(r"^(\w+)=(.*)", read_text(folder / "uevent"), re.M))
        driver = uevent.get("DRIVER", "")
        name = _amd_name(root, folder, chip, revision) if vendor == "1002" else _intel_name(root, chip)
        if cards.resolve(name).vendor != _PCI_VENDORS[vendor]:
            name = f"{_PCI_VENDORS[vendor]} Graphics"
        version = read_text(root / "sys/module" / driver / "version")
        yield _card(
            name,
            pci_id=f"{vendor}:{chip}",
            bus=uevent.get("PCI_SLOT_NAME", ""),
            node=str(root / "dev/dri" / node.name),
            uuid=read_text(folder / "unique_id"),
            architecture=_gfx_target(root, node.name.removeprefix("renderD")),
            driver_family=driver,
            # A module that came with the kernel has no version of its own.
            driver_version=version or read_text(root / "proc/sys/kernel/osrelease"),
        )


def _amd_name(root: Path, folder: Path, chip: str, revision: str) -> str:
    """Several cards share a chip's id. libdrm's table, which the drivers use, adds the revision."""
    table = read_text(root / "usr/share/libdrm/amdgpu.ids")
    listed = re.search(rf"^{re.escape(chip)},\s*{re.escape(revision)},\s*(.+)", table, re.M | re.I)
    return listed[1] if listed else read_text(folder / "product_name")


def _intel_name(root: Path, chip: str) -> str:
    table = read_text(root / "usr/share/misc/pci.ids") or read_text(root / "usr/share/hwdata/pci.ids")
    section = re.search(r"^8086 .*\n(?:[\t#].*\n?)*", table, re.M)
    listed = section and re.search(rf"^\t{re.escape(chip)} .*\[([^/\]]+)\]", section[0], re.M)
    return f"Intel {listed[1]}" if listed else ""


def _gfx_target(root: Path, render_minor: str) -> str:
    """The compute driver packs gfx90a as 90010, and gfx1151 as 110501."""
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        properties = dict(re.findall(r"^(\w+) (\d+)$", read_text(path), re.M))
        packed = int(properties.get("gfx_target_version", 0))
        if packed and properties.get("drm_render_minor") == render_minor:
            return f"gfx{packed // 10000}{packed // 100 % 100:x}{packed % 100:x}"
    return ""


def mac_cards(profile: str) -> list[Device]:
    """From `system_profiler -json`. Metal's driver is part of macOS, and has its version."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        report = json.loads(profile)
        system = re.search(r"\d+(\.\d+)+", str(report.get("SPSoftwareDataType", [{}])[0].get("os_version")))
        names = [gpu.get("sppci_model") or gpu["_name"] for gpu in report["SPDisplaysDataType"]]
        version = system[0] if system else ""
        return [_card(name, driver_family="macOS", driver_version=version) for name in names]
    return []


def read_text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def missed_by_vulkan(installed: Sequence[Device], devices: Sequence[Device]) -> dict[str, str]:
    """Why each card is not among the Vulkan `devices`, and what to do, keyed by "vulkan on CARD"."""
    reached = [device for device in devices if device.backend == "vulkan" and device.kind == "gpu"]
    return {
        f"vulkan on {cards.resolve(card.name).name}": _inaccessible_node(card) or _missing_driver(card)
        for card in installed
        if not fitting(card, reached)
    }


def why_only_software(devices: Sequence[Device]) -> str | None:
    """Why Vulkan has only a software device on a machine with a card, unless the user chose that driver."""
    chosen = any(map(os.environ.get, VULKAN_DRIVER_VARIABLES))
    if chosen or not devices or any(device.kind == "gpu" for device in devices):
        return None
    causes = "; ".join(f"{name}: {cause}" for name, cause in missed_by_vulkan(installed(), devices).items())
    advice = f"To require the software device, use --backend {devices[0].id}"
    return f"only a software device was found ({causes}). {advice}" if causes else None


def _inaccessible_node(card: Device) -> str:
    if not (node := card.properties.get("node")) or os.access(node, os.R_OK | os.W_OK):
        return ""
    try:
        group = grp.getgrgid(Path(node).stat().st_gid).gr_name
    except OSError:
        return f"{node} is not there; a container must be given that device"
    except KeyError:
        group = "that owns it"
    return f"you may not open {node}; join the group {group}, and log in again"


def _missing_driver(card: Device) -> str:
    if name := next(filter(os.environ.get, VULKAN_DRIVER_VARIABLES), None):
        return f"no driver that {name} names reaches it"
    driver = _VULKAN_DRIVERS.get(cards.resolve(card.name).vendor, "Mesa's Vulkan drivers")
    return f"no driver with Vulkan 1.2 reaches it; install {driver}"
