"""What a pasted terminal session shows around a program's results: which part of a suite it ran.

What test and benchmark programs print, alone or pasted among other text.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase

from gate.engine.errors import UsageError
from gate.engine.hardware.devices import api_of
from gate.engine.records.benchmark import Benchmark
from gate.engine.text import listed
from gate.runners.external import early_stops
from gate.runners.external.results import as_admitted, mostly_skipped
from gate.runners.importer import csv_files, records
from gate.runners.importer.csv_files import as_printed
from gate.runners.importer.records import ImportedFile, ImportedResults, ImportOptions
from gate.runners.importer.stacks import Shown, known, settle
from gate.runners.parsers import backend_ops, cargo, junit, llama_bench, registry
from gate.runners.parsers.logs import NOT_RUN, Log, Row, crash_in, distinct
from gate.runners.parsers.metrics import BenchmarkReport, by_run, figure
from gate.runners.system.environment import LOCATING, without_folders

# A whole run of test-backend-ops lists every op, supported or not, and has always had more than this.
MIN_OPS_IN_A_WHOLE_RUN = 20

_OPS_FILTER = re.compile(r"test-backend-ops(?:\.exe)?(?: +[^\s|;&`]+)*? +(?:-o|-p|--test-file) ")
_SUITE_FILTER = re.compile(
    r"\bcargo (?:test|nextest run)(?: +[^\s|;&`]+)*? +(?:--lib|--bins?|--test|--doc|-p|--package|-E)(?![\w-])"
    r"|\bctest(?: +[^\s|;&`]+)*? +(?:-[RELI]|-LE|--(?:tests|exclude|label)-regex|--rerun-failed)(?![\w-])"
    r"|\bpytest(?: +[^\s|;&`]+)*? +(?:-k|--lf|--last-failed|--deselect|\S+::\S+)(?![\w-])"
    r"|\b[1-9]\d* deselected\b|--gtest_filter=|Google Test filter = "
)
JUNIT_REPORTS = re.compile(r"<(?:\w+:)?testsuites?[\s>/](?:.*</(?:\w+:)?testsuites?>|.*)", re.I | re.S)
_RESULT = re.compile(r"test result: |</(?:\w+:)?testsuites?>")


_SELF_SKIPPING = (
    'A test that skips itself often prints "ok", so this rests on your word that the card was used.'
)
_OPS = "test-backend-ops"
_OPS_START = re.compile(
    r"^(?=.{0,40}?(?:[Ff]ound \d+ \w+ devices|No devices found|Testing \d+ (?:devices|backends)))", re.M
)
_OPS_ROW = re.compile(
    r'=[^\s=]{0,100}\):|[A-Z]\(\):|","(?:test|perf|support|grad)","|INSERT INTO test_backend_ops'
)
_BENCH_ROW = re.compile(r"t/s|avg_ts")


def filters_suite(text: str) -> bool:
    """Whether a run of cargo, or one that wrote JUnit, shows that it left tests out."""
    return any(_SUITE_FILTER.search(line[:1000]) for line in without_reports(text).splitlines())


def filters_ops(text: str) -> bool:
    return any(_OPS_FILTER.search(line[:1000]) for line in text.splitlines())


def few_ops(log: Log) -> list[str]:
    """The ops in a log of test-backend-ops, if they are too few for a whole run."""
    ops = sorted({row.name.partition("(")[0] for row in log.rows if "(" in row.name})
    return ops if len(ops) < MIN_OPS_IN_A_WHOLE_RUN else []


def without_reports(text: str) -> str:
    """What stands inside a JUnit report is its tests' own output."""
    return JUNIT_REPORTS.sub("", text, count=1)


def after_the_results(text: str) -> str:
    """Of cargo or JUnit. What comes earlier may be a test's own output."""
    return _RESULT.split(text)[-1]


def read_cargo(text: str, given: ImportOptions) -> ImportedFile:
    return _from_suite("cargo", cargo.read(text), text, given)


def read_junit(text: str, given: ImportOptions) -> ImportedFile:
    log = junit.read(text)
    if not log.failed and (unstarted := [row for row in log.rows if row.outcome == "error"]):
        names = listed([records.clean_name(row.name) for row in unstarted], most=3)
        raise UsageError(
            f"CTest could not run {names}, so this is no pass and no failure; fix that and run it again"
        )
    log = replace(log, stopped_early=log.stopped_early or early_stops.shown_in(without_reports(text), log))
    return _from_suite("JUnit", log, text, given)


