"""Commits, dates and numbers as spreadsheets write them. What could be read in two ways is refused.

The rows of a CSV file as a spreadsheet saves it: any delimiter, and anything above the header.

test-backend-ops' CSV after a spreadsheet has saved it, put back as the program prints it.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from gate.engine.errors import UsageError
from gate.runners.parsers.backend_ops import CSV_COLUMNS
from gate.runners.parsers.logs import MAX_LINE_CHARS

_NUMERIC_DATE = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)(.*)")
_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_SERIAL_ZERO = datetime(1899, 12, 30)  # spreadsheets count days from here
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_FORMS = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:\{other}\d{{2,3}})*\{other}\d{{3}})(?:\{mark}\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


HEADER_WITHIN_LINES = 50
_OTHER_NAMES = {
    "card": ("gpu", "device", "card_name", "gpu_name"),
    "driver": ("driver_version",),
    "commit": ("sha", "commit_sha", "revision"),
    "date": ("timestamp", "datetime"),
    "test": ("test_name",),
    "outcome": ("status", "result"),
    "reason": ("message",),
    "env": ("environment",),
    "benchmark": ("bench", "metric"),
    "unit": ("units",),
    "better": ("direction",),
    "note": ("notes", "comment", "comments"),
    "source": ("reporter", "reported_by", "url", "link"),
    "architecture": ("arch",),
}
_USUAL_NAME = {other: name for name, others in _OTHER_NAMES.items() for other in others}
_KINDS = (("test", "outcome"), ("benchmark", "value"))


_AS_PRINTED = '"backend_name","op_name",'
_FIRST_CELL_ESCAPED = '""",'


def is_hash(text: str) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]{7,}", text) is not None


def parse_commit(text: str) -> str:
    """A hash in lower case, and a name as it is."""
    return text.lower() if is_hash(text) else text


def day_comes_first(dates: Iterable[str]) -> bool | None:
    """What a column's own dates prove, such as 25/12/2026. None if they prove nothing, or both."""
    parts = [(int(found[1]), int(found[3])) for found in map(_NUMERIC_DATE.match, dates) if found]
    day, month = (any(part[index] > 12 for part in parts) for index in (0, 1))
    return day if day != month else None


@lru_cache(maxsize=4096)
def parse_date(text: str, day_first: bool | None = None) -> datetime:
    """A time without a zone is taken as UTC, so that it reads the same on every machine."""
    found = _parsed(_year_first(text, day_first))
    if found is None or not 1990 <= found.year < 2200:
        raise UsageError(f"the date {text[:40]!r} cannot be read; write it as 2026-11-30")
    return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)


def _year_first(text: str, day_first: bool | None) -> str:
    if not (numeric := _NUMERIC_DATE.match(text)):
        return text
    first, mark, second, year, rest = numeric.groups()
    if day_first is None:
        day_first = mark == "." or day_comes_first([text])
    if day_first is None and int(first) != int(second):
        raise UsageError(
            f"the date {text[:40]!r} could have its day or its month first; write it as 2026-11-30"
        )
    day, month = (first, second) if day_first else (second, first)
    return f"{year if len(year) == 4 else '20' + year}-{month}-{day}{rest}"


def _parsed(text: str) -> datetime | None:
    if re.fullmatch(r"\d{5}(?:[.,]\d+)?", text):
        return _SERIAL_ZERO + timedelta(seconds=round(float(text.replace(",", ".")) * 86400))
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    spaced = " ".join(re.sub(r"[/.,-]|(?<=\d)(?:st|nd|rd|th)\b", " ", text).split())
    for layout in (date + time for date in _DATES for time in _TIMES):
        with suppress(ValueError):
            return datetime.strptime(spaced, layout)
    return None


def decimal_mark(numbers: Iterable[str], delimiter: str) -> str:
    """What a file's own numbers prove, such as 1978,4. Else only a file with semicolons is in doubt."""
    fitting = (_marks(_compact(text)) for text in numbers)
    proven = {marks[0] for marks in fitting if len(marks) == 1}
    if len(proven) == 1:
        return proven.pop()
    return "." if delimiter == "," and not proven else ""


def parse_quantity(text: str, mark: str, *, delimiter: str) -> float:
    compact = _compact(text)
    marks = _marks(compact)
    if not marks:
        raise UsageError(f"{text[:40]!r} is not a number")
    if _EITHER_MARK.fullmatch(compact):
        if not mark and (delimiter == ";" or "," in compact):
            whole = re.sub("[.,]", "", compact)
            raise UsageError(f"{text!r} could be {whole} or a fraction; write {whole}, or {compact}0")
        marks = [mark or "."]
    return float(compact.replace("," if marks[0] == "." else ".", "").replace(",", "."))


