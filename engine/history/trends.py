"""Each benchmark's values along the main branch."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from math import inf, isfinite
from typing import NamedTuple

from gate.engine.history.entries import Entry, History, Place, in_order, on_line
from gate.engine.history.standings import Version, moment, version_of
from gate.engine.history.timeline import Point
from gate.engine.records import Record, Stack
from gate.engine.records.timings import Benchmark, Direction, Verdict

MOST_RUNS = 60  # of each backend, suite and source


class Reading(Record):
    code: Version
    run_at: datetime
    driver: str
    value: float
    change: float | None = None
    since: str = ""  # the code with which it is compared
    verdict: Verdict | None = None  # only of a comparison that gate measured
    differences: list[str] = []  # what else changed since then
    note: str = ""


class Trend(Record):
    bundled: bool
    project: str
    backend: str
    source: str
    name: str
    unit: str
    better: Direction
    readings: list[Reading]  # oldest first


class _Series(NamedTuple):
    bundled: bool
    project: str
    backend: str
    source: str
    name: str
    unit: str
    better: Direction


def trends(history: History, *, until: int | None = None) -> list[Trend]:
    """`history` is one card's. `until` is the rank of the last code to take in."""
    timed = list(_recent(history, until))
    cells = history.details.benchmarks(entry for _, entry in timed)
    versions = {entry.point: version_of(entry.point) for _, entry in timed}
    series: dict[_Series, list[tuple[Entry, Benchmark]]] = {}
    for place, entry in timed:
        for cell in cells[entry.device]:
            if cell.value is not None and cell.outcome == "pass" and not cell.control:
                key = _Series(
                    place.bundled,
                    place.project,
                    place.backend,
                    place.source,
                    cell.name,
                    cell.unit,
                    cell.better,
                )
                series.setdefault(key, []).append((entry, cell))
    return [
        Trend(**key._asdict(), readings=[_reading(*one, own[:n], versions) for n, one in enumerate(own)])
        for key, own in sorted(series.items())
    ]


def _recent(history: History, until: int | None) -> Iterator[tuple[Place, Entry]]:
    lines: dict[object, list[Entry]] = {}
    places: dict[int | None, Place] = {}
    for place, entries in history.places.items():
        for entry in on_line(entries):
            if entry.summary.timed and (until is None or entry.point.rank <= until):
                lines.setdefault((place.project, place.backend, place.source, entry.setup.suite), []).append(
                    entry
                )
                places[entry.device] = place
    recent = in_order(entry for entries in lines.values() for entry in in_order(entries)[-MOST_RUNS:])
    return ((places[entry.device], entry) for entry in recent)


def _reading(
    entry: Entry, cell: Benchmark, earlier: Sequence[tuple[Entry, Benchmark]], versions: dict[Point, Version]
) -> Reading:
    value = cell.value or 0.0
    change, since, verdict, changed = None, "", None, []
    if cell.verdict or cell.change is not None:
        change, since = cell.change, "its base"
        verdict = cell.verdict if entry.setup.source == "measured" else None
    elif before := _comparable(entry, earlier):
        other, old = before[0], before[1].value
        ratio = value / old if old else inf
        change, since = ratio - 1 if isfinite(ratio) else None, versions[other.point].label
        changed = differences(other.setup.stack, entry.setup.stack) if other.setup is not entry.setup else []
        changed += ["another card of this model"] * (other.setup.uuid != entry.setup.uuid)
    return Reading(
        code=versions[entry.point],
        run_at=moment(entry.started_s),
        driver=entry.setup.stack.driver,
        value=value,
        change=change,
        since=since,
        verdict=verdict,
        differences=changed,
        note=cell.note,
    )


def _comparable(entry: Entry, earlier: Sequence[tuple[Entry, Benchmark]]) -> tuple[Entry, Benchmark] | None:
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
        | stack.model_dump(exclude={"driver_family", "driver_version", "env", "vendor", "kind"})
        | stack.env
        for stack in (before, after)
    )
    return [
        f"{name} {old.get(name) or 'unset'} to {new.get(name) or 'unset'}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
