"""Benchmark output as JSON (Google Benchmark, pytest-benchmark, one object a line), or read by a pattern."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from gate.engine.records.benchmark import Direction
from gate.runners.parsers.logs import plain
from gate.runners.parsers.metrics import (
    BenchmarkReport,
    Metric,
    Unreadable,
    build_environment,
    json_objects,
    make_metric,
    mapping,
    merged,
    number,
    text_of,
    to_base_unit,
    with_json_floats,
)

JsonEntry = dict[str, Any]

_OBJECT = re.compile(r"""^\s*\{\s*(?:["']|$)|\{\s*"(?:name|value|samples|unit)"\s*:""")
_FLAGS = {"lower_is_better": ("lower", "higher"), "higher_is_better": ("higher", "lower")}
_CLOCKS = ("clock_mhz", "rated_clock_mhz")
_HIGHEST_CLOCK_MHZ = 100_000
_EXAMPLE = '{"name": "decode", "value": 1.5, "unit": "ms"}'
_PRINTED_NUMBER = re.compile(r"(?:(?<![\d,.])\d{1,3}(?:,\d{3})+(?![\d,])|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?")


def read_google_benchmark(text: str) -> BenchmarkReport:
    return _joined(google_benchmark_runs(text))


def read_pytest_benchmark(text: str) -> BenchmarkReport:
    return _joined(pytest_benchmark_runs(text))


def _joined(reports: list[BenchmarkReport]) -> BenchmarkReport:
    """A command may run several programs, each with a report of its own."""
    metrics = merged(metric for report in reports for metric in report.metrics)
    return replace(next((report for report in reports if report.device), reports[0]), metrics=metrics)


def google_benchmark_runs(text: str) -> list[BenchmarkReport]:
    reports = _reports(text, "context", "run the program with --benchmark_format=json")
    return list(map(_google_benchmark, reports))


def pytest_benchmark_runs(text: str) -> list[BenchmarkReport]:
    reports = _reports(text, "machine_info", "read the file that --benchmark-json writes")
    return list(map(_pytest_benchmark, reports))


def _google_benchmark(report: JsonEntry) -> BenchmarkReport:
    """Wall time, which is also where manual timing goes. CPU time would miss a GPU's work."""
    by_name: dict[str, list[JsonEntry]] = {}
    for entry in report["benchmarks"]:
        if entry.get("aggregate_name") not in ("BigO", "RMS"):
            by_name.setdefault(text_of(entry.get("run_name") or entry["name"]), []).append(entry)
    metrics = [_timed(name, entry) for name, group in by_name.items() for entry in _samples(group)]
    context = mapping(report.get("context"))
    fields: dict[str, Any] = {
        "build_flags": text_of(context.get("library_build_type")),
        "time": text_of(context.get("date")),
    }
    return BenchmarkReport(metrics=merged(metrics), **fields | build_environment(context))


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
    metric = make_metric(name, [entry.get("real_time")], unit=unit, problem=problem)
    return replace(metric, skipped=bool(entry.get("skipped")) and not entry.get("error_occurred"))


def _pytest_benchmark(report: JsonEntry) -> BenchmarkReport:
    code = mapping(report.get("commit_info"))
    fields: dict[str, Any] = {"time": text_of(report.get("datetime"))}
    if re.fullmatch(r"[0-9a-f]{7,}", text_of(code.get("id"))):  # else it is a word, such as "unversioned"
        fields["commit"] = text_of(code["id"]) + ("-dirty" if code.get("dirty") else "")
    metrics = []
    for entry in report["benchmarks"]:
        stats = mapping(entry.get("stats"))
        rounds = stats.get("data")
        values = rounds if isinstance(rounds, list) and rounds else [stats.get("median", stats.get("mean"))]
        metrics.append(make_metric(text_of(entry.get("fullname") or entry["name"]), values, unit="s"))
        fields = build_environment(mapping(entry.get("extra_info"))) | fields
    return BenchmarkReport(metrics=merged(metrics), **fields)


def _reports(text: str, sign: str, advice: str) -> list[JsonEntry]:
    """Each report in the text that lists a benchmark."""
    reports = list(json_objects(plain(text), key="benchmarks", signs=(sign,)))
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


@dataclass
class _JsonlRun:
    """The metrics of one run, and what its lines say of the build environment."""

    fields: dict[str, Any] = field(default_factory=dict)
    metrics: list[Metric] = field(default_factory=list)
    keys: set[object] = field(default_factory=set)

    def take(self, record: dict[str, Any], row: Metric | None) -> None:
        if row:
            self.metrics.append(row)
            self.keys.add(row.key)
        self.fields = build_environment(record) | self.fields
        for key in _CLOCKS:
            if (mhz := number(record.get(key))) and 1 <= mhz < _HIGHEST_CLOCK_MHZ:
                self.fields[key] = max(self.fields.get(key, 0), round(mhz))

    def report(self) -> BenchmarkReport:
        if not self.metrics:
            raise Unreadable(f"no line is a JSON object with a name and a value, such as {_EXAMPLE}")
        return BenchmarkReport(metrics=merged(self.metrics), **self.fields)


def read_jsonl(text: str) -> BenchmarkReport:
    """The output of one command, in which a name that comes again is a further sample."""
    rows = _JsonlRun()
    for record, row in _lines(text):
        rows.take(record, row)
    return rows.report()


def jsonl_runs(text: str) -> list[BenchmarkReport]:
    """Text that may hold several runs. Only a name's rows on consecutive lines are samples of one metric."""
    runs, previous, after_text = [_JsonlRun()], None, False
    for record, row in _lines(text):
        run, given = runs[-1], build_environment(record)
        differs = any(run.fields.get(key, value) != value for key, value in given.items())
        announced_again = not row and bool(given.keys() & run.fields.keys())
        if run.metrics and (differs or announced_again):
            runs.append(_JsonlRun())
        elif row and row.key in run.keys and row.key != previous:
            # After other text, or with a device of its own, it may be another machine's run.
            runs.append(_JsonlRun({} if after_text or given else dict(run.fields)))
        runs[-1].take(record, row)
        previous, after_text = row.key if row else None, not record
    return [run.report() for run in [run for run in runs if run.metrics] or runs]


def _lines(text: str) -> Iterator[tuple[dict[str, Any], Metric | None]]:
    """Each line's JSON object, which is empty for other text, and its metric."""
    for position, line in enumerate(plain(text).split("\n"), 1):
        start = _OBJECT.search(line)
        record = _record(line[start.start() :], position) if start else {}
        has_value = "value" in record or "samples" in record
        if has_value and not text_of(record.get("name")):
            raise Unreadable(f'line {position} has a value but no "name"')
        # Any other object is a log line, or gives the device.
        is_metric = has_value or record.keys() >= {"name", "unit"}
        yield record, _row(record) if is_metric else None


def _record(line: str, position: int) -> dict[str, Any]:
    line = with_json_floats(line).strip()
    try:
        record, end = json.JSONDecoder(strict=False).raw_decode(line)
    except (ValueError, RecursionError):
        raise Unreadable(f"line {position} is not one complete JSON object: {line[:80]}") from None
    if "{" in line[end:]:
        raise Unreadable(f"line {position} holds several JSON objects; end each with a newline")
    return {key.lower(): value for key, value in record.items()}


def _row(record: dict[str, Any]) -> Metric:
    samples = record.get("samples")
    value = samples if isinstance(samples, list) and samples else record.get("value")
    axes = {key: record[key] for key in ("type", "batch") if record.get(key) is not None}
    return make_metric(
        text_of(record["name"]),
        value if isinstance(value, list) else [value],
        unit=text_of(record.get("unit")),
        direction=_direction(record),
        axes={key: text_of(value) for key, value in (axes | mapping(record.get("axes"))).items()},
    )


def _direction(record: dict[str, Any]) -> str:
    for key, (if_true, if_false) in _FLAGS.items():
        if flag := text_of(record.get(key)).lower():
            return {"true": if_true, "1": if_true, "false": if_false, "0": if_false}.get(flag, flag)
    return text_of(record.get("direction") or record.get("better"))


def read_regex(
    text: str, pattern: str, *, unit: str = "", better: Direction | None = None
) -> BenchmarkReport:
    """The groups `name`, `unit` and `direction` are optional. Without `value`, the first other is it."""
    try:
        compiled = re.compile(pattern, re.M)
    except re.error as error:
        raise Unreadable(f"the pattern is not a regular expression: {error}") from None
    others = {compiled.groupindex.get(name) for name in ("name", "unit", "direction")}
    first = next((group for group in range(1, compiled.groups + 1) if group not in others), None)
    if (value := compiled.groupindex.get("value", first)) is None:
        raise Unreadable("the pattern has no group for the value; add one, as in (?P<value>[\\d.]+)")
    matches = list(compiled.finditer(plain(text).replace("\r\n", "\n")))
    labels = [_words_before(match, value) for match in matches]
    metrics, differ = [], len(set(labels)) > 1
    for match, label in zip(matches, labels, strict=True):
        groups = {key: text_of(group) for key, group in match.groupdict().items()}
        name = groups.get("name", label if differ else "")
        direction = groups.get("direction") or better or ""
        printed, after = _whole_number(match, value)
        row_unit = groups.get("unit") or _printed_time_unit(after, unit) or unit
        metrics.append(make_metric(name, [printed], unit=row_unit, direction=direction))
    if not metrics:
        raise Unreadable("nothing in it matches the pattern")
    return BenchmarkReport(metrics=merged(metrics))


def _whole_number(match: re.Match[str], value: int) -> tuple[str | None, str]:
    """The value and the text after it. A pattern such as `[0-9.]+` takes only part of 9.5e-06 or 1,100."""
    start, end = match.span(value)
    offset = max(0, start - 40)
    for printed in _PRINTED_NUMBER.finditer(match.string[offset : end + 40] if match[value] else ""):
        if offset + printed.start() <= start and end <= offset + printed.end():
            return printed[0], match.string[offset + printed.end() :][:20]
    return match[value], match.string[end:][:20]


def _printed_time_unit(after: str, declared: str) -> str:
    """The time unit printed after a value. A program may switch from ms to s as it gets slower."""
    word = re.match(r" ?([^\W\d]+)(?![\w/=:])", after)
    return word[1] if word and to_base_unit(word[1])[0] == to_base_unit(declared)[0] == "s" else ""


def _words_before(match: re.Match[str], value: int) -> str:
    """Without a name group, these tell "prefill took 9 ms" from "decode took 1 ms"."""
    before = match.string[max(0, match.start(value) - 200) : max(0, match.start(value))].rpartition("\n")[2]
    return " ".join(re.findall(r"\b[A-Za-z_]\w*", before))
