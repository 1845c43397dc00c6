"""What `gate run`, `gate replay` and `gate devices` print when they finish."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from gate.engine.cases import Case
from gate.engine.devices import Device
from gate.engine.records import FAILING, ExitCode, Outcome, Result, Run, Stack, Untested
from gate.engine.words import PLACEHOLDER, SOFTWARE_NOTE, counted, listed
from gate.reports import failures
from gate.reports.documents import Table, one_line, show_table, styled, terminal
from gate.reports.phrases import BACKEND_ADVICE, describe_counts, left_out, messages
from gate.starter import PLACEHOLDER_NOTE

if TYPE_CHECKING:
    from gate.runners.replay import Replayed

MAX_TESTS_NAMED = 4


def show_run(run: Run, root: Path) -> None:
    console = terminal()
    for group in failures.grouped_failures(run):
        _show_entry(
            console, group[0].outcome, failures.headline(group[0], run), failures.details(group, root)
        )
    for outcome in ("error", "known_failure", "unsupported"):
        for (device, reason), results in _by_reason(run, outcome).items():
            _show_entry(
                console, outcome, f"{_name_tests(results)} on {device}", reason.splitlines(), spaced=False
            )
    if run.devices:
        console.print()
        show_table(
            console, Table("", ["Device", "Card", "Driver", "Tests", "Cases"], list(_device_rows(run)))
        )
    console.print()
    for note in run_notes(run):
        console.print(one_line(note), soft_wrap=True)
    console.print(run_verdict(run), soft_wrap=True)


def _show_entry(
    console: Console, outcome: Outcome, title: str, lines: Sequence[str], *, spaced: bool = True
) -> None:
    console.print()
    console.print(styled(outcome, outcome.upper()) + Text(f" {one_line(title)}"), soft_wrap=True)
    for line in [""] * (spaced and bool(lines)) + list(lines):
        console.print(f"  {one_line(line)}".rstrip(), soft_wrap=True)


def _by_reason(run: Run, outcome: Outcome) -> dict[tuple[str, str], list[Result]]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in run.results:
        if result.outcome == outcome:
            groups.setdefault((run.stack_of(result).label, result.reason or ""), []).append(result)
    return groups


def _by_note(run: Run) -> dict[str, list[Result]]:
    notes = dict.fromkeys(result.note for result in run.results if result.note)
    return {note: [result for result in run.results if result.note == note] for note in notes}


def _name_tests(results: list[Result]) -> str:
    if len(results) == 1:
        return results[0].test
    names = list(dict.fromkeys(result.test.removesuffix(f"[{result.type}]") for result in results))
    more = f" and {len(names) - MAX_TESTS_NAMED} more" if len(names) > MAX_TESTS_NAMED else ""
    return f"{', '.join(names[:MAX_TESTS_NAMED])}{more} ({len(results)} tests)"


def _device_rows(run: Run) -> Iterator[list[str]]:
    for device in run.devices:
        own = [result for result in run.results if result.device == device.id]
        counts = describe_counts(Counter(result.outcome for result in own))
        yield [device.id, device.stack.label, device.stack.driver, counts, f"{sum(r.cases for r in own):,}"]


def run_notes(run: Run) -> Iterator[str]:
    yield from left_out(run)
    for note, results in _by_note(run).items():
        yield f"{_name_tests(results)}: {note}."
    if run.selection and not run.results and not run.untested and run.complete:
        yield f"No test id matches -k {run.selection!r}."
    if any(result.kernel == PLACEHOLDER for result in run.results) and not run.judged_only_the_placeholder:
        yield PLACEHOLDER_NOTE
    if any(gap.kind == "backend_untested" for gap in run.gaps):
        yield BACKEND_ADVICE
    if run.partial:
        yield "Only the named suite ran, so this run cannot pass a commit."
    if run.dirty_files and not run.bundled:
        yield f"This run cannot pass its commit, since these differ from it: {listed(run.dirty_files)}."
    if run.bundled:
        yield "These are gate's bundled kernels: this run checked the hardware, not your project."
    if not run.tested_a_gpu:
        software = any(device.stack.kind == "software" for device in run.devices)
        yield ("No GPU was tested." + f" {SOFTWARE_NOTE}" * software)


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


def show_replay(
    case: Case, origin: str, replayed: Sequence["Replayed"], untested: Sequence[Untested]
) -> None:
    console = terminal()
    console.print(one_line(f"Replaying {case.op} {case.type}: {case}"), soft_wrap=True)
    console.print(one_line(origin), soft_wrap=True)
    for one in replayed:
        lines = (one.reason or "").splitlines()
        if one.runs:
            lines.append(
                f"Failed in {one.repeated} of {one.runs} runs"
                if one.repeated
                else f"Passed {one.runs} of {one.runs} runs"
            )
        lines += one.remarks
        _show_entry(
            console, one.outcome, f"{one.test} on {one.device.stack.label}, {one.device.stack.driver}", lines
        )
    for backend in untested:
        advice = "To try another backend, name it with --backend."
        _show_entry(console, "error", f"{backend.backend} could not run: {backend.reason}", [advice])


def show_devices(found: Sequence[tuple[Device, Stack]], unusable: Mapping[str, str]) -> None:
    console = terminal()
    rows = [
        [
            device.id,
            stack.label,
            stack.driver,
            stack.compiler,
            f"{device.memory_bytes / 2**30:.0f} GiB",
            _highlights(device),
        ]
        for device, stack in found
    ]
    show_table(
        console, Table("", ["Device", "Card", "Driver", "Compiler", "Usable memory", "Features"], rows)
    )
    notes = [f"{backend} is unusable: {reason}" for backend, reason in unusable.items()]
    notes += ["No GPU is usable here."] * all(stack.kind != "gpu" for _, stack in found)
    for note in [""] * bool(notes) + notes:
        console.print(one_line(note), soft_wrap=True)


def _highlights(device: Device) -> str:
    """The features on which cards differ most; --json lists them all."""
    telling = ("shaderFloat16", "shaderIntegerDotProduct", "cooperativeMatrix", "avx2", "avx512f", "sve")
    size = device.properties.get("subgroup_size")
    return ", ".join(
        [f"subgroups of {size}"] * bool(size) + [name for name in telling if name in device.features]
    )
