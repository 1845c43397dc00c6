"""gate's own run files, which are stored as they are."""

import json
import re
from typing import Any

from pydantic import ValidationError

from gate.engine.errors import UsageError
from gate.engine.records import FORMAT, Run
from gate.runners.timing.formats.embedded import objects

MAX_ID_CHARS = 64
_PASTED = re.compile(r'\{\s*"repository":\s*"[^"\n]{0,500}",\s*"commit":[^,]{1,80},\s*"tree":')


def is_run_file(text: str) -> bool:
    """One that is cut short shows only its first key."""
    start = re.match(r'\s*(?:\[\s*)?\{\s*"(\w+)"', text)
    return start is not None and (start[1] == "repository" or '"gate_version"' in text)


def pasted_run_files(text: str) -> tuple[list[Run], str]:
    """The run files that stand among other text, and that text: a run's reasons may quote any program."""
    runs: list[Run] = []
    rest, position = [], 0
    while start := _PASTED.search(text, position):
        try:
            end = json.JSONDecoder(strict=False).raw_decode(text, start.start())[1]
        except (RecursionError, ValueError):
            end = len(text)  # reading it names the cause
        runs += read_run_files("\n" * text.count("\n", 0, start.start()) + text[start.start() : end])
        rest.append(text[position : start.start()])
        position = end
    return runs, "".join([*rest, text[position:]])


def read_run_files(text: str) -> list[Run]:
    runs = [_run(record) for record in objects(text, key="gate_version", signs=("repository", "format"))]
    if not runs:
        raise UsageError("it is JSON, but not a run file; `gate run --json FILE` writes one")
    return runs


def _run(record: dict[str, Any]) -> Run:
    if isinstance(format := record.get("format"), int) and format > FORMAT:
        raise UsageError(f"it is a run file of format {format}, from a newer gate")
    try:
        run = Run.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the run"
        raise UsageError(f"it is not a valid run file: {place}: {problem['msg']}") from None
    for one in filter(None, (run, run.base)):
        if flaw := _flaw(one):
            raise UsageError(f"it is not a valid run file: {flaw}")
    return run


def _flaw(run: Run) -> str:
    """What gate never writes, and the record could not hold."""
    if not run.id or max(len(run.id), len(run.commit or "")) > MAX_ID_CHARS:
        return f"its id is empty, or its id or commit has more than {MAX_ID_CHARS} characters"
    if any(time and not time.tzinfo for time in (run.started_at, run.committed_at)):
        return "a time has no time zone"
    if len({device.id for device in run.devices}) < len(run.devices):
        return "two devices share an id"
    return "its base has a base" if run.base and run.base.base else ""
