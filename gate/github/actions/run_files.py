"""Run files from the machines that ran a change's code. They give results, and decide nothing else."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gate.checks.target import CheckTarget
from gate.engine.acceptance import accepting
from gate.engine.errors import UsageError
from gate.engine.leases import MAX_RESULT_BYTES
from gate.engine.records import Run
from gate.runners.importing.run_files import read_run_files
from gate.runners.text import read_source
from gate.runners.timing.formats.readings import Unreadable

MAX_FILES = 1000


@dataclass(frozen=True)
class ReceivedRuns:
    """By runner. A file that no listed label names stands for a runner of its own."""

    runs: dict[str, list[Run]] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # why its newest file holds no run


def receive(paths: Sequence[Path], labels: Sequence[str] = ()) -> ReceivedRuns:
    """A runner's file is named LABEL.json or LABEL.ATTEMPT.json. A folder that is not there is empty."""
    files = {file: name for path in paths for file, name in _files(path)}
    if len(files) > MAX_FILES:
        raise UsageError(f"there are {len(files):,} run files, and the limit is {MAX_FILES:,}")
    received = ReceivedRuns()
    owners: dict[str, str] = {}  # the label that first sent each run
    senders = {file: _sender(file, name, labels) for file, name in files.items()}
    for file, (runner, _) in sorted(senders.items(), key=lambda item: item[1]):
        try:
            runs = _read(file)
            if twin := next((owners[run.id] for run in runs if owners.get(run.id, runner) != runner), None):
                if runner not in labels:
                    continue
                raise UsageError(f"it is a copy of the run that {twin} sent")
        except UsageError as error:
            received.unreadable[runner] = f"{file.name}: {error}"
        else:
            received.runs.setdefault(runner, []).extend(runs)
            received.unreadable.pop(runner, None)
            if runner in labels:
                owners |= {run.id: runner for run in runs}
    return received


def _files(path: Path) -> Iterator[tuple[Path, str]]:
    """Each with its path as a report shows it."""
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


def _read(file: Path) -> list[Run]:
    try:
        if file.stat().st_size > MAX_RESULT_BYTES or not file.is_file():
            raise UsageError(f"it is not a file of at most {MAX_RESULT_BYTES >> 20} MiB")
        return [Run.model_validate_json(run.model_dump_json()) for run in read_run_files(read_source(file))]
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    except Unreadable as error:
        raise UsageError(str(error)) from None
    except ValueError:  # such as half of a surrogate pair, which could be neither kept nor posted
        raise UsageError("it holds text that is not Unicode") from None


def filed_under(run: Run, target: CheckTarget) -> Run:
    """As the event has it, and without any acceptance that the file grants itself."""
    if run.commit != target.commit:
        return run
    filing = {
        "repository": target.repository,
        "event": "branch" if target.event == "queue" else target.event,
        "pr": target.pr,
        "branch": None if target.is_change else target.branch or None,
    }
    return accepting(run, ()).model_copy(update=filing)
