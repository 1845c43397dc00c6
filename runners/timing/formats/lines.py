"""Figures that a project prints itself: one JSON object a line, or text that a pattern picks out."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gate.engine.records.timings import Direction
from gate.runners.commands.formats.logs import plain
from gate.runners.timing.formats.embedded import mapping, with_json_floats
from gate.runners.timing.formats.figures import figure, merged, number, surroundings, text_of
from gate.runners.timing.formats.readings import BenchmarkReport, Metric, Unreadable

_OBJECT = re.compile(r"""^\s*\{\s*(?:["']|$)|\{\s*"(?:name|value|samples|unit)"\s*:""")
_FLAGS = {"lower_is_better": ("lower", "higher"), "higher_is_better": ("higher", "lower")}
_CLOCKS = ("clock_mhz", "rated_clock_mhz")
_HIGHEST_CLOCK_MHZ = 100_000
_EXAMPLE = '{"name": "decode", "value": 1.5, "unit": "ms"}'


@dataclass
class _Rows:
    """The figures of one run, and what its lines say of their surroundings."""

    known: dict[str, Any] = field(default_factory=dict)
    figures: list[Metric] = field(default_factory=list)
    keys: set[object] = field(default_factory=set)

    def take(self, record: dict[str, Any], row: Metric | None) -> None:
        if row:
            self.figures.append(row)
            self.keys.add(row.key)
        self.known = surroundings(record) | self.known
        for key in _CLOCKS:
            if (mhz := number(record.get(key))) and 1 <= mhz < _HIGHEST_CLOCK_MHZ:
                self.known[key] = max(self.known.get(key, 0), round(mhz))

    def reading(self) -> BenchmarkReport:
        if not self.figures:
            raise Unreadable(f"no line is a JSON object with a name and a value, such as {_EXAMPLE}")
        return BenchmarkReport(figures=merged(self.figures), **self.known)


def read_jsonl(text: str) -> BenchmarkReport:
    """The output of one command, in which a name that comes again is a further sample."""
    rows = _Rows()
    for record, row in _lines(text):
        rows.take(record, row)
    return rows.reading()


def jsonl_runs(text: str) -> list[BenchmarkReport]:
    """Text that may hold several runs. Only a name's rows on consecutive lines are samples of one figure."""
    runs, previous, after_text = [_Rows()], None, False
    for record, row in _lines(text):
        run, given = runs[-1], surroundings(record)
        differs = any(run.known.get(key, value) != value for key, value in given.items())
        announced_again = not row and bool(given.keys() & run.known.keys())
        if run.figures and (differs or announced_again):
            runs.append(_Rows())
        elif row and row.key in run.keys and row.key != previous:
            runs.append(_Rows({} if after_text or given else dict(run.known)))  # it may be another machine's
        runs[-1].take(record, row)
        previous, after_text = row.key if row else None, not record
    return [run.reading() for run in [run for run in runs if run.figures] or runs]


def _lines(text: str) -> Iterator[tuple[dict[str, Any], Metric | None]]:
    """Each line's JSON object, which is empty for other text, and its figure."""
    for position, line in enumerate(plain(text).split("\n"), 1):
        start = _OBJECT.search(line)
        record = _record(line[start.start() :], position) if start else {}
        has_value = "value" in record or "samples" in record
        if has_value and not text_of(record.get("name")):
            raise Unreadable(f'line {position} has a value but no "name"')
        is_figure = has_value or record.keys() >= {
            "name",
            "unit",
        }  # else it is a log line, or gives the device
        yield record, _row(record) if is_figure else None


def _record(line: str, position: int) -> dict[str, Any]:
    line = with_json_floats(line).strip()
    try:
        record, end = json.JSONDecoder(strict=False).raw_decode(line)
    except (ValueError, RecursionError):
        raise Unreadable(f"line {position} is not one whole JSON object: {line[:80]}") from None
    if "{" in line[end:]:
        raise Unreadable(f"line {position} holds several JSON objects; end each with a newline")
    return {key.lower(): value for key, value in record.items()}


def _row(record: dict[str, Any]) -> Metric:
    samples = record.get("samples")
    value = samples if isinstance(samples, list) and samples else record.get("value")
    axes = {key: record[key] for key in ("type", "batch") if record.get(key) is not None}
    return figure(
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
    figures, differ = [], len(set(labels)) > 1
    for match, label in zip(matches, labels, strict=True):
        groups = {key: text_of(found) for key, found in match.groupdict().items()}
        name, direction = groups.get("name", label * differ), groups.get("direction") or better or ""
        figures.append(figure(name, [match[value]], unit=groups.get("unit") or unit, direction=direction))
    if not figures:
        raise Unreadable("nothing in it matches the pattern")
    return BenchmarkReport(figures=merged(figures))


def _words_before(match: re.Match[str], value: int) -> str:
    """Without a name group, these tell "prefill took 9 ms" from "decode took 1 ms"."""
    before = match.string[max(0, match.start(value) - 200) : max(0, match.start(value))].rpartition("\n")[2]
    return " ".join(re.findall(r"\b[A-Za-z_]\w*", before))
