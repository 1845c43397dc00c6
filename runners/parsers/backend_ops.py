"""The output of llama.cpp's test-backend-ops: console (both layouts), CSV and SQL.

A failing row has its error text put in front of it, in every form. Standard error, which names the
devices where the CSV and SQL forms do not, may be part of the text.
"""

import csv
import re
from collections import Counter
from dataclasses import replace

from gate.engine.errors import UsageError
from gate.engine.records import FAILING, Outcome
from gate.engine.text import counted
from gate.runners.parsers.ggml_log import GgmlDevices, sql_row
from gate.runners.parsers.logs import Log, Row, cells_of, column_names, lines_of, with_crash

SIGNATURE = re.compile(
    r"\b[A-Z][A-Z0-9_]{1,60}\(\w+=\S{0,1000}\):.{0,500}(?:OK|FAIL|not supported|runs - )"
    r"|Testing \d+ (?:devices|backends)|\d backends passed"
    r"|test_backend_ops \(|(?i:backend.name\W+op.name|op.name\W+backend.name)"
    r'|","(?:test|perf|support)","[01]","'
)
# An unfiltered run lists every op, supported or not, and has always had more than this.
MIN_OPS_UNFILTERED = 20

_TEST = r"[A-Z][A-Z0-9_]{0,60}\((?:\w+=.{0,1000}?)?\)"
_ROW = re.compile(rf"(?<!\w)({_TEST}):")
_ERROR = re.compile(
    r"\[\w+\] (?:(?:ERR|NMSE|MAA) = \S+ >|NaN at|inf (?:sign )?mismatch|nonfinite|not deterministic)"
    r"|sentinel mismatch"
)
_SECTION = re.compile(r"Backend \d+/\d+(?:: (\S+)| \((\S+)\))$")
_SECTION_END = re.compile(r"Backend (\S+): (OK|FAIL)$")
_TALLY = re.compile(r"(\d{1,9})/(\d{1,9}) (tests|backends) passed$")
_SLICE = re.compile(r"FAIL (\w+ slice: .{0,300})")  # checks that print no row, in any form
_CSV_ROW = re.compile(r'"[^"]*","')
_CSV_COLUMNS = ["backend_name", "op_name", "op_params", "test_mode", "supported", "error_message"]
# These find the runs in pasted text.
_RUN_START = re.compile(
    r"^(?=.{0,40}?(?:[Ff]ound \d+ \w+ devices|No devices found|Testing \d+ (?:devices|backends)))", re.M
)
_ANY_ROW = re.compile(
    r'=[^\s=]{0,100}\):|[A-Z]\(\):|","(?:test|perf|support|grad)","|INSERT INTO test_backend_ops'
)
_LLAMA_BENCH_ROW = re.compile(r"t/s|avg_ts")
_FILTER_OPTION = re.compile(r"test-backend-ops(?:\.exe)?(?: +[^\s|;&`]+)*? +(?:-o|-p|--test-file) ")


def read(text: str) -> Log:
    reader = _OpsReader()
    for line in filter(None, lines_of(text)):
        reader.take(line)
    return reader.finish()


