"""What `gate run`, `gate replay`, `gate devices` and `gate compile` print when they finish.

A failure says what broke, where, what was allowed, and how to see it again.
"""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from gate.engine.case import Case, op_label
from gate.engine.hardware.devices import Device
from gate.engine.judging.error_messages import error_names
from gate.engine.records import FAILING, Compilation, ExitCode, Failure, Outcome, Result, Run, Stack, Untested
from gate.engine.text import PLACEHOLDER, PLACEHOLDER_NOTE, SOFTWARE_NOTE, counted, listed
from gate.reports.document import Table, one_line, show_table, styled, terminal
from gate.reports.text import BACKEND_ADVICE, describe_counts, left_out, messages

if TYPE_CHECKING:
    from gate.runners.run.pinning import Pinned
    from gate.runners.run.replay import Replayed

MAX_TESTS_NAMED = 4
_KINDS = {
    "wrong_value": "wrong value",
    "unwritten": "output not written",
    "stray_write": "stray write",
    "changed_input": "input changed",
    "compile_error": "compile error",
    "launch_error": "bad launch",
    "bad_result": "wrong shape or dtype",
    "mismatch": "not the same bits",
    "sanitizer": "sanitizer report",
}


def grouped_failures(run: Run) -> list[list[Result]]:
    """One group for each kernel, device and cause, led by its smallest case."""
    groups: dict[tuple[object, ...], list[Result]] = {}
    for result in run.results:
        # In a comparison, a test's further failures were not tried on the base, and may be old.
        for each in [result] if run.comparison else [result, *result.further]:
            if each.outcome in FAILING:
                key = each.device, each.op, each.kernel, each.outcome, *_cause(each)
                groups.setdefault(key, []).append(each)
    return [sorted(group, key=_case_size) for group in groups.values()]


def _cause(result: Result) -> tuple[object, ...]:
    """With no diagnosed cause, failures are alike only if they need the same values, layout and sizes."""
    if not (failure := result.failure):
        return (result.test,)
    if failure.cause:
        return failure.kind, failure.cause
    case = failure.case
    named = frozenset(name for name in (*case.shape, *case.params) if name in failure.where.split())
    return failure.kind, case.profile, case.layout, named, *error_names(result.reason or "")


def _case_size(result: Result) -> list[int]:
    return sorted(result.failure.case.shape.values(), reverse=True) if result.failure else []


def failure_headline(result: Result, run: Run) -> str:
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
    return "gate replay " + shlex.quote(f"./{file}" if file.startswith("-") else file)


def evidence(failure: Failure) -> list[str]:
    if failure.kind == "compile_error":
        return []
    label = "Case in flight" if failure.kind == "timeout" else "Case"
    lines = [f"{'Smallest case found' if failure.shrunk else label}: {failure.case}"]
    lines += [f"Diagnosis: {sentence}" for sentence in failure.diagnosis]
    if failure.where:
        lines.append(f"To list it as a known failure: where = {failure.where!r}")
    if failure.after:
        lines.append(f"Only after this case has run in the same process: {failure.after}")
    if failure.reruns:
        lines.append(f"Repeated in {failure.repeated} of {failure.reruns} reruns")
    for passed, verb in ((True, "passes"), (False, "also fails")):
        keys = [key for key, outcome in failure.elsewhere.items() if (outcome == "pass") == passed]
        if named := [f"{device} ({kernel})" for device, _, kernel in (key.partition(" ") for key in keys)]:
            lines.append(f"The same case {verb} on {', '.join(named)}")
    return lines


def show_run(run: Run, root: Path) -> None:
    console = terminal()
    for group in grouped_failures(run):
        _show_entry(console, group[0].outcome, failure_headline(group[0], run), details(group, root))
    for outcome in ("error", "known_failure", "unsupported"):
        for (device, reason), results in _by_reason(run, outcome).items():
            title = f"{_name_tests(results)} on {device}"
            _show_entry(console, outcome, title, reason.splitlines(), spaced=False)
    if run.devices:
        console.print()
        columns = ["Device", "Card", "Driver", "Tests", "Cases"]
        show_table(console, Table("", columns, list(_device_rows(run))))
    console.print()
    for note in run_notes(run):
        console.print(one_line(note), soft_wrap=True)
    console.print(run_verdict(run), soft_wrap=True)


def _show_entry(
    console: Console, outcome: Outcome, title: str, lines: Sequence[str], *, spaced: bool = True
) -> None:
    console.print()
    console.print(styled(outcome, outcome.upper()) + Text(f" {one_line(title)}"), soft_wrap=True)
    if spaced and lines:
        console.print()
    for line in lines:
        console.print(f"  {one_line(line)}".rstrip(), soft_wrap=True)


