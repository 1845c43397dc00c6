"""Where a failure begins and ends: along a driver family's versions, and along one card's history."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise, product

from gate.engine.bisection.findings import Bracket, Difference, Transition
from gate.engine.bisection.setups import CARD, COMMIT, DRIVER, StackAttributes
from gate.engine.drivers import DriverVersion, parse_version
from gate.engine.records import Stack


def brackets(setups: Sequence[StackAttributes], recorded: Iterable[Stack]) -> list[Bracket]:
    """Only for a card that has both outcomes within one family. Versions of two families have no order."""
    releases = {(stack.driver_family, stack.driver_version) for stack in recorded}
    lines: dict[tuple[str, str], dict[DriverVersion, list[StackAttributes]]] = {}
    for setup in setups:
        stack = setup.seen.stack
        if version := parse_version(stack.driver_version):
            line = lines.setdefault((setup.values[CARD], stack.driver_family), {})
            line.setdefault(version, []).append(setup)
    return [
        bracket
        for (card, family), line in sorted(lines.items())
        for bracket in _along(card, family, line, [version for own, version in releases if own == family])
    ]


def _along(
    card: str, family: str, line: dict[DriverVersion, list[StackAttributes]], releases: list[str]
) -> Iterator[Bracket]:
    def name(version: DriverVersion | None) -> str | None:
        return line[version][0].seen.stack.driver_version if version else None

    grouped = groupby(sorted(line), key=lambda version: any(setup.failed for setup in line[version]))
    stretches = [(failed, list(versions)) for failed, versions in grouped]
    for index, (failed, versions) in enumerate(stretches):
        if failed and len(stretches) > 1:
            before = stretches[index - 1][1][-1] if index else None
            after = stretches[index + 1][1][0] if stretches[index + 1 :] else None
            yield Bracket(
                card=card,
                family=family,
                last_good=name(before),
                first_bad=name(versions[0]) or "",
                last_bad=name(versions[-1]) or "",
                fixed_in=name(after),
                untested=_between(before, versions[0], releases) + _between(versions[-1], after, releases),
                also_changed=_also_changed(line[before or after or ()], line[versions[0 if before else -1]]),
            )


def _between(low: DriverVersion | None, high: DriverVersion | None, releases: list[str]) -> list[str]:
    parsed = sorted((version, text) for text in releases if (version := parse_version(text)))
    return [text for version, text in parsed if low and high and low < version < high]


def _also_changed(good: list[StackAttributes], bad: list[StackAttributes]) -> list[str]:
    least = min((one.differences(other) for one, other in product(good, bad) if other.failed), key=len)
    return [name for name in least if name != DRIVER]


def transitions(history: Sequence[StackAttributes], failing: Iterable[StackAttributes]) -> list[Transition]:
    """For each card that fails, the step from its last pass. `history` is in the order of time."""
    keys, found = {setup.key for setup in failing}, []
    for card in sorted({setup.values[CARD] for setup in history if setup.key in keys}):
        own = [setup for setup in history if setup.values[CARD] == card]
        if pair := _turn(own, keys):
            good, bad = pair
            dates = [one.seen.started_at.date().isoformat() for one in (good, bad)]
            found.append(
                Transition(card=card, last_good=dates[0], first_bad=dates[1], differences=_changes(good, bad))
            )
    return found


def _turn(
    own: list[StackAttributes], failing: set[tuple[str, ...]]
) -> tuple[StackAttributes, StackAttributes] | None:
    """A card may take turns on several drivers, so a pass of the very stack that fails comes first."""
    end = next(index for index, setup in enumerate(own) if setup.failed and setup.key in failing)
    same_stack = [setup for setup in own[: end + 1] if set(setup.differences(own[end])) <= {COMMIT}]
    for line in (same_stack, own[: end + 1]):
        if steps := [(good, bad) for good, bad in pairwise(line) if not good.failed]:
            return steps[-1]
    return None


def _changes(good: StackAttributes, bad: StackAttributes) -> list[Difference]:
    changes = [(name, good.values[name], bad.values[name]) for name in good.differences(bad)]
    before, after = good.seen.stack, bad.seen.stack
    if before.kind != "software":  # whose name only repeats its compiler
        changes.append(("reported name", before.reported_name, after.reported_name))
        changes.append(("reported architecture", before.architecture, after.architecture))
    return [
        Difference(attribute=name, good=old, bad=new)
        for name, old, new in changes
        if old and new and old != new
    ]
