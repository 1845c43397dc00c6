"""A thread as `gh pr view --comments` or `gh issue view --comments` prints it into a pipe.

gate's own run files, which are stored as they are.

Reading a file, and telling its format from its content.
"""

import csv
import json
import re
import sys
import unicodedata
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gate.engine.errors import UsageError
from gate.engine.records import FORMAT, Run
from gate.runners.importer import outputs
from gate.runners.importer.csv_files import read_sheet
from gate.runners.importer.records import ImportedFile, ImportOptions, as_runs
from gate.runners.importer.stacks import NeedsOption
from gate.runners.importer.tables import read_table
from gate.runners.parsers.logs import plain
from gate.runners.parsers.metrics import Unreadable, objects
from gate.runners.system.text import decode

_HEADING = re.compile(r"^author:[ \t]+(\S{1,100})\n(?=association:[ \t])", re.M)


MAX_ID_CHARS = 64
_PASTED = re.compile(r'\{\s*"repository":\s*"[^"\n]{0,500}",\s*"commit":[^,]{1,80},\s*"tree":')


MAX_BYTES = 128 << 20
_RUN_FILE = "run file"
_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_MARGIN = re.compile(
    r"^(?:(?:> ?)+|[\d-]{10}T[\d:.]{16}Z )", re.M
)  # a quotation's, or a GitHub Actions log's
_CARGO = (
    r"^ {0,40}(?:running \d+ tests? *$|test \S+ \.\.\. (?:ok|FAILED)|error: could not compile)",
    r"test result: (?:ok|FAILED)\.",
)
_BACKEND_OPS = (
    r"\b[A-Z][A-Z0-9_]{1,60}\(\w+=\S{0,1000}\):.{0,500}(?:OK|FAIL|not supported|runs - )",
    r"Testing \d+ (?:devices|backends)|\d backends passed",
    r"test_backend_ops \(|(?i:backend.name\W+op.name|op.name\W+backend.name)",
    r'","(?:test|perf|support)","[01]","',
)
_LLAMA_BENCH = (
    r'(?i:avg.ts\W+stddev|stddev.ts\W+avg)|avg_ts|"model_n_params"',
    r"(?i:test[ *]*\|[ *]*t/s)|\| *(?:pp|tg) ?\d+[^|\n]{0,40}\|[^|\n]{1,40}±",
)
# A test may print such JSON, so these count only where nothing else does.
_TIMINGS = {
    r'"library_build_type"|"real_time"': "google-benchmark",
    r'"machine_info"': "pytest-benchmark",
    r'^ *\{(?=.{0,2000}"name" *:).{0,2000}"(?:value|samples)" *:': "jsonl",
}


@dataclass(frozen=True)
class PastedComment:
    number: int  # from 1; the text before the first comment is 0
    author: str
    text: str

    def __str__(self) -> str:
        return f"comment {self.number} by {self.author}" if self.number else "before comment 1"


def comments_of(text: str) -> list[PastedComment]:
    """Empty if the text is no thread."""
    opening, *rest = _HEADING.split(text)
    comments = [
        PastedComment(number, *pair) for number, pair in enumerate(zip(rest[::2], rest[1::2], strict=True), 1)
    ]
    return [PastedComment(0, "", opening), *comments] if comments else []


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


# One comment may hold the output of several of these programs, so each whose signs show is read.
_PROGRAMS = {
    _CARGO: outputs.read_cargo,
    _BACKEND_OPS: outputs.read_backend_ops,
    _LLAMA_BENCH: outputs.read_llama_bench,
}


class _NoResults(UsageError):
    """The text holds nothing that gate reads, as most comments do."""


@dataclass(frozen=True)
class Imported:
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


def read_file(path: Path, given: ImportOptions, root: Path) -> list[Run]:
    """All of the file, or a UsageError. `root` is the project, in whose repository commits are looked up."""
    runs = []
    for found in read_input(path, given, root):
        if isinstance(found, ImportRefused):
            raise UsageError(str(found))
        runs += found.runs
    return runs


