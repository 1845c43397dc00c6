"""Reading one input of `gate import`, whose format is told from its content.

It is a run file, a table, programs' output, or a thread of comments that hold any of these.
"""

import csv
import json
import re
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gate.engine.errors import UsageError
from gate.engine.records import FORMAT, Run
from gate.engine.text import listed
from gate.runners.importer.csv_files import read_sheet
from gate.runners.importer.outputs import read_output
from gate.runners.importer.records import ImportedFile, ImportOptions, as_runs
from gate.runners.importer.stacks import NeedsOption
from gate.runners.importer.tables import read_table
from gate.runners.parsers import registry
from gate.runners.parsers.logs import plain, without_margins
from gate.runners.parsers.metrics import Unreadable, json_objects
from gate.runners.system.text import decode

MAX_BYTES = 128 << 20
MAX_ID_CHARS = 64

_RUN_FILE = "run file"
_ARCHIVE_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip or xlsx, xls, gzip
_COMMENT_HEADING = re.compile(r"^author:[ \t]+(\S{1,100})\n(?=association:[ \t])", re.M)
_RUN_FILE_START = re.compile(r'\{\s*"repository":\s*"[^"\n]{0,500}",\s*"commit":[^,]{1,80},\s*"tree":')


@dataclass(frozen=True)
class PastedComment:
    number: int  # from 1; the text before the first comment is 0
    author: str
    text: str

    def __str__(self) -> str:
        return f"comment {self.number} by {self.author}" if self.number else "before comment 1"


class _NoResults(UsageError):
    """The text holds nothing that gate reads, as most comments do."""


@dataclass(frozen=True)
class Imported:
    """The runs in one file or comment."""

    source: str  # the file, and in a thread the comment
    formats: list[str]
    runs: list[Run]  # in the order of the file
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ImportRefused:
    source: str
    cause: str
    needs_option: bool = False  # such as --card

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}"


def read_input(
    path: Path, options: ImportOptions, root: Path, *, comment: int | None = None
) -> list[Imported | ImportRefused]:
    """One item for a file, or one for each comment of a thread that has results. `-` is standard input."""
    try:
        text = _read_text(path)
        if _is_run_file(text):
            return [Imported(str(path), [_RUN_FILE], read_run_files(text), _options_note(options))]
        text = unicodedata.normalize("NFC", plain(text))
        if comments := _comments(text):
            return _read_thread(str(path), comments, options, root, comment)
        if comment is not None:
            raise UsageError("--comment is for the output of `gh pr view --comments`, and this is not that")
        return [_read(str(path), text, options, root)]
    except (UsageError, Unreadable) as error:
        return [ImportRefused(str(path), str(error))]


def _read_thread(
    source: str, comments: list[PastedComment], options: ImportOptions, root: Path, chosen: int | None
) -> list[Imported | ImportRefused]:
    """Each comment is read separately, so that one person's results never get another's card or driver."""
    inputs: dict[PastedComment, Imported | ImportRefused] = {}
    for comment in comments:
        if chosen in (None, comment.number):
            with suppress(_NoResults):
                inputs[comment] = _read(f"{source}, {comment}", comment.text, options, root)
    if not inputs:
        raise UsageError(f"{'no comment holds' if chosen is None else f'comment {chosen} holds no'} results")
    if (options.card or options.driver) and len({comment.author for comment in inputs}) > 1:
        raise UsageError(
            "it holds several people's results, which one --card or --driver cannot describe; "
            f"choose a comment with --comment, from {', '.join(str(comment.number) for comment in inputs)}"
        )
    for comment, item in inputs.items():
        if isinstance(item, ImportRefused) and item.needs_option and chosen is None:
            inputs[comment] = replace(item, cause=f"{item.cause}, with --comment {comment.number}")
    return list(inputs.values())


def _read(source: str, text: str, options: ImportOptions, root: Path) -> Imported | ImportRefused:
    pasted: list[Run] = []
    try:
        pasted, rest = _pasted_run_files(without_margins(text))
        files = _parse(rest if pasted else text, options)
        runs = [run for file in files for run in as_runs(file, options, root)]
    except _NoResults:
        if not pasted:
            raise
        files, runs = [], []
    except (UsageError, Unreadable, csv.Error) as error:
        return ImportRefused(source, str(error), needs_option=isinstance(error, NeedsOption))
    notes = [note for file in files for note in file.notes]
    if not options.date and any(run.time is None for file in files for run in file.runs):
        notes.append("Results without a date are dated today; --date gives another.")
    formats = [file.format for file in files]
    if pasted:
        return Imported(source, [_RUN_FILE, *formats], pasted + runs, _options_note(options) + notes)
    return Imported(source, formats, runs, notes)


