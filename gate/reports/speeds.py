"""Benchmarks in words and tables."""

from collections.abc import Iterator, Sequence

from gate.engine.records import Run
from gate.engine.records.changes import Resources
from gate.engine.records.timings import Benchmark, Ratio, Sweep
from gate.reports.documents import Section, Table

MOST_ROWS = 25
MOST_GRID_COLUMNS, MOST_GRID_ROWS = 12, 40
_MARKS = {"slower": " slower", "faster": " faster", "inconclusive": " ?", "same": ""}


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


def interval(cell: Benchmark) -> str:
    return " to ".join(map(percent, cell.interval or ()))


def cell_table(title: str, cells: Sequence[Benchmark], *, most: int = MOST_ROWS) -> Table:
    rows = [
        [
            cell.name,
            cell.verdict or "",
            amount(cell.base_value, cell.unit),
            amount(cell.value, cell.unit),
            percent(cell.change),
            interval(cell),
            "; ".join(filter(None, [cell.reason, cell.note]))[:400],
        ]
        for cell in cells[:most]
    ]
    more = f" (and {len(cells) - most:,} more in the run file)" * (len(cells) > most)
    return Table(
        title + more, ["Cell", "Verdict", "Base", "Head", "Change", "Interval", "Note"], rows
    ).trimmed()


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
    columns = list(dict.fromkeys(cell.axes.get(across, "") for cell in cells))
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for cell in cells:
        mark = _MARKS.get(cell.verdict or "")
        entry = "no figure" if mark is None else percent(cell.change) + mark
        rows.setdefault(tuple(cell.axes.get(axis, "") for axis in down), {})[cell.axes.get(across, "")] = (
            entry
        )
    if len(columns) <= MOST_GRID_COLUMNS and len(rows) <= MOST_GRID_ROWS:
        body = [[*labels, *(row.get(column, "") for column in columns)] for labels, row in rows.items()]
        units = {"time" if cell.unit == "s" else cell.unit for cell in cells}
        title = f"Change in {units.pop()}" if len(units) == 1 and all(units) else "Change"
        yield Table(title, [*down, *(f"{across} {column}" for column in columns)], body)


def ratio_table(ratios: Sequence[Ratio]) -> Table:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    rows = [
        [
            ratio.name,
            ratio.verdict + " (accepted)" * (ratio.verdict == "outside" and not ratio.blocking),
            figure(ratio.base_value),
            figure(ratio.value),
            " to ".join(map(figure, ratio.interval or ())),
            ", ".join(
                f"{word} {edge:g}" for word, edge in (("at least", ratio.min), ("at most", ratio.max)) if edge
            ),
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

    shown = sorted(resources, key=growth)[:MOST_ROWS]
    rows = [[one.test, one.architecture, moved(one.registers), moved(one.spill_bytes)] for one in shown]
    more = f" (and {len(resources) - MOST_ROWS:,} more in the run file)" * (len(resources) > MOST_ROWS)
    return Table(
        f"Registers and spills{more}", ["Kernel", "Architecture", "Registers", "Spilled bytes"], rows
    )
