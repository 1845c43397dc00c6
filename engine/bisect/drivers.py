"""Where a failure begins and ends: along a driver family's versions, and along one card's history.

A failure explained from the recorded stacks, and the one run that would say more.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise, product

from gate.engine.bisect.attributes import (
    ARCHITECTURE,
    CARD,
    COMMIT,
    COMPILER,
    DRIVER,
    HARDWARE,
    OS_KERNEL,
    UNKNOWN,
    Observation,
    Separation,
    StackAttributes,
    attributes_of,
    merged,
    ruled_out,
    separate,
    values_of,
)
from gate.engine.bisect.records import Bracket, Difference, FailureGroup, StackRow, Transition
from gate.engine.hardware.devices import DriverVersion, parse_version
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


def explain(
    tests: Mapping[str, Sequence[Observation]], recorded: Sequence[Stack], *, commit: str = ""
) -> list[FailureGroup]:
    """`recorded` shows which driver versions exist. `commit` is the start of a hash."""
    alike: dict[str, FailureGroup] = {}
    for test, observations in sorted(tests.items()):
        for backend in sorted({one.stack.backend for one in observations}):
            history = attributes_of([one for one in observations if one.stack.backend == backend])
            if compared := _compared(history, commit):
                finding = _finding(test, history, compared, recorded)
                key = finding.model_dump_json(exclude={"tests", "reason"})
                first = alike.get(key, finding)
                alike[key] = first.model_copy(update={"tests": list(dict.fromkeys([*first.tests, test]))})
    return sorted(alike.values(), key=lambda one: (not one.causes, not one.explanations))


def _compared(history: list[StackAttributes], commit: str) -> list[StackAttributes]:
    """The results of one commit, if a stack passes there. Otherwise each stack's nearest pass joins them."""
    by_code: dict[str, list[StackAttributes]] = {}
    for setup in sorted(history, key=lambda setup: setup.seen.committed_at):
        by_code.setdefault(setup.seen.code, []).append(setup)
    failing = [own for code, own in by_code.items() if code.startswith(commit) and any(s.failed for s in own)]
    if not failing:
        return []
    cards = {setup.values[CARD] for setup in failing[-1] if setup.failed}
    for own in map(merged, reversed(failing)):
        if not all(s.failed for s in own) and any(s.failed and s.values[CARD] in cards for s in own):
            return own
    made_at = failing[-1][0].seen.committed_at
    nearest: dict[tuple[str, ...], StackAttributes] = {}
    others = merged(setup for setup in history if setup.seen.code != failing[-1][0].seen.code)
    for setup in sorted(
        others, key=lambda s: (s.seen.committed_at > made_at, abs(s.seen.committed_at - made_at))
    ):
        if not setup.failed:
            nearest.setdefault(tuple((setup.values | {COMMIT: ""}).values()), setup)
    return [*merged(failing[-1]), *nearest.values()]


def _finding(
    test: str, history: list[StackAttributes], compared: list[StackAttributes], recorded: Sequence[Stack]
) -> FailureGroup:
    separation = separate(compared)
    first = separation.failing[0]
    excuses = [(one.attributes[0], value) for one in separation.workarounds for value in one.passing]

    def plain(setups: list[StackAttributes]) -> list[StackAttributes]:
        return [s for s in setups if s.failed or not any(s.values[name] == value for name, value in excuses)]

    stretches = brackets(plain(compared), recorded)
    passed = {setup.key for setup in history if not setup.failed}
    return FailureGroup(
        tests=[test],
        backend=first.seen.stack.backend,
        commit=first.seen.code,
        reason=first.seen.reason,
        causes=separation.causes,
        explanations=[*separation.isolated, *separation.fitting],
        workarounds=[f"{name[1:]}={value}" for name, value in excuses],
        ruled_out=ruled_out(separation),
        brackets=stretches,
        changes=[turn for turn in transitions(plain(history), separation.failing) if turn.differences],
        unrecorded=[
            name
            for name in (DRIVER, ARCHITECTURE, OS_KERNEL, COMPILER)
            if any(s.values[name] == UNKNOWN and s.seen.stack.kind == "gpu" for s in compared)
        ],
        next_run=_next_run(separation, stretches),
        stacks=[
            StackRow(
                outcome="pass" if not s.failed else "flaky" if s.key in passed else "fail",
                source="reported" if s.seen.reported else "measured",
                values=dict(s.values),
            )
            for s in sorted(compared, key=lambda s: (not s.failed, s.values[ARCHITECTURE], s.values[CARD]))
        ],
    )


def _next_run(separation: Separation, stretches: list[Bracket]) -> str | None:
    causes, failing = separation.causes, separation.failing
    if doubts := [name for one in separation.rivals for name in one.attributes if name not in HARDWARE]:
        return _one_change(separation, doubts[0])
    if COMMIT in causes:
        return _older_commit(separation)
    if DRIVER in causes:
        return next(filter(None, map(_narrower, stretches)), None)
    if len(separation.rivals) > 1:
        architecture = values_of(failing, [ARCHITECTURE])[0]
        return f"Run it on another {architecture} card, to tell the card from its architecture."
    return None if causes else f"Run it at this commit on {failing[0].values[CARD]} with another driver."


def _one_change(separation: Separation, name: str) -> str:
    pairs = [
        (bad, good)
        for bad, good in product(separation.failing, separation.passing)
        if name in bad.differences(good) and UNKNOWN not in (bad.values[name], good.values[name])
    ]
    bad, good = min(pairs, key=lambda pair: (CARD in (found := pair[0].differences(pair[1])), len(found)))
    return (
        f"Run it on {bad.values[CARD]} with the {name} at {good.values[name]}, "
        f"and the rest as where it fails: a pass blames the {name}, and a failure points to the rest."
    )


def _older_commit(separation: Separation) -> str:
    (shown,) = (one for one in separation.isolated if one.attributes == [COMMIT])
    return (
        f"The same stack passes at {shown.passing[0][:10]}. If that is the older commit, run "
        f"`gate bisect commits --good {shown.passing[0][:10]} --bad {shown.failing[0][:10]}`."
    )


def _narrower(bracket: Bracket) -> str | None:
    if bracket.untested:
        version = bracket.untested[len(bracket.untested) // 2]
    elif bracket.last_good:
        version = f"between {bracket.last_good} and {bracket.first_bad}, if there is such a release"
    else:
        return None
    return f"Run it on {bracket.card} with {bracket.family} {version}."