class _OpsReader:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.announced = GgmlDevices()
        self.devices: dict[str, str] = {}  # as the output itself describes them
        self.failing: Counter[str] = Counter()  # by device; a total, since a device may have several sections
        self.failing_before = 0  # on this device, when its section began
        self.failed: set[tuple[str, str]] = set()
        self.idle: set[str] = set()  # devices that support none of the selected tests
        self.device = ""
        self.columns: list[str] = []
        self.pending = ""  # a row that has no verdict yet
        self.error_text = ""  # error text that belongs to the next verdict
        self.listing = False  # the lines under "Failing tests:" are being read
        self.unfinished = False  # a console run has begun, and has not ended
        self.ended = False
        self.perf_mode = False
        self.gap = ""
        self.first_record: dict[str, str] = {}  # the first row of the CSV or SQL form

    def take(self, line: str) -> None:
        if "backend_name" in line and "op_name" in line and "INSERT" not in line:
            self.columns = re.findall(r"\w+", line[line.index('"') :] if '"' in line else line)
        elif "INSERT INTO" in line:
            self._take_record(line.partition("INSERT INTO")[0], *sql_row(line))
        elif start := _CSV_ROW.search(line):
            self._take_csv(line[: start.start()], line[start.start() :])
        elif self.columns and line.startswith('"'):
            self._note_gap("a row breaks off")
        elif row := _ROW.search(line):
            self._abandon_row()
            self.unfinished, self.pending = True, row[1]
            self._take_verdict(f"{line[: row.start()].strip()} {line[row.end() :].strip()}".strip())
        elif self.listing and re.fullmatch(_TEST, line):
            if (self.device, line) not in self.failed:
                self._add(line, "fail", "it is listed under the failing tests")
        elif not (self._take_structure(line) or self.announced.take(line)):
            self._take_verdict(line)

    def _note_gap(self, gap: str) -> None:
        self.gap = self.gap or gap

    def _add(self, name: str, outcome: Outcome, reason: str = "", *, count: int = 1, us: str = "") -> None:
        time_us = float(us) if re.fullmatch(r"\d{1,15}\.\d+", us) else None
        device = self.device or self._only_device()
        self.rows.append(Row(name, outcome, reason, device, count, time_us or None))
        if outcome == "fail":
            self.failing[self.device] += count
            self.failed.add((self.device, name))
        self.pending = self.error_text = ""

    def _only_device(self) -> str:
        """The device of an excerpt without headings, if it names exactly one."""
        labels = self.announced.names.keys() | self.devices.keys()
        return labels.pop() if len(labels) == 1 else ""

    def _take_verdict(self, text: str) -> None:
        name = self.pending
        if text.endswith("FAIL"):
            reason = f"{self.error_text} {text.removesuffix('FAIL')}".strip()
            if name or reason or not (self.failed or self.idle):  # else it is the closing FAIL
                self._add(name or "unnamed", "fail", reason or "test-backend-ops reports it as FAIL")
        elif _ERROR.search(text):
            self.error_text = f"{self.error_text} {text}".strip()[-1000:]
        elif name and re.search(r"(?<![A-Za-z])OK$", text):
            self._add(name, "pass")
        elif name and (unsupported := re.search(r"not supported.*", text, re.I)):
            self._add(name, "unsupported", unsupported[0])
        elif name and (timed := re.search(r"\d runs - +(?:(\S+) us/run)?", text)):
            self.perf_mode = True
            self._add(name, "skipped", "perf mode times an op, and does not check it", us=timed[1] or "")
        elif name and re.search(r"SUPPORTED$|skipping", text):
            self._add(name, "skipped", "support mode does not run an op" if "SUPPORTED" in text else text)

    def _abandon_row(self) -> None:
        if self.pending and self.error_text:
            self._add(self.pending, "fail", self.error_text)
        elif self.pending:
            self._note_gap(f"{self.pending} has no verdict")

    def _take_structure(self, line: str) -> bool:
        if section := _SECTION.search(line):
            self.device, self.unfinished = section[1] or section[2], True
            self.failing_before = self.failing[self.device]
        elif line.startswith("Backend name: "):  # the old layout's heading names a registry entry
            self.device = line.removeprefix("Backend name: ")
        elif line.startswith("Device description: "):
            self.devices[self.device] = line.removeprefix("Device description: ")
        elif sliced := _SLICE.match(line):
            self._add(sliced[1], "fail", "test-backend-ops reports it as FAIL")
        elif line.startswith("no test case ran"):  # the program then says FAIL, though no kernel failed
            self._add("unnamed", "error", line[:300])
            self.idle.add(self.device)
        elif line == "Failing tests:":
            self.listing = True
        elif re.fullmatch(r"Testing \d+ (?:devices|backends)", line):
            if self.unfinished:
                self._note_gap("a run ends without its summary")
            self.unfinished = True
        elif end := _SECTION_END.match(line):
            self.device, self.listing = end[1], False
            explained = self.failing[self.device] or self.failing[""] or self.device in self.idle
            if end[2] == "FAIL" and not explained:
                self._add("unnamed", "fail", f"{self.device} failed, and the log names no failing test")
        elif tally := _TALLY.match(line):
            self._take_tally(int(tally[2]) - int(tally[1]), tally[3])
        else:
            return False
        return True

    def _take_tally(self, failures: int, of: str) -> None:
        self._abandon_row()
        self.pending = ""
        if of == "backends":
            self.unfinished, self.ended, self.device = False, True, ""
            if failures > len(self.idle) and not self.failed:
                reason = f"{counted(failures, 'backend')} failed, with no failing test named"
                self._add("unnamed", "fail", reason)
        elif (unnamed := failures - self.failing[self.device] + self.failing_before) > 0:
            reason = f"{counted(unnamed, 'test')} failed whose rows cannot be read"
            self._add("unnamed", "fail", reason, count=unnamed)

    def _take_csv(self, front: str, row: str) -> None:
        values = next(csv.reader([row])) if row.endswith('"') and not row.count('"') % 2 else []
        if not self.columns:
            self._note_gap("the CSV header is missing")
        self._take_record(front, self.columns or _CSV_COLUMNS, values if self.columns else values[:6])

    def _take_record(self, front: str, columns: list[str], values: list[str]) -> None:
        error_text = f"{self.error_text} {front}".strip()
        record = dict(zip(columns, values, strict=False))
        if len(values) != len(columns) or not record.keys() >= set(_CSV_COLUMNS):
            self._note_gap("a row breaks off, or lacks a column")
            if _ERROR.search(error_text) or "test failed" in values:
                self._add("unnamed", "fail", error_text or "test failed")
            return
        self.device, self.ended = record["backend_name"], True
        self.first_record = self.first_record or record
        if record.get("device_description"):
            self.devices[self.device] = record["device_description"]
        name, message = f"{record['op_name']}({record['op_params']})", record["error_message"]
        if _ERROR.search(error_text):
            self._add(name, "fail", error_text)
        elif record["supported"] in ("0", "0.0"):
            self._add(name, "unsupported", f"not supported [{self.device}]")
        elif record["test_mode"] in ("perf", "support") or message.startswith("skipping"):
            self.perf_mode |= record["test_mode"] == "perf"
            reason = f"it was not checked, in {record['test_mode']} mode"
            self._add(name, "skipped", reason, us=record.get("time_us", ""))
        elif message or record.get("passed", "1") != "1":
            self._add(name, "fail", f"{error_text} {message}".strip() or "test failed")
        elif record["supported"] in ("1", "1.0"):
            self._add(name, "pass")
        else:
            self._note_gap(f"{name[:200]} has no verdict")

    def finish(self) -> Log:
        in_flight = self.pending
        if self.error_text:
            self._note_gap("it ends in the middle of a failing row")
            self._add(self.pending or "unnamed", "fail", self.error_text)
        if self.unfinished or not (self.ended or self.columns):
            self._note_gap("it has no closing `backends passed` line")
        self.rows = [row if row.device else replace(row, device=self._only_device()) for row in self.rows]
        return Log(
            self.rows,
            self.gap,
            in_flight,
            {key: name for key, name in (self.announced.names | self.devices).items() if key},
            architectures=self.announced.architectures,
            commit=self.first_record.get("build_commit", ""),
            time=self.first_record.get("test_time", ""),
            untimed_perf=self.perf_mode
            and not any(row.time_us or row.outcome in FAILING for row in self.rows),
        )


