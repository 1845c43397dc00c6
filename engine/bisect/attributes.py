"""Which attributes of the recorded stacks, such as driver or card, separate failures from passes."""

import re
from collections.abc import Iterable, Iterator, Sequence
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
    code: str  # the commit, as `Revision.code` names it
    committed_at: datetime
    started_at: datetime
    uuid: str = ""
    reason: str = ""
    reported: bool = False


@dataclass(frozen=True)
class StackAttributes:
    """An observation, reduced to the attributes in which two stacks can differ."""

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
    """Oldest first. A card keeps the name and architecture that it was first seen with."""
    ordered = sorted(observations, key=lambda seen: seen.started_at)
    # Thousands of results share a few devices.
    first_seen = {(id(seen.stack), seen.uuid): seen for seen in reversed(ordered)}
    setups = {
        key: summary.SetupSummary(stack=seen.stack, uuid=seen.uuid, source="", suite="", profile="")
        for key, seen in first_seen.items()
    }
    variables = sorted({name for setup in setups.values() for name in setup.stack.env})
    names = CardNames((setups[key], seen.started_at.timestamp()) for key, seen in first_seen.items())
    values = {
        key: _values(setup.stack, names.of(setup), names.architecture(setup), variables)
        for key, setup in setups.items()
    }
    return [
        StackAttributes(values[id(seen.stack), seen.uuid] | {COMMIT: seen.code}, seen) for seen in ordered
    ]


def _values(stack: Stack, card: str, architecture: str, variables: Sequence[str]) -> dict[str, str]:
    driver, compiler = stack.driver if stack.driver_version else UNKNOWN, stack.compiler
    # Mesa's LLVM comes with the driver. The vector width that follows it is the machine's.
    if "Mesa" in stack.driver_family and (llvm := re.fullmatch(r"(LLVM [\d.]+)(?:, (.*))?", compiler)):
        driver, compiler = f"{driver} ({llvm[1]})", llvm[2] or ""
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
    """The value with any commit hash in it cut to ten digits."""
    return re.sub(r"(?<![\w:])([0-9a-f]{10})[0-9a-f]{30,54}\b", r"\1", value)


def merged(setups: Iterable[StackAttributes]) -> list[StackAttributes]:
    """One observation for each stack and commit. A pass never erases a failure."""
    return list(decisive((s.key, "fail" if s.failed else "pass", s) for s in setups).values())


@dataclass(frozen=True)
class Separation:
    """The failing and the passing stacks, and the attributes that tell them apart."""

    failing: list[StackAttributes]
    passing: list[StackAttributes]  # those that no isolated attribute accounts for
    isolated: list[Explanation]  # each was seen to change the outcome by itself
    workarounds: list[Explanation]  # isolated too, but the failure comes with the variable unset
    fitting: list[Explanation]  # each accounts for all of `passing`

    @property
    def rivals(self) -> list[Explanation]:
        """The explanations that compete. A list of cards is dropped if their architecture says the same."""
        cards, architectures = (len(values_of(self.failing, [name])) for name in (CARD, ARCHITECTURE))
        fitted = [set(fit.attributes) for fit in self.fitting]
        return [
            fit
            for fit in self.fitting
            if CARD not in fit.attributes
            or {ARCHITECTURE, *fit.attributes} - {CARD} not in fitted
            or (cards == architectures and len(fit.attributes) == 1)
        ]

    @property
    def causes(self) -> list[str]:
        """Software is blamed only when it was isolated. Hardware is blamed if nothing else fits."""
        rivals, causes = self.rivals, [explanation.attributes[0] for explanation in self.isolated]
        if len(rivals) == 1 and set(rivals[0].attributes) <= set(HARDWARE):
            causes += rivals[0].attributes
        return causes


def separate(setups: Sequence[StackAttributes]) -> Separation:
    failing, passing = [s for s in setups if s.failed], [s for s in setups if not s.failed]
    isolated, workarounds = list[Explanation](), list[Explanation]()
    for explanation in _isolated(failing, passing):
        (name,) = explanation.attributes
        passing = [setup for setup in passing if setup.values[name] in explanation.failing]
        is_workaround = name.startswith(VARIABLE) and explanation.failing == [UNSET]
        (workarounds if is_workaround else isolated).append(explanation)
    return Separation(failing, passing, isolated, workarounds, _fitting(failing, passing))


def values_of(setups: Iterable[StackAttributes], attributes: Sequence[str]) -> list[str]:
    """The values that these stacks have for the attributes, leaving out unknown ones."""
    values = {tuple(setup.values[name] for name in attributes) for setup in setups}
    return sorted(" with ".join(value) for value in values if UNKNOWN not in value)


def _isolated(failing: list[StackAttributes], passing: list[StackAttributes]) -> list[Explanation]:
    """The attributes that are the only difference between a failing and a passing stack."""
    pairs: dict[str, list[tuple[StackAttributes, StackAttributes]]] = {}
    for bad, good in product(failing, passing):
        name, *others = bad.differences(good)
        if not others and name not in HARDWARE and UNKNOWN not in (bad.values[name], good.values[name]):
            pairs.setdefault(name, []).append((bad, good))
    return [
        Explanation(
            attributes=[name],
            failing=values_of(failing, [name]),
            passing=values_of((good for _, good in differing), [name]),
            shown_on=values_of((bad for bad, _ in differing), [CARD]),
        )
        for name, differing in pairs.items()
    ]


def _fitting(failing: list[StackAttributes], passing: list[StackAttributes]) -> list[Explanation]:
    """Every single attribute that fits, or else every two."""
    varying = [name for name in failing[0].values if len(values_of([*failing, *passing], [name])) > 1]
    for size in (1, 2):
        sides = [
            (names, values_of(failing, names), values_of(passing, names))
            for names in combinations(varying, size)
        ]
        explanations = [
            Explanation(attributes=list(names), failing=bad, passing=good)
            for names, bad, good in sides
            if bad and good and not set(bad) & set(good)
        ]
        if explanations:
            return explanations
    return []


def ruled_out(separation: Separation) -> Iterator[RuledOut]:
    failing, passing = separation.failing, separation.passing
    isolated = {shown.attributes[0] for shown in (*separation.isolated, *separation.workarounds)}
    for name in (name for name in failing[0].values if name not in isolated):
        both = sorted(set(values_of(failing, [name])) & set(values_of(passing, [name])))
        if both and len(values_of([*failing, *passing], [name])) > 1:
            bad, good = (
                values_of((s for s in side if s.values[name] == both[0]), [CARD])
                for side in (failing, passing)
            )
            yield RuledOut(attribute=name, value=both[0], fails_on=bad, passes_on=good)
