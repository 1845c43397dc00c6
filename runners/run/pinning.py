"""`gate run --pin-failures`: turning a run's failures into `[[known_failure]]` entries of gate.toml."""

import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

from gate.engine.errors import UsageError
from gate.engine.judging.error_messages import complaints_in
from gate.engine.records import FAILING, Result, Run
from gate.engine.selection import MAX_EXPRESSION_CHARS, is_word
from gate.runners.config.load import read_config
from gate.runners.config.project import CONFIG_FILE, Project
from gate.runners.job import Job, Observer
from gate.runners.run.known_failures import errors_of, hides_tests, is_whole_command
from gate.runners.run.run import run_job
from gate.runners.system.environment import WorkerContext
from gate.runners.system.text import read_source

CASES_FOLDER = "known_failures"
MAX_ROUNDS = 5  # an entry can uncover another failure
MAX_REASON_CHARS = 200

Entry = dict[str, str | list[str]]


@dataclass(frozen=True)
class Pinned:
    entries: int
    still_failing: list[str]  # test ids


def pin_failures(run: Run, job: Job, context: WorkerContext, observer: Observer) -> Pinned:
    """Add entries and rerun the failed tests, until they are all excused or no entry helps."""
    written: list[Entry] = []
    for _ in range(MAX_ROUNDS):
        failed = [result for result in run.results if result.outcome in FAILING]
        entries = [entry for result in failed for entry in _entries(result, run, job.project)]
        if not (entries := [entry for entry in entries if entry not in written]):
            break
        _append(job.project, entries)
        written += entries
        tests = [result.test for result in failed]
        selection = " or ".join(tests)
        if len(selection) > MAX_EXPRESSION_CHARS or not all(map(is_word, tests)):
            selection = job.selection
        job = replace(job, project=Project.containing(job.project.root), build=False, selection=selection)
        observer.note("running the failed tests again, with the new entries")
        run = run_job(job, context, observer)
    unexcused = [result.test for result in run.results if result.outcome in (*FAILING, "error")]
    return Pinned(len(written), unexcused)


def _entries(result: Result, run: Run, project: Project) -> Iterator[Entry]:
    """An entry is limited to the card that it was seen on, since another may fail in another way."""
    stack = run.stack_of(result)
    words = [word for word in re.split(r"[\s()]+", result.test) if is_word(word)]
    test: Entry = {"test": " and ".join(words)}
    cards: Entry = {"cards": [stack.card]} if stack.kind != "cpu" else {}
    if not result.failure and not (is_whole_command(result) or hides_tests(result)):
        complaints = (line[0] for line in complaints_in(result.whole_reason) if result.whole_output)
        for error in dict.fromkeys(filter(None, map(str.strip, chain(errors_of(result), complaints)))):
            yield test | {"reason": _first_line(error), "message": re.escape(_first_line(error))} | cards
    for each in (result, *result.further):
        if (failure := each.failure) and failure.file:
            (folder := project.root / CASES_FOLDER).mkdir(exist_ok=True)
            shutil.copy(saved := project.home / failure.file, folder)
            case = f"{CASES_FOLDER}/{saved.name}"
            where: Entry = {"where": failure.region} if failure.region else {}
            reason = _first_line("; ".join(failure.diagnosis) or each.reason or "")
            yield test | {"reason": reason, "case": case} | where | cards


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:MAX_REASON_CHARS]


def _append(project: Project, entries: list[Entry]) -> None:
    """Add to the end of gate.toml. If the result does not read, put it back."""
    path = project.root / CONFIG_FILE
    before = path.read_bytes() if path.exists() else b""
    lines = read_source(path).splitlines() if before else []
    for entry in entries:
        lines += ["", "[[known_failure]]"]
        lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items()]
    path.write_text(
        "\n".join(lines).lstrip("\n") + "\n", "utf-8", newline="\r\n" if b"\r\n" in before else "\n"
    )
    try:
        read_config(path)
    except UsageError as error:
        path.write_bytes(before)
        raise UsageError(f"no known failure was added, because the result would not read: {error}") from None
