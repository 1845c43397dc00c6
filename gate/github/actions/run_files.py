"""Run files from the machines that ran a change's code. They give results, and decide nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gate.engine.acceptance import accepting
from gate.engine.errors import UsageError
from gate.engine.gating import Owed
from gate.engine.leases import LARGEST_RESULT_BYTES
from gate.engine.records import Run
from gate.engine.words import PLACEHOLDER
from gate.github.actions.events import Subject
from gate.runners.importing.run_files import read_run_files
from gate.runners.text import read_source
from gate.runners.timing.formats.readings import Unreadable

MOST_FILES = 1000


@dataclass(frozen=True)
class Received:
    runs: list[Run]
    unusable: list[Owed]  # each file that holds no run, and each runner that sent none


def receive(paths: Sequence[Path], runners: Sequence[str] = ()) -> Received:
    """A runner's file is named LABEL.json or LABEL.ATTEMPT.json. A folder that is not there is empty."""
    files = list(dict.fromkeys(file for path in paths for file in _files(path)))
    if len(files) > MOST_FILES:
        raise UsageError(f"there are {len(files):,} run files, and the limit is {MOST_FILES:,}")
    runs, unusable = [], []
    for file in files:
        try:
            runs += _read(file)
        except UsageError as error:
            unusable.append(Owed("given_up", reason=str(error), name=file.name))
    heard = {name for file in files for name in (file.stem, file.stem.rpartition(".")[0])}
    silent = [label for label in runners if label not in heard]
    unusable += [Owed("given_up", reason="no run file has come from it", name=label) for label in silent]
    return Received(list({run.digest: run for run in runs}.values()), unusable)


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from sorted(path.rglob("*.json"))
    elif path.exists() or path.suffix == ".json":
        yield path


def _read(file: Path) -> list[Run]:
    try:
        if file.stat().st_size > LARGEST_RESULT_BYTES or not file.is_file():
            raise UsageError(f"it is not a file of at most {LARGEST_RESULT_BYTES >> 20} MiB")
        return [Run.model_validate_json(run.model_dump_json()) for run in read_run_files(read_source(file))]
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    except Unreadable as error:
        raise UsageError(str(error)) from None
    except ValueError:  # such as half of a surrogate pair, which could be neither kept nor posted
        raise UsageError("it holds text that is not Unicode") from None


def as_evidence(run: Run, subject: Subject) -> Run:
    """Filed as the event has it, and without any acceptance that the file grants itself."""
    filing = {
        "repository": subject.repository,
        "event": "branch" if subject.kind == "queue" else subject.kind,
        "pr": subject.pull.number if subject.pull and subject.kind == "pr" else None,
        "branch": None if subject.is_change else subject.branch or None,
        # The workflow leaves out the starter's placeholder, which is none of the project's tests.
        "selection": "" if run.selection == f"not {PLACEHOLDER}" else run.selection,
    }
    if run.commit != subject.commit:
        return run
    return accepting(run, ()).model_copy(update=filing | {"base": None})
