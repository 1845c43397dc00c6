"""A failure in words: what broke, where, what was allowed, and how to see it again."""

import os
import shlex
from pathlib import Path

from gate.engine.records import FAILING, Failure, Result, Run

_KINDS = {
    "wrong_value": "wrong value",
    "unwritten": "output not written",
    "stray_write": "stray write",
    "changed_input": "input changed",
    "compile_error": "compile error",
    "launch_error": "bad launch",
    "mismatch": "not the same bits",
    "sanitizer": "sanitizer report",
}


def grouped_failures(run: Run) -> list[list[Result]]:
    """One group for each kernel, device and cause, led by its smallest case."""
    groups: dict[tuple[str, ...], list[Result]] = {}
    failed = [result for result in run.results if result.outcome in FAILING]
    # Failures with a diagnosed cause go first, so that one without can join them.
    for result in sorted(failed, key=lambda result: not _cause(result)):
        kind = result.failure.kind if result.failure else result.test
        key: tuple[str, ...] = (result.device, result.op, result.kernel, result.outcome, kind, _cause(result))
        if not _cause(result):
            key = next((other for other in groups if other[:-1] == key[:-1]), key)
        groups.setdefault(key, []).append(result)
    ordered = sorted(groups.values(), key=lambda group: failed.index(group[0]))
    return [sorted(group, key=lambda result: (not _cause(result), _case_size(result))) for group in ordered]


def _cause(result: Result) -> str:
    return result.failure.cause if result.failure else ""


def _case_size(result: Result) -> list[int]:
    return sorted(result.failure.case.shape.values(), reverse=True) if result.failure else []


def headline(result: Result, run: Run) -> str:
    kind = _KINDS.get(result.failure.kind) if result.failure else None
    return f"{result.test} on {run.stack_of(result).label}" + (f": {kind}" if kind else "")


def details(group: list[Result], root: Path | None = None) -> list[str]:
    """With `root`, the replay command works from the current folder; without, from the project's root."""
    result, *others = group
    lines = (result.reason or "").splitlines()
    if failure := result.failure:
        lines += evidence(failure)
    if others:
        lines.append(f"Also fails for {', '.join(other.type for other in others)}")
    if failure and failure.file:
        file = os.path.relpath(root / failure.file) if root else failure.file
        lines += ["", f"Replay: {replay_command(file)}"]
    return lines


def replay_command(file: str) -> str:
    return f"gate replay {shlex.quote('./' * file.startswith('-') + file)}"


def evidence(failure: Failure) -> list[str]:
    if failure.kind == "compile_error":
        return []
    label = (
        "Smallest case found" if failure.shrunk else "Case in flight" if failure.kind == "timeout" else "Case"
    )
    lines = [f"{label}: {failure.case}"]
    lines += [f"Diagnosis: {sentence}" for sentence in failure.diagnosis]
    if failure.where:
        lines.append(f"As a condition for gate.toml: where = {failure.where!r}")
    if failure.after:
        lines.append(f"Only after this case has run in the same process: {failure.after}")
    if failure.reruns:
        lines.append(f"Repeated in {failure.repeated} of {failure.reruns} reruns")
    for passed, verb in ((True, "passes"), (False, "also fails")):
        places = [place for place, outcome in failure.elsewhere.items() if (outcome == "pass") == passed]
        if places:
            named = (
                f"{device} ({kernel})" for device, _, kernel in (place.partition(" ") for place in places)
            )
            lines.append(f"The same case {verb} on {', '.join(named)}")
    return lines
