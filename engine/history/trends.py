"""Recorded benchmarks: each one's trend along the main branch, and gate.toml's ratios on each card."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from math import inf, isfinite
from typing import Literal

from gate.engine.benchmark.ratios import RatioRange, one_benchmark, selected_benchmarks
from gate.engine.errors import UsageError
from gate.engine.history.entries import ConfigKey, Entry, History, in_order, on_line
from gate.engine.history.status import CodeVersion, moment, version_of
from gate.engine.history.timeline import Revision
from gate.engine.records import Record, Stack
from gate.engine.records.benchmark import STEADY_CLOCK, Benchmark, Direction, Range, Verdict

MAX_RUNS = 60  # of each backend, suite and source
MAX_ENTRIES = 30  # of each configuration, for ratios
_NOT_LISTED = ("driver_family", "driver_version", "env", "vendor", "kind")

RecordedBenchmark = tuple[Entry, Benchmark]  # a benchmark in one run
ByName = dict[str, Benchmark]


class TrendPoint(Record):
    """A benchmark's value in one run."""

    code: CodeVersion
    run_at: datetime
    driver: str
    setting: list[str] = []
    value: float
    interval: Range | None = None  # of the value: from its change against a baseline, else its spread
    change: float | None = None
    since: str = ""  # the code with which it is compared
    verdict: Verdict | None = None  # only of a comparison that gate measured
    drift: float | None = None  # the change since the earlier value, if it has a base and `differences` too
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


def trends(
    history: History, *, until: int | None = None, name: str | None = None, most: int = MAX_RUNS
) -> list[Trend]:
    """`history` is one card's. `until` is the rank of the last code to include. `name` picks one."""
    timed, baselines = _recent(history, until, most)
    benchmarks = history.details.benchmarks((entry for _, entry in timed), name)
    versions = {revision: version_of(revision) for revision in {entry.revision for _, entry in timed}}
    series: dict[tuple[object, ...], tuple[ConfigKey, list[RecordedBenchmark]]] = {}
    for config, entry in timed:
        recorded = benchmarks[entry.device]
        for bench in map(_baseline_of, recorded) if entry.device in baselines else recorded:
            if bench.value is not None and bench.outcome == "pass" and not bench.control:
                scope = (config.bundled, config.project, config.backend, config.source)
                key = (*scope, bench.name, bench.unit, bench.better)
                series.setdefault(key, (config, []))[1].append((entry, bench))
    return [_trend(*series[key], versions) for key in sorted(series)]


def _baseline_of(bench: Benchmark) -> Benchmark:
    kept = {"name", "device", "unit", "better", "control", "clock_mhz"}
    return Benchmark(**bench.model_dump(include=kept), value=bench.base_value)


def _trend(
    config: ConfigKey, timed: Sequence[RecordedBenchmark], versions: dict[Revision, CodeVersion]
) -> Trend:
    bench = timed[0][1]
    readings = [_point(*recorded, timed[:n], versions) for n, recorded in enumerate(timed)]
    return Trend(**config._asdict(), name=bench.name, unit=bench.unit, better=bench.better, readings=readings)


def _recent(
    history: History, until: int | None, most: int
) -> tuple[list[tuple[ConfigKey, Entry]], set[int | None]]:
    """The newest timed entries on main, oldest first, and the devices of those that stand for a baseline."""
    lines: dict[object, list[Entry]] = {}
    configs: dict[int | None, ConfigKey] = {}
    baselines: set[int | None] = set()
    for config, entries in history.configs.items():
        timed = [entry for entry in entries if entry.summary.timed]
        at_bases = _at_their_bases(history, timed, most)
        baselines.update(entry.device for entry in at_bases)
        for entry in (*on_line(timed), *at_bases):
            if until is None or entry.revision.rank <= until:
                key = (config.project, config.backend, config.source, entry.setup.suite)
                lines.setdefault(key, []).append(entry)
                configs[entry.device] = config
    recent = in_order(entry for entries in lines.values() for entry in in_order(entries)[-most:])
    return [(configs[entry.device], entry) for entry in recent], baselines


def _at_their_bases(history: History, timed: Sequence[Entry], most: int) -> list[Entry]:
    """A push to main is tested and not timed, so most of main's values are the baselines of pull requests."""
    changes = [entry for entry in timed if entry.revision.line and entry.setup.source == "measured"][-most:]
    if not changes:
        return []
    bases = history.details.base_commits(changes)
    on_main = {(r.project, r.commit): r for _, r in history.codes if not (r.line or r.bundled)}
    moved = {
        (base, id(entry.setup)): entry._replace(revision=base)
        for entry in changes
        if (base := on_main.get((entry.revision.project, bases.get(entry.run, ""))))
    }
    measured = {(entry.revision, id(entry.setup)) for entry in timed}
    return [entry for key, entry in moved.items() if key not in measured]


def _point(
    entry: Entry,
    bench: Benchmark,
    earlier: Sequence[RecordedBenchmark],
    versions: dict[Revision, CodeVersion],
) -> TrendPoint:
    value = bench.value or 0.0
    change, drift, since, verdict, changed = None, None, "", None, []
    if before := _comparable(entry, earlier):
        ratio = value / before[1].value if before[1].value else inf
        change = ratio - 1 if isfinite(ratio) else None
        since = versions[before[0].revision].label
        changed = _changed(before, (entry, bench))
    if bench.verdict or bench.change is not None:
        drift = change if changed else None
        change, since = bench.change, "its base"
        verdict = bench.verdict if entry.setup.source == "measured" else None
    return TrendPoint(
        code=versions[entry.revision],
        run_at=moment(entry.started_s),
        driver=entry.setup.stack.driver,
        setting=[f"{name}={text}" for name, text in sorted(entry.setup.stack.env.items())],
        value=value,
        interval=_interval(bench),
        change=change,
        since=since,
        verdict=verdict,
        drift=drift,
        differences=changed,
        clock_mhz=bench.clock_mhz,
        accepted=bench.accepted,
        note=bench.note,
    )


