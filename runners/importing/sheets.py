"""The rows of a CSV file as a spreadsheet saves it: any delimiter, and anything above the header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gate.engine.errors import UsageError
from gate.runners.commands.formats.logs import MAX_LINE_CHARS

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
