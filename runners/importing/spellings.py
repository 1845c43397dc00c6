"""Commits, dates and numbers as spreadsheets write them. What could be read in two ways is refused."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from gate.engine.errors import UsageError

_NUMERIC_DATE = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)(.*)")
_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_SERIAL_ZERO = datetime(1899, 12, 30)  # spreadsheets count days from here
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:\{other}\d{{2,3}})*\{other}\d{{3}})(?:\{mark}\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def is_hash(text: str) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]{7,}", text) is not None


def commit(text: str) -> str:
    """A hash in lower case, and a name as it is."""
    return text.lower() if is_hash(text) else text


def day_comes_first(dates: Iterable[str]) -> bool | None:
    """What a column's own dates prove, such as 25/12/2026. None if they prove nothing, or both."""
    parts = [(int(found[1]), int(found[3])) for found in map(_NUMERIC_DATE.match, dates) if found]
    day, month = (any(part[index] > 12 for part in parts) for index in (0, 1))
    return day if day != month else None


@lru_cache(maxsize=4096)
def moment(text: str, day_first: bool | None = None) -> datetime:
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


def quantity(text: str, mark: str, *, delimiter: str) -> float:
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
    return [mark for mark, pattern in _NUMBERS.items() if has_digits and pattern.fullmatch(compact)]
