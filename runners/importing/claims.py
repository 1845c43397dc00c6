"""What a file says, before it becomes runs."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from statistics import median

from gate.engine.masking import masked
from gate.engine.records import JUDGED, Outcome, Result, Stack
from gate.engine.records.timings import Benchmark
from gate.runners.environment import looks_secret
from gate.runners.process import MAX_MESSAGE_CHARS
from gate.runners.timing.formats.readings import Metric

MAX_NAME_CHARS = 500
_HOME = re.compile(r"(?<![\w.])(?:/(?:home|Users)/[^/\s]+|/root|[A-Z]:\\Users\\[^\\\n]{1,64})(?=[/\\])")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u200b\ufeff]")


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """What the user says of results, where their file is silent."""

    card: str | None = None
    driver: str | None = None
    backend: str | None = None
    commit: str | None = None
    date: str | None = None


@dataclass(frozen=True, kw_only=True)
class ImportedResults:
    """The results of one commit on one stack. Their device is named when they become a run."""

    stack: Stack
    uuid: str = ""
    commit: str = ""
    time: datetime | None = None
    complete: bool = True
    partial: bool = False  # it ran only part of its suite
    selection: str = ""  # which part, as -k would choose it, where that shows
    results: list[Result] = field(default_factory=list)
    benchmarks: list[Benchmark] = field(default_factory=list)


@dataclass(frozen=True)
class ImportedFile:
    format: str
    claims: list[ImportedResults]
    notes: list[str] = field(default_factory=list)  # what the user should know of how it was read


def clean(text: str, longest: int = MAX_MESSAGE_CHARS) -> str:
    """Without home folders and control characters. Of a long text both ends are kept."""
    text = _HOME.sub("~", masked(_UNPRINTABLE.sub("", text))).strip()
    return text if len(text) <= longest else f"{text[: longest // 3]} [cut] {text[-longest // 2 :]}"


def variable(name: str, value: str) -> str:
    """The value, as it may be stored."""
    return "(hidden)" if looks_secret(name) else clean(value)


def clean_name(text: str) -> str:
    return " ".join(clean(text, MAX_NAME_CHARS).split())


def result(test: str, outcome: Outcome, reason: str, *, count: int = 1, note: str = "") -> Result:
    return Result(
        test=clean_name(test),
        backend="",
        device="",
        outcome=outcome,
        cases=count if outcome in JUDGED else 0,
        reason=clean(reason) or (None if outcome == "pass" else "no reason was given"),
        note=clean(note),
    )


def benchmark(figure: Metric, *, note: str = "") -> Benchmark:
    """Its name holds its axes, so that the name alone finds the cell in other files and at other commits."""
    axes = {clean_name(key): clean_name(value) for key, value in sorted(figure.axes.items())}
    listed = ",".join(f"{key}={_quoted(value)}" for key, value in axes.items())
    samples = list(map(rounded, figure.samples))
    if figure.deviation is not None:
        note = f"standard deviation {figure.deviation:g}" if figure.deviation else "one repetition"
    return Benchmark(
        name=clean_name(figure.name + f"[{listed}]" * bool(axes)),
        device="",
        unit=clean_name(figure.unit),
        better=figure.better,
        value=rounded(median(samples)) if samples else None,
        spread=(min(samples), max(samples)) if len(samples) > 1 else None,
        outcome="error" if figure.problem else "pass",
        reason=clean(f"it {figure.problem}") if figure.problem else "",
        note=clean(note),
        axes=axes,
    )


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if re.search(r'[,="]', value) else value


def rounded(value: float) -> float:
    """Without the noise that a change of unit leaves."""
    return float(f"{value:.12g}")
