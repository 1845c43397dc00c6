"""Importing what test and benchmark programs print, alone or pasted among other text."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase

from gate.engine.errors import UsageError
from gate.engine.hardware.devices import api_of
from gate.engine.records.benchmark import Benchmark
from gate.runners.importer import csv_files, records
from gate.runners.importer.records import ImportedFile, ImportedResults, ImportOptions
from gate.runners.importer.stacks import ReportedDevice, known, resolve_stacks
from gate.runners.parsers import junit, results
from gate.runners.parsers.llama_bench import CARD_SEPARATOR
from gate.runners.parsers.logs import NOT_RUN, Log, Row, crash_in, with_crash
from gate.runners.parsers.metrics import by_run, make_metric
from gate.runners.parsers.registry import TEST_FORMATS, BenchmarkFormat, LogFormat
from gate.runners.system.environment import LOCATING, without_folders

# A test runner's command line or summary, where it shows that tests were left out.
_SUITE_FILTER = re.compile(
    r"\bcargo (?:test|nextest run)(?: +[^\s|;&`]+)*? +(?:--lib|--bins?|--test|--doc|-p|--package|-E)(?![\w-])"
    r"|\bctest(?: +[^\s|;&`]+)*? +(?:-[RELI]|-LE|--(?:tests|exclude|label)-regex|--rerun-failed)(?![\w-])"
    r"|\bpytest(?: +[^\s|;&`]+)*? +(?:-k|--lf|--last-failed|--deselect|\S+::\S+)(?![\w-])"
    r"|\b[1-9]\d* deselected\b|--gtest_filter=|Google Test filter = "
)
_END_OF_RESULTS = re.compile("|".join(format.ending for format in TEST_FORMATS.values() if format.ending))


def read_output(format: LogFormat | BenchmarkFormat, text: str, options: ImportOptions) -> ImportedFile:
    if isinstance(format, BenchmarkFormat):
        return _from_benchmarks(format, text, options)
    title = format.title or format.name
    logs = format.read_paste(text) if format.read_paste else [format.read(text)]
    if format.names_devices:
        return _from_logs(title, logs, options)
    # A crash before the end of the results, or a command line inside a report, may be a test's own output.
    log = with_crash(sum(logs, Log()), _END_OF_RESULTS.split(text)[-1])
    if any(_SUITE_FILTER.search(line[:1000]) for line in junit.REPORTS.sub("", text).splitlines()):
        log = replace(log, filtered=True)
    return _from_suite(title, log, options)


def _from_suite(title: str, log: Log, options: ImportOptions) -> ImportedFile:
    """For a log that names no backend. One suite may cover several: `--backend cuda,vulkan`."""
    names = [name.strip() for name in (options.backend or "").split(",")]
    backends = list(dict.fromkeys(name for name in names if name)) or [""]
    apis = list(map(api_of, backends))
    parts, notes = [], []
    for index, backend in enumerate(backends):
        rows = [row for row in log.rows if index in results.owners(row, apis)]
        if log.rows and not rows:
            raise UsageError(f"every test is named for a backend other than {backend}")
        rows = [results.mark_self_skip(row, backend, backends) for row in rows]
        some_passed = any(row.outcome == "pass" for row in rows)
        if some_passed and (skipped := results.mostly_skipped(rows, backend, backends)):
            rows.append(Row(NOT_RUN, "error", skipped))
            notes.append(f"It does not count as a pass: {records.clean(skipped)}.")
        parts.append(_from_logs(title, [replace(log, rows=rows)], replace(options, backend=backend)))
    runs = [run for part in parts for run in part.runs]
    if any(run.stack.kind != "cpu" for run in runs):
        notes.append('gate cannot check that the card was used: a test that skips itself often prints "ok".')
    return ImportedFile(title, runs, parts[0].notes + notes)


def _from_logs(title: str, logs: list[Log], options: ImportOptions) -> ImportedFile:
    groups = [(log, label, rows) for log in logs for label, rows in _by_device(log).items()]
    gaps = [records.clean(gap, 300) for log in logs if (gap := log.gap or log.stopped_early)]
    if not groups:
        raise UsageError(f"it holds no finished test{': ' + gaps[0] if gaps else ''}")
    stacks = resolve_stacks([_reported_device(log, label) for log, label, _ in groups], options)
    runs = []
    for (log, _, rows), stack in zip(groups, stacks, strict=True):
        untimed = results.with_unique_names((row for row in rows if row.time_us is None), records.clean_name)
        tests = list(map(records.result, untimed))
        run = ImportedResults(
            stack=stack,
            commit=_commit(log.commit, options),
            time=_time(log.time),
            complete=log.complete and not log.stopped_early,
        )
        first, *later = _benchmarks_by_run(rows) or [[]]
        partial = bool(tests) and log.filtered
        selection = log.selection if partial else ""
        runs.append(replace(run, results=tests, benchmarks=first, partial=partial, selection=selection))
        runs += [replace(run, benchmarks=benchmarks) for benchmarks in later]
    notes = [f"It is not complete: {gap}." for gap in gaps[:1]]
    if any(run.partial for run in runs):
        notes.append("It ran only part of its suite, so it does not count as a pass.")
    return ImportedFile(title, runs, notes)


def _by_device(log: Log) -> dict[str, list[Row]]:
    """A row that names no device counts for every device that ran, so that no failure is lost."""
    if not log.rows:
        return {}
    by_label, unlabelled = results.split_by_device(log.rows)
    groups = {label: rows + unlabelled for label, rows in by_label.items()} or {"": unlabelled}
    if log.in_flight and not log.complete and log.rows[-1].name != log.in_flight:
        last = groups.get(log.rows[-1].device) or next(reversed(groups.values()))
        last.append(Row(log.in_flight, "error", "the log ends during this test"))
    return groups


def _reported_device(log: Log, label: str) -> ReportedDevice:
    api, _ = results.parse_label(label)
    return ReportedDevice(api, log.devices.get(label, ""), log.architectures.get(label, ""))


def _benchmarks_by_run(rows: list[Row]) -> list[list[Benchmark]]:
    metrics = [make_metric(row.name, [row.time_us], unit="us") for row in rows if row.time_us is not None]
    return [[records.benchmark(metrics[index]) for index in run] for run in by_run(metrics)]


def _from_benchmarks(format: BenchmarkFormat, text: str, options: ImportOptions) -> ImportedFile:
    reports = format.read_paste(text) if format.read_paste else [format.read(text)]
    if not format.reports_crashes:  # text inside the JSON is no crash
        reports[-1] = replace(reports[-1], crash=crash_in(text.rpartition("}")[2]))
    devices = [
        ReportedDevice(run.backend, run.device, run.architecture, run.driver, run.compiler, run.build_flags)
        for run in reports
    ]
    runs = []
    for report, stack in zip(reports, resolve_stacks(devices, options), strict=True):
        cards = report.device.count(CARD_SEPARATOR) + 1
        axes = {"gpus": str(cards)} if cards > 1 else {}
        metrics = [replace(metric, axes=metric.axes | axes) for metric in report.metrics]
        runs.append(
            ImportedResults(
                stack=stack.model_copy(update={"env": _recorded(report.env)}),
                uuid=report.uuid,
                commit=_commit(report.commit, options),
                time=_time(report.time),
                complete=not report.crash,
                benchmarks=list(map(records.benchmark, metrics)),
            )
        )
    crashes = [records.clean(report.crash, 200) for report in reports if report.crash]
    valueless = [benchmark for run in runs for benchmark in run.benchmarks if benchmark.value is None]
    notes = [f"It is not complete: it ends in a crash or a cancellation ({line})." for line in crashes[:1]]
    notes += [f"{benchmark.name} has no value: {benchmark.reason}." for benchmark in valueless[:5]]
    return ImportedFile(format.title or format.name, runs, notes)


def _recorded(env: dict[str, str]) -> dict[str, str]:
    """As in gate's own runs, a variable that only finds a program or a device is not part of the stack."""
    kept = sorted(name for name in env if not any(fnmatchcase(name, pattern) for pattern in LOCATING))
    return {name: records.variable(name, without_folders(env[name])) for name in kept}


def _commit(printed: str, options: ImportOptions) -> str:
    """A program prints llama.cpp's commit, which need not be the project's, so --commit comes first."""
    return "" if options.commit else known(printed)


def _time(printed: str) -> datetime | None:
    with suppress(UsageError):
        return csv_files.parse_date(printed) if printed else None
    return None
