"""Each benchmark's values along the main branch.

gate.toml's ratios on each card, from cells that were timed in one run.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from math import inf, isfinite
from typing import Literal

from gate.engine.benchmark.ratios import RatioRange, one_cell, selected_cells
from gate.engine.errors import UsageError
from gate.engine.history.entries import ConfigKey, Entry, History, in_order, on_line
from gate.engine.history.status import CodeVersion, moment, version_of
from gate.engine.history.timeline import Revision
from gate.engine.records import Record, Stack
from gate.engine.records.benchmark import STEADY_CLOCK, Benchmark, Direction, Verdict

MAX_RUNS = 60  # of each backend, suite and source
_NOT_LISTED = ("driver_family", "driver_version", "env", "vendor", "kind")


MAX_ENTRIES = 30  # of each place


class TrendPoint(Record):
    code: CodeVersion
    run_at: datetime
    driver: str
    value: float
    change: float | None = None
    since: str = ""  # the code with which it is compared
    verdict: Verdict | None = None  # only of a comparison that gate measured
    drift: float | None = None  # of a compared value, from an earlier one with `differences`
    differences: list[str] = []  # what else changed since the earlier value
    clock_mhz: tuple[int, int] | None = None
    accepted: bool = False
    note: str = ""


class Trend(Record):
    bundled: bool
    project: str
    backend: str
    source: str
    name: str
    unit: str
    better: Direction
    readings: list[TrendPoint]  # oldest first


RecordedBenchmark = tuple[Entry, Benchmark]  # a cell in one run


def trends(history: History, *, until: int | None = None) -> list[Trend]:
    """`history` is one card's. `until` is the rank of the last code to take in."""
    timed = list(_recent(history, until))
    cells = history.details.benchmarks(entry for _, entry in timed)
    versions = {entry.point: version_of(entry.point) for _, entry in timed}
    series: dict[tuple[object, ...], tuple[ConfigKey, list[RecordedBenchmark]]] = {}
    for place, entry in timed:
        for cell in cells[entry.device]:
            if cell.value is not None and cell.outcome == "pass" and not cell.control:
                scope = (place.bundled, place.project, place.backend, place.source)
                key = (*scope, cell.name, cell.unit, cell.better)
                series.setdefault(key, (place, []))[1].append((entry, cell))
    return [_trend(*series[key], versions) for key in sorted(series)]


def _trend(
    place: ConfigKey, timed: Sequence[RecordedBenchmark], versions: dict[Revision, CodeVersion]
) -> Trend:
    cell = timed[0][1]
    readings = [_reading(*one, timed[:n], versions) for n, one in enumerate(timed)]
    return Trend(**place._asdict(), name=cell.name, unit=cell.unit, better=cell.better, readings=readings)


def _recent(history: History, until: int | None) -> Iterator[tuple[ConfigKey, Entry]]:
    lines: dict[object, list[Entry]] = {}
    places: dict[int | None, ConfigKey] = {}
    for place, entries in history.places.items():
        for entry in on_line(entries):
            if entry.summary.timed and (until is None or entry.point.rank <= until):
                lines.setdefault((place.project, place.backend, place.source, entry.setup.suite), []).append(
                    entry
                )
                places[entry.device] = place
    recent = in_order(entry for entries in lines.values() for entry in in_order(entries)[-MAX_RUNS:])
    return ((places[entry.device], entry) for entry in recent)


def _reading(
    entry: Entry, cell: Benchmark, earlier: Sequence[RecordedBenchmark], versions: dict[Revision, CodeVersion]
) -> TrendPoint:
    value = cell.value or 0.0
    change, drift, since, verdict, changed = None, None, "", None, []
    if before := _comparable(entry, earlier):
        ratio = value / before[1].value if before[1].value else inf
        change, since = ratio - 1 if isfinite(ratio) else None, versions[before[0].point].label
        changed = _changed(before, (entry, cell))
    if cell.verdict or cell.change is not None:
        change, drift, since = cell.change, change if changed else None, "its base"
        verdict = cell.verdict if entry.setup.source == "measured" else None
    return TrendPoint(
        code=versions[entry.point],
        run_at=moment(entry.started_s),
        driver=entry.setup.stack.driver,
        value=value,
        change=change,
        since=since,
        verdict=verdict,
        drift=drift,
        differences=changed,
        clock_mhz=cell.clock_mhz,
        accepted=cell.accepted,
        note=cell.note,
    )


def _changed(before: RecordedBenchmark, after: RecordedBenchmark) -> list[str]:
    old, new = before[0].setup, after[0].setup
    changed = differences(old.stack, new.stack) if old is not new else []
    if old.uuid != new.uuid:
        changed.append("another card of this model")
    # The highest, since a short process may be seen before the card has woken.
    clocks = [max(cell.clock_mhz) for _, cell in (before, after) if cell.clock_mhz]
    if clocks and min(clocks) < STEADY_CLOCK * max(clocks):
        changed.append(f"clock {clocks[0]} to {clocks[1]} MHz")
    return changed


