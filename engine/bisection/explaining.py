"""A failure explained from the recorded stacks, and the one run that would say more."""

from collections.abc import Mapping, Sequence
from itertools import product

from gate.engine.bisection.brackets import brackets, transitions
from gate.engine.bisection.findings import Bracket, FailureGroup, StackRow
from gate.engine.bisection.separation import Separation, ruled_out, separate, values_of
from gate.engine.bisection.setups import (
    ARCHITECTURE,
    CARD,
    COMMIT,
    COMPILER,
    DRIVER,
    HARDWARE,
    OS_KERNEL,
    UNKNOWN,
    Observation,
    StackAttributes,
    attributes_of,
    merged,
)
from gate.engine.records import Stack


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
