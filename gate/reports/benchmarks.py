"""Benchmarks in words and tables."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from gate.engine.records import Run
from gate.engine.records.benchmark import Benchmark, Ratio, Sweep
from gate.engine.records.comparison import Resources
from gate.engine.text import counted, listed
from gate.reports.document import Coloured, Section, Table

MAX_ROWS = 25
MAX_GRID_COLUMNS, MAX_GRID_ROWS = 12, 40
_MARKS = {"slower": " slower", "faster": " faster", "inconclusive": " ?", "same": ""}
AxisLabel = TypeVar("AxisLabel")


def scale_for(value: float, unit: str) -> tuple[float, str]:
    """Times are kept in seconds, and shown in a unit that suits them."""
    if unit != "s":
        return 1, unit
    return next((one for one in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if value >= one[0]), (1e-9, "ns"))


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
    """Everyone knows it of a time and of a rate."""
    return "" if unit == "s" or unit.endswith("/s") else f"{better} is better"


def interval(cell: Benchmark) -> str:
    return " to ".join(map(percent, cell.interval or ()))


def cut_title(title: str, left_out: int) -> str:
    return title + f" (and {left_out:,} more in the run file)" * bool(left_out)


def cell_table(title: str, cells: Sequence[Benchmark], *, most: int = MAX_ROWS) -> Table:
    rows = [
        [
            cell.name,
            cell.verdict or "",
            amount(cell.base_value, cell.unit),
            amount(cell.value, cell.unit),
            percent(cell.change),
            interval(cell),
            _remarks(cell),
        ]
        for cell in cells[:most]
    ]
    columns = ["Cell", "Verdict", "Base", "Head", "Change", "Interval", "Note"]
    return Table(cut_title(title, len(cells) - len(rows)), columns, rows).trimmed()


def _remarks(cell: Benchmark) -> str:
    accepted = "accepted for this commit" if cell.accepted else ""
    return "; ".join(filter(None, [cell.reason, cell.note, accepted, direction(cell.unit, cell.better)]))[
        :400
    ]


def sweep_sections(run: Run, sweeps: Sequence[Sweep]) -> Iterator[Section]:
    for sweep in sweeps:
        cells = [cell for cell in run.benchmarks if cell.sweep == sweep.name]
        worst = next((cell for cell in cells if cell.name == sweep.worst), None)
        if worst and sweep.verdict in ("mixed", "slower", "faster"):
            notes = [f"Worst cell: {worst.name}, {percent(worst.change)}"] * (sweep.verdict != "faster")
            yield Section(f"{sweep.name}: {sweep.verdict}", notes, list(_grid(cells)))


def _grid(cells: list[Benchmark]) -> Iterator[Table]:
    """The batch size runs across if there is one, else the last axis that varies."""
    every = dict.fromkeys(axis for cell in cells for axis in cell.axes)
    axes = [axis for axis in every if len({cell.axes.get(axis) for cell in cells}) > 1]
    if not axes:
        return
    across = "batch" if "batch" in every else axes[-1]
    down = [axis for axis in axes if axis != across] or [axis for axis in every if axis != across][:1]
    placed = {(tuple(c.axes.get(axis, "") for axis in down), c.axes.get(across, "")): c for c in cells}
    rows, more_rows = _most_telling([(row, cell) for (row, _), cell in placed.items()], MAX_GRID_ROWS)
    columns, more_columns = _most_telling(
        [(col, cell) for (_, col), cell in placed.items()], MAX_GRID_COLUMNS
    )
    body = [[*row, *(_entry(placed.get((row, column))) for column in columns)] for row in rows]
    units = {"time" if cell.unit == "s" else cell.unit for cell in cells}
    title = f"Change in {units.pop()}" if len(units) == 1 and all(units) else "Change"
    if cut := [counted(n, word) for n, word in ((more_rows, "row"), (more_columns, "column")) if n]:
        title += f" (without {listed(cut)}, in the run file)"
    yield Table(title, [*down, *(f"{across} {column}" for column in columns)], body)


def _most_telling(labelled: list[tuple[AxisLabel, Benchmark]], most: int) -> tuple[list[AxisLabel], int]:
    """Labels in their own order, and how many are left out. Slower cells are kept first, then faster ones."""
    every = dict.fromkeys(label for label, _ in labelled)
    ranked = sorted(
        labelled,
        key=lambda pair: (pair[1].verdict != "slower", pair[1].verdict != "faster", -abs(pair[1].loss)),
    )
    kept = set(list(dict.fromkeys(label for label, _ in ranked))[:most])
    return [label for label in every if label in kept], len(every) - len(kept)


def _entry(cell: Benchmark | None) -> str:
    if cell is None:
        return ""
    mark = _MARKS.get(cell.verdict or "")
    return "no figure" if mark is None else Coloured.like(cell.verdict or "", percent(cell.change) + mark)


def ratio_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def band(least: float | None, most: float | None) -> str:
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
            band(ratio.min, ratio.max),
            ratio.reason,
        ]
        for ratio in ratios
    ]
    return Table("Ratios", ["Ratio", "Verdict", "Base", "Head", "Interval", "Band", "Note"], rows).trimmed()


def resource_table(resources: Sequence[Resources]) -> Table:
    def moved(figures: tuple[int | None, int | None]) -> str:
        return " to ".join(dict.fromkeys("unknown" if one is None else str(one) for one in figures))

    def growth(one: Resources) -> list[int]:
        return [(before or 0) - (after or 0) for before, after in (one.spill_bytes, one.registers)]

    shown = sorted(resources, key=growth)[:MAX_ROWS]
    rows = [[one.test, one.architecture, moved(one.registers), moved(one.spill_bytes)] for one in shown]
    title = cut_title("Registers and spills", len(resources) - len(rows))
    return Table(title, ["Kernel", "Architecture", "Registers", "Spilled bytes"], rows)
