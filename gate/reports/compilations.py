"""What `gate compile` prints. "Compiles" is never shown as "tested"."""

from collections import Counter

from rich.text import Text

from gate.engine.records import Compilation, ExitCode, Run
from gate.engine.words import counted
from gate.reports.documents import Table, one_line, show_table, styled, terminal
from gate.reports.phrases import messages


def show_compilations(run: Run) -> None:
    console = terminal()
    architectures = list(dict.fromkeys(one.architecture for one in run.compilations))
    cells: dict[str, dict[str, list[Compilation]]] = {}
    for one in run.compilations:
        cells.setdefault(one.test.partition("[")[0], {}).setdefault(one.architecture, []).append(one)
    if cells:
        rows = [
            [kernel, *(_cell(own.get(name, [])) for name in architectures)] for kernel, own in cells.items()
        ]
        console.print()
        show_table(console, Table("", ["Kernel", *architectures], rows))

    problems: dict[tuple[str, str], list[Compilation]] = {}
    for one in run.compilations:
        if one.status in ("compile_error", "error"):
            problems.setdefault((one.status, one.reason), []).append(one)
    for (status, reason), alike in problems.items():
        where = ", ".join(dict.fromkeys(one.architecture for one in alike))
        tests = {one.test for one in alike}
        more = f" and {len(tests) - 1} more" * (len(tests) > 1)
        word = styled("fail", "COMPILE ERROR") if status == "compile_error" else styled("error", "ERROR")
        console.print(
            Text("\n") + word + Text(f" {one_line(alike[0].test)}{more} for {where}"), soft_wrap=True
        )
        for line in reason.splitlines():
            console.print(f"  {one_line(line)}", soft_wrap=True)

    counts = Counter(one.status for one in run.compilations)
    console.print("\nNothing was run, so nothing was tested: this shows only what compiles.")
    if run.bundled:
        console.print("These are gate's bundled kernels, not your project's.")
    if run.exit_code == ExitCode.FAILED:
        console.print(
            styled("fail", "FAILED") + Text(f": {counted(counts['compile_error'], 'compile error')}")
        )
    elif run.exit_code == ExitCode.NO_ANSWER:
        console.print(styled("error", "NO ANSWER") + Text(f": {'; '.join(messages(run.gaps))}"))
    else:
        console.print(
            f"COMPILES: {counts['compiles']} compile, and {counts['needs']} need a later architecture"
        )


def _cell(types: list[Compilation]) -> str:
    """One kernel on one architecture: its worst status, or the most registers of any of its types."""
    statuses = {one.status for one in types}
    if not types or statuses & {"compile_error", "error"}:
        return "compile error" if "compile_error" in statuses else "error" if types else "not tried"
    needs = ", ".join(dict.fromkeys(one.reason for one in types if one.status == "needs"))
    if "compiles" not in statuses:
        return needs
    registers = max((one.registers for one in types if one.registers is not None), default=None)
    spilled = max(one.spill_bytes or 0 for one in types)
    notes = [f"{registers} registers"] * (registers is not None) + [f"{spilled} B spilled"] * bool(spilled)
    return ", ".join(["compiles", *notes]) + f"; in part {needs}" * bool(needs)
