"""Results and benchmarks that people keep in a table, one to a row."""

import re
from collections import Counter
from dataclasses import replace

from gate.engine.errors import UsageError, unknown
from gate.engine.records import OUTCOMES, Outcome, Result, Stack
from gate.engine.records.benchmark import Benchmark
from gate.runners.importer import csv_files, records, stacks
from gate.runners.importer.csv_files import Sheet
from gate.runners.importer.records import ImportedFile, ImportedResults, ImportOptions
from gate.runners.importer.stacks import NeedsOption, known
from gate.runners.parsers.logs import Row
from gate.runners.parsers.metrics import direction_of_unit, make_metric, to_base_unit

TableRow = dict[str, str]

_STACK_COLUMNS = (
    *("architecture", "reported_name", "compiler", "os", "os_kernel"),
    *("build_flags", "container_image", "power_profile"),
)
_RUN_COLUMNS = ("date", "commit", "card", "driver", "backend", "env", "uuid", *_STACK_COLUMNS)
_NUMBERS = ("value", "min", "max")
_COLUMNS = {
    *(*_RUN_COLUMNS, *_NUMBERS, "note", "source"),
    *("test", "outcome", "reason"),
    *("benchmark", "unit", "better", "clock_mhz"),
}
_SYNONYMS: dict[Outcome, tuple[str, ...]] = {
    "pass": ("passed", "ok", "success", "✓", "✔", "✅"),
    "fail": ("failed", "failure", "✗", "❌"),
    "crash": ("crashed",),
    "timeout": ("timed_out",),
    "known_failure": ("xfail",),
    "unsupported": ("not_supported",),
    "skipped": ("skip", "ignored", "pending", "not_run"),
}
_OUTCOMES = {word: outcome for outcome in OUTCOMES for word in (outcome, *_SYNONYMS.get(outcome, ()))}


def read_table(sheet: Sheet, options: ImportOptions) -> ImportedFile:
    """Rows of one date, commit and stack make a run. A name that comes again there begins another."""
    if not sheet.rows:
        raise UsageError("it has a header, but no rows")
    reader = _TableReader(sheet, options)
    for line, row in sheet.rows.items():
        try:
            reader.take(row)
        except UsageError as error:
            raise type(error)(f"line {line}: {error}") from None
    others = [name for name in sheet.columns if name not in _COLUMNS]
    use = "are part of each benchmark's name" if "benchmark" in sheet.columns else "were not read"
    notes = [f"These columns {use}: {', '.join(others)}."] if others else []
    return ImportedFile("CSV", list(reader.runs.values()), notes)