def _by_reason(run: Run, outcome: Outcome) -> dict[tuple[str, str], list[Result]]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in run.results:
        if result.outcome == outcome:
            groups.setdefault((run.stack_of(result).label, result.reason or ""), []).append(result)
    return groups


def _name_tests(results: list[Result]) -> str:
    if len(results) == 1:
        return results[0].test
    names = list(dict.fromkeys(result.test.removesuffix(f"[{result.type}]") for result in results))
    more = f" and {len(names) - MAX_TESTS_NAMED} more" if len(names) > MAX_TESTS_NAMED else ""
    return f"{', '.join(names[:MAX_TESTS_NAMED])}{more} ({len(results)} tests)"


def _device_rows(run: Run) -> Iterator[list[str]]:
    for device in run.devices:
        results = [result for result in run.results if result.device == device.id]
        counts = describe_counts(Counter(result.outcome for result in results))
        cases = sum(result.cases for result in results)
        yield [device.id, device.stack.label, device.stack.driver, counts, f"{cases:,}"]


def run_notes(run: Run) -> Iterator[str]:
    yield from left_out(run)
    for note in dict.fromkeys(result.note for result in run.results if result.note):
        yield f"{_name_tests([result for result in run.results if result.note == note])}: {note}."
    if run.selection and not run.shard and not run.results and not run.untested and run.complete:
        hint = " A model's test needs --model FILE.gguf." if run.selection == "model" else ""
        yield f"No test id matches -k {run.selection!r}.{hint}"
    if any(result.kernel == PLACEHOLDER for result in run.results) and not run.judged_only_the_placeholder:
        yield PLACEHOLDER_NOTE
    if any(gap.kind == "backend_untested" for gap in run.gaps):
        yield BACKEND_ADVICE
    if run.partial:
        yield "Only the named suite ran, so this run cannot pass a commit."
    if run.dirty_files and not run.bundled:
        yield f"Uncommitted changes in {listed(run.dirty_files)}: this run cannot pass the commit."
    if run.bundled:
        yield "These are gate's bundled kernels: this run checked the hardware, not your project."
    if not run.tested_a_gpu:
        software = any(device.stack.kind == "software" for device in run.devices)
        yield f"No GPU was tested. {SOFTWARE_NOTE}" if software else "No GPU was tested."


def run_verdict(run: Run) -> Text:
    cases = counted(sum(result.cases for result in run.results), "case")
    effort = f"{cases}, {run.profile} profile, seed {run.seed}, {run.duration_s:.1f} s"
    gaps = one_line("; ".join(messages(run.gaps)))
    if run.exit_code == ExitCode.FAILED:
        failed = sum(result.outcome in FAILING for result in run.results)
        also = f"; also, {gaps}" if gaps else ""
        return styled("fail", "FAILED") + Text(f": {failed} of {len(run.judged)} tests ({effort}){also}")
    if run.exit_code == ExitCode.NO_ANSWER:
        return styled("error", "NO ANSWER") + Text(f": {gaps} ({effort})")
    counts = describe_counts(Counter(result.outcome for result in run.results))
    return styled("pass", "PASSED") + Text(f": {counts} ({effort})")


def show_pinned(pinned: "Pinned") -> None:
    console = terminal()
    if pinned.entries:
        entries = counted(pinned.entries, "known failure")
        console.print(f"Added {entries} to gate.toml. Review the file, and commit it with the cases.")
    if pinned.still_failing:
        console.print(one_line(f"No entry excuses {listed(pinned.still_failing)}."), soft_wrap=True)


def show_replay(
    case: Case, origin: str, replayed: Sequence["Replayed"], untested: Sequence[Untested]
) -> None:
    console = terminal()
    console.print(one_line(f"Replaying {op_label(case.op)} {case.type}: {case}"), soft_wrap=True)
    console.print(one_line(origin), soft_wrap=True)
    for replay in replayed:
        lines = (replay.reason or "").splitlines()
        if replay.runs and replay.repeated:
            lines.append(f"Failed in {replay.repeated} of {replay.runs} runs")
        elif replay.runs:
            lines.append(f"Passed {replay.runs} of {replay.runs} runs")
        title = f"{replay.test} on {replay.device.stack.label}, {replay.device.stack.driver}"
        _show_entry(console, replay.outcome, title, [*lines, *replay.remarks])
    for backend in untested:
        advice = "To try another backend, name it with --backend."
        _show_entry(console, "error", f"{backend.backend} could not run: {backend.reason}", [advice])