def _ended_by(crash: str, log: Log) -> Log:
    return replace(log, gap=_crashed(crash)) if crash else log


def _crashed(line: str) -> str:
    return f"it ends in a crash or a cancellation ({records.clean(line, 200)})"


def _from_suite(name: str, log: Log, text: str, given: ImportOptions) -> ImportedFile:
    """These formats name no backend, and one suite may cover several: `--backend cuda,vulkan`."""
    log = _ended_by(crash_in(after_the_results(text)), log)
    log = replace(log, filtered=log.filtered or filters_suite(text))
    backends = list(dict.fromkeys(filter(None, map(str.strip, (given.backend or "").split(","))))) or [""]
    apis = list(map(api_of, backends))
    owners = [row.named_for(apis) for row in log.rows]
    parts, notes = [], []
    for index, backend in enumerate(backends):
        rows = [row for row, owner in zip(log.rows, owners, strict=True) if owner in (None, index)]
        if log.rows and not rows:
            raise UsageError(f"every test is named for a backend other than {backend}")
        rows = [as_admitted(backend, row, backends) for row in rows]
        some_passed = any(row.outcome == "pass" for row in rows)
        if some_passed and (skipped := mostly_skipped(backend, rows, backends)):
            rows.append(Row(NOT_RUN, "error", skipped))
            notes.append(f"It is no pass: {records.clean(skipped)}.")
        parts.append(_from_logs(name, [replace(log, rows=rows)], replace(given, backend=backend)))
    found = [claim for part in parts for claim in part.claims]
    if any(claim.stack.kind != "cpu" for claim in found):
        notes.append(_SELF_SKIPPING)
    return ImportedFile(name, found, parts[0].notes + notes)


def read_backend_ops(text: str, given: ImportOptions) -> ImportedFile:
    logs = _logs_of_backend_ops(as_printed(text))
    rows = [row for log in logs for row in log.rows]
    if not rows and all(log.complete for log in logs):
        cause = "found no device" if "No devices found" in text else "skipped every backend"
        raise UsageError(f"test-backend-ops {cause} and ran no test, though it prints OK")
    if all(log.untimed_perf for log in logs):
        raise UsageError(
            "in perf mode test-backend-ops checks nothing, and its CSV form has no timings; "
            "use its console or SQL form"
        )
    if filters_ops(text):
        logs = [replace(log, filtered=True) for log in logs]
    return _from_logs(_OPS, logs, given)


def _logs_of_backend_ops(text: str) -> list[Log]:
    """A comment may hold runs from several machines, each with a Vulkan0 of its own."""
    runs: list[str] = []
    waiting: list[str] = []
    for part in _OPS_START.split(text):
        waiting.append(part)
        if _OPS_ROW.search(part):
            runs.append(_without_other_machines(waiting))
            waiting.clear()
    logs, rest = list(map(_read_ops, runs)), "".join(waiting)
    # What follows the last row may be its standard error, or the start of a run that was cut off.
    if not logs or (rest and (not logs[-1].devices or "Testing " in rest)):
        logs[-1:] = [_read_ops("".join(runs[-1:]) + rest)]
    return logs


def _read_ops(text: str) -> Log:
    """The CSV and SQL forms have no last line, so only a crash's own words show that they are cut short."""
    before, *rows = _OPS_ROW.split(text, maxsplit=1)
    own = _OPS_START.split(before)[1:][-1:] + rows  # standard error may stand in front of the rows
    return _ended_by(crash_in("\n".join(own)), backend_ops.read(text))


def _without_other_machines(parts: list[str]) -> str:
    """Device lines that llama-bench's results follow are its own, if the run after them has others."""
    after = max((index + 1 for index, part in enumerate(parts[:-1]) if _BENCH_ROW.search(part)), default=0)
    own = "".join(parts[after:])
    return own if after and backend_ops.read(own).devices else "".join(parts)