def read_input(
    path: Path, given: ImportOptions, root: Path, *, comment: int | None = None
) -> list[Imported | ImportRefused]:
    """One item for a file, or one for each comment of a thread that has results. `-` is standard input."""
    try:
        text = _text(path)
        if is_run_file(text):
            return [Imported(str(path), [_RUN_FILE], read_run_files(text), _unused(given))]
        text = unicodedata.normalize("NFC", plain(text))
        if comments := comments_of(text):
            return _read_thread(str(path), comments, given, root, comment)
        if comment is not None:
            raise UsageError("--comment is for the output of `gh pr view --comments`, and this is not that")
        return [_read(str(path), text, given, root)]
    except (UsageError, Unreadable) as error:
        return [ImportRefused(str(path), str(error))]


def _read_thread(
    source: str, comments: list[PastedComment], given: ImportOptions, root: Path, chosen: int | None
) -> list[Imported | ImportRefused]:
    """Each comment stands alone, so that one person's results never get another's card or driver."""
    found: dict[PastedComment, Imported | ImportRefused] = {}
    for comment in (one for one in comments if chosen in (None, one.number)):
        with suppress(_NoResults):
            found[comment] = _read(f"{source}, {comment}", comment.text, given, root)
    if not found:
        raise UsageError(f"{'no comment holds' if chosen is None else f'comment {chosen} holds no'} results")
    if (given.card or given.driver) and len({comment.author for comment in found}) > 1:
        raise UsageError(
            "it holds several people's results, which one --card or --driver cannot describe; "
            f"choose a comment with --comment, from {', '.join(str(one.number) for one in found)}"
        )
    return [
        replace(one, cause=f"{one.cause}, with --comment {comment.number}")
        if isinstance(one, ImportRefused) and one.needs_option and chosen is None
        else one
        for comment, one in found.items()
    ]


def _read(source: str, text: str, given: ImportOptions, root: Path) -> Imported | ImportRefused:
    found: list[ImportedFile] = []
    try:
        pasted, rest = pasted_run_files(_MARGIN.sub("", text))
        with suppress(_NoResults) if pasted else nullcontext():
            found = _claims(rest if pasted else text, given)
        runs = [run for one in found for run in as_runs(one, given, root)]
    except _NoResults:
        raise
    except (UsageError, Unreadable, csv.Error) as error:
        return ImportRefused(source, str(error), needs_option=isinstance(error, NeedsOption))
    undated = not given.date and any(claim.time is None for one in found for claim in one.claims)
    notes = [note for one in found for note in one.notes]
    notes += ["Results without a date are dated today; --date gives another."] * undated
    formats = [one.format for one in found]
    if pasted:
        return Imported(source, [_RUN_FILE, *formats], pasted + runs, _unused(given) + notes)
    return Imported(source, formats, runs, notes)


def _unused(given: ImportOptions) -> list[str]:
    return [] if given == ImportOptions() else ["A run file is stored as it is, whatever the options."]


def _text(path: Path) -> str:
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB")
    if data.startswith(_PACKED):
        raise UsageError(_about_packed(data[-4096:]))
    if not (text := decode(data)).strip():
        raise UsageError("it is empty")
    return text


def _about_packed(end: bytes) -> str:
    """A zip file ends with the names of its entries."""
    if b".npz" in end:
        return "it is an archive with saved cases; unpack it, and run those with `gate replay FILE`"
    if b"origin.npy" in end:
        return "it is a saved case, which holds no results; run it with `gate replay FILE`"
    return "it is a workbook or an archive; save the sheet as CSV, or unpack it"


def _claims(text: str, given: ImportOptions) -> list[ImportedFile]:
    if sheet := read_sheet(text):
        return [read_table(sheet, given)]
    found = []
    if outputs.JUNIT_REPORTS.search(text):
        found.append(outputs.read_junit(text, given))
        text = outputs.without_reports(text)
    text = _MARGIN.sub("", text)
    found += [
        read(text, given) for signs, read in _PROGRAMS.items() if re.search("|".join(signs), text, re.M)
    ]
    if found:
        return found
    if name := next((name for sign, name in _TIMINGS.items() if re.search(sign, text, re.M)), None):
        return [outputs.read_timings(name, text, given)]
    if re.search(r"ggml_(?:vulkan|cuda_init|metal)", text):
        raise _NoResults(
            "it holds ggml's lines about devices, but no results; "
            "join it to the program's standard output, as in `cat err.txt out.txt | gate import -`"
        )
    raise _NoResults(
        "it is in no format that gate reads: a run file, CSV with the columns test and outcome or benchmark "
        "and value, or the output of llama-bench, test-backend-ops, cargo test, JUnit, Google Benchmark or "
        "pytest-benchmark"
    )
