"""Which attributes separate the stacks that fail from those that pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from gate.engine.bisection.findings import Explanation, RuledOut
from gate.engine.bisection.setups import (
    ARCHITECTURE,
    CARD,
    HARDWARE,
    UNKNOWN,
    UNSET,
    VARIABLE,
    StackAttributes,
)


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
