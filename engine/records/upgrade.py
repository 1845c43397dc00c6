"""Reading the run files of earlier releases."""

from typing import Any

from gate.engine.errors import UsageError
from gate.engine.selection import matcher


def from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held gaps and notes as sentences, and cleared `blocking` for what was accepted.

    Whatever is malformed stays as it is, for validation to report.
    """
    upgraded = record | {"format": 2}
    if not isinstance(compared := record.get("comparison"), dict):
        return upgraded
    compared = compared | {key: _typed(compared[key]) for key in ("gaps", "notes") if key in compared}
    if expressions := compared.get("accepted"):
        compared["ratios"] = _with_accepted(compared.get("ratios", []), "outside", expressions)
        upgraded["benchmarks"] = _with_accepted(record.get("benchmarks", []), "slower", expressions)
    return upgraded | {"comparison": compared}


def _typed(sentences: Any) -> Any:
    if not isinstance(sentences, list):
        return sentences
    return [{"kind": "unclassified", "message": sentence} for sentence in sentences]


def _with_accepted(rows: Any, verdict: str, expressions: Any) -> Any:
    try:
        matchers = [matcher(expression) for expression in expressions]
        return [
            row | {"accepted": True}
            if row.get("verdict") == verdict and any(matches(row["name"]) for matches in matchers)
            else row
            for row in rows
        ]
    except (AttributeError, KeyError, TypeError, UsageError):
        return rows
