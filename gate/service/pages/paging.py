"""Keeping a page small, however much was recorded."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from urllib.parse import urlencode

from gate.reports.documents import Link, Section, Table

ROWS = 100  # of each table at a time
MAX_SECTIONS, MAX_NOTES = 100, 100
MAX_CELL_CHARS, MAX_NOTE_CHARS, MAX_LISTING_CHARS = 500, 2000, 50_000


@dataclass(frozen=True)
class Window:
    """The rows of a table that are shown."""

    table: Table
    name: str  # both its anchor and the query parameter that turns its pages
    position: str  # empty if every row is shown
    turns: dict[str, str]  # addresses, by the link's text


def windows(sections: Sequence[Section], query: Mapping[str, str]) -> Iterator[tuple[Section, list[Window]]]:
    names = (f"table{number}" for number in count(1))
    for section in sections[:MAX_SECTIONS]:
        notes = [clipped(note, MAX_NOTE_CHARS) for note in section.notes[:MAX_NOTES]]
        notes += [f"And {len(section.notes) - MAX_NOTES:,} more."] * (len(section.notes) > MAX_NOTES)
        shown = [_window(table, next(names), query) for table in section.tables]
        yield replace(section, title=clipped(section.title), notes=notes), shown
    if len(sections) > MAX_SECTIONS:
        yield Section("", [f"{len(sections) - MAX_SECTIONS:,} more sections are not shown."]), []


def _window(table: Table, name: str, query: Mapping[str, str]) -> Window:
    total, asked = len(table.rows), query.get(name, "")
    last = max(1, -(-total // ROWS))
    page = min(int(asked), last) if re.fullmatch("[1-9][0-9]{0,8}", asked) else 1
    start, end = (page - 1) * ROWS, min(page * ROWS, total)
    shown = Table(
        clipped(table.title),
        [clipped(column) for column in table.columns],
        [[clipped(cell) for cell in row] for row in table.rows[start:end]],
        table.if_empty,
    )
    others = {key: value for key, value in query.items() if re.fullmatch("table[0-9]{1,4}", key)}
    turns = {
        text: f"?{urlencode(others | {name: str(other)})}#{name}"
        for text, other in (("Previous", page - 1), ("Next", page + 1))
        if 1 <= other <= last
    }
    return Window(shown, name, f"Rows {start + 1:,} to {end:,} of {total:,}" * (last > 1), turns)


def clipped(text: str, longest: int = MAX_CELL_CHARS) -> str:
    if len(text) <= longest:
        return text
    short = f"{text[:longest]}… ({len(text) - longest:,} more characters)"
    return Link.to(short, *text.target) if isinstance(text, Link) else short