def _comparable(entry: Entry, earlier: Sequence[RecordedBenchmark]) -> RecordedBenchmark | None:
    """The last reading of older code on the same card and stack, else the last that is no mere repeat."""
    fallback = None
    for one in reversed(earlier):
        setup, own = one[0].setup, entry.setup
        if setup is not own and (setup.uuid, setup.stack) != (own.uuid, own.stack):
            fallback = fallback or one
        elif one[0].point is not entry.point:
            return one
    return fallback


def differences(before: Stack, after: Stack) -> list[str]:
    """All that changed between two stacks."""
    old, new = (
        {"driver": stack.driver}
        | {_words(field): value for field, value in stack if field not in _NOT_LISTED}
        | stack.env
        for stack in (before, after)
    )
    return [
        f"{name} {old.get(name) or 'unset'} to {new.get(name) or 'unset'}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _words(field: str) -> str:
    """As `gate bisect drivers` names it: "OS kernel" for os_kernel."""
    return " ".join(word.upper() if word == "os" else word for word in field.split("_"))


Cells = dict[str, Benchmark]  # by name


class RecordedRatio(Record):
    name: str
    min: float | None
    max: float | None
    card: str
    architecture: str
    stack: Stack
    source: str
    reporter: str
    code: CodeVersion
    run_at: datetime
    value: float | None = None
    position: Literal["inside", "below", "above"] | None = None  # of the value alone: this is no verdict
    reason: str = ""  # why it has no value
    note: str = ""


def recorded_ratios(
    history: History, bands: Sequence[RatioRange], commit: str | None = None
) -> list[RecordedRatio]:
    """The newest of each physical card and reporter, on the main branch or at one commit."""
    found: dict[object, RecordedRatio] = {}
    for place in history.places if bands else ():
        for entry, reporter, cells in _timed_together(history, place, commit):
            for band in (band for band in bands if selected_cells(band.cell, cells)):
                key = (band.name, place, entry.setup.uuid, reporter)
                ratio = _ratio(band, cells, place, entry, reporter, history.names.architecture(entry.setup))
                if ratio.value or key not in found or not found[key].value:
                    found[key] = ratio
    order = {band.name: index for index, band in enumerate(bands)}
    return sorted(found.values(), key=lambda one: (order[one.name], one.card, one.run_at, one.reporter))


def _timed_together(
    history: History, place: ConfigKey, commit: str | None
) -> Iterator[tuple[Entry, str, Cells]]:
    """Oldest first. One run of an imported table may hold the rows of several people."""
    if place.bundled or place.project != history.project or place.kind == "compiled":
        return
    entries = history.places[place]
    entries = [entry for entry in entries if entry.point.is_at(commit)] if commit else on_line(entries)
    # A run whose rows are all pending has neither timings nor outcomes.
    entries = [e for e in entries if e.summary.timed or not e.summary.outcomes][-MAX_ENTRIES:]
    stored = history.details.benchmarks(entries)
    groups: dict[tuple[str, str], tuple[Entry, Cells]] = {}
    for entry in entries:
        for cell in stored[entry.device]:
            groups.setdefault((entry.run, cell.reporter), (entry, {}))[1][cell.name] = cell
    yield from ((entry, reporter, cells) for (_, reporter), (entry, cells) in groups.items())


def _ratio(
    band: RatioRange, cells: Cells, place: ConfigKey, entry: Entry, reporter: str, architecture: str
) -> RecordedRatio:
    notes = (cells[name].note for name in selected_cells(band.cell, cells) if place.source == "reported")
    ratio = RecordedRatio(
        name=band.name,
        min=band.min,
        max=band.max,
        card=place.card,
        architecture=architecture,
        stack=entry.setup.stack,
        source=place.source,
        reporter=reporter,
        code=version_of(entry.point),
        run_at=moment(entry.started_s),
        note=next(notes, "").removesuffix(f"source: {reporter}").removesuffix("; "),
    )
    try:
        value = _quotient(band, cells)
    except UsageError as error:
        return ratio.model_copy(update={"reason": str(error)})
    position = "below" if value < (band.min or 0) else "above" if value > (band.max or inf) else "inside"
    return ratio.model_copy(update={"value": value, "position": position if band.min or band.max else None})


def _quotient(band: RatioRange, cells: Cells) -> float:
    above = cells[one_cell(band.cell, cells)]
    if not above.value:
        raise UsageError(above.reason or "it has no value")
    if not selected_cells(band.to, cells) or not (below := cells[one_cell(band.to, cells)]).value:
        raise UsageError(f"{band.to!r} was not timed in the same run")
    if above.unit != below.unit:
        raise UsageError(f"unlike units: {above.unit or 'none'} over {below.unit or 'none'}")
    # A value that someone typed must not fall out of its band through rounding, as 0.3 / 0.4 would.
    if not 0 < (value := float(f"{above.value / below.value:.12g}")) < inf:
        raise UsageError("its two values are too far apart")
    return value
