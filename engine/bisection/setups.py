"""Recorded results, reduced to the attributes in which their stacks can differ."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from gate.engine import architectures, cards
from gate.engine.history import facts
from gate.engine.history.names import CardNames
from gate.engine.records import Stack
from gate.engine.records.status import decisive

DRIVER, ARCHITECTURE, CARD, COMMIT, COMPILER = "driver", "architecture", "card", "commit", "compiler"
OS_KERNEL = "OS kernel"
HARDWARE = (ARCHITECTURE, CARD)
UNKNOWN, UNSET = "unknown", "unset"
VARIABLE = "$"  # begins the attribute that stands for an environment variable


@dataclass(frozen=True)
class Observation:
    """One test's result on one stack."""

    stack: Stack
    failed: bool
    code: str  # as `Revision.code` names it
    committed_at: datetime
    started_at: datetime
    uuid: str = ""
    reason: str = ""
    reported: bool = False


@dataclass(frozen=True)
class StackAttributes:
    """An observation's stack and code."""

    values: dict[str, str]
    seen: Observation

    @property
    def failed(self) -> bool:
        return self.seen.failed

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(self.values.values())

    def differences(self, other: "StackAttributes") -> list[str]:
        return [name for name, value in self.values.items() if other.values[name] != value]


def attributes_of(observations: Sequence[Observation]) -> list[StackAttributes]:
    """In the order of time. A card keeps the name and architecture that it was first seen with."""
    ordered = sorted(observations, key=lambda one: one.started_at)
    # Thousands of results share a few devices.
    devices = {(id(one.stack), one.uuid): one for one in reversed(ordered)}
    places = {
        key: facts.SetupSummary(stack=one.stack, uuid=one.uuid, source="", suite="", profile="")
        for key, one in devices.items()
    }
    variables = sorted({name for place in places.values() for name in place.stack.env})
    names = CardNames((places[key], one.started_at.timestamp()) for key, one in devices.items())
    known = {
        key: _values(place.stack, names.of(place), names.architecture(place), variables)
        for key, place in places.items()
    }
    return [StackAttributes(known[id(one.stack), one.uuid] | {COMMIT: one.code}, one) for one in ordered]


def _values(stack: Stack, card: str, architecture: str, variables: Sequence[str]) -> dict[str, str]:
    driver, compiler = stack.driver if stack.driver_version else UNKNOWN, stack.compiler
    # Mesa's LLVM comes with the driver. The vector width that follows it is the machine's.
    if "Mesa" in stack.driver_family and (own := re.fullmatch(r"(LLVM [\d.]+)(?:, (.*))?", compiler)):
        driver, compiler = f"{driver} ({own[1]})", own[2] or ""
    architecture = architecture or cards.architecture(card)
    return {
        DRIVER: driver,
        ARCHITECTURE: architectures.generation(architecture) or architecture or UNKNOWN,
        CARD: f"{card} (software device)" if stack.kind == "software" else card,
        OS_KERNEL: stack.os_kernel or UNKNOWN,
        "OS": stack.os or UNKNOWN,
        COMPILER: compiler or UNKNOWN,
        "build flags": stack.build_flags or "none",
        "container image": stack.container_image or "none",
        "power profile": stack.power_profile or "none",
        **{VARIABLE + name: stack.env.get(name, UNSET) for name in variables},
    }


def short(value: str) -> str:
    """With any commit hash in it cut to ten digits."""
    return re.sub(r"(?<![\w:])([0-9a-f]{10})[0-9a-f]{30,54}\b", r"\1", value)


def merged(setups: Iterable[StackAttributes]) -> list[StackAttributes]:
    """The one that stands for each stack and code."""
    return list(decisive((one.key, "fail" if one.failed else "pass", one) for one in setups).values())
