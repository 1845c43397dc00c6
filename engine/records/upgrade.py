"""Reading the run files of earlier releases. What is malformed is left for validation to report."""

import re
from contextlib import suppress
from typing import Any

from gate.engine.errors import UsageError
from gate.engine.selection import matcher

# Format 1 held these two facts at the end of a benchmark's note.
_ACCEPTED = re.compile(r"(?:^|; )accepted for this commit$")
_REPORTER = re.compile(r"(?:^|; )source: (.*)", re.S)


def from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held gaps and notes as sentences, and cleared `blocking` for what was accepted."""
    upgraded = record | {"format": 2}
    if isinstance(benchmarks := record.get("benchmarks"), list):
        upgraded["benchmarks"] = [benchmark_from_format_1(one) for one in benchmarks]
    if isinstance(compared := record.get("comparison"), dict):
        compared = compared | {key: _typed(compared[key]) for key in ("gaps", "notes") if key in compared}
        with suppress(AttributeError, KeyError, TypeError, UsageError):
            compared["ratios"] = _with_accepted(compared["ratios"], compared["accepted"])
        upgraded["comparison"] = compared
    return upgraded


def benchmark_from_format_1(benchmark: Any) -> Any:
    if not isinstance(benchmark, dict) or not isinstance(note := benchmark.get("note"), str):
        return benchmark
    if benchmark.get("verdict") == "slower" and _ACCEPTED.search(note):
        return benchmark | {"accepted": True, "note": _ACCEPTED.sub("", note)}
    if named := _REPORTER.search(note):
        return benchmark | {"reporter": named[1]}
    return benchmark


def _typed(sentences: Any) -> Any:
    if not isinstance(sentences, list):
        return sentences
    return [{"kind": "unclassified", "message": sentence} for sentence in sentences]


def _with_accepted(ratios: Any, expressions: Any) -> Any:
    matchers = [matcher(expression) for expression in expressions]
    return [
        ratio | {"accepted": True}
        if ratio.get("verdict") == "outside" and any(matches(ratio["name"]) for matches in matchers)
        else ratio
        for ratio in ratios
    ]