def read_paste(text: str) -> list[Log]:
    """A log for each run in pasted text, which may come from several machines."""
    logs = _split_runs(_undo_spreadsheet(text))
    if all(log.complete and not log.rows for log in logs):
        cause = "found no device" if "No devices found" in text else "skipped every backend"
        raise UsageError(f"test-backend-ops {cause} and ran no test, though it prints OK")
    if all(log.untimed_perf for log in logs):
        raise UsageError(
            "in perf mode test-backend-ops checks nothing, and its CSV form has no timings; "
            "use its console or SQL form"
        )
    filtered = any(_FILTER_OPTION.search(line[:1000]) for line in text.splitlines())
    return [_with_selection(replace(log, filtered=filtered)) for log in logs]


def _with_selection(log: Log) -> Log:
    ops = sorted({row.name.partition("(")[0] for row in log.rows if "(" in row.name})
    if log.complete and 0 < len(ops) < MIN_OPS_UNFILTERED:
        return replace(log, filtered=True, selection=" or ".join(ops))
    return log


def _split_runs(text: str) -> list[Log]:
    runs: list[str] = []
    parts: list[str] = []
    for part in _RUN_START.split(text):
        parts.append(part)
        if _ANY_ROW.search(part):
            runs.append(_without_other_machines(parts))
            parts.clear()
    logs, rest = list(map(_read_run, runs)), "".join(parts)
    # What follows the last row may be its standard error, or the start of a run that was cut off.
    if not logs or (rest and (not logs[-1].devices or "Testing " in rest)):
        logs[-1:] = [_read_run("".join(runs[-1:]) + rest)]
    return logs


def _read_run(text: str) -> Log:
    """The CSV and SQL forms have no last line, so only a crash message shows that they are cut short."""
    before, *rows = _ANY_ROW.split(text, maxsplit=1)
    stderr = _RUN_START.split(before)[1:][-1:]  # it may stand in front of the rows
    return with_crash(read(text), "\n".join(stderr + rows))


def _without_other_machines(parts: list[str]) -> str:
    """Drop the device lines of an earlier llama-bench run, if this run has device lines too."""
    start = max((end for end, part in enumerate(parts[:-1], 1) if _LLAMA_BENCH_ROW.search(part)), default=0)
    run = "".join(parts[start:])
    return run if start and read(run).devices else "".join(parts)


def _undo_spreadsheet(text: str) -> str:
    """Put CSV that a spreadsheet has saved back into the form that the program prints."""
    header = re.search(r"^(?!.*INSERT INTO).{0,300}\bop.name\W*?([,;\t]).*", text, re.M | re.I)
    if not header or (header[0].lstrip().startswith('"backend_name","op_name",') and '""",' not in text):
        return text
    columns = column_names(cells_of(header[0], header[1]))
    if not set(_CSV_COLUMNS) <= set(columns):
        return text
    rows = (_as_printed(line, columns, header[1]) for line in text[header.end() :].split("\n"))
    return text[: header.start()] + _quoted(_CSV_COLUMNS) + "\n".join(rows)


def _as_printed(line: str, columns: list[str], delimiter: str) -> str:
    cells = [cell.strip() for cell in cells_of(line, delimiter)]
    if len(cells) < len(columns):  # a log line, or half a row, which the reader must know of
        return f'"{line}' if len(cells) > 1 and re.search(r"[A-Z]\W+\w+=", line) else line
    if not any(cells):
        return ""
    first, *rest = (cells[columns.index(name)] for name in _CSV_COLUMNS)
    # A failing row has its error text in front of its first cell, whose quotes then stay in it.
    return f"{first if first.endswith(chr(34)) else _quoted([first])},{_quoted(rest)}"


def _quoted(cells: list[str]) -> str:
    return ",".join('"' + cell.replace('"', '""') + '"' for cell in cells)
