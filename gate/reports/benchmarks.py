"""Benchmarks, sweeps and ratios as text and tables."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from gate.engine.records import Run
from gate.engine.records.benchmark import Benchmark, Ratio, Sweep
from gate.engine.records.comparison import Resources
from gate.engine.text import counted, listed
from gate.reports.document import Coloured, Link, Section, Table

MAX_ROWS = 25
MAX_GRID_COLUMNS, MAX_GRID_ROWS = 12, 40
_MARKS = {"slower": " slower", "faster": " faster", "inconclusive": " ?", "same": ""}
_TIME_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
_LEGEND = [
    Coloured.like("slower", "slower"),
    Coloured.like("faster", "faster"),
    "the same, within the noise",
    Coloured.like("inconclusive", "? too noisy to tell"),
]
AxisLabel = TypeVar("AxisLabel")


def scale_for(value: float, unit: str) -> tuple[float, str]:
    """Times are kept in seconds, and shown in a unit that suits them."""
    if unit != "s":
        return 1, unit
    return next(((scale, name) for scale, name in _TIME_UNITS if value >= scale), (1e-9, "ns"))


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    scale, unit = scale_for(value, unit)
    value /= scale
    return f"{f'{value:,.0f}' if 1e4 <= value < 1e12 else f'{value:.4g}'} {unit}".strip()


def percent(change: float | None) -> str:
    if change is None:
        return ""
    return f"{change:+.1%}".replace("-0.0%", "+0.0%") if change < 100 else "over +9999%"


def clock(mhz: tuple[int, int] | None) -> str:
    return " to ".join(dict.fromkeys(map(str, mhz))) + " MHz" if mhz else ""


def direction(unit: str, better: str) -> str:
    """Which way is better, unless that is obvious, as for a time or a rate."""
    return "" if unit == "s" or unit.endswith("/s") else f"{better} is better"


def interval(benchmark: Benchmark) -> str:
    return " to ".join(map(percent, benchmark.interval or ()))


def link(name: str) -> Link:
    return Link.to(name, "benchmarks", name, like="")


def cut_title(title: str, left_out: int) -> str:
    return f"{title} (and {left_out:,} more in the run file)" if left_out else title


def benchmark_table(title: str, benchmarks: Sequence[Benchmark], *, most: int = MAX_ROWS) -> Table:
    rows = [
        [
            benchmark.name if benchmark.control else link(benchmark.name),
            benchmark.verdict or "",
            amount(benchmark.base_value, benchmark.unit),
            amount(benchmark.value, benchmark.unit),
            percent(benchmark.change),
            interval(benchmark),
            f"{benchmark.peak_share:.0%} of {benchmark.peak}" if benchmark.peak_share else "",
            _remarks(benchmark),
        ]
        for benchmark in benchmarks[:most]
    ]
    columns = ["Benchmark", "Verdict", "Baseline", "Head", "Change", "Interval", "Peak", "Note"]
    return Table(cut_title(title, len(benchmarks) - len(rows)), columns, rows).trimmed()


def _remarks(benchmark: Benchmark) -> str:
    accepted = "accepted for this commit" if benchmark.accepted else ""
    remarks = (benchmark.reason, benchmark.note, accepted, direction(benchmark.unit, benchmark.better))
    return "; ".join(remark for remark in remarks if remark)[:400]


def sweep_sections(run: Run, sweeps: Sequence[Sweep], *, every: bool = False) -> Iterator[Section]:
    """By default, only the sweeps in which something moved."""
    for sweep in sweeps:
        benchmarks = [benchmark for benchmark in run.benchmarks if benchmark.sweep == sweep.name]
        worst = next((benchmark for benchmark in benchmarks if benchmark.name == sweep.worst), None)
        if worst and (every or sweep.verdict in ("mixed", "slower", "faster")):
            is_worse = sweep.verdict in ("mixed", "slower")
            notes = [f"Worst: {worst.name}, {percent(worst.change)}"] if is_worse else []
            yield Section(f"{sweep.name}: {sweep.verdict.replace('_', ' ')}", notes, list(grid(benchmarks)))


def grid(benchmarks: list[Benchmark]) -> Iterator[Table]:
    """A sweep as a grid. Its columns are the batch sizes, or else the last axis that varies."""
    every = dict.fromkeys(axis for benchmark in benchmarks for axis in benchmark.axes)
    axes = [axis for axis in every if len({benchmark.axes.get(axis) for benchmark in benchmarks}) > 1]
    if not axes:
        return
    across = "batch" if "batch" in every else axes[-1]
    down = [axis for axis in axes if axis != across] or [axis for axis in every if axis != across][:1]
    placed = {(tuple(b.axes.get(axis, "") for axis in down), b.axes.get(across, "")): b for b in benchmarks}
    rows, more_rows = _shown_labels([(row, b) for (row, _), b in placed.items()], MAX_GRID_ROWS)
    columns, more_columns = _shown_labels([(col, b) for (_, col), b in placed.items()], MAX_GRID_COLUMNS)
    body = [[*row, *(_entry(placed.get((row, column))) for column in columns)] for row in rows]
    units = {"time" if benchmark.unit == "s" else benchmark.unit for benchmark in benchmarks}
    title = f"Change in {units.pop()}" if len(units) == 1 and all(units) else "Change"
    if cut := [counted(n, word) for n, word in ((more_rows, "row"), (more_columns, "column")) if n]:
        title += f" (without {listed(cut)}, in the run file)"
    yield Table(title, [*down, *(f"{across} {column}" for column in columns)], body, legend=_LEGEND)


def _shown_labels(labelled: list[tuple[AxisLabel, Benchmark]], most: int) -> tuple[list[AxisLabel], int]:
    """The labels to show, in order, and how many are left out. Regressions are kept first, then gains."""
    every = dict.fromkeys(label for label, _ in labelled)
    ranked = sorted(
        labelled,
        key=lambda pair: (pair[1].verdict != "slower", pair[1].verdict != "faster", -abs(pair[1].loss)),
    )
    kept = set(list(dict.fromkeys(label for label, _ in ranked))[:most])
    return [label for label in every if label in kept], len(every) - len(kept)


def _entry(benchmark: Benchmark | None) -> str:
    if benchmark is None:
        return ""
    if benchmark.identical:
        return "identical"
    mark = _MARKS.get(benchmark.verdict or "")
    if mark is None:
        return "no value" if benchmark.value is None else "no baseline"
    return Link.to(percent(benchmark.change) + mark, "benchmarks", benchmark.name, like=benchmark.verdict)


def ratio_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def range_text(least: float | None, most: float | None) -> str:
    if least and most:
        return f"{least:g} to {most:g}"
    return f"at least {least:g}" if least else f"at most {most:g}" if most else ""


def ratio_table(ratios: Sequence[Ratio]) -> Table:
    rows = [
        [
            ratio.name,
            f"{ratio.verdict} (accepted)" if ratio.accepted else ratio.verdict,
            ratio_figure(ratio.base_value),
            ratio_figure(ratio.value),
            " to ".join(map(ratio_figure, ratio.interval or ())),
            range_text(ratio.min, ratio.max),
            ratio.reason,
        ]
        for ratio in ratios
    ]
    return Table(
        "Ratios", ["Ratio", "Verdict", "Baseline", "Head", "Interval", "Range", "Note"], rows
    ).trimmed()


def resource_table(resources: Sequence[Resources]) -> Table:
    def change(counts: tuple[int | None, int | None]) -> str:
        return " to ".join(dict.fromkeys("unknown" if count is None else str(count) for count in counts))

    def growth(kernel: Resources) -> list[int]:
        return [(before or 0) - (after or 0) for before, after in (kernel.spill_bytes, kernel.registers)]

    shown = sorted(resources, key=growth)[:MAX_ROWS]
    rows = [
        [
            *(kernel.test, kernel.architecture, change(kernel.registers), change(kernel.spill_bytes)),
            *(change(counts) if any(counts) else "" for counts in (kernel.shared_bytes, kernel.occupancy)),
        ]
        for kernel in shown
    ]
    title = cut_title("Registers and spills", len(resources) - len(rows))
    columns = ["Kernel", "Architecture", "Registers", "Spilled bytes", "Shared bytes", "Waves per SIMD"]
    return Table(title, columns, rows).trimmed()
