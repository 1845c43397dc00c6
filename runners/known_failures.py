"""The `[[known_failure]]` tables of gate.toml, applied to tests on a stack."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gate.engine import cards, conditions, saved
from gate.engine.drivers import parse_range
from gate.engine.errors import UsageError
from gate.engine.known import Known
from gate.engine.problems import Problems, Series
from gate.engine.records import FAILING, Result, Stack
from gate.engine.selection import matcher
from gate.engine.trial import now_passes
from gate.runners.jobs import Part
from gate.runners.policy import KnownFailure
from gate.runners.project import CONFIG_FILE, Project

# A whole command, or failures whose names cannot be read: excusing one could hide any number of others.
_STANDS_FOR_SEVERAL = re.compile(r"^[^/]*/?[^/]*$|[/:](unnamed(_failed)?|unreadable)$")


def applies(entry: KnownFailure, test: str, stack: Stack) -> bool:
    return (
        matcher(entry.test)(test)
        and (not entry.cards or any(cards.matching(card, [stack.card]) for card in entry.cards))
        and (not entry.architectures or stack.architecture.lower() in entry.architectures)
        and (
            not entry.driver or parse_range(entry.driver).contains(stack.driver_family, stack.driver_version)
        )
    )


def load_pinned(project: Project, entry: KnownFailure) -> saved.SavedCase:
    try:
        pinned = saved.load(project.root / (entry.case or "").replace("\\", "/"))
        if entry.where and not conditions.parse(entry.where).holds(pinned.case):
            raise UsageError(f"its own case ({pinned.case}) lies outside where = {entry.where!r}")
    except UsageError as error:
        raise UsageError(f"{CONFIG_FILE}: the known failure of {entry.test!r}: {error}") from None
    return pinned


def as_known(entry: KnownFailure, pinned: saved.SavedCase, problems: Problems) -> Known | None:
    """For another type than the pinned case's, the same shape is filled afresh. Another op is not covered."""
    if pinned.case.op != problems.op.name:
        return None
    if pinned.case.type == problems.fmt.name:
        series = pinned.series(problems)
    else:
        cases = [replace(case, type=problems.fmt.name) for case in pinned.origin.cases]
        whole = [
            case.resized(**{d: -(-case.shape[d] // s) * s for d, s in problems.steps.items()})
            for case in cases
        ]
        series = Series(
            [problems.of(case) for case in whole], saved.REPEATS_OF_A_FLAKE if pinned.origin.flaky else 1
        )
    where = conditions.parse(entry.where) if entry.where else None
    return Known(entry.reason, series, pinned.origin.kind, where, entry.message)


def excused(part: Part, entries: Sequence[KnownFailure]) -> Part:
    """A command's test has no case to pin, so its failure is known by its message."""
    stacks = {device.id: device.stack for device in part.devices}
    by_message = [entry for entry in entries if not entry.case]
    return replace(
        part, results=[_excused(result, stacks[result.device], by_message) for result in part.results]
    )


def _excused(result: Result, stack: Stack, entries: Sequence[KnownFailure]) -> Result:
    if _STANDS_FOR_SEVERAL.search(result.test):
        return result
    for entry in (entry for entry in entries if applies(entry, result.test, stack)):
        if result.outcome == "pass":
            return result.model_copy(update={"note": now_passes(entry.reason)})
        if result.outcome in FAILING and re.search(entry.message or "", result.reason or ""):
            return result.model_copy(update={"outcome": "known_failure", "reason": entry.reason})
    return result
