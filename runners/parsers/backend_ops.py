"""The output of llama.cpp's test-backend-ops: console (both layouts), CSV and SQL.

A failing row has its error text put in front of it, in every form. Standard error, which names the
devices where the CSV and SQL forms do not, may be part of the text.
"""

import csv
import re
from collections import Counter
from dataclasses import replace

from gate.engine.records import FAILING, Outcome
from gate.engine.text import counted
from gate.runners.parsers.ggml_log import Announced, sql_row
from gate.runners.parsers.logs import Log, Row, lines_of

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
CSV_COLUMNS = ["backend_name", "op_name", "op_params", "test_mode", "supported", "error_message"]


def read(text: str) -> Log:
    reader = _OpsReader()
    for line in filter(None, lines_of(text)):
        reader.take(line)
    return reader.finish()


class _OpsReader:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.announced = Announced()
        self.devices: dict[str, str] = {}  # as the output itself describes them
        self.failing: Counter[str] = Counter()  # by device; a total, since a device may have several sections
        self.failing_before = 0  # on this device, when its section began
        self.failed: set[tuple[str, str]] = set()
        self.idle: set[str] = set()  # devices that support none of the selected tests
        self.device = ""
        self.columns: list[str] = []
        self.waiting = ""  # a row that has no verdict yet
        self.words = ""  # error text that belongs to the next verdict
        self.listing = False
        self.unfinished = False  # a console run has begun, and has not ended
        self.ended = False
        self.perf_rows = 0
        self.gap = ""
        self.first: dict[str, str] = {}  # the first row of the CSV or SQL form

    def take(self, line: str) -> None:
        if "backend_name" in line and "op_name" in line and "INSERT" not in line:
            self.columns = re.findall(r"\w+", line[line.index('"') :] if '"' in line else line)
        elif "INSERT INTO" in line:
            self._take_record(line.partition("INSERT INTO")[0], *sql_row(line))
        elif start := _CSV_ROW.search(line):
            self._take_csv(line[: start.start()], line[start.start() :])
        elif self.columns and line.startswith('"'):
            self.gap = self.gap or "a row breaks off"
        elif row := _ROW.search(line):
            self._abandon_row()
            self.unfinished, self.waiting = True, row[1]
            self._take_verdict(f"{line[: row.start()].strip()} {line[row.end() :].strip()}".strip())
        elif self.listing and re.fullmatch(_TEST, line):
            if (self.device, line) not in self.failed:
                self._add(line, "fail", "it is listed under the failing tests")
        elif not (self._take_structure(line) or self.announced.take(line)):
            self._take_verdict(line)

    def _add(self, name: str, outcome: Outcome, reason: str = "", *, count: int = 1, us: str = "") -> None:
        time_us = float(us) if re.fullmatch(r"\d{1,15}\.\d+", us) else None
        self.rows.append(
            Row(name, outcome, reason, self.device or self._only_device(), count, time_us or None)
        )
        if outcome == "fail":
            self.failing[self.device] += count
            self.failed.add((self.device, name))
        self.waiting = self.words = ""

    def _only_device(self) -> str:
        """An excerpt without headings can only be about the device that it names."""
        labels = self.announced.names.keys() | self.devices.keys()
        return labels.pop() if len(labels) == 1 else ""

    def _take_verdict(self, text: str) -> None:
        name = self.waiting
        if re.search(r"FAIL$", text):
            reason = f"{self.words} {text.removesuffix('FAIL')}".strip()
            if name or reason or not (self.failed or self.idle):  # else it is the program's last word
                self._add(name or "unnamed", "fail", reason or "test-backend-ops reports it as FAIL")
        elif _ERROR.search(text):
            self.words = f"{self.words} {text}".strip()[-1000:]
        elif name and re.search(r"(?<![A-Za-z])OK$", text):
            self._add(name, "pass")
        elif name and (unsupported := re.search(r"not supported.*", text, re.I)):
            self._add(name, "unsupported", unsupported[0])
        elif name and (timed := re.search(r"\d runs - +(?:(\S+) us/run)?", text)):
            self.perf_rows += 1
            self._add(name, "skipped", "perf mode times an op, and does not check it", us=timed[1] or "")
        elif name and re.search(r"SUPPORTED$|skipping", text):
            self._add(name, "skipped", "support mode does not run an op" if "SUPPORTED" in text else text)

    def _abandon_row(self) -> None:
        if self.waiting and self.words:
            self._add(self.waiting, "fail", self.words)
        elif self.waiting:
            self.gap = self.gap or f"{self.waiting} has no verdict"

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
            self.gap = self.gap or "a run ends without its summary" * self.unfinished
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
        self.waiting = ""
        if of == "backends":
            self.unfinished, self.ended, self.device = False, True, ""
            if failures > len(self.idle) and not self.failed:
                self._add(
                    "unnamed", "fail", f"{counted(failures, 'backend')} failed, with no failing test named"
                )
        elif (unnamed := failures - self.failing[self.device] + self.failing_before) > 0:
            reason = f"{counted(unnamed, 'test')} failed whose rows cannot be read"
            self._add("unnamed", "fail", reason, count=unnamed)

    def _take_csv(self, front: str, row: str) -> None:
        values = next(csv.reader([row])) if row.endswith('"') and not row.count('"') % 2 else []
        if not self.columns:
            self.gap = self.gap or "the CSV header is missing"
        self._take_record(front, self.columns or CSV_COLUMNS, values if self.columns else values[:6])

    def _take_record(self, front: str, columns: list[str], values: list[str]) -> None:
        words = f"{self.words} {front}".strip()
        record = dict(zip(columns, values, strict=False))
        if len(values) != len(columns) or not record.keys() >= set(CSV_COLUMNS):
            self.gap = self.gap or "a row breaks off, or lacks a column"
            if _ERROR.search(words) or "test failed" in values:
                self._add("unnamed", "fail", words or "test failed")
            return
        self.device, self.ended = record["backend_name"], True
        self.first = self.first or record
        if record.get("device_description"):
            self.devices[self.device] = record["device_description"]
        name, message = f"{record['op_name']}({record['op_params']})", record["error_message"]
        if _ERROR.search(words):
            self._add(name, "fail", words)
        elif record["supported"] in ("0", "0.0"):
            self._add(name, "unsupported", f"not supported [{self.device}]")
        elif record["test_mode"] in ("perf", "support") or message.startswith("skipping"):
            self.perf_rows += record["test_mode"] == "perf"
            self._add(
                name,
                "skipped",
                f"it was not checked, in {record['test_mode']} mode",
                us=record.get("time_us", ""),
            )
        elif message or record.get("passed", "1") != "1":
            self._add(name, "fail", f"{words} {message}".strip() or "test failed")
        elif record["supported"] in ("1", "1.0"):
            self._add(name, "pass")
        else:
            self.gap = self.gap or f"{name[:200]} has no verdict"

    def finish(self) -> Log:
        in_flight = self.waiting
        if self.words:
            self.gap = self.gap or "it ends in the middle of a failing row"
            self._add(self.waiting or "unnamed", "fail", self.words)
        if self.unfinished or not (self.ended or self.columns):
            self.gap = self.gap or "it has no closing `backends passed` line"
        self.rows = [row if row.device else replace(row, device=self._only_device()) for row in self.rows]
        return Log(
            self.rows,
            self.gap,
            in_flight,
            {key: name for key, name in (self.announced.names | self.devices).items() if key},
            architectures=self.announced.architectures,
            commit=self.first.get("build_commit", ""),
            time=self.first.get("test_time", ""),
            untimed_perf=bool(self.perf_rows)
            and all(row.time_us is None and row.outcome not in FAILING for row in self.rows),
        )
