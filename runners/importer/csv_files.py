"""CSV as a spreadsheet saves it: any delimiter, anything above the header, and local dates and numbers.

What could be read in two ways is refused.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import dateutil.parser

from gate.engine.errors import UsageError
from gate.runners.parsers.logs import cells_of, column_names

HEADER_WITHIN_LINES = 50

_NUMERIC_DATE = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(?:\d{4}|\d\d)(?!\d)")
_TIME = re.compile(r"\d\d?:[\d:.]+(?: ?[AP]M)?(?: ?[+-][\d:]+)?")
_SERIAL_ZERO = datetime(1899, 12, 30)  # spreadsheets count days from here
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_FORMS = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:\{other}\d{{2,3}})*\{other}\d{{3}})(?:\{mark}\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_SYNONYMS = {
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
_USUAL_NAME = {other: name for name, others in _SYNONYMS.items() for other in others}
_REQUIRED_COLUMNS = (("test", "outcome"), ("benchmark", "value"))
_RUN_COLUMNS = {"commit", "card", "driver", "backend", "date"}


def is_hash(text: str) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]{7,}", text) is not None


def parse_commit(text: str) -> str:
    """A hash in lower case, and a name as it is."""
    return text.lower() if is_hash(text) else text


def day_comes_first(dates: Iterable[str]) -> bool | None:
    """The order that a date such as 25/12/2026 shows for its column. None if no date does, or they differ."""
    parts = [(int(match[1]), int(match[3])) for match in map(_NUMERIC_DATE.match, dates) if match]
    day, month = (any(part[index] > 12 for part in parts) for index in (0, 1))
    return day if day != month else None


@lru_cache(maxsize=4096)
def parse_date(text: str, day_first: bool | None = None) -> datetime:
    """A time without a zone is taken as UTC, so that it reads the same on every machine."""
    if re.match(r"\d{4}", text):
        day_first = False  # the year, then the month
    elif day_first is None and re.match(r"\d\d?\.\d", text):
        day_first = True  # as in 01.02.2026
    orders = (True, False) if day_first is None else (day_first,)
    dates = set()
    for order in orders:
        with suppress(ValueError, OverflowError):
            dates.add(_parse_date(text.upper().removesuffix(" UTC"), day_first=order))
    if not dates or not all(1990 <= date.year < 2200 for date in dates):
        raise UsageError(f"the date {text[:40]!r} cannot be read; write it as 2026-11-30")
    date, *others = dates
    if others:
        raise UsageError(
            f"the date {text[:40]!r} could have its day or its month first; write it as 2026-11-30"
        )
    return date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)


def _parse_date(text: str, *, day_first: bool) -> datetime:
    if re.fullmatch(r"\d{5}(?:[.,]\d+)?", text):
        return _SERIAL_ZERO + timedelta(seconds=round(float(text.replace(",", ".")) * 86400))
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    # dateutil misreads "Nov 30,2026", takes "GMT+1" for an hour behind, and "2026/11/30-18:40" for a zone.
    text = re.sub(r"(?:GMT|UTC)(?=[+-])", "", text.replace(",", " "))
    text = re.sub(r"^([^:]*)-(?=\d\d?:)", r"\1 ", text)
    date = dateutil.parser.parse(text, _ThisCentury(day_first), default=_SERIAL_ZERO, tzinfos=_zone_offset)
    # dateutil makes a date of nearly anything, so the text must spell out the day, month and year in order.
    day, month, year = f"0?{date.day}", f"0?{date.month}", f"(?:{date.year // 100})?{date:%y}"
    spellings = [
        f"{date.year} {month} {day}",
        f"{day} {month} {year}" if day_first else f"{month} {day} {year}",
    ]
    if f"{date:%b}".upper() in text:
        spellings = [f"{day} {year}", f"{date.year} {day}"]
    if not re.fullmatch("|".join(spellings), " ".join(re.findall(r"\d+", _TIME.sub("", text)))):
        raise ValueError("a part of it was guessed")
    return date


class _ThisCentury(dateutil.parser.parserinfo):
    """By default, the century of a two-digit year depends on today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year + 2000 if year < 100 else year


def _zone_offset(name: str | None, offset_s: int | None) -> int | None:
    """A zone's name alone, such as CST, means different things in different countries."""
    if (name and offset_s is None) or abs(offset_s or 0) >= 86400:
        raise ValueError("the time zone is not known")
    return offset_s


def decimal_mark(numbers: Iterable[str], delimiter: str) -> str:
    """The mark that a number such as 1978,4 shows for its file. Else "." with commas, and "" for unknown."""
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
            integer = re.sub("[.,]", "", compact)
            raise UsageError(f"{text!r} could be {integer} or a fraction; write {integer}, or {compact}0")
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
    """None if no line near the top is the header of a table of results."""
    for skipped, line in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            columns = _columns(cells_of(line, delimiter))
            if any(set(kind) <= set(columns) for kind in _REQUIRED_COLUMNS):
                return _sheet(text, skipped, columns, delimiter)
            if len(_RUN_COLUMNS.intersection(columns)) > 2 and "t/s" not in columns:
                raise UsageError(
                    f"the header at line {skipped + 1} needs test and outcome, or benchmark and value"
                )
    return None


def _columns(cells: list[str]) -> list[str]:
    names = column_names(cells)
    return [_USUAL_NAME[name] if _USUAL_NAME.get(name, name) not in names else name for name in names]


def _sheet(text: str, skipped: int, columns: list[str], delimiter: str) -> Sheet:
    if twice := next((name for name in columns if name and columns.count(name) > 1), None):
        raise UsageError(f"the header at line {skipped + 1} has the column {twice[:40]!r} twice")
    padding = "-: " if delimiter == "|" else ""  # the rule under a Markdown table's header
    rows, cells, line = {}, columns, 0
    for line, cells in _records(text, skipped + 1, delimiter):
        filled = [cell for cell in cells if cell.strip(padding)]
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