def _interval(bench: Benchmark) -> Range | None:
    if not (bench.interval and bench.base_value):
        return bench.spread
    low, high = (bench.base_value * (1 + end) for end in bench.interval)
    return (low, high) if isfinite(low) and isfinite(high) else None


def _changed(before: RecordedBenchmark, after: RecordedBenchmark) -> list[str]:
    old, new = before[0].setup, after[0].setup
    changed = differences(old.stack, new.stack) if old is not new else []
    if old.uuid != new.uuid:
        changed.append("another card of this model")
    # The highest, since a short process may be seen before the card has woken.
    clocks = [max(bench.clock_mhz) for _, bench in (before, after) if bench.clock_mhz]
    if clocks and min(clocks) < STEADY_CLOCK * max(clocks):
        changed.append(f"clock {clocks[0]} to {clocks[1]} MHz")
    return changed


def _comparable(entry: Entry, earlier: Sequence[RecordedBenchmark]) -> RecordedBenchmark | None:
    """The last value of other code on the same card and stack, else the last on another card or stack."""
    fallback = None
    for recorded in reversed(earlier):
        old, new = recorded[0].setup, entry.setup
        if old is not new and (old.uuid, old.stack) != (new.uuid, new.stack):
            fallback = fallback or recorded
        elif recorded[0].revision is not entry.revision:
            return recorded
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


class RecordedRatio(Record):
    """A ratio on one card, from two benchmarks that were timed in one run."""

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
    position: Literal["inside", "below", "above"] | None = None  # of the value alone, so not a verdict
    reason: str = ""  # why it has no value
    note: str = ""


def recorded_ratios(
    history: History, ranges: Sequence[RatioRange], commit: str | None = None
) -> list[RecordedRatio]:
    """The newest of each physical card and reporter, on the main branch or at one commit."""
    newest: dict[object, RecordedRatio] = {}
    for config in history.configs if ranges else ():
        for entry, reporter, benchmarks in _timed_together(history, config, commit):
            for expected in (r for r in ranges if selected_benchmarks(r.cell, benchmarks)):
                key = (expected.name, config, entry.setup.uuid, reporter)
                architecture = history.names.architecture(entry.setup)
                ratio = _ratio(expected, benchmarks, config, entry, reporter, architecture)
                if ratio.value or key not in newest or not newest[key].value:
                    newest[key] = ratio
    order = {expected.name: index for index, expected in enumerate(ranges)}
    return sorted(newest.values(), key=lambda r: (order[r.name], r.card, r.run_at, r.reporter))


def _timed_together(
    history: History, config: ConfigKey, commit: str | None
) -> Iterator[tuple[Entry, str, ByName]]:
    """Oldest first. One run of an imported table may hold the rows of several people."""
    if config.bundled or config.project != history.project or config.kind == "compiled":
        return
    entries = history.configs[config]
    entries = [entry for entry in entries if entry.revision.is_at(commit)] if commit else on_line(entries)
    # A run whose rows are all pending has neither timings nor outcomes.
    entries = [e for e in entries if e.summary.timed or not e.summary.outcomes][-MAX_ENTRIES:]
    stored = history.details.benchmarks(entries)
    groups: dict[tuple[str, str], tuple[Entry, ByName]] = {}
    for entry in entries:
        for bench in stored[entry.device]:
            groups.setdefault((entry.run, bench.reporter), (entry, {}))[1][bench.name] = bench
    yield from ((entry, reporter, timed) for (_, reporter), (entry, timed) in groups.items())


def _ratio(
    expected: RatioRange, timed: ByName, config: ConfigKey, entry: Entry, reporter: str, architecture: str
) -> RecordedRatio:
    notes = (
        timed[name].note for name in selected_benchmarks(expected.cell, timed) if config.source == "reported"
    )
    ratio = RecordedRatio(
        name=expected.name,
        min=expected.min,
        max=expected.max,
        card=config.card,
        architecture=architecture,
        stack=entry.setup.stack,
        source=config.source,
        reporter=reporter,
        code=version_of(entry.revision),
        run_at=moment(entry.started_s),
        # An import also stores the reporter at the end of the note.
        note=next(notes, "").removesuffix(f"source: {reporter}").removesuffix("; "),
    )
    try:
        value = _quotient(expected, timed)
    except UsageError as error:
        return ratio.model_copy(update={"reason": str(error)})
    low, high = expected.min, expected.max
    position = "below" if value < (low or 0) else "above" if value > (high or inf) else "inside"
    return ratio.model_copy(update={"value": value, "position": position if low or high else None})


def _quotient(expected: RatioRange, benchmarks: ByName) -> float:
    above = benchmarks[one_benchmark(expected.cell, benchmarks)]
    if not above.value:
        raise UsageError(above.reason or "it has no value")
    below = (
        benchmarks[one_benchmark(expected.to, benchmarks)]
        if selected_benchmarks(expected.to, benchmarks)
        else None
    )
    if not (below and below.value):
        raise UsageError(f"{expected.to!r} was not timed in the same run")
    if above.unit != below.unit:
        raise UsageError(f"the units differ: {above.unit or 'none'} over {below.unit or 'none'}")
    # A value that someone typed must not fall out of its range through rounding, as 0.3 / 0.4 would.
    value = float(f"{above.value / below.value:.12g}")
    if not 0 < value < inf:
        raise UsageError("its two values are too far apart")
    return value