def _options_note(options: ImportOptions) -> list[str]:
    return (
        [] if options == ImportOptions() else ["A run file is stored as it is; the options do not change it."]
    )


def _read_text(path: Path) -> str:
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB")
    if data.startswith(_ARCHIVE_MAGIC):
        raise UsageError(_archive_advice(data[-4096:]))
    if not (text := decode(data)).strip():
        raise UsageError("it is empty")
    return text


def _archive_advice(end: bytes) -> str:
    """A zip file ends with the names of its entries."""
    if b".npz" in end:
        return "it is an archive with saved cases; unpack it, and run those with `gate replay FILE`"
    if b"origin.npy" in end:
        return "it is a saved case, which holds no results; run it with `gate replay FILE`"
    return "it is a workbook or an archive; save the sheet as CSV, or unpack it"


def _parse(text: str, options: ImportOptions) -> list[ImportedFile]:
    if sheet := read_sheet(text):
        return [read_table(sheet, options)]
    if files := [read_output(format, part, options) for format, part in registry.detect(text)]:
        return files
    if re.search(r"ggml_(?:vulkan|cuda_init|metal)", text):
        raise _NoResults(
            "it holds ggml's lines about devices, but no results; "
            "join it to the program's standard output, as in `cat err.txt out.txt | gate import -`"
        )
    names = [format.title or format.name for format in registry.FORMATS if format.signature]
    raise _NoResults(
        "it is in no format that gate reads. Those are a run file, CSV with the columns test and outcome "
        f"or benchmark and value, and the output formats {listed(names, most=len(names))}"
    )


def _comments(text: str) -> list[PastedComment]:
    """Split what `gh pr view --comments` or `gh issue view --comments` prints. Empty for other text."""
    opening, *rest = _COMMENT_HEADING.split(text)
    comments = [
        PastedComment(number, *pair) for number, pair in enumerate(zip(rest[::2], rest[1::2], strict=True), 1)
    ]
    return [PastedComment(0, "", opening), *comments] if comments else []


def _is_run_file(text: str) -> bool:
    """A run file that is cut short shows only its first key."""
    start = re.match(r'\s*(?:\[\s*)?\{\s*"(\w+)"', text)
    return start is not None and (start[1] == "repository" or '"gate_version"' in text)


def _pasted_run_files(text: str) -> tuple[list[Run], str]:
    """The run files that stand among other text, and that text: a run's reasons may quote any program."""
    runs: list[Run] = []
    rest, position = [], 0
    while start := _RUN_FILE_START.search(text, position):
        try:
            end = json.JSONDecoder(strict=False).raw_decode(text, start.start())[1]
        except (RecursionError, ValueError):
            end = len(text)  # reading it names the cause
        runs += read_run_files("\n" * text.count("\n", 0, start.start()) + text[start.start() : end])
        rest.append(text[position : start.start()])
        position = end
    return runs, "".join([*rest, text[position:]])


def read_run_files(text: str) -> list[Run]:
    runs = [_run(record) for record in json_objects(text, key="gate_version", signs=("repository", "format"))]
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
        field_name = ".".join(map(str, problem["loc"])) or "the run"
        raise UsageError(f"it is not a valid run file: {field_name}: {problem['msg']}") from None
    if flaw := _flaw(run) or (run.base and _flaw(run.base)):
        raise UsageError(f"it is not a valid run file: {flaw}")
    return run


def _flaw(run: Run) -> str:
    """Why the database could not store the run. gate itself never writes such a file."""
    if not run.id or max(len(run.id), len(run.commit or "")) > MAX_ID_CHARS:
        return f"its id is empty, or its id or commit has more than {MAX_ID_CHARS} characters"
    if any(time and not time.tzinfo for time in (run.started_at, run.committed_at)):
        return "a time has no time zone"
    if len({device.id for device in run.devices}) < len(run.devices):
        return "two devices share an id"
    return "its base has a base" if run.base and run.base.base else ""
