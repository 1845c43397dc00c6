"""Reading a file, and telling its format from its content."""

import csv
import re
import sys
import unicodedata
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from gate.engine.errors import UsageError
from gate.engine.records import Run
from gate.runners.commands.formats.logs import plain
from gate.runners.importing import outputs, transcripts
from gate.runners.importing.claims import ImportedFile, ImportOptions
from gate.runners.importing.run_files import is_run_file, pasted_run_files, read_run_files
from gate.runners.importing.runs import as_runs
from gate.runners.importing.sheets import read_sheet
from gate.runners.importing.stacks import NeedsOption
from gate.runners.importing.tables import read_table
from gate.runners.importing.threads import PastedComment, comments_of
from gate.runners.text import decode
from gate.runners.timing.formats.readings import Unreadable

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
# One comment may hold the output of several of these programs, so each whose signs show is read.
_PROGRAMS = {
    _CARGO: outputs.read_cargo,
    _BACKEND_OPS: outputs.read_backend_ops,
    _LLAMA_BENCH: outputs.read_llama_bench,
}
# A test may print such JSON, so these count only where nothing else does.
_TIMINGS = {
    r'"library_build_type"|"real_time"': "google-benchmark",
    r'"machine_info"': "pytest-benchmark",
    r'^ *\{(?=.{0,2000}"name" *:).{0,2000}"(?:value|samples)" *:': "jsonl",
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
    if transcripts.JUNIT_REPORTS.search(text):
        found.append(outputs.read_junit(text, given))
        text = transcripts.without_reports(text)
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
