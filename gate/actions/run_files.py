"""The run files that a workflow's runners upload, and each runner's status.

The files come from machines that ran the change's code, so they give results and decide nothing else.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gate.actions.run_store import StoredRun, key_of
from gate.checks.evaluate import CheckTarget
from gate.engine.errors import UsageError, unknown
from gate.engine.gating.decide import PendingJob, RunnerStatus
from gate.engine.gating.jobs import MAX_RESULT_BYTES
from gate.engine.gating.policy import accepting
from gate.engine.records import Run
from gate.runners.importer.read import read_run_files
from gate.runners.parsers.metrics import Unreadable

MAX_FILES = 1000


@dataclass(frozen=True)
class ReceivedRuns:
    """Runs by runner. A file that matches no listed label counts as a runner of its own."""

    runs: dict[str, list[Run]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # why its newest file holds no run


@dataclass(frozen=True)
class RunnerLabels:
    listed: Sequence[str] = ()  # each must upload a run file
    optional: Sequence[str] = ()
    after: str | None = None  # the only runner whose job is known to have ended; None if all have

    def __post_init__(self) -> None:
        if repeated := next((label for label in self.all if self.all.count(label) > 1), None):
            raise UsageError(f"the runner {repeated!r} is listed twice")
        if self.after is not None and self.after not in self.all:
            raise UsageError(f"--after names an {unknown('runner', self.after, self.all)}")

    @property
    def all(self) -> list[str]:
        return [*self.listed, *self.optional]


def receive(paths: Sequence[Path], labels: Sequence[str] = ()) -> ReceivedRuns:
    """Read files named LABEL.json or LABEL.ATTEMPT.json. A missing folder counts as empty."""
    files = {file: name for path in paths for file, name in _files(path)}
    if len(files) > MAX_FILES:
        raise UsageError(f"there are {len(files):,} run files, and the limit is {MAX_FILES:,}")
    received = ReceivedRuns()
    owners: dict[str, str] = {}  # the label that first sent each run
    senders = {file: _sender(file, name, labels) for file, name in files.items()}
    for file, (runner, _) in sorted(senders.items(), key=lambda item: item[1]):
        try:
            runs = read_runs(file)
            if owner := next((owners[run.id] for run in runs if owners.get(run.id, runner) != runner), None):
                if runner not in labels:
                    continue
                raise UsageError(f"it is a copy of the run that {owner} sent")
        except UsageError as error:
            received.unreadable[runner] = f"{file.name}: {error}"
        else:
            received.runs.setdefault(runner, []).extend(runs)
            received.unreadable.pop(runner, None)
            if runner in labels:
                owners |= {run.id: runner for run in runs}
    return received


def _files(path: Path) -> Iterator[tuple[Path, str]]:
    """Each JSON file at the path, with its name as a report shows it."""
    if path.is_dir():
        yield from ((file, f"{file.relative_to(path.parent)}") for file in sorted(path.rglob("*.json")))
    elif path.exists() or path.suffix == ".json":
        yield path, "/".join(path.parts[-2:])


def _sender(file: Path, name: str, labels: Sequence[str]) -> tuple[str, int]:
    """The runner and the attempt."""
    if file.stem in labels:
        return file.stem, 0
    if not (attempt := re.fullmatch(r"(.+)\.(\d{1,9})", file.stem)):
        return name, 0
    runner = attempt[1] if attempt[1] in labels else str(Path(name).with_name(attempt[1]))
    return runner, int(attempt[2])


def read_runs(file: Path) -> list[Run]:
    try:
        if file.stat().st_size > MAX_RESULT_BYTES or not file.is_file():
            raise UsageError(f"it is not a file of at most {MAX_RESULT_BYTES >> 20} MiB")
        runs = read_run_files(file.read_text("utf-8-sig"))
        return [Run.model_validate_json(run.model_dump_json()) for run in runs]
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    except Unreadable as error:
        raise UsageError(str(error)) from None
    except ValueError:  # such as half of a surrogate pair, which could be neither stored nor posted
        raise UsageError("it holds text that is not Unicode") from None


def stamped(run: Run, target: CheckTarget) -> Run:
    """The run with the event's repository, branch and PR, and without acceptances that it grants itself."""
    if run.commit != target.commit:
        return run
    stamp = {
        "repository": target.repository,
        "event": "branch" if target.event == "queue" else target.event,
        "pr": target.pr,
        "branch": None if target.is_change else target.branch or None,
    }
    return accepting(run, ()).model_copy(update=stamp)


def runners_of(
    labels: RunnerLabels, received: ReceivedRuns, stored: Sequence[StoredRun]
) -> list[RunnerStatus]:
    """`stored` includes the runs just received. Those of a runner that is no longer listed still count."""
    names = dict.fromkeys([*labels.all, *received.runs, *received.unreadable])
    runners = []
    for name in names:
        runs = [entry.run for entry in stored if entry.runner == key_of(name)]
        if name in received.unreadable:
            jobs = [PendingJob("unreadable", reason=received.unreadable[name], name=name)]
        else:
            jobs = [] if runs else [_missing_job(name, labels)]
        runners.append(RunnerStatus(name, "optional" if name in labels.optional else "listed", runs, jobs))
    keys = set(map(key_of, names))
    return [
        *runners,
        RunnerStatus("", "optional", [entry.run for entry in stored if entry.runner not in keys]),
    ]


def _missing_job(name: str, labels: RunnerLabels) -> PendingJob:
    if labels.after in (None, name):
        return PendingJob("given_up", reason="no run file has come from it", name=name)
    return PendingJob("offline" if name in labels.optional else "waiting", name=name)