def _from_logs(name: str, logs: list[Log], given: ImportOptions) -> ImportedFile:
    shares = [(log, label, rows) for log in logs for label, rows in _by_device(log).items()]
    gaps = [records.clean(gap, 300) for log in logs if (gap := log.gap or log.stopped_early)]
    if not shares:
        raise UsageError(f"it holds no finished test{': ' + gaps[0] if gaps else ''}")
    stacks = settle([_shown(log, label) for log, label, _ in shares], given)
    found = []
    for (log, _, rows), stack in zip(shares, stacks, strict=True):
        results = [records.result(row.name, row.outcome, row.reason, count=row.count) for row in _tests(rows)]
        run = ImportedResults(
            stack=stack,
            commit=_commit(log.commit, given),
            time=_time(log.time),
            complete=log.complete and not log.stopped_early,
        )
        ops = few_ops(log) if name == _OPS and run.complete else []
        first, *later = _timings(rows) or [[]]
        partial = bool(results) and (log.filtered or bool(ops))
        selection = " or ".join(ops) if partial else ""
        found.append(replace(run, results=results, benchmarks=first, partial=partial, selection=selection))
        found += [replace(run, benchmarks=cells) for cells in later]
    notes = [f"It is not complete: {gap}." for gap in gaps[:1]]
    if any(claim.partial for claim in found):
        notes.append("It ran only part of its suite, so it does not count as a pass.")
    return ImportedFile(name, found, notes)


def _by_device(log: Log) -> dict[str, list[Row]]:
    """A row that names no device counts for every device that ran, so that no failure is lost."""
    shares: dict[str, list[Row]] = {}
    for row in log.rows:
        shares.setdefault(row.device, []).append(row)
    if len(shares) > 1 and (unplaced := shares.pop("", None)):
        shares = {label: rows + unplaced for label, rows in shares.items()}
    if log.rows and log.in_flight and not log.complete and log.rows[-1].name != log.in_flight:
        last = shares.get(log.rows[-1].device) or next(reversed(shares.values()))
        last.append(Row(log.in_flight, "error", "the log ends during this test"))
    return shares


def _shown(log: Log, label: str) -> Shown:
    backend = api_of(re.sub(r"[^\w-]", "", label[:40]).rstrip("0123456789"))
    return Shown(backend, log.devices.get(label, ""), log.architectures.get(label, ""))


def _tests(rows: list[Row]) -> Iterator[Row]:
    return distinct((row for row in rows if row.time_us is None), records.clean_name)


def _timings(rows: list[Row]) -> list[list[Benchmark]]:
    """Run by run."""
    figures = [figure(row.name, [row.time_us], unit="us") for row in rows if row.time_us is not None]
    return [[records.benchmark(figures[index]) for index in run] for run in by_run(figures)]


def read_llama_bench(text: str, given: ImportOptions) -> ImportedFile:
    return _from_readings("llama-bench", llama_bench.readings(text), given)


def read_timings(name: str, text: str, given: ImportOptions) -> ImportedFile:
    *earlier, last = registry.RUN_READERS[name](text)
    last = replace(last, crash=crash_in(text.rpartition("}")[2]))
    return _from_readings(name, [*earlier, last], given)


def _from_readings(name: str, readings: list[BenchmarkReport], given: ImportOptions) -> ImportedFile:
    places = [
        Shown(one.backend, one.device, one.architecture, one.driver, one.compiler, one.build_flags)
        for one in readings
    ]
    found = []
    for reading, stack in zip(readings, settle(places, given), strict=True):
        cards = reading.device.count(llama_bench.SEVERAL) + 1
        shared = {"gpus": str(cards)} if cards > 1 else {}
        found.append(
            ImportedResults(
                stack=stack.model_copy(update={"env": _recorded(reading.env)}),
                uuid=reading.uuid,
                commit=_commit(reading.commit, given),
                time=_time(reading.time),
                complete=not reading.crash,
                benchmarks=[
                    records.benchmark(replace(one, axes=one.axes | shared)) for one in reading.figures
                ],
            )
        )
    lost = [cell for claim in found for cell in claim.benchmarks if cell.value is None]
    notes = [f"It is not complete: {_crashed(one.crash)}." for one in readings if one.crash][:1]
    return ImportedFile(
        name, found, notes + [f"{cell.name} has no value: {cell.reason}." for cell in lost[:5]]
    )


def _recorded(env: dict[str, str]) -> dict[str, str]:
    """As in a run of gate's own, a variable that only finds a program or a device is no part of the stack."""
    kept = sorted(name for name in env if not any(fnmatchcase(name, pattern) for pattern in LOCATING))
    return {name: records.variable(name, without_folders(env[name])) for name in kept}


def _commit(printed: str, given: ImportOptions) -> str:
    """A program prints llama.cpp's commit, which need not be the project's, so --commit comes first."""
    return "" if given.commit else known(printed)


def _time(printed: str) -> datetime | None:
    with suppress(UsageError):
        return csv_files.parse_date(printed) if printed else None
    return None
