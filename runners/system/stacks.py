"""The stack that a device runs on."""

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.engine.records import Stack, TestedDevice
from gate.runners.system import environment, hardware

# Container runtimes do not tell a process its image, except through variables such as these.
IMAGE_VARIABLES = ("GATE_CONTAINER_IMAGE", "CI_JOB_IMAGE", "APPTAINER_NAME", "SINGULARITY_NAME")
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")
_POWER_SETTINGS = (
    Path("/sys/firmware/acpi/platform_profile"),
    Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
)


def identify(device: Device, *, extra_env: Iterable[str] = (), card_name: str | None = None) -> TestedDevice:
    """`card_name` settles a device whose own name fits several cards, if it could be one of them."""
    card = _card(device, card_name)
    power = [device.power_profile, *map(hardware.read_text, _POWER_SETTINGS)]
    stack = Stack(
        card=card.name,
        kind="software" if card.vendor == "software" else device.kind,
        backend=device.backend,
        vendor=card.vendor,
        reported_name=device.name,
        architecture=device.architecture,
        driver_family=device.driver_family,
        driver_version=device.driver_version,
        compiler=device.compiler,
        os=_operating_system(),
        os_kernel=platform.release(),
        build_flags=device.build_flags,
        container_image=_container_image(),
        power_profile=", ".join(setting for setting in power if setting),
        env=environment.recorded(extra_env),
    )
    return TestedDevice(id=device.id, uuid=device.uuid, stack=stack, library=device.library)


def _card(device: Device, given_name: str | None) -> cards.Card:
    if device.kind == "cpu":
        return cards.Card("", cards.cpu_name(device.name))
    card = cards.resolve(device.name)
    if card.resolved:
        return card
    pci_id = device.properties.get("pci_id")  # keeps different chips of one name apart
    if given_name and cards.may_be(card, given_name) and not _names_another(given_name, pci_id):
        return cards.resolve(given_name)
    return cards.Card(card.vendor, f"{card.name} [{pci_id}]", resolved=False) if pci_id else card


def _names_another(given_name: str, pci_id: str | None) -> bool:
    """Whether the name is that of another installed card, as when this is the CPU's integrated graphics."""
    named = cards.resolve(given_name)
    ids = [d.properties.get("pci_id") for d in hardware.installed() if cards.resolve(d.name) == named]
    return bool(pci_id and any(ids)) and pci_id not in ids


def _operating_system() -> str:
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return f"macOS {platform.mac_ver()[0]}" if platform.system() == "Darwin" else platform.system()


def _container_image() -> str:
    named = next(filter(None, map(os.environ.get, IMAGE_VARIABLES)), "")
    return named or ("unknown" if any(Path(mark).exists() for mark in _CONTAINER_MARKS) else "")
