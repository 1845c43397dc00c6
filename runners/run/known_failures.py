"""The `[[known_failure]]` tables of gate.toml, applied to tests on a stack."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gate.engine.case import split_op_key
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
    if entry.cards and not any(cards.matching(card, [stack.card]) for card in entry.cards):
        return False
    if entry.architectures and stack.architecture.lower() not in entry.architectures:
        return False
    if entry.driver and not parse_range(entry.driver).contains(stack.driver_family, stack.driver_version):
        return False
    return matcher(entry.test)(test)


def load_pinned(project: Project, entry: KnownFailure) -> saved.SavedCase:
    try:
        pinned = saved.load(project.root / (entry.case or "").replace("\\", "/"))
        if entry.where and not parse(entry.where).holds(pinned.case):
            raise UsageError(f"its own case ({pinned.case}) lies outside where = {entry.where!r}")
    except UsageError as error:
        raise UsageError(f"{CONFIG_FILE}: the known failure of {entry.test!r}: {error}") from None
    return pinned


def as_known(entry: KnownFailure, pinned: saved.SavedCase, subject: KernelUnderTest) -> PinnedFailure | None:
    """The pinned failure for a kernel of the same op. For another type, its shape gets new inputs."""
    vectors, origin = subject.vectors, pinned.origin
    if split_op_key(pinned.case.op)[0] != split_op_key(vectors.op.name)[0]:
        return None
    is_same_type = (pinned.case.op, pinned.case.type) == (vectors.op.name, vectors.fmt.name)
    if is_same_type:
        series = pinned.series(vectors)
    else:
        refilled = []
        for case in origin.cases:
            sizes = {dim: -(-case.shape[dim] // step) * step for dim, step in vectors.steps.items()}
            refilled.append(
                vectors.of(replace(case, op=vectors.op.name, type=vectors.fmt.name).resized(**sizes))
            )
        series = VectorSeries(refilled, saved.REPEATS_OF_A_FLAKE if origin.flaky else 1)
    where = parse(entry.where) if entry.where else None
    known = PinnedFailure(entry.reason, series, origin.kind, where, entry.message)
    is_same_kernel = (origin.kernel, origin.backend) == (subject.kernel.name, subject.kernel.backend)
    if not (is_same_kernel and origin.symptom and origin.symptom.is_steady):
        return known
    output = pinned.output if is_same_type else None
    return replace(known, symptom=origin.symptom, output=output)


def excused(part: Part, entries: Sequence[KnownFailure]) -> Part:
    """Apply known failures to the tests of commands. These have no case, so they match by message."""
    stacks = {device.id: device.stack for device in part.devices}
    by_message = [entry for entry in entries if not entry.case]
    results = [_excused_result(result, stacks[result.device], by_message) for result in part.results]
    return replace(part, results=results)


def errors_of(result: Result) -> list[str]:
    """The errors of a command's test. An entry must match each."""
    errors = errors_in(result.whole_reason)
    if result.outcome in ("crash", "timeout"):  # the first line says how it ended, which is an error too
        errors.append(result.whole_reason.partition("\n")[0])
    return errors


def _excused_result(result: Result, stack: Stack, entries: Sequence[KnownFailure]) -> Result:
    applicable = [entry for entry in entries if applies(entry, result.test, stack)]
    if not applicable or is_whole_command(result) or hides_tests(result):
        return result
    if result.outcome == "pass":
        return result.model_copy(update={"note": now_passes(applicable[0].reason)})
    if result.outcome not in FAILING:
        return result
    reasons = []
    for error in errors_of(result):
        matching = [entry for entry in applicable if re.search(entry.message or "", error)]
        if not matching:
            return result
        reasons.append(matching[0].reason)
    if result.whole_output and (line := _unmatched_complaint(result.whole_reason, applicable)):
        note = f"its known failure's `message` does not match: {line[:200]}"
        return result.model_copy(update={"note": note})
    original = Excused(outcome=result.outcome, reason=result.reason or "")
    reason = "; ".join(dict.fromkeys(reasons))
    return result.model_copy(update={"outcome": "known_failure", "reason": reason, "excused": original})


def _unmatched_complaint(output: str, entries: Sequence[KnownFailure]) -> str:
    """The first error line that no entry matches. A program can report several errors in one test."""
    matches = [match for entry in entries for match in re.finditer(entry.message or "", output)]
    for line in complaints_in(output):
        if not any(match.start() <= line.end() and line.start() < match.end() for match in matches):
            return line[0].strip()
    return ""
