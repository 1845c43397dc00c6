"""A page as data, and its rendering as HTML.

Pages stay small however much was recorded, and load nothing. A link's target is a path below the repository,
unless it begins with TOP or GITHUB.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from itertools import count
from math import ceil
from typing import Literal
from urllib.parse import quote, urlencode

import jinja2
from rich.cells import cell_len

from gate.engine.records import ExitCode
from gate.reports import document
from gate.reports.document import Link, Section, Table

Tone = Literal["green", "red", "yellow", "plain"]
Answer = tuple[Tone, str]  # a line at the top of a page
PageTarget = tuple[str, ...]

NUMBER = re.compile("[1-9][0-9]{0,8}")  # in an address; it fits a database's integer
TOP, GITHUB = "/", "github"
TONES: dict[int, Tone] = {ExitCode.GOOD: "green", ExitCode.FAILED: "red", ExitCode.NO_ANSWER: "yellow"}
ROWS = 100  # shown of each table at a time
ROWS_IN_A_FILE = 1000  # a static page has no next one
MAX_SECTIONS, MAX_NOTES = 100, 100
MAX_CELL_CHARS, MAX_NOTE_CHARS, MAX_LISTING_CHARS = 500, 2000, 50_000


class PageNotFound(Exception):
    """There is no such page. The message says what was not found."""


@dataclass(frozen=True)
class Page:
    title: str
    sections: list[Section] = field(default_factory=list)
    verdicts: list[Answer] = field(default_factory=list)
    summary: Mapping[str, str] = field(default_factory=dict)  # values by label; empty ones are left out
    buttons: list[Link] = field(default_factory=list)
    listings: dict[str, str] = field(default_factory=dict)  # text that keeps its lines, by heading
    search: str | None = None  # what the box for a card's name holds, if the page has one
    spellings: dict[str, list[str]] = field(default_factory=dict)  # of each card, for a static page's search
    is_found: bool = True


@dataclass(frozen=True)
class Download:
    content: bytes
    name: str
    media_type: str
    is_shown: bool = False  # gate wrote it, so a browser may show it


@dataclass(frozen=True, kw_only=True)
class Frame:
    """What surrounds a page, and where its links lead."""

    address: Callable[[PageTarget], str | None]  # None if there is no such page
    repository: str = ""
    github_url: str = ""
    tabs: Sequence[Link] = ()
    query: Mapping[str, str] | None = None  # None for a static file
    reader: str = ""  # the name of the token that is logged in
    written_at: datetime | None = None

    def href(self, cell: str) -> str | None:
        if not isinstance(cell, Link):
            return None
        if cell.target[:1] != (GITHUB,):
            return self.address(cell.target)
        if not re.match("https?://", self.github_url):
            return None
        return "/".join(
            [self.github_url, *(quote(part, safe="", errors="replace") for part in cell.target[1:])]
        )


def in_repository(repository: str, text: str, *target: str) -> Link:
    """A link that works from any page."""
    return Link.to(text, TOP, "r", *repository.split("/"), *target)


def commit_link(commit: str | None, *, digits: int = 7) -> str:
    return Link.to(commit[:digits] if len(commit) >= 40 else commit, "commits", commit) if commit else ""


def pull_link(pr: int | None) -> str:
    return Link.to(f"#{pr}", "pulls", str(pr)) if pr else ""


def run_link(run_id: str) -> Link:
    return Link.to(run_id.rpartition("-")[2][-8:] or run_id, "runs", run_id)


def nonempty(*tables: Table) -> list[Table]:
    return [table.trimmed() for table in tables if table.rows]


def timestamp(moment: datetime | float | None) -> str:
    if moment is None:
        return ""
    moment = moment.astimezone(UTC) if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


@dataclass(frozen=True)
class Window:
    """The rows of a table that are shown."""

    table: Table
    name: str  # both its anchor and the query parameter that selects its page
    position: str  # empty if every row is shown
    links: dict[str, str]  # the URLs of the previous and the next page, by the link's text


def windows(
    sections: Sequence[Section], query: Mapping[str, str] | None
) -> Iterator[tuple[Section, list[Window]]]:
    names = (f"table{number}" for number in count(1))
    for section in sections[:MAX_SECTIONS]:
        notes = [clipped(note, MAX_NOTE_CHARS) for note in section.notes[:MAX_NOTES]]
        if len(section.notes) > MAX_NOTES:
            notes.append(f"And {len(section.notes) - MAX_NOTES:,} more.")
        shown = [_window(table, next(names), query) for table in section.tables]
        yield replace(section, title=clipped(section.title), notes=notes), shown
    if len(sections) > MAX_SECTIONS:
        yield Section("", [f"{len(sections) - MAX_SECTIONS:,} more sections are not shown."]), []


def _window(table: Table, name: str, query: Mapping[str, str] | None) -> Window:
    size, is_paged, query = ROWS_IN_A_FILE if query is None else ROWS, query is not None, query or {}
    total, requested = len(table.rows), query.get(name, "")
    last = max(1, ceil(total / size))
    page = min(int(requested), last) if NUMBER.fullmatch(requested) else 1
    start, end = (page - 1) * size, min(page * size, total)
    shown = Table(
        clipped(table.title),
        [clipped(column) for column in table.columns],
        [[clipped(cell) for cell in row] for row in table.rows[start:end]],
        table.if_empty,
        table.legend,
    )
    others = {key: value for key, value in query.items() if re.fullmatch("table[0-9]{1,4}", key)}
    links = {
        text: f"?{urlencode(others | {name: str(other)})}#{name}"
        for text, other in (("Previous", page - 1), ("Next", page + 1))
        if is_paged and 1 <= other <= last
    }
    position = f"Rows {start + 1:,} to {end:,} of {total:,}" if last > 1 else ""
    return Window(shown, name, position, links)


def clipped(text: str, longest: int = MAX_CELL_CHARS) -> str:
    if len(text) <= longest:
        return text
    short = f"{text[:longest]}… ({len(text) - longest:,} more characters)"
    return Link.to(short, *text.target, like=text.status) if isinstance(text, Link) else short


def render(page: Page, frame: Frame, *, template: str = "page", **extra: str) -> bytes:
    script = _file("search.js") if page.spellings and frame.query is None else ""
    text = (
        _templates()
        .get_template(f"{template}.html.j2")
        .render(
            page=page,
            frame=frame,
            sections=windows(page.sections, frame.query),
            style=_file("pages.css"),
            script=script,
            policy=security_policy(script),
            address=lambda *target: frame.address(target),
            href=frame.href,
            **extra,
        )
    )
    return text.encode(errors="replace")


def security_policy(script: str = "") -> str:
    """It lets a browser use our own style and script, and nothing else."""
    rules = [
        "default-src 'none'",
        f"style-src {_digest(_file('pages.css'))}",
        "img-src data:",
        "base-uri 'none'",
    ]
    return "; ".join([*rules, f"script-src {_digest(script)}"] if script else rules)


@cache
def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def badge(label: str, tone: Tone, message: str) -> Download:
    label, message = (document.one_line(text)[:60] for text in (label, message))
    widths = [round(6.6 * cell_len(text)) + 12 for text in (label, message)]
    svg = (
        _templates()
        .get_template("badge.svg.j2")
        .render(label=label, message=message, tone=tone, widths=widths)
    )
    return Download(svg.encode(errors="replace"), "badge.svg", "image/svg+xml", is_shown=True)


def _listing(text: str) -> str:
    """Keep lines and their indentation, and drop other control characters."""
    lines = clipped(text, MAX_LISTING_CHARS).expandtabs().splitlines()
    return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + document.one_line(line) for line in lines)


@cache
def _file(name: str) -> str:
    return _templates().get_template(f"{name}.j2").render()


@cache
def _templates() -> jinja2.Environment:
    loaders = [jinja2.PackageLoader(package) for package in ("gate.pages", "gate.reports")]
    templates = document.environment("html").overlay(loader=jinja2.ChoiceLoader(loaders))
    templates.filters = templates.filters | {"clipped": clipped, "listing": _listing, "timestamp": timestamp}
    return templates
