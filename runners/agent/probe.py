"""Prints this machine's cards as JSON. It runs after a slot's set-up commands, and so sees what jobs see."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gate.engine.api.declaration import Route
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.engine.records import Record, Stack
from gate.runners.backends import card_backends, spec_of
from gate.runners.external.device_evidence import this_cpu
from gate.runners.system import environment, hardware, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.discovery import probe_all

_OWN_API = hardware.OWN_API | {"Apple": "metal"}


class FoundCard(Record):
    name: str  # the same after a driver's update, even one that renames the card
    uuid: str
    stacks: list[Stack]
    pins: dict[str, str]  # the variables that keep a job to it


class ProbedCards(Record):
    cards: list[FoundCard]
    unusable: list[str]  # why each backend or card is unusable, as in `gate devices`


def found_cards(probed: Sequence[Device], installed: Sequence[Device], passed: list[str]) -> list[FoundCard]:
    """`probed` is what gate's backends reach, and `installed` what a project's own commands could."""
    groups: dict[str, list[Device]] = {}
    for device in probed:
        groups.setdefault(device.uuid or device.id, []).append(device)
    counts: Counter[str] = Counter()  # each API numbers its own vendor's cards
    for card in installed:
        if api := _OWN_API.get(cards.resolve(card.name).vendor):
            _add_api(groups, replace(card, backend=api, index=counts[api]))
            counts[api] += 1
    listed: list[FoundCard] = []
    for key, devices in groups.items():
        card_stacks = [stacks.identify(device, extra_env=passed).stack for device in devices]
        kind = card_stacks[0].kind
        if kind == "gpu":
            name = f"gpu-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
        else:  # a software device's UUID is its driver's version
            name = f"{kind}-{sum(earlier.stacks[0].kind == kind for earlier in listed)}"
        listed.append(FoundCard(name=name, uuid=devices[0].uuid, stacks=card_stacks, pins=_pins(devices)))
    return listed


def _add_api(groups: dict[str, list[Device]], card: Device) -> None:
    """Add a card under its vendor's API. Only NVIDIA keeps one UUID, so others pair by name, in order."""
    if card.uuid in groups:
        if all(device.backend != card.backend for device in groups[card.uuid]):
            groups[card.uuid].append(card)
        return
    unpaired = [group[0] for group in groups.values() if all(spec_of(d.backend).any_vendor for d in group)]
    same = [] if cards.resolve(card.name).vendor == "NVIDIA" else hardware.fitting(card, unpaired)
    key = (same[0].uuid or same[0].id) if same else card.uuid or card.properties.get("bus") or card.id
    groups.setdefault(key, []).append(card)


def _pins(devices: Sequence[Device]) -> dict[str, str]:
    by_api = {device.backend: device for device in devices}
    pins = {environment.CARD_VARIABLE: devices[0].uuid or "none"}
    for name, spec in card_backends().items():
        pins |= spec.pin(by_api[name]) if spec.pin and name in by_api else spec.hide_cards
    if rocm := by_api.get("rocm"):
        # HIP counts among the cards that ROCr shows it. Unless it is told so, it obeys CUDA_VISIBLE_DEVICES.
        pins |= {
            "ROCR_VISIBLE_DEVICES": f"GPU-{rocm.uuid}" if rocm.uuid else str(rocm.index),
            "HIP_VISIBLE_DEVICES": "0",
        }
    if sycl := by_api.get("sycl"):
        pins["ZE_AFFINITY_MASK"] = str(sycl.index)
    return pins


def _visible(installed: Sequence[Device]) -> list[Device]:
    """Leave out the NVIDIA cards that CUDA_VISIBLE_DEVICES hides. NVML and Vulkan still list them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(installed)
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return [
        card
        for number, card in enumerate(installed)
        if card.driver_family != "NVIDIA"
        or any(name == str(number) or hardware.cuda_name_of(card).startswith(name) for name in names)
    ]


def main(passed: list[str]) -> None:
    context = WorkerContext(Path("/"), tuple(passed), variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    probes = probe_all(map(Route, card_backends()), context)
    visible = _visible(hardware.installed())
    hidden = {card.uuid for card in hardware.installed() if card not in visible}
    probed = [device for probe in probes for device in probe.devices if device.uuid not in hidden]
    reasons = {probe.route.module: probe.reason for probe in probes if probe.reason}
    reasons |= hardware.missed_by_vulkan(visible, probed)
    unusable = [f"{what} is unusable: {reason}" for what, reason in reasons.items()]
    listed = found_cards([*probed, replace(this_cpu(""), backend="cpu")], visible, passed)
    print(ProbedCards(cards=listed, unusable=unusable).model_dump_json())


if __name__ == "__main__":
    main(sys.argv[1:])
