"""Prints this machine's cards as JSON. It runs after a slot's set-up commands, and so sees what jobs see."""

import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gate.engine.api.declaration import Route
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.engine.records import Record, Stack
from gate.runners.external.device_evidence import this_cpu
from gate.runners.system import environment, hardware, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.hardware import unreached
from gate.runners.worker.discovery import probe_all

_OWN_API = hardware.OWN_API | {"Apple": "metal"}


class FoundCard(Record):
    name: str  # the same after a driver's update, even one that renames the card
    uuid: str
    stacks: list[Stack]
    pins: dict[str, str]  # the variables that keep a job to it


class ProbedCards(Record):
    cards: list[FoundCard]
    unusable: list[str]  # a sentence for each backend or card, as `gate devices` has


def found_cards(probed: Sequence[Device], installed: Sequence[Device], passed: list[str]) -> list[FoundCard]:
    """`probed` is what gate's backends reach, and `installed` what a project's own commands could."""
    groups: dict[str, list[Device]] = {}
    for device in probed:
        groups.setdefault(device.uuid or device.id, []).append(device)
    for number, card in enumerate(installed):
        if api := _OWN_API.get(cards.resolve(card.name).vendor):
            _add_api(groups, replace(card, backend=api, index=number))
    found: list[FoundCard] = []
    for key, devices in groups.items():
        own = [stacks.identify(device, extra_env=passed).stack for device in devices]
        if (kind := own[0].kind) == "gpu":
            name = f"gpu-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
        else:  # a software device's UUID is its driver's version
            name = f"{kind}-{sum(one.stacks[0].kind == kind for one in found)}"
        found.append(FoundCard(name=name, uuid=devices[0].uuid, stacks=own, pins=_pins(devices)))
    return found


def _add_api(groups: dict[str, list[Device]], card: Device) -> None:
    """Only NVIDIA gives a card one UUID under every API. Others are paired by name, in order."""
    if card.uuid in groups:
        groups[card.uuid] += [card] * all(one.backend != card.backend for one in groups[card.uuid])
        return
    alone = [own[0] for own in groups.values() if all(one.backend == "vulkan" for one in own)]
    twins = [] if card.backend == "cuda" else hardware.fitting(card, alone)
    key = (twins[0].uuid or twins[0].id) if twins else card.uuid or card.properties.get("bus") or card.id
    groups.setdefault(key, []).append(card)


def _pins(devices: Sequence[Device]) -> dict[str, str]:
    by_api = {device.backend: device for device in devices}
    pins = {environment.CARD_VARIABLE: devices[0].uuid or "none", "CUDA_VISIBLE_DEVICES": ""}
    if cuda := by_api.get("cuda"):
        pins["CUDA_VISIBLE_DEVICES"] = f"GPU-{cuda.uuid}"
    if (rocm := by_api.get("rocm")) and rocm.uuid:
        pins["ROCR_VISIBLE_DEVICES"] = f"GPU-{rocm.uuid}"
    if vulkan := by_api.get("vulkan"):
        pins["GGML_VK_VISIBLE_DEVICES"] = str(vulkan.index)
    return pins


def _left_visible(installed: Sequence[Device]) -> list[Device]:
    """NVML and Vulkan list the NVIDIA cards that CUDA_VISIBLE_DEVICES hides, but the owner meant to."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(installed)
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return [
        card
        for number, card in enumerate(installed)
        if card.driver_family != "NVIDIA"
        or any(name == str(number) or f"GPU-{card.uuid}".startswith(name) for name in names)
    ]


def main(passed: list[str]) -> None:
    context = WorkerContext(Path("/"), tuple(passed), variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    probes = probe_all([Route("cuda"), Route("vulkan")], context)
    visible = _left_visible(hardware.installed())
    hidden = {card.uuid for card in hardware.installed() if card not in visible}
    probed = [device for probe in probes for device in probe.devices if device.uuid not in hidden]
    processor = replace(this_cpu(""), backend="cpu")
    reasons = {one.route.module: one.reason for one in probes if one.reason} | unreached(visible, probed)
    unusable = [f"{what} is unusable: {reason}" for what, reason in reasons.items()]
    print(
        ProbedCards(
            cards=found_cards([*probed, processor], visible, passed), unusable=unusable
        ).model_dump_json()
    )


if __name__ == "__main__":
    main(sys.argv[1:])