class _TableReader:
    def __init__(self, sheet: Sheet, options: ImportOptions) -> None:
        self.runs: dict[tuple[str, int], ImportedResults] = {}
        self._options, self._delimiter = options, sheet.delimiter
        self._origins: dict[tuple[str, ...], tuple[str, ImportedResults]] = {}
        self._seen: Counter[tuple[str, str]] = Counter()
        rows = sheet.rows.values()
        self._day_first = csv_files.day_comes_first({row.get("date", "") for row in rows})
        numbers = {row[name] for row in rows for name in _NUMBERS if name in row}
        self._mark = csv_files.decimal_mark(numbers, sheet.delimiter)

    def take(self, row: TableRow) -> None:
        if "benchmark" in row:
            benchmark = self._benchmark(row)
            self._run_for(row, f"benchmark {benchmark.name}").benchmarks.append(benchmark)
        if "test" in row and ("outcome" in row or "benchmark" not in row):
            result = _result(row)
            self._run_for(row, f"test {result.test}").results.append(result)
        elif "benchmark" not in row:
            raise UsageError("it names no test or benchmark")

    def _run_for(self, row: TableRow, name: str) -> ImportedResults:
        cells = tuple(row.get(column, "") for column in _RUN_COLUMNS)
        if cells not in self._origins:
            origin = self._origin(row)
            key = repr((origin.stack.digest, origin.uuid, origin.commit, origin.time))
            self._origins[cells] = (key, origin)
        key, origin = self._origins[cells]
        self._seen[key, name] += 1
        if (run := (key, self._seen[key, name])) not in self.runs:
            self.runs[run] = replace(origin, results=[], benchmarks=[])
        return self.runs[run]

    def _origin(self, row: TableRow) -> ImportedResults:
        date = known(row.get("date"))
        return ImportedResults(
            stack=_stack(row, self._options),
            uuid=known(row.get("uuid")).removeprefix("GPU-"),
            commit=_commit(known(row.get("commit"))),
            time=csv_files.parse_date(date, self._day_first) if date else None,
        )

    def _benchmark(self, row: TableRow) -> Benchmark:
        value, low, high = (self._number(row, name) for name in _NUMBERS)
        unit = re.sub(r"(?i)^(?:t|toks?|tokens?)/s(?:ec)?$", "tok/s", row.get("unit", ""))
        axes = {name: text for name, text in row.items() if name not in _COLUMNS}
        metric = make_metric(row["benchmark"], [value], unit=unit, direction=row.get("better", ""), axes=axes)
        reporter = records.clean(known(row.get("source")))
        benchmark = records.benchmark(metric, note=_note(row)).model_copy(update={"reporter": reporter})
        if (clock := self._number(row, "clock_mhz")) is not None:
            if not 1 <= clock <= 100_000:
                raise UsageError(f"clock_mhz is {clock:g}; give the card's clock in MHz")
            benchmark = benchmark.model_copy(update={"clock_mhz": (round(clock), round(clock))})
        outcome = _outcome(row["outcome"]) if "outcome" in row else "pass"
        if outcome != "pass" or value is None:
            reason = records.clean(row.get("reason", "")) or "no value was reported"
            lost = "skipped" if outcome == "pass" else outcome
            return benchmark.model_copy(update={"value": None, "outcome": lost, "reason": reason})
        if not (row.get("better") or direction_of_unit(unit)) and value > 0:
            advice = 'add a column `better` with "lower" or "higher"'
            raise UsageError(f"the unit of {benchmark.name} does not show which way is better; {advice}")
        if metric.problem and value > 0:
            raise UsageError(f"{benchmark.name} {metric.problem}")
        if metric.problem or (low is None and high is None):
            return benchmark
        ends = (value if low is None else low, value if high is None else high)
        if not ends[0] <= value <= ends[1]:
            raise UsageError(f"the value {value:g} lies outside its min and max, {ends[0]:g} and {ends[1]:g}")
        spread = tuple(records.rounded(end * to_base_unit(unit)[1]) for end in ends)
        return benchmark.model_copy(update={"spread": spread})

    def _number(self, row: TableRow, column: str) -> float | None:
        if not (text := known(row.get(column))) or text.lower() == "pending":
            return None
        return csv_files.parse_quantity(text, self._mark, delimiter=self._delimiter)


def _result(row: TableRow) -> Result:
    test = Row(row["test"], _outcome(row.get("outcome", "")), known(row.get("reason")))
    return records.result(test, note=_note(row))


def _outcome(word: str) -> Outcome:
    if outcome := _OUTCOMES.get(re.sub(r"[\s-]+", "_", word.lower().removesuffix("\ufe0f"))):
        return outcome
    raise UsageError(unknown("outcome", word[:40], OUTCOMES) if word else "it has no outcome")


def _note(row: TableRow) -> str:
    note, source = known(row.get("note")), known(row.get("source"))
    if not source:
        return note
    return f"{note}; source: {source}" if note else f"source: {source}"


def _stack(row: TableRow, options: ImportOptions) -> Stack:
    card, backend = known(row.get("card")) or options.card, known(row.get("backend")) or options.backend
    if not (card and backend):
        missing = "backend" if card else "card"
        raise NeedsOption(f"it names no {missing}; fill that in, or give --{missing}")
    driver = known(row.get("driver")) or options.driver or ""
    more = {name: row.get(name, "") for name in _STACK_COLUMNS}
    return stacks.make_stack(card, backend, driver, env=_variables(known(row.get("env"))), **more)


def _variables(text: str) -> dict[str, str]:
    variables = {}
    for part in filter(None, re.split(r"[\s;,](?=[A-Za-z_]\w*=)", records.clean(text))):
        if not (setting := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", part.rstrip(" \n;,"), re.S)):
            raise UsageError(f"env is {text[:40]!r}; write it as NAME=value, with spaces between several")
        variables[setting[1]] = records.variable(setting[1], setting[2].strip("\"'"))
    return dict(sorted(variables.items()))


def _commit(text: str) -> str:
    if re.fullmatch(r"\d[.,]\d+e\+?\d+|\de\+\d+", text, re.I):
        raise UsageError(
            f"the commit {text!r} is a hash that a spreadsheet took for a number; type it as text"
        )
    return csv_files.parse_commit(text)