def show_devices(found: Sequence[tuple[Device, Stack]], unusable: Mapping[str, str]) -> None:
    console, rows = terminal(), []
    for device, stack in found:
        memory = f"{device.memory_bytes / 2**30:.0f} GiB"
        rows.append([device.id, stack.label, stack.driver, stack.compiler, memory, _highlights(device)])
    columns = ["Device", "Card", "Driver", "Compiler", "Usable memory", "Features"]
    show_table(console, Table("", columns, rows))
    notes = [f"{backend} is unusable: {reason}" for backend, reason in unusable.items()]
    if all(stack.kind != "gpu" for _, stack in found):
        notes.append("No GPU is usable here.")
    if notes:
        console.print("\n".join(["", *map(one_line, notes)]), soft_wrap=True)


def _highlights(device: Device) -> str:
    """The features on which cards differ most; --json lists them all."""
    notable = ("shaderFloat16", "shaderIntegerDotProduct", "cooperativeMatrix", "avx2", "avx512f", "sve")
    features = [name for name in notable if name in device.features]
    size = device.properties.get("subgroup_size")
    return ", ".join([f"subgroups of {size}", *features] if size else features)


def show_compilations(run: Run) -> None:
    """The word is "compiles", and never "passes", since nothing was tested."""
    console = terminal()
    if run.compilations:
        console.print()
        show_table(console, _compile_table(run.compilations))
    _show_compile_errors(console, run.compilations)
    console.print("\nNothing was run, so nothing was tested: this shows only what compiles.")
    if run.bundled:
        console.print("These are gate's bundled kernels, not your project's.")
    counts = Counter(compilation.status for compilation in run.compilations)
    if run.exit_code == ExitCode.FAILED:
        errors = counted(counts["compile_error"], "compile error")
        console.print(styled("fail", "FAILED") + Text(f": {errors}"))
    elif run.exit_code == ExitCode.NO_ANSWER:
        console.print(styled("error", "NO ANSWER") + Text(f": {'; '.join(messages(run.gaps))}"))
    else:
        compiles, needs = counts["compiles"], counts["needs"]
        rest = f", and {needs} need another architecture or a card" if needs else ""
        console.print(f"COMPILES: {compiles} compile{rest}")


def _show_compile_errors(console: Console, compilations: list[Compilation]) -> None:
    groups: dict[tuple[str, str], list[Compilation]] = {}
    for compilation in compilations:
        if compilation.status in ("compile_error", "error"):
            groups.setdefault((compilation.status, compilation.reason), []).append(compilation)
    for (status, reason), group in groups.items():
        where = ", ".join(dict.fromkeys(c.architecture for c in group))
        others = len({c.test for c in group}) - 1
        title = one_line(group[0].test) + (f" and {others} more" if others else "")
        word = styled("fail", "COMPILE ERROR") if status == "compile_error" else styled("error", "ERROR")
        console.print(Text("\n") + word + Text(f" {title} for {where}"), soft_wrap=True)
        for line in reason.splitlines():
            console.print(f"  {one_line(line)}", soft_wrap=True)


def _compile_table(compilations: list[Compilation]) -> Table:
    architectures = list(dict.fromkeys(c.architecture for c in compilations))
    kernels: dict[str, dict[str, list[Compilation]]] = {}
    for c in compilations:
        kernels.setdefault(c.test.partition("[")[0], {}).setdefault(c.architecture, []).append(c)
    rows = [[name, *(_compile_cell(kernels[name].get(a, [])) for a in architectures)] for name in kernels]
    return Table("", ["Kernel", *architectures], rows)


def _compile_cell(types: list[Compilation]) -> str:
    """One kernel on one architecture: its worst status, or the most registers of any of its types."""
    statuses = {c.status for c in types}
    if not types:
        return "not tried"
    if statuses & {"compile_error", "error"}:
        return "compile error" if "compile_error" in statuses else "error"
    needs = ", ".join(dict.fromkeys(c.reason for c in types if c.status == "needs"))
    if "compiles" not in statuses:
        return needs
    cell = "compiles"
    if registers := [c.registers for c in types if c.registers is not None]:
        cell += f", {max(registers)} registers"
    if spilled := max(c.spill_bytes or 0 for c in types):
        cell += f", {spilled} B spilled"
    if shared := max(c.shared_bytes or 0 for c in types):
        cell += f", {shared} B shared"
    if waves := [c.occupancy for c in types if c.occupancy]:
        cell += f", {counted(min(waves), 'wave')}"
    return f"{cell}; in part {needs}" if needs else cell
