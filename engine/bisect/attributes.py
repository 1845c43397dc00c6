"""Recorded results, reduced to the attributes in which their stacks can differ.

Which attributes separate the stacks that fail from those that pass.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import combinations, product

from gate.engine.bisect.records import Explanation, RuledOut
from gate.engine.hardware.cards import architecture_of, generation
from gate.engine.history import summary
from gate.engine.history.entries import CardNames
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
        key: summary.SetupSummary(stack=one.stack, uuid=one.uuid, source="", suite="", profile="")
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
    architecture = architecture or architecture_of(card)
    return {
        DRIVER: driver,
        ARCHITECTURE: generation(architecture) or architecture or UNKNOWN,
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


@dataclass(frozen=True)
class Separation:
    failing: list[StackAttributes]
    passing: list[StackAttributes]  # those that no isolated attribute accounts for
    isolated: list[Explanation]  # each was seen to change the outcome by itself
    workarounds: list[Explanation]  # isolated too, but the failure comes with the variable unset
    fitting: list[Explanation]  # each accounts for all of `passing`

    @property
    def rivals(self) -> list[Explanation]:
        """Naming each card adds nothing to naming their architecture, once several of one fail alike."""
        cards, architectures = (len(values_of(self.failing, [name])) for name in (CARD, ARCHITECTURE))
        fitted = [set(one.attributes) for one in self.fitting]
        return [
            one
            for one in self.fitting
            if CARD not in one.attributes
            or {ARCHITECTURE, *one.attributes} - {CARD} not in fitted
            or (cards == architectures and len(one.attributes) == 1)
        ]

    @property
    def causes(self) -> list[str]:
        """Software is blamed only when it was isolated. For hardware, the one fit will do."""
        rivals = self.rivals
        hardware = (
            rivals[0].attributes if len(rivals) == 1 and set(rivals[0].attributes) <= {*HARDWARE} else []
        )
        return [*(one.attributes[0] for one in self.isolated), *hardware]


def separate(setups: Sequence[StackAttributes]) -> Separation:
    failing, passing = ([one for one in setups if one.failed == failed] for failed in (True, False))
    shown = _isolated(failing, passing)
    for one in shown:
        passing = [setup for setup in passing if setup.values[one.attributes[0]] in one.failing]
    workarounds = [one for one in shown if one.attributes[0].startswith(VARIABLE) and one.failing == [UNSET]]
    isolated = [one for one in shown if one not in workarounds]
    return Separation(failing, passing, isolated, workarounds, _fitting(failing, passing))


def values_of(setups: Iterable[StackAttributes], attributes: Sequence[str]) -> list[str]:
    """Those that are wholly known."""
    values = {tuple(setup.values[name] for name in attributes) for setup in setups}
    return sorted(" with ".join(value) for value in values if UNKNOWN not in value)


def _isolated(failing: list[StackAttributes], passing: list[StackAttributes]) -> list[Explanation]:
    pairs: dict[str, list[tuple[StackAttributes, StackAttributes]]] = {}
    for bad, good in product(failing, passing):
        name, *others = bad.differences(good)
        if not others and name not in HARDWARE and UNKNOWN not in (bad.values[name], good.values[name]):
            pairs.setdefault(name, []).append((bad, good))
    return [
        Explanation(
            attributes=[name],
            failing=values_of(failing, [name]),
            passing=values_of((good for _, good in own), [name]),
            shown_on=values_of((bad for bad, _ in own), [CARD]),
        )
        for name, own in pairs.items()
    ]


def _fitting(failing: list[StackAttributes], passing: list[StackAttributes]) -> list[Explanation]:
    """Every single attribute that fits, or else every two."""
    varying = [name for name in failing[0].values if len(values_of([*failing, *passing], [name])) > 1]
    for size in (1, 2):
        sides = [
            (names, values_of(failing, names), values_of(passing, names))
            for names in combinations(varying, size)
        ]
        found = [
            Explanation(attributes=list(names), failing=bad, passing=good)
            for names, bad, good in sides
            if bad and good and not set(bad) & set(good)
        ]
        if found:
            return found
    return []


def ruled_out(separation: Separation) -> list[RuledOut]:
    failing, passing = separation.failing, separation.passing
    isolated = {one.attributes[0] for one in (*separation.isolated, *separation.workarounds)}
    found = []
    for name in (name for name in failing[0].values if name not in isolated):
        both = sorted(set(values_of(failing, [name])) & set(values_of(passing, [name])))
        if both and len(values_of([*failing, *passing], [name])) > 1:
            bad, good = ([one for one in side if one.values[name] == both[0]] for side in (failing, passing))
            found.append(
                RuledOut(
                    attribute=name,
                    value=both[0],
                    fails_on=values_of(bad, [CARD]),
                    passes_on=values_of(good, [CARD]),
                )
            )
    return found
