"""gate.toml's ratios on each card, from cells that were timed in one run."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from math import inf
from typing import Literal

from gate.engine.errors import UsageError
from gate.engine.history.entries import ConfigKey, Entry, History, on_line
from gate.engine.history.standings import CodeVersion, moment, version_of
from gate.engine.records import Record, Stack
from gate.engine.records.timings import Benchmark
from gate.engine.timing.bands import RatioRange, one_cell, selected_cells

MAX_ENTRIES = 30  # of each place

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
