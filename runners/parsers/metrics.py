"""What a parser finds in a benchmark program's output, and the helpers for units, numbers and JSON.

A bad value spoils its own metric and no other.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gate.engine.records.benchmark import Direction
from gate.engine.text import possessive

MAX_FALSE_STARTS = 1000  # places that look like the start of a JSON object, and are not

_SECONDS = {
    r"ps|picoseconds?": 1e-12,
    r"ns|nsecs?|nanos|nanoseconds?": 1e-9,
    r"[uµμ](?:s|secs?)|micros|microseconds?": 1e-6,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hours?": 3600.0,
}
_PER = re.compile(r"/|[ _]per[ _]")
_RATE = re.compile(r"[kmgtp]?(?:fl)?ops|[kmgt]?bps|[tfqri]ps")
_DIRECTIONS: dict[Direction, re.Pattern[str]] = {
    "lower": re.compile(r"(?:low(?:er)?|less|small(?:er)?|down|min(?:imi[sz]e|imum)?)(?:(?:is)?better)?"),
    "higher": re.compile(
        r"(?:high(?:er)?|more|bigger|larger|greater|up|max(?:imi[sz]e|imum)?)(?:(?:is)?better)?"
    ),
}
_START = re.compile(r'\{\s*"')
_IN_A_STRING = possessive(r'[^"\\\n]|\\.')
_C_FLOAT = re.compile(rf'("{_IN_A_STRING}"?)|-?\b(?:(nan)(?:\(ind\))?|inf)(?=\s*[,\]}}])')
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_BUILD_ENVIRONMENT = ("backend", "device", "uuid", "driver", "compiler", "build_flags")


class Unreadable(Exception):
    """The output is not in the format, or is cut short. The message names the cause and the line."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    """One row. Its name and axes together tell it from every other row of the output."""

    name: str  # such as "pp512" or "BM_matmul/4096"
    axes: dict[str, str] = field(default_factory=dict)  # such as {"model": "llama 7B Q4_0", "fa": "1"}
    unit: str
    better: Direction
    samples: tuple[float, ...] = ()  # each finite and above zero; empty only with a problem
    problem: str = ""  # why the row has no value, in words that follow its name: "is NaN"
    skipped: bool = False  # the problem is that the program chose not to time it
    deviation: float | None = None  # the standard deviation, where the one sample is a mean of several

    @property
    def key(self) -> tuple[str, frozenset[tuple[str, str]]]:
        return self.name, frozenset(self.axes.items())


@dataclass(frozen=True, kw_only=True)
class BenchmarkReport:
    """One run's metrics, and what its output says of the build environment. Unknown fields are empty."""

    metrics: list[Metric]
    backend: str = ""  # in lower case; "cpu" where a GPU build shows that it found no device
    device: str = ""  # the card's name, as printed
    uuid: str = ""
    driver: str = ""
    compiler: str = ""
    build_flags: str = ""
    architecture: str = ""
    commit: str = ""  # of the program that was timed, as printed
    time: str = ""  # when it ran, as printed
    clock_mhz: int = 0  # the highest that it printed
    rated_clock_mhz: int = 0
    env: dict[str, str] = field(default_factory=dict)  # set on a command line that the text shows
    crash: str = ""  # the line that shows that the program died before its end


def _seconds(unit: str) -> float | None:
    word = unit.strip().lower()
    return next((factor for names, factor in _SECONDS.items() if re.fullmatch(names, word)), None)


def to_base_unit(unit: str) -> tuple[str, float]:
    """Seconds for any time, also per something ("ms/token"), with the factor that converts a value."""
    time, *per = _PER.split(unit, maxsplit=1)
    factor = _seconds(time)
    if factor is None or (per and _seconds(per[0])):  # "MS/s" counts samples
        return unit, 1.0
    return "/".join(["s", *map(str.strip, per)]), factor


def direction_of_unit(unit: str) -> Direction | None:
    """Lower is better for a time, and higher for a rate. None for any other unit."""
    first, *per = _PER.split(unit.lower(), maxsplit=1)
    if (per and _seconds(per[0])) or _RATE.fullmatch(unit.strip().lower()):
        return "higher"
    return "lower" if _seconds(first) else None


def direction_named(words: str) -> Direction | None:
    letters = re.sub(r"[\s_-]", "", words.lower())
    return next((direction for direction, names in _DIRECTIONS.items() if names.fullmatch(letters)), None)


