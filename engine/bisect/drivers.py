"""Explaining a failure from the recorded stacks: its cause, where it began, and what to run next."""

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


def explain(
    tests: Mapping[str, Sequence[Observation]], recorded: Sequence[Stack], *, commit: str = ""
) -> list[FailureGroup]:
    """Explain each group of failing tests. `recorded` shows which drivers exist; `commit` is a prefix."""
    groups: dict[str, FailureGroup] = {}
    for test, observations in sorted(tests.items()):
        for backend in sorted({seen.stack.backend for seen in observations}):
            history = attributes_of([seen for seen in observations if seen.stack.backend == backend])
            if compared := _compared(history, commit):
                group = _failure_group(test, history, compared, recorded)
                key = group.model_dump_json(exclude={"tests", "reason"})
                first = groups.get(key, group)
                groups[key] = first.model_copy(update={"tests": list(dict.fromkeys([*first.tests, test]))})
    return sorted(groups.values(), key=lambda group: (not group.causes, not group.explanations))


def _compared(history: list[StackAttributes], commit: str) -> list[StackAttributes]:
    """The results of one commit, if a stack passes there. Otherwise each stack's nearest pass joins them."""
    by_code: dict[str, list[StackAttributes]] = {}
    for setup in sorted(history, key=lambda setup: setup.seen.committed_at):
        by_code.setdefault(setup.seen.code, []).append(setup)
    failing = [
        setups
        for code, setups in by_code.items()
        if code.startswith(commit) and any(s.failed for s in setups)
    ]
    if not failing:
        return []
    cards = {setup.values[CARD] for setup in failing[-1] if setup.failed}
    for setups in map(merged, reversed(failing)):
        if not all(s.failed for s in setups) and any(s.failed and s.values[CARD] in cards for s in setups):
            return setups
    made_at = failing[-1][0].seen.committed_at
    nearest: dict[tuple[str, ...], StackAttributes] = {}
    others = merged(setup for setup in history if setup.seen.code != failing[-1][0].seen.code)
    for setup in sorted(
        others, key=lambda s: (s.seen.committed_at > made_at, abs(s.seen.committed_at - made_at))
    ):
        if not setup.failed:
            nearest.setdefault(tuple((setup.values | {COMMIT: ""}).values()), setup)
    return [*merged(failing[-1]), *nearest.values()]


def _failure_group(
    test: str, history: list[StackAttributes], compared: list[StackAttributes], recorded: Sequence[Stack]
) -> FailureGroup:
    separation = separate(compared)
    first = separation.failing[0]
    workarounds = [(fix.attributes[0], value) for fix in separation.workarounds for value in fix.passing]

    def without_workarounds(setups: list[StackAttributes]) -> list[StackAttributes]:
        return [
            s for s in setups if s.failed or not any(s.values[name] == value for name, value in workarounds)
        ]

    spans = brackets(without_workarounds(compared), recorded)
    passed = {setup.key for setup in history if not setup.failed}
    return FailureGroup(
        tests=[test],
        backend=first.seen.stack.backend,
        commit=first.seen.code,
        reason=first.seen.reason,
        causes=separation.causes,
        explanations=[*separation.isolated, *separation.fitting],
        workarounds=[f"{name[1:]}={value}" for name, value in workarounds],
        ruled_out=list(ruled_out(separation)),
        brackets=spans,
        changes=list(transitions(without_workarounds(history), separation.failing)),
        unrecorded=[
            name
            for name in (DRIVER, ARCHITECTURE, OS_KERNEL, COMPILER)
            if any(s.values[name] == UNKNOWN and s.seen.stack.kind == "gpu" for s in compared)
        ],
        next_run=_next_run(separation, spans),
        stacks=[
            StackRow(
                outcome=("flaky" if s.key in passed else "fail") if s.failed else "pass",
                source="reported" if s.seen.reported else "measured",
                values=dict(s.values),
            )
            for s in sorted(compared, key=lambda s: (not s.failed, s.values[ARCHITECTURE], s.values[CARD]))
        ],
    )


