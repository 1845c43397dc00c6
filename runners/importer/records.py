"""What a file reports, and the runs that are made of it.

A run's id is a hash of what was reported and nothing else, so a second import changes nothing.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Literal

from gate.engine.errors import UsageError
from gate.engine.records import FORMAT, Code, Result, Run, Stack, TestedDevice
from gate.engine.records.benchmark import Benchmark
from gate.engine.text import masked
from gate.runners.importer import csv_files
from gate.runners.parsers.logs import Row
from gate.runners.parsers.metrics import Metric
from gate.runners.parsers.results import MAX_NAME_CHARS, shorten, to_result
from gate.runners.system.environment import MAX_MESSAGE_CHARS, looks_secret
from gate.runners.system.git import git, is_off_main, repository_name, top_level

ID_PREFIX = "reported-"
MAX_COMMIT_CHARS = 64

_HOME = re.compile(r"(?<![\w.])(?:/(?:home|Users)/[^/\s]+|/root|[A-Z]:\\Users\\[^\\\n]{1,64})(?=[/\\])")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u200b\ufeff]")


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The options of `gate import`, which fill in what a file does not say."""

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
    """All that one parser found in a file."""

    format: str
    runs: list[ImportedResults]
    notes: list[str] = field(default_factory=list)  # what the user should know of how it was read


def _scrub(text: str) -> str:
    """Remove anyone's home folder, passwords and control characters."""
    return _HOME.sub("~", masked(_UNPRINTABLE.sub("", text)))


def clean(text: str, max_chars: int = MAX_MESSAGE_CHARS) -> str:
    return shorten(_scrub(text), max_chars)


def variable(name: str, value: str) -> str:
    """The value, as it may be stored."""
    return "(hidden)" if looks_secret(name) else clean(value)


def clean_name(text: str) -> str:
    return " ".join(clean(text, MAX_NAME_CHARS).split())


def result(row: Row, *, note: str = "") -> Result:
    """Its backend and device are filled in when it becomes part of a run."""
    return to_result(row, _scrub, test=clean_name(row.name), backend="", device="", note=clean(note))


def benchmark(metric: Metric, *, note: str = "") -> Benchmark:
    """Its name holds its axes, so that the name alone identifies it across files and commits."""
    axes = {clean_name(key): clean_name(value) for key, value in sorted(metric.axes.items())}
    listed = ",".join(f"{key}={_quoted(value)}" for key, value in axes.items())
    samples = list(map(rounded, metric.samples))
    if metric.deviation is not None:
        note = f"standard deviation {metric.deviation:g}" if metric.deviation else "one repetition"
    return Benchmark(
        name=clean_name(f"{metric.name}[{listed}]" if axes else metric.name),
        device="",
        unit=clean_name(metric.unit),
        better=metric.better,
        value=rounded(median(samples)) if samples else None,
        spread=(min(samples), max(samples)) if len(samples) > 1 else None,
        outcome="error" if metric.problem else "pass",
        reason=clean(f"it {metric.problem}") if metric.problem else "",
        note=clean(note),
        axes=axes,
    )


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if re.search(r'[,="]', value) else value


def rounded(value: float) -> float:
    """Without the noise that a change of unit leaves."""
    return float(f"{value:.12g}")


def as_runs(file: ImportedFile, options: ImportOptions, root: Path) -> list[Run]:
    repository = repository_name(root) if top_level(root) else ""
    date = csv_files.parse_date(options.date) if options.date else None
    shared = {"repository": repository, "suite": file.format, "gate_version": version("gpu-kernel-gate")}

    @cache
    def code(printed: str) -> tuple[Code, str]:
        """The commit, and its name in run ids. A short hash stays as typed there; HEAD is resolved."""
        spelling = clean_name(printed or options.commit or "")
        name = spelling.removesuffix("-dirty")  # as `git describe` marks uncommitted changes
        is_hash = csv_files.is_hash(name)
        # In someone's file, "main" or "HEAD" does not mean what it means here today.
        described = _code(root, name, f"refs/tags/{name}" if printed and not is_hash else name)
        id_name = name.lower() if is_hash else printed or described.commit or ""
        return described.model_copy(update={"dirty": name != spelling}), id_name + spelling[len(name) :]

    runs = (_run(run, *code(run.commit), run.time or date, shared) for run in file.runs)
    return list({run.id: run for run in runs}.values())


def _code(root: Path, name: str, revision: str) -> Code:
    """A commit that is not in the repository is kept as given."""
    if len(name) > MAX_COMMIT_CHARS:
        raise UsageError(f"the commit {name[:40]!r}... is longer than a hash")
    if not name:
        return Code()
    show = ("show", "--no-patch", "--no-show-signature", "--format=%H %T %cI", "--end-of-options")
    described = (git(root, *show, f"{revision}^{{commit}}", "--") or "").split()
    if len(described) != 3 or ".." in name:
        return Code(commit=csv_files.parse_commit(name))
    commit, tree, committed_at = described
    # Whoever reads the record may have no repository in which to look this up.
    event: Literal["branch", "local"] = "branch" if is_off_main(root, commit) else "local"
    return Code(commit=commit, tree=tree, committed_at=datetime.fromisoformat(committed_at), event=event)


def _run(
    imported: ImportedResults, code: Code, commit: str, time: datetime | None, shared: dict[str, str]
) -> Run:
    backend = imported.stack.backend
    device = TestedDevice(id=f"{backend}:0", uuid=clean_name(imported.uuid), stack=imported.stack)
    fields = {
        "format": FORMAT,
        "id": _id(imported, commit, time),
        "started_at": time or datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0),
        "duration_s": 0.0,
        "bundled": False,
        "profile": "",
        "seed": 0,
        "source": "reported",
        "complete": imported.complete,
        "partial": imported.partial,
        "selection": imported.selection,
        "devices": [device],
        "results": [
            row.model_copy(update={"backend": backend, "device": device.id}) for row in imported.results
        ],
        "benchmarks": [row.model_copy(update={"device": device.id}) for row in imported.benchmarks],
    }
    return Run.model_validate(dict(code) | shared | fields)


def _id(imported: ImportedResults, commit: str, time: datetime | None) -> str:
    """The order of the rows does not matter. The reporter is left out, since a row's note names it."""
    reported = (*imported.results, *imported.benchmarks)
    rows = sorted(row.model_dump_json(exclude_defaults=True, exclude={"reporter"}) for row in reported)
    content = [
        imported.stack.digest,
        imported.uuid,
        commit,
        time and time.isoformat(),
        imported.complete,
        rows,
    ]
    return ID_PREFIX + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
