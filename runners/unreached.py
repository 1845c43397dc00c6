"""Why Vulkan misses a card that is installed. It then lists a software device, which passes in its place."""

import grp
import os
from collections.abc import Sequence
from pathlib import Path

from gate.engine import cards
from gate.engine.devices import Device
from gate.runners import hardware

_DRIVERS = {"NVIDIA": "the graphics libraries of NVIDIA's driver", "Apple": "MoltenVK"}
_CHOOSING = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")


def unreached(installed: Sequence[Device], found: Sequence[Device]) -> dict[str, str]:
    """The reason and its remedy, by "vulkan on" and the card's name. `found` is what the backends reach."""
    reached = [device for device in found if device.backend == "vulkan" and device.kind == "gpu"]
    return {
        f"vulkan on {cards.resolve(card.name).name}": _closed_node(card) or _missing_driver(card)
        for card in installed
        if not hardware.fitting(card, reached)
    }


def stood_in_for(found: Sequence[Device]) -> str | None:
    """Why Vulkan has only a software device on a machine with a card, unless the user chose that driver."""
    if not found or any(device.kind == "gpu" for device in found) or any(map(os.environ.get, _CHOOSING)):
        return None
    causes = "; ".join(f"{name}: {cause}" for name, cause in unreached(hardware.installed(), found).items())
    advice = f"To require the software device, use --backend {found[0].id}"
    return f"only a software device answers ({causes}). {advice}" if causes else None


def _closed_node(card: Device) -> str:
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
    if name := next(filter(os.environ.get, _CHOOSING), None):
        return f"no driver that {name} names reaches it"
    driver = _DRIVERS.get(cards.resolve(card.name).vendor, "Mesa's Vulkan drivers")
    return f"no driver with Vulkan 1.2 reaches it; install {driver}"