def _next_run(separation: Separation, spans: list[Bracket]) -> str | None:
    causes, failing = separation.causes, separation.failing
    if doubts := [name for rival in separation.rivals for name in rival.attributes if name not in HARDWARE]:
        return _isolating_run(separation, doubts[0])
    if COMMIT in causes:
        return _older_commit(separation)
    if DRIVER in causes:
        return next(filter(None, map(_version_to_try, spans)), None)
    if len(separation.rivals) > 1:
        architecture = values_of(failing, [ARCHITECTURE])[0]
        return f"Run it on another {architecture} card, to tell the card from its architecture."
    return None if causes else f"Run it at this commit on {failing[0].values[CARD]} with another driver."


def _isolating_run(separation: Separation, name: str) -> str:
    pairs = [
        (bad, good)
        for bad, good in product(separation.failing, separation.passing)
        if name in bad.differences(good) and UNKNOWN not in (bad.values[name], good.values[name])
    ]
    # Prefer two stacks on one card, and then those that differ least.
    bad, good = min(pairs, key=lambda pair: (CARD in (names := pair[0].differences(pair[1])), len(names)))
    return (
        f"Run it on {bad.values[CARD]} with the {name} at {good.values[name]}, "
        f"changing nothing else. If it passes, the {name} is the cause."
    )


def _older_commit(separation: Separation) -> str:
    (shown,) = (cause for cause in separation.isolated if cause.attributes == [COMMIT])
    return (
        f"The same stack passes at {shown.passing[0][:10]}. If that is the older commit, run "
        f"`gate bisect commits --good {shown.passing[0][:10]} --bad {shown.failing[0][:10]}`."
    )


def _version_to_try(bracket: Bracket) -> str | None:
    if bracket.untested:
        version = bracket.untested[len(bracket.untested) // 2]
    elif bracket.last_good:
        version = f"between {bracket.last_good} and {bracket.first_bad}, if there is such a release"
    else:
        return None
    return f"Run it on {bracket.card} with {bracket.family} {version}."


def brackets(setups: Sequence[StackAttributes], recorded: Iterable[Stack]) -> list[Bracket]:
    """The failing driver versions of each card, within one family: versions of two have no order."""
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
        for bracket in _brackets_along(
            card, family, line, [version for other, version in releases if other == family]
        )
    ]


def _brackets_along(
    card: str, family: str, line: dict[DriverVersion, list[StackAttributes]], releases: list[str]
) -> Iterator[Bracket]:
    def name(version: DriverVersion | None) -> str | None:
        return line[version][0].seen.stack.driver_version if version else None

    grouped = groupby(sorted(line), key=lambda version: any(setup.failed for setup in line[version]))
    spans = [(failed, list(versions)) for failed, versions in grouped]
    for index, (failed, versions) in enumerate(spans):
        if failed and len(spans) > 1:
            before = spans[index - 1][1][-1] if index else None
            after = spans[index + 1][1][0] if index + 1 < len(spans) else None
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
    least = min((passed.differences(other) for passed, other in product(good, bad) if other.failed), key=len)
    return [name for name in least if name != DRIVER]


def transitions(
    history: Sequence[StackAttributes], failing: Iterable[StackAttributes]
) -> Iterator[Transition]:
    """For each card that fails, what changed since its last pass. `history` is oldest first."""
    keys = {setup.key for setup in failing}
    for card in sorted({setup.values[CARD] for setup in history if setup.key in keys}):
        step = _last_pass([setup for setup in history if setup.values[CARD] == card], keys)
        if step and (differences := _changes(*step)):
            passed, failed = (setup.seen.started_at.date().isoformat() for setup in step)
            yield Transition(card=card, last_good=passed, first_bad=failed, differences=differences)


def _last_pass(
    history: list[StackAttributes], failing: set[tuple[str, ...]]
) -> tuple[StackAttributes, StackAttributes] | None:
    """The last pass and the run after it. A card may alternate between drivers, so prefer the same stack."""
    end = next(index for index, setup in enumerate(history) if setup.failed and setup.key in failing)
    same_stack = [setup for setup in history[: end + 1] if set(setup.differences(history[end])) <= {COMMIT}]
    for line in (same_stack, history[: end + 1]):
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
