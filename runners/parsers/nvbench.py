"""nvbench's output: JSON, CSV, or the Markdown that it prints. All three give the same names.

A row's value is its mean "GPU Time", from isolated launches with a cold cache. A CPU-only row has "CPU Time".
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from typing import Any

from gate.runners.parsers.logs import cells_of, lines_of, plain
from gate.runners.parsers.metrics import (
    BenchmarkReport,
    Metric,
    Unreadable,
    by_run,
    json_objects,
    make_metric,
    mapping,
    merged,
    number,
    text_of,
)

_JSON = re.compile(r'"nvbench"\s*:\s*\{|"nv/(?:cold|cpu_only)/')
_CSV_HEADER = re.compile(
    r'^[ "]*Benchmark[ "]*([,;\t])[ "]*Device[ "]*\1[ "]*Device Name[ "]*\1', re.M | re.I
)
_TABLE_HEADER = re.compile(r"\| *Samples *\| *CPU Time *\|", re.I)
SIGNATURE = re.compile("|".join(p.pattern for p in (_CSV_HEADER, _JSON, _TABLE_HEADER)), re.M | re.I)

_TIME_TAGS = ("nv/cold/time/gpu/mean", "nv/cpu_only/time/cpu/mean", "nv/batch/time/gpu/mean")
_TIME_COLUMNS = ("gpu time", "cpu time", "batch gpu")
_EXCEPTION = "Unexpected error"  # nvbench files a benchmark that threw as skipped, with this reason
_DEVICE_HEADING = re.compile(r"#{2,3} \[(\d{1,4})\] `?(.{1,300}?)`?$")
_RUN = re.compile(r"Run: +\[\d+/\d+\] (.{1,300}?) \[(.*)\]$")
_AXIS = re.compile(r" ?([^=]{1,200})=(\S*)")  # a name may hold spaces
# In CSV, axes and measurements are mixed. A measurement has a unit, or is one of these.
_MEASUREMENT = re.compile(r" \((?:pow2|(?:\w+/)?sec|bytes|hz)\)$|^(?:Skipped|Samples|Noise|BWUtil)$", re.I)
_NOT_TIMED = re.compile(r"(Skip|Fail): +(.*)")

Card = tuple[str, str]  # its index and its name
NO_CARD: Card = ("", "")  # of a CPU-only benchmark


@dataclass(frozen=True)
class _Row:
    card: Card
    metric: Metric


def read(text: str) -> BenchmarkReport:
    """The output of one command, which may run several programs."""
    rows = _rows(text)
    first, *others = _cards(rows)
    if others:
        raise Unreadable(f"it ran on {1 + len(others)} cards; choose one with --devices 0")
    return _report(first, merged(row.metric for row in rows))


def read_runs(text: str) -> list[BenchmarkReport]:
    """A report for each card and run. CPU-only rows go with the first card."""
    rows, reports = _rows(text), []
    for card in (cards := _cards(rows)):
        metrics = [row.metric for row in rows if (cards[0] if row.card == NO_CARD else row.card) == card]
        reports += [_report(card, [metrics[index] for index in run]) for run in by_run(metrics)]
    return reports


def _cards(rows: Sequence[_Row]) -> list[Card]:
    return list(dict.fromkeys(row.card for row in rows if row.card != NO_CARD)) or [NO_CARD]


def _report(card: Card, metrics: list[Metric]) -> BenchmarkReport:
    return BenchmarkReport(metrics=metrics, backend="cpu" if card == NO_CARD else "cuda", device=card[1])


def _rows(text: str) -> list[_Row]:
    """If a text has several forms, the most precise is read."""
    text = plain(text).replace("\xa0", " ")
    if _JSON.search(text):
        reports = json_objects(text, key="benchmarks", signs=("meta",))
        rows = [row for report in reports for row in _of_json(report)]
    elif header := _CSV_HEADER.search(text):
        rows = list(_of_csv(text[header.start() :], header[1]))
    else:
        rows = list(_of_markdown(lines_of(text)))
    if not rows:
        raise Unreadable("it holds no table of nvbench's results, and no report from --json or --csv")
    return rows


def _metric(name: str, axes: dict[str, str], value: object, *, unit: str = "s") -> Metric:
    return make_metric(name, [value], unit=unit, axes={key: _axis_value(axes[key]) for key in axes})


def _not_timed(name: str, axes: dict[str, str], reason: str, *, failed: bool) -> Metric:
    what = "ended in an error" if failed else "was skipped"
    problem = f"{what}: {reason.strip().splitlines()[0]}" if reason.strip() else what
    return replace(_metric(name, axes, None), problem=problem, skipped=not failed)


def _axis_value(printed: str) -> str:
    """One spelling for "2^16", "2^16 = 65536" and 65536. The tables give a float five digits."""
    if power := re.fullmatch(r"2\^(\d{1,2})(?: = \d+)?", printed):
        return str(2 ** int(power[1]))
    value = number(printed)
    if value is None or printed.lstrip("-").isdigit():
        return printed
    return f"{value:.0f}" if value.is_integer() else f"{value:.5g}"


def _objects(value: object) -> list[dict[str, Any]]:
    return list(map(mapping, value)) if isinstance(value, list) else []


def _of_json(report: dict[str, Any]) -> Iterator[_Row]:
    names = {text_of(card.get("id")): text_of(card.get("name")) for card in _objects(report.get("devices"))}
    for benchmark in _objects(report["benchmarks"]):
        if not (name := text_of(benchmark.get("name"))):
            raise Unreadable("a benchmark of the report has no name")
        for state in _objects(benchmark.get("states")):
            index = text_of(state.get("device"))
            card = (index, names.get(index, "")) if benchmark.get("devices") else NO_CARD
            yield _Row(card, _of_state(name, state))


def _of_state(name: str, state: dict[str, Any]) -> Metric:
    axes = {
        text_of(axis.get("name")): text_of(axis.get("value")) for axis in _objects(state.get("axis_values"))
    }
    if state.get("is_skipped"):
        reason = text_of(state.get("skip_reason"))
        return _not_timed(name, axes, reason, failed=reason.startswith(_EXCEPTION))
    values = {
        text_of(summary.get("tag")): entry.get("value")
        for summary in _objects(state.get("summaries"))
        for entry in _objects(summary.get("data"))
        if entry.get("name") == "value"
    }
    return _metric(name, axes, next((values[tag] for tag in _TIME_TAGS if tag in values), None))


def _time_in(columns: Sequence[str], cells: Sequence[str]) -> str:
    """A column's name may come twice, if some rows are CPU-only."""
    filled = {
        name.lower().removesuffix(" (sec)"): cell for name, cell in zip(columns, cells, strict=True) if cell
    }
    return next((filled[name] for name in _TIME_COLUMNS if name in filled), "")