def _compact(text: str) -> str:
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text).replace("\u2212", "-")


def _marks(compact: str) -> list[str]:
    """The decimal marks under which it is a number."""
    has_digits = re.match(r"[+-]?[.,]?\d", compact)
    return [mark for mark, pattern in _NUMBER_FORMS.items() if has_digits and pattern.fullmatch(compact)]


@dataclass(frozen=True)
class Sheet:
    delimiter: str
    columns: list[str]
    rows: dict[int, dict[str, str]]  # by line


def read_sheet(text: str) -> Sheet | None:
    """None if no line near the top is a header of ours."""
    for skipped, line in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            columns = _columns(cells_of(line, delimiter))
            if any(set(kind) <= set(columns) for kind in _KINDS):
                return _sheet(text, skipped, columns, delimiter)
            if (
                len({"commit", "card", "driver", "backend", "date"} & set(columns)) > 2
                and "t/s" not in columns
            ):
                raise UsageError(
                    f"the header at line {skipped + 1} needs test and outcome, or benchmark and value"
                )
    return None


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:MAX_LINE_CHARS]], delimiter=delimiter, skipinitialspace=True), [])


def column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower().removeprefix("#").strip()) for cell in cells]


def _columns(cells: list[str]) -> list[str]:
    names = column_names(cells)
    return [_USUAL_NAME[name] if _USUAL_NAME.get(name, name) not in names else name for name in names]


def _sheet(text: str, skipped: int, columns: list[str], delimiter: str) -> Sheet:
    if twice := next((name for name in columns if name and columns.count(name) > 1), None):
        raise UsageError(f"the header at line {skipped + 1} has the column {twice[:40]!r} twice")
    rows, cells, line = {}, columns, 0
    for line, cells in _records(text, skipped + 1, delimiter):
        filled = [cell for cell in cells if cell.strip("-: " * (delimiter == "|"))]
        if not filled or _is_remark(cells, filled) or (cells[0][:1].isalpha() and _columns(cells) == columns):
            continue
        if any(cells[len(columns) :]):
            raise UsageError(
                f"line {line} has more cells than the header; put a cell with {delimiter!r} in quotes"
            )
        rows[line] = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
    if line in rows and len(cells) < len(columns) and not text.endswith("\n"):
        raise UsageError(f"it breaks off in line {line}")
    return Sheet(delimiter, list(filter(None, columns)), rows)


def _is_remark(cells: list[str], filled: list[str]) -> bool:
    """A comment, a code fence or a row of totals."""
    alone = len(filled) == 1 and filled[0].startswith(("#", "```"))
    totals = filled[0].lower() in ("total", "totals") and not re.search(r"[^\W\d]", "".join(filled[1:]))
    return alone or totals or cells[0].startswith("# ")


def _records(text: str, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    body = "".join(text.split("\n", skipped)[skipped:])
    # Spaces after a closing quote are harmless, but a strict reader refuses them.
    body = re.sub(rf'(?<=") +(?={re.escape(delimiter)}|$)', "", body, flags=re.M)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, [_unguarded(cell.replace("\xa0", " ").strip()) for cell in cells]
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {line} has a quote that is not closed, or a huge cell ({error})") from None


def _unguarded(cell: str) -> str:
    """People write ="0123456" to keep a spreadsheet from taking a hash or a version for a number."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def as_printed(text: str) -> str:
    header = re.search(r"^(?!.*INSERT INTO).{0,300}\bop.name\W*?([,;\t]).*", text, re.M | re.I)
    if not header or (header[0].lstrip().startswith(_AS_PRINTED) and _FIRST_CELL_ESCAPED not in text):
        return text
    columns = column_names(cells_of(header[0], header[1]))
    if not set(CSV_COLUMNS) <= set(columns):
        return text
    rows = (_row(line, columns, header[1]) for line in text[header.end() :].split("\n"))
    return text[: header.start()] + _quoted(CSV_COLUMNS) + "\n".join(rows)


def _row(line: str, columns: list[str], delimiter: str) -> str:
    cells = [cell.strip() for cell in cells_of(line, delimiter)]
    if len(cells) < len(columns):  # a log line, or half a row, which the reader must know of
        return f'"{line}' if len(cells) > 1 and re.search(r"[A-Z]\W+\w+=", line) else line
    if not any(cells):
        return ""
    first, *rest = (cells[columns.index(name)] for name in CSV_COLUMNS)
    # A failing row has its error text in front of its first cell, whose quotes then stay in it.
    return f"{first if first.endswith(chr(34)) else _quoted([first])},{_quoted(rest)}"


def _quoted(cells: list[str]) -> str:
    return ",".join('"' + cell.replace('"', '""') + '"' for cell in cells)
