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
from gate.runners.parsers.metrics import figure, to_common

TableRow = dict[str, str]

_MORE_OF_A_STACK = (
    *("architecture", "reported_name", "compiler", "os", "os_kernel"),
    *("build_flags", "container_image", "power_profile"),
)
_OF_A_RUN = ("date", "commit", "card", "driver", "backend", "env", "uuid", *_MORE_OF_A_STACK)
_NUMBERS = ("value", "min", "max")
_COLUMNS = {
    *_OF_A_RUN,
    *_NUMBERS,
    "test",
    "outcome",
    "reason",
    "benchmark",
    "unit",
    "better",
    "note",
    "source",
    "clock_mhz",
}
_WORDS: dict[Outcome, tuple[str, ...]] = {
    "pass": ("passed", "ok", "success", "✓", "✔", "✅"),
    "fail": ("failed", "failure", "✗", "❌"),
    "crash": ("crashed",),
    "timeout": ("timed_out",),
    "known_failure": ("xfail",),
    "unsupported": ("not_supported",),
    "skipped": ("skip", "ignored", "pending", "not_run"),
}
_OUTCOMES = {word: outcome for outcome in OUTCOMES for word in (outcome, *_WORDS.get(outcome, ()))}


def read_table(sheet: Sheet, given: ImportOptions) -> ImportedFile:
    """Rows of one date, commit and stack make a run. A name that comes again there begins another."""
    if not sheet.rows:
        raise UsageError("it has a header, but no rows")
    reader = _TableReader(sheet, given)
    for line, row in sheet.rows.items():
        try:
            reader.take(row)
        except UsageError as error:
            raise type(error)(f"line {line}: {error}") from None
    others = [name for name in sheet.columns if name not in _COLUMNS]
    use = "are part of each benchmark's name" if "benchmark" in sheet.columns else "were not read"
    notes = [f"These columns {use}: {', '.join(others)}."] * bool(others)
    return ImportedFile("CSV", list(reader.found.values()), notes)


class _TableReader:
    def __init__(self, sheet: Sheet, given: ImportOptions) -> None:
        self.found: dict[tuple[str, int], ImportedResults] = {}
        self._given, self._delimiter = given, sheet.delimiter
        self._origins: dict[tuple[str, ...], tuple[str, ImportedResults]] = {}
        self._seen: Counter[tuple[str, str]] = Counter()
        rows = sheet.rows.values()
        self._day_first = csv_files.day_comes_first({row.get("date", "") for row in rows})
        numbers = {row[name] for row in rows for name in _NUMBERS if name in row}
        self._mark = csv_files.decimal_mark(numbers, sheet.delimiter)

    def take(self, row: TableRow) -> None:
        if "benchmark" in row:
            cell = self._benchmark(row)
            self._claim(row, f"benchmark {cell.name}").benchmarks.append(cell)
        if "test" in row and ("outcome" in row or "benchmark" not in row):
            result = _result(row)
            self._claim(row, f"test {result.test}").results.append(result)
        elif "benchmark" not in row:
            raise UsageError("it names no test or benchmark")

    def _claim(self, row: TableRow, name: str) -> ImportedResults:
        spelt = tuple(row.get(column, "") for column in _OF_A_RUN)
        if spelt not in self._origins:
            origin = self._origin(row)
            self._origins[spelt] = (
                repr((origin.stack.digest, origin.uuid, origin.commit, origin.time)),
                origin,
            )
        key, origin = self._origins[spelt]
        self._seen[key, name] += 1
        if (run := (key, self._seen[key, name])) not in self.found:
            self.found[run] = replace(origin, results=[], benchmarks=[])
        return self.found[run]

    def _origin(self, row: TableRow) -> ImportedResults:
        date = known(row.get("date"))
        return ImportedResults(
            stack=_stack(row, self._given),
            uuid=known(row.get("uuid")).removeprefix("GPU-"),
            commit=_commit(known(row.get("commit"))),
            time=csv_files.parse_date(date, self._day_first) if date else None,
        )

    def _benchmark(self, row: TableRow) -> Benchmark:
        value, least, most = (self._number(row, name) for name in _NUMBERS)
        unit = re.sub(r"(?i)^(?:t|toks?|tokens?)/s(?:ec)?$", "tok/s", row.get("unit", ""))
        axes = {name: cell for name, cell in row.items() if name not in _COLUMNS}
        found = figure(row["benchmark"], [value], unit=unit, direction=row.get("better", ""), axes=axes)
        reporter = records.clean(known(row.get("source")))
        cell = records.benchmark(found, note=_note(row)).model_copy(update={"reporter": reporter})
        if (clock := self._number(row, "clock_mhz")) is not None:
            if not 1 <= clock <= 100_000:
                raise UsageError(f"clock_mhz is {clock:g}; give the card's clock in MHz")
            cell = cell.model_copy(update={"clock_mhz": (round(clock), round(clock))})
        outcome = _outcome(row["outcome"]) if "outcome" in row else "pass"
        if outcome != "pass" or value is None:
            reason = records.clean(row.get("reason", "")) or "no value was reported"
            lost = "skipped" if outcome == "pass" else outcome
            return cell.model_copy(update={"value": None, "outcome": lost, "reason": reason})
        if found.problem and value > 0:
            raise UsageError(
                f"{cell.name} {found.problem.replace('give its direction as', 'add a column `better` with')}"
            )
        if found.problem or (least is None and most is None):
            return cell
        ends = (value if least is None else least, value if most is None else most)
        if not ends[0] <= value <= ends[1]:
            raise UsageError(f"the value {value:g} lies outside its min and max, {ends[0]:g} and {ends[1]:g}")
        return cell.model_copy(
            update={"spread": tuple(records.rounded(end * to_common(unit)[1]) for end in ends)}
        )

    def _number(self, row: TableRow, column: str) -> float | None:
        if not (text := known(row.get(column))) or text.lower() == "pending":
            return None
        return csv_files.parse_quantity(text, self._mark, delimiter=self._delimiter)


def _result(row: TableRow) -> Result:
    return records.result(
        row["test"], _outcome(row.get("outcome", "")), known(row.get("reason")), note=_note(row)
    )


def _outcome(word: str) -> Outcome:
    if outcome := _OUTCOMES.get(re.sub(r"[\s-]+", "_", word.lower().removesuffix("\ufe0f"))):
        return outcome
    raise UsageError(unknown("outcome", word[:40], OUTCOMES) if word else "it has no outcome")


def _note(row: TableRow) -> str:
    source = known(row.get("source"))
    return "; ".join(filter(None, [known(row.get("note")), source and f"source: {source}"]))


def _stack(row: TableRow, given: ImportOptions) -> Stack:
    card, backend = known(row.get("card")) or given.card, known(row.get("backend")) or given.backend
    if not (card and backend):
        lacking = "backend" if card else "card"
        raise NeedsOption(f"it names no {lacking}; fill that in, or give --{lacking}")
    driver = known(row.get("driver")) or given.driver or ""
    more = {name: row.get(name, "") for name in _MORE_OF_A_STACK}
    return stacks.stack(card, backend, driver, env=_variables(known(row.get("env"))), **more)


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