def _of_csv(text: str, delimiter: str) -> Iterator[_Row]:
    columns: list[str] = []
    measured: set[str] = set()
    for position, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip() for cell in cells_of(line, delimiter)]
        if _CSV_HEADER.match(line):
            columns, measured = cells, set()
        elif len(cells) == len(columns) and cells[0]:
            filled = {name: cell for name, cell in zip(columns[3:], cells[3:], strict=True) if cell}
            # Columns stand in the order of their first use, and a row's axes come before "Skipped".
            measured = measured or set(dropwhile(lambda name: name.lower() != "skipped", filled))
            axes = {n: filled[n] for n in filled if n not in measured and not _MEASUREMENT.search(n)}
            if any((name.lower(), cell.lower()) == ("skipped", "yes") for name, cell in filled.items()):
                metric = _not_timed(cells[0], axes, "", failed=False)
            else:
                metric = _metric(cells[0], axes, _time_in(columns, cells).replace(",", "."))
            yield _Row((cells[1], cells[2]), metric)
        elif len(cells) > 3 and cells[0]:
            raise Unreadable(f"row {position} of the table has {len(cells)} cells, not {len(columns)}")


def _of_markdown(lines: Sequence[str]) -> Iterator[_Row]:
    """The tables have the times. Only the log above them has the rows that were skipped or failed."""
    names: dict[str, str] = {}
    benchmark, card, columns, running = "", NO_CARD, list[str](), None
    untimed = []
    for line in lines:
        if heading := _DEVICE_HEADING.match(line):
            names[heading[1]], card = heading[2], (heading[1], heading[2])
        elif line.startswith("## "):
            benchmark, card, columns = line[3:].strip(), NO_CARD, []
        elif run := _RUN.match(line):
            running = run
        elif running and (stop := _NOT_TIMED.match(line)):
            axes = dict(_AXIS.findall(running[2]))
            index = axes.pop("Device", "")
            metric = _not_timed(running[1], axes, stop[2], failed=stop[1] == "Fail")
            untimed.append(_Row((index, names.get(index, "")), metric))
            running = None
        elif _TABLE_HEADER.search(line):
            columns, running = _cells(line), None
        elif columns and line.startswith("|") and line.strip("|-: "):
            yield _Row(card, _of_table_row(benchmark, columns, _cells(line)))
        elif line and not line.startswith("|"):
            columns = []
    if running and not benchmark:
        raise Unreadable(f"it breaks off during {running[1]}, before the tables of results")
    yield from untimed


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.removeprefix("|").removesuffix("|").split("|")]


def _of_table_row(benchmark: str, columns: Sequence[str], cells: Sequence[str]) -> Metric:
    if not benchmark:
        raise Unreadable("a table lacks the heading above it, such as `## copy`, which names its benchmark")
    if len(cells) != len(columns):
        raise Unreadable(f"a row of {benchmark} has {len(cells)} cells, not {len(columns)}")
    value, _, unit = _time_in(columns, cells).partition(" ")
    axes = dict(zip(takewhile(lambda name: name.lower() != "samples", columns), cells, strict=False))
    return _metric(benchmark, axes, value, unit=unit or "s")
