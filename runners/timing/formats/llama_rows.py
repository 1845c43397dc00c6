"""The rows of llama-bench's five formats, as text under their columns' own names."""

import csv
import re
from dataclasses import dataclass, field, replace

from gate.runners.commands.formats import terminal
from gate.runners.commands.formats.ggml_lines import Announced, sql_row
from gate.runners.commands.formats.logs import lines_of, plain
from gate.runners.timing.formats.embedded import objects
from gate.runners.timing.formats.figures import number
from gate.runners.timing.formats.readings import Unreadable

_TEST = re.compile(r"(?:pp|tg) ?\d", re.I)
_BUILD = re.compile(r"build: ([0-9a-f]{7,40}) \(\d+\)")
_QUOTATION = re.compile(r"^(?:> ?)+\s*")
_LIST_START = re.compile(r"^[ \t]*\[[ \t\r]*$", re.M)
_LIST_END = re.compile(r"\}\s*\]|^\]", re.M)
_JSON_ROW = re.compile(r'"avg_ts" *:')
_CSV_HEADER = re.compile(r'(?<![^,;\t]) ?"?avg[_ ]ts ?"?([,;\t])', re.I)


@dataclass(eq=False)
class LlamaInvocation:
    """What the text shows of one start of the program."""

    env: dict[str, str] = field(default_factory=dict)
    crash: str = ""


@dataclass(frozen=True)
class LlamaRow:
    cells: dict[str, str]
    announced: Announced  # the devices that were listed last before it
    invocation: LlamaInvocation
    samples: list[object] = field(default_factory=list)


def rows_of(text: str) -> list[LlamaRow]:
    """With -oe a run is printed in two formats, and the fuller one is read."""
    reader = _Lines()
    for position, line in enumerate(lines_of(text), 1):
        reader.take(_QUOTATION.sub("", line), position)
    rows: list[LlamaRow] = []
    for form in (_json_rows(plain(text), reader), reader.records, reader.table):
        fuller = set(map(_mean, rows))
        rows += [row for row in form if _mean(row) not in fuller]
    if reader.headers <= 1:  # standard error may follow the one run that it belongs to
        rows = [row if row.announced.names else replace(row, announced=reader.announced) for row in rows]
    if not rows:
        raise Unreadable("it holds no row of llama-bench's, in Markdown, CSV, JSON, JSONL or SQL")
    return rows


def _mean(row: LlamaRow) -> str:
    """As Markdown rounds it."""
    return f"{number(row.cells.get('avg_ts') or row.cells.get('t/s', '').partition(' ')[0]) or 0:.2f}"


def _json_rows(text: str, reader: "_Lines") -> list[LlamaRow]:
    rows = []
    for index, record in enumerate(objects(text, key="avg_ts", signs=("build_commit", "model_type"))):
        known = index < len(reader.of_json)
        invocation = reader.of_json[index] if known else reader.invocation
        samples = record.get("samples_ts")
        cells = {key: str(int(one) if isinstance(one, bool) else one) for key, one in record.items()}
        rows.append(
            LlamaRow(cells, reader.announced, invocation, samples if isinstance(samples, list) else [])
        )
    if rows and len(_LIST_START.findall(text)) > len(_LIST_END.findall(text)):
        raise Unreadable("the JSON list has no closing bracket, so the output is cut short")
    return rows


class _Lines:
    def __init__(self) -> None:
        self.records: list[LlamaRow] = []  # from CSV and SQL
        self.table: list[LlamaRow] = []
        self.announced = Announced()
        self.headers = 0
        self.invocation = LlamaInvocation()
        self.of_json: list[LlamaInvocation] = []  # one for each JSON row
        self._started = False  # the invocation has printed a row
        self._used = False  # rows have followed the devices' lines
        self._unbuilt: list[LlamaRow] = []  # the rows to which the next `build:` line belongs
        self._columns: list[str] = []
        self._delimiter = "|"

    def take(self, line: str, position: int) -> None:
        cells = _cells(line.lower(), "|") if "t/s" in line.lower() else []
        if "test" in cells and "t/s" in cells:
            self._begin(cells, "|")
        elif rows := len(_JSON_ROW.findall(line)):
            self.of_json += [self.invocation] * rows
            self._started = True
        elif re.search(r"INSERT INTO (?:llama_bench|test)\b", line):
            self._add(self.records, *sql_row(line), position)
        elif header := _CSV_HEADER.search(line):
            self._begin([name.replace(" ", "_") for name in _cells(line.lower(), header[1])], header[1])
        elif build := _BUILD.search(line):
            while self._unbuilt:
                self._unbuilt.pop().cells["build_commit"] = build[1]
        elif terminal.is_crash(line):
            if self._started or self.announced.names:  # standard error may stand in front of the rows
                self.invocation.crash = self.invocation.crash or line
        elif (env := terminal.variables_for("llama-bench", line)) is not None:
            self.invocation, self._started = LlamaInvocation(env), False
        elif not self._take_device(line):
            (self._take_markdown if self._delimiter == "|" else self._take_csv)(line, position)

    def _begin(self, columns: list[str], delimiter: str) -> None:
        """A further table without devices of its own may come from another machine."""
        self._columns, self._delimiter = columns, delimiter
        self.headers += 1
        if self._started:
            self.invocation, self._started = LlamaInvocation(), False
        if self._used:
            self.announced, self._used = Announced(), False

    def _take_device(self, line: str) -> bool:
        announced = Announced() if self._used else self.announced
        if taken := announced.take(line):
            self.announced, self._used = announced, False
        return taken

    def _take_csv(self, line: str, position: int) -> None:
        cells = _cells(line, self._delimiter) if line else []
        if self._delimiter == ";":  # a spreadsheet saved it, perhaps with decimal commas
            cells = [re.sub(r"^(\d+),(\d+)$", r"\1.\2", cell) for cell in cells]
        if any(cells) and (line.startswith('"') or len(cells) > len(self._columns) // 2):
            self._add(self.records, self._columns, [] if line.count('"') % 2 else cells, position)

    def _take_markdown(self, line: str, position: int) -> None:
        cells = _cells(line, "|") if "|" in line else []
        begun = bool(self._columns) and line.startswith("|") and not line.endswith("|") and "--" not in line
        if begun or (len(cells) > 2 and any(map(_TEST.match, cells[1:])) and self._in_table(line)):
            self._add(self.table, self._columns, [] if begun and "±" not in cells[-1] else cells, position)
            self._unbuilt.append(self.table[-1])
        elif line and not re.search(r"[^\s|:-]", line) and len(cells) != len(self._columns) and cells:
            self._columns = []  # another table has begun

    def _in_table(self, line: str) -> bool:
        """A row without its header is still llama-bench's if it has a spread, and must not be lost."""
        return bool(self._columns) or "±" in line

    def _add(self, rows: list[LlamaRow], columns: list[str], values: list[str], position: int) -> None:
        if values and not columns:
            raise Unreadable(f"the row at line {position} has no header above it")
        if not values or len(values) != len(columns):
            raise Unreadable(f"the row at line {position} breaks off, or does not fit its header")
        rows.append(LlamaRow(dict(zip(columns, values, strict=True)), self.announced, self.invocation))
        self._used = self._started = True


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        return [cell.strip().strip("*`") for cell in line.removeprefix("|").removesuffix("|").split("|")]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