def with_json_floats(text: str) -> str:
    """printf writes nan and inf, where Python's decoder takes NaN and Infinity."""
    if "nan" not in text and "inf" not in text:
        return text
    return _C_FLOAT.sub(lambda match: match[1] or ("NaN" if match[2] else "Infinity"), text)


def json_objects(text: str, *, key: str, signs: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Each outermost object that has `key`. A broken one that shows it, or one of `signs`, is an error."""
    text, decoder = with_json_floats(text), json.JSONDecoder(strict=False)
    position = false_starts = 0
    while start := _START.search(text, position):
        try:
            record, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            read = text[start.start() : error.pos]
            false_starts += 1
            if false_starts > MAX_FALSE_STARTS or any(f'"{sign}"' in read for sign in (key, *signs)):
                cause = "breaks off" if "}" not in text[error.pos :] else f"is broken ({error.msg})"
                raise Unreadable(f"the JSON {cause} at line {error.lineno}") from None
            position = max(error.pos, start.end())
        except (RecursionError, ValueError):
            raise Unreadable("the JSON nests too deeply, or holds a number of thousands of digits") from None
        else:
            if key in record:
                yield record


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    text = str(value).strip()
    try:
        return float(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    except ValueError:
        return None


def without_point_zero(text: str) -> str:
    """Spreadsheets and JSON writers turn 4 into 4.0, which must stay the same setting."""
    return re.sub(r"^(-?\d+)[.,]0+(?:[eE]\+?0+)?$", r"\1", text)


def make_metric(
    name: str,
    values: Sequence[object],
    *,
    unit: str,
    direction: str = "",
    axes: dict[str, str] | None = None,
    problem: str = "",
) -> Metric:
    """Times come out in seconds. `direction` is in the program's own words; without it, the unit decides."""
    better = direction_named(direction) if direction else direction_of_unit(unit)
    common, factor = to_base_unit(unit)
    for value in values or [None]:
        problem = problem or _value_problem(value, factor)
    if not (problem or better):
        problem = _no_direction(direction, unit)
    samples = () if problem else tuple((number(value) or 0.0) * factor for value in values)
    axes = {key: without_point_zero(value) for key, value in (axes or {}).items()}
    return Metric(
        name=name, axes=axes, unit=common, better=better or "lower", samples=samples, problem=problem
    )


def _value_problem(value: object, factor: float) -> str:
    if value is None or value == "":
        return "has no value"
    if (parsed := number(value)) is None:
        return f"is {str(value)[:40]!r}, which is not a number"
    scaled = parsed * factor
    if not math.isfinite(scaled):
        return "is NaN" if math.isnan(scaled) else "is infinite"
    return "is zero" if scaled == 0 else "is negative" if scaled < 0 else ""


def _no_direction(given: str, unit: str) -> str:
    if given:
        return f'has the direction {given[:40]!r}; write "lower" or "higher"'
    cause = f"its unit {unit[:40]!r} does not show which" if unit else "it has no unit"
    return f'could be better lower or higher, and {cause}; give its direction as "lower" or "higher"'


def merged(metrics: Iterable[Metric]) -> list[Metric]:
    """Join the rows that share a name and axes into one metric with all their samples."""
    groups: dict[object, list[Metric]] = {}
    for metric in metrics:
        groups.setdefault(metric.key, []).append(metric)
    return [_joined(group) if len(group) > 1 else group[0] for group in groups.values()]


def by_run(metrics: Sequence[Metric]) -> list[list[int]]:
    """Group the indices by run. The program prints each row once, so a repeated row starts a new run."""
    runs: dict[int, list[int]] = {}
    seen: Counter[object] = Counter()
    for index, metric in enumerate(metrics):
        seen[metric.key] += 1
        runs.setdefault(seen[metric.key], []).append(index)
    return list(runs.values())


def _joined(group: list[Metric]) -> Metric:
    flawed = next((metric for metric in group if metric.problem), group[0])
    problem = flawed.problem
    if not problem and len({(metric.unit, metric.better) for metric in group}) > 1:
        problem = "is printed several times, with different units or directions"
    samples = () if problem else tuple(sample for metric in group for sample in metric.samples)
    return replace(group[0], samples=samples, problem=problem, skipped=flawed.skipped, deviation=None)


def build_environment(record: Mapping[str, object]) -> dict[str, Any]:
    """The fields of a BenchmarkReport that a JSON object gives under their own names."""
    given = {key: text_of(record.get(key)) for key in _BUILD_ENVIRONMENT}
    return {key: value.lower() if key == "backend" else value for key, value in given.items() if value}


def text_of(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value).strip()
