"""What a file says, before it becomes runs.

From claims to runs. A run's id follows from what was claimed, and from nothing else.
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
from gate.engine.records import FORMAT, JUDGED, Code, Outcome, Result, Run, Stack, TestedDevice
from gate.engine.records.benchmark import Benchmark
from gate.engine.text import masked
from gate.runners.importer import csv_files
from gate.runners.parsers.metrics import Metric
from gate.runners.system.environment import MAX_MESSAGE_CHARS, looks_secret
from gate.runners.system.git import git, is_off_main, repository_name, top_level

MAX_NAME_CHARS = 500
_HOME = re.compile(r"(?<![\w.])(?:/(?:home|Users)/[^/\s]+|/root|[A-Z]:\\Users\\[^\\\n]{1,64})(?=[/\\])")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u200b\ufeff]")


ID_PREFIX = "reported-"
MAX_COMMIT_CHARS = 64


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


def as_runs(found: ImportedFile, given: ImportOptions, root: Path) -> list[Run]:
    repository = repository_name(root) if top_level(root) else ""
    date = csv_files.parse_date(given.date) if given.date else None
    shared = {"repository": repository, "suite": found.format, "gate_version": version("gpu-kernel-gate")}

    @cache
    def code(printed: str) -> tuple[Code, str]:
        """With its name in ids, which stays the same once a hash can be resolved, but follows HEAD."""
        spelling = clean_name(printed or given.commit or "")
        name = spelling.removesuffix("-dirty")  # as `git describe` marks uncommitted changes
        is_hash = csv_files.is_hash(name)
        # In someone's file, "main" or "HEAD" does not mean what it means here today.
        described = _code(root, name, f"refs/tags/{name}" if printed and not is_hash else name)
        lasting = name.lower() if is_hash else printed or described.commit or ""
        return described.model_copy(update={"dirty": name != spelling}), lasting + spelling[len(name) :]

    runs = (_run(claim, *code(claim.commit), claim.time or date, shared) for claim in found.claims)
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
    claim: ImportedResults, code: Code, commit: str, time: datetime | None, shared: dict[str, str]
) -> Run:
    backend = claim.stack.backend
    device = TestedDevice(id=f"{backend}:0", uuid=clean_name(claim.uuid), stack=claim.stack)
    fields = {
        "format": FORMAT,
        "id": _id(claim, commit, time),
        "started_at": time or datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0),
        "duration_s": 0.0,
        "bundled": False,
        "profile": "",
        "seed": 0,
        "source": "reported",
        "complete": claim.complete,
        "partial": claim.partial,
        "selection": claim.selection,
        "devices": [device],
        "results": [
            one.model_copy(update={"backend": backend, "device": device.id}) for one in claim.results
        ],
        "benchmarks": [one.model_copy(update={"device": device.id}) for one in claim.benchmarks],
    }
    return Run.model_validate(dict(code) | shared | fields)


def _id(claim: ImportedResults, commit: str, time: datetime | None) -> str:
    """The same in whatever order the rows stand. A row's note names its reporter."""
    claimed = (*claim.results, *claim.benchmarks)
    rows = sorted(one.model_dump_json(exclude_defaults=True, exclude={"reporter"}) for one in claimed)
    content = [claim.stack.digest, claim.uuid, commit, time and time.isoformat(), claim.complete, rows]
    return ID_PREFIX + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
