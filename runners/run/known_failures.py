"""The `[[known_failure]]` tables of gate.toml, applied to tests on a stack."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gate.engine.cases import saved
from gate.engine.cases.filter import parse
from gate.engine.cases.vectors import VectorSeries
from gate.engine.errors import UsageError
from gate.engine.hardware import cards
from gate.engine.hardware.devices import parse_range
from gate.engine.judging.error_messages import complaints_in, errors_in
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.engine.records import FAILING, Excused, Result, Stack
from gate.engine.selection import matcher
from gate.engine.testing.trial import PinnedFailure, now_passes
from gate.runners.config.project import CONFIG_FILE, Project
from gate.runners.config.schema import KnownFailure
from gate.runners.job import Part

_UNNAMED = re.compile(r"[/:](unnamed(_failed)?|unreadable)(\[repeat:\d+\])?$")


def is_whole_command(result: Result) -> bool:
    """Whether it is about a command or a build as a whole, as `cpu/unit` is and `cpu/unit/adds` is not."""
    return result.test.count("/") < 2


def hides_tests(result: Result) -> bool:
    """Whether it stands for tests whose names or results are unknown. Excusing it could excuse any number."""
    return bool(_UNNAMED.search(result.test))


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
        if entry.where and not parse(entry.where).holds(pinned.case):
            raise UsageError(f"its own case ({pinned.case}) lies outside where = {entry.where!r}")
    except UsageError as error:
        raise UsageError(f"{CONFIG_FILE}: the known failure of {entry.test!r}: {error}") from None
    return pinned


def as_known(entry: KnownFailure, pinned: saved.SavedCase, subject: KernelUnderTest) -> PinnedFailure | None:
    """For another type than the pinned case's, the same shape is filled afresh. Another op is not covered."""
    vectors, origin = subject.vectors, pinned.origin
    if pinned.case.op != vectors.op.name:
        return None
    if pinned.case.type == vectors.fmt.name:
        series = pinned.series(vectors)
    else:
        cases = [replace(case, type=vectors.fmt.name) for case in pinned.origin.cases]
        whole = [
            case.resized(**{d: -(-case.shape[d] // s) * s for d, s in vectors.steps.items()})
            for case in cases
        ]
        series = VectorSeries(
            [vectors.of(case) for case in whole], saved.REPEATS_OF_A_FLAKE if pinned.origin.flaky else 1
        )
    where = parse(entry.where) if entry.where else None
    known = PinnedFailure(entry.reason, series, origin.kind, where, entry.message)
    is_its_own = (origin.kernel, origin.backend) == (subject.kernel.name, subject.kernel.backend)
    if not (is_its_own and origin.symptom and origin.symptom.is_steady):
        return known
    output = pinned.output if pinned.case.type == vectors.fmt.name else None
    return replace(known, symptom=origin.symptom, output=output)


def excused(part: Part, entries: Sequence[KnownFailure]) -> Part:
    """A command's test has no case to pin, so its failure is known by its message."""
    stacks = {device.id: device.stack for device in part.devices}
    by_message = [entry for entry in entries if not entry.case]
    return replace(
        part, results=[_excused(result, stacks[result.device], by_message) for result in part.results]
    )


def _excused(result: Result, stack: Stack, entries: Sequence[KnownFailure]) -> Result:
    own = [entry for entry in entries if applies(entry, result.test, stack)]
    if not own or is_whole_command(result) or hides_tests(result):
        return result
    if result.outcome == "pass":
        return result.model_copy(update={"note": now_passes(own[0].reason)})
    if result.outcome not in FAILING:
        return result
    reasons = []
    errors = errors_in(result.whole_reason)
    if result.outcome in ("crash", "timeout"):  # the first line says how it ended, which is an error too
        errors.append(result.whole_reason.partition("\n")[0])
    for error in errors:
        if not (entry := next((one for one in own if re.search(one.message or "", error)), None)):
            return result
        reasons.append(entry.reason)
    if result.whole_output and (line := _unmatched_complaint(result.whole_reason, own)):
        return result.model_copy(
            update={"note": f"its known failure's `message` does not match: {line[:200]}"}
        )
    return result.model_copy(
        update={
            "outcome": "known_failure",
            "reason": "; ".join(dict.fromkeys(reasons)),
            "excused": Excused(outcome=result.outcome, reason=result.reason or ""),
        }
    )


def _unmatched_complaint(output: str, entries: Sequence[KnownFailure]) -> str:
    """A program can report several errors, and a match for one says nothing of the others."""
    matches = [found for entry in entries for found in re.finditer(entry.message or "", output)]
    for line in complaints_in(output):
        if not any(found.start() <= line.end() and line.start() < found.end() for found in matches):
            return line[0].strip()
    return ""
