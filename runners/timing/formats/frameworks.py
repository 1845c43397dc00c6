"""The JSON reports of Google Benchmark and pytest-benchmark."""

import re
from dataclasses import replace
from typing import Any

from gate.runners.commands.formats.logs import plain
from gate.runners.timing.formats.embedded import mapping, objects
from gate.runners.timing.formats.figures import figure, merged, surroundings, text_of
from gate.runners.timing.formats.readings import BenchmarkReport, Metric, Unreadable

JsonEntry = dict[str, Any]


def read_google_benchmark(text: str) -> BenchmarkReport:
    return _together(google_benchmark_runs(text))


def read_pytest_benchmark(text: str) -> BenchmarkReport:
    return _together(pytest_benchmark_runs(text))


def _together(readings: list[BenchmarkReport]) -> BenchmarkReport:
    """A command may run several programs, each with a report of its own."""
    figures = merged(one for reading in readings for one in reading.figures)
    return replace(next((one for one in readings if one.device), readings[0]), figures=figures)


def google_benchmark_runs(text: str) -> list[BenchmarkReport]:
    return list(
        map(_google_benchmark, _reports(text, "context", "run the program with --benchmark_format=json"))
    )


def pytest_benchmark_runs(text: str) -> list[BenchmarkReport]:
    return list(
        map(_pytest_benchmark, _reports(text, "machine_info", "read the file that --benchmark-json writes"))
    )


def _google_benchmark(report: JsonEntry) -> BenchmarkReport:
    """Wall time, which is also where manual timing goes. The processor's time would miss a GPU's work."""
    by_name: dict[str, list[JsonEntry]] = {}
    for entry in report["benchmarks"]:
        if entry.get("aggregate_name") not in ("BigO", "RMS"):
            by_name.setdefault(text_of(entry.get("run_name") or entry["name"]), []).append(entry)
    figures = [_timed(name, entry) for name, group in by_name.items() for entry in _samples(group)]
    context = mapping(report.get("context"))
    known: dict[str, Any] = {
        "build_flags": text_of(context.get("library_build_type")),
        "time": text_of(context.get("date")),
    }
    return BenchmarkReport(figures=merged(figures), **known | surroundings(context))


def _samples(group: list[JsonEntry]) -> list[JsonEntry]:
    """Repetitions, else their median, else their mean. Without any, an entry that has no value."""
    for aggregate in (None, "median", "mean"):
        if chosen := [entry for entry in group if (entry.get("aggregate_name") or None) == aggregate]:
            return chosen
    return [{}]


def _timed(name: str, entry: JsonEntry) -> Metric:
    problem = ""
    if entry.get("error_occurred"):
        problem = f"ended in an error: {text_of(entry.get('error_message')) or 'no message'}"
    elif entry.get("skipped"):
        problem = f"was skipped: {text_of(entry.get('skip_message')) or 'no message'}"
    unit = text_of(entry.get("time_unit")) or "ns"
    found = figure(name, [entry.get("real_time")], unit=unit, problem=problem)
    return replace(found, skipped=bool(entry.get("skipped")) and not entry.get("error_occurred"))


def _pytest_benchmark(report: JsonEntry) -> BenchmarkReport:
    code = mapping(report.get("commit_info"))
    known: dict[str, Any] = {"time": text_of(report.get("datetime"))}
    if re.fullmatch(r"[0-9a-f]{7,}", text_of(code.get("id"))):  # else it is a word, such as "unversioned"
        known["commit"] = text_of(code["id"]) + "-dirty" * bool(code.get("dirty"))
    figures = []
    for entry in report["benchmarks"]:
        stats = mapping(entry.get("stats"))
        rounds = stats.get("data")
        values = rounds if isinstance(rounds, list) and rounds else [stats.get("median", stats.get("mean"))]
        figures.append(figure(text_of(entry.get("fullname") or entry["name"]), values, unit="s"))
        known = surroundings(mapping(entry.get("extra_info"))) | known
    return BenchmarkReport(figures=merged(figures), **known)


def _reports(text: str, sign: str, advice: str) -> list[JsonEntry]:
    """Each report in the text that lists a benchmark."""
    reports = list(objects(plain(text), key="benchmarks", signs=(sign,)))
    if not reports:
        raise Unreadable(f'it holds no JSON object with "benchmarks"; {advice}')
    if not all(isinstance(report["benchmarks"], list) for report in reports):
        raise Unreadable('"benchmarks" is not a list')
    entries = [mapping(entry) for report in reports for entry in report["benchmarks"]]
    if not entries:
        raise Unreadable("the report lists no benchmark")
    for position, entry in enumerate(entries, 1):
        if not entry.get("name"):
            raise Unreadable(f"benchmark {position} of the report has no name")
    return [report for report in reports if report["benchmarks"]]
