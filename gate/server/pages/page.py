"""A page as data, and its rendering as HTML.

Pages stay small however much was recorded. They run no script and load nothing, which their headers enforce.
"""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache, partial
from itertools import count
from math import ceil
from typing import Literal
from urllib.parse import quote, urlencode, urlsplit

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from gate.reports import document
from gate.reports.document import Link, Section, Table
from gate.server.context import ServerSettings

Tone = Literal["green", "red", "yellow"]
Badge = tuple[Tone, str]

ROWS = 100  # shown of each table at a time
MAX_SECTIONS, MAX_NOTES = 100, 100
MAX_CELL_CHARS, MAX_NOTE_CHARS, MAX_LISTING_CHARS = 500, 2000, 50_000
_IN_A_REPOSITORY = ("cards", "cases", "commits", "runs")


class PageNotFound(Exception):
    """There is no such page. The message says what was not found."""


@dataclass(frozen=True)
class Page:
    title: str
    sections: list[Section] = field(default_factory=list)
    repository: str = ""  # its links are relative to this, unless they begin with "r"
    verdicts: list[Badge] = field(default_factory=list)
    summary: dict[str, str] = field(default_factory=dict)  # values by label; empty ones are left out
    download: Link | None = None
    listings: dict[str, str] = field(default_factory=dict)  # text that keeps its lines, by heading


def in_repository(repository: str, text: str, *target: str) -> Link:
    """A link that works from any page."""
    return Link.to(text, "r", *repository.split("/"), *target)


def commit_link(repository: str, commit: str | None, *, digits: int = 7) -> str:
    if not commit:
        return ""
    return in_repository(repository, commit[:digits] if len(commit) >= 40 else commit, "commits", commit)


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


def windows(sections: Sequence[Section], query: Mapping[str, str]) -> Iterator[tuple[Section, list[Window]]]:
    names = (f"table{number}" for number in count(1))
    for section in sections[:MAX_SECTIONS]:
        notes = [clipped(note, MAX_NOTE_CHARS) for note in section.notes[:MAX_NOTES]]
        if len(section.notes) > MAX_NOTES:
            notes.append(f"And {len(section.notes) - MAX_NOTES:,} more.")
        shown = [_window(table, next(names), query) for table in section.tables]
        yield replace(section, title=clipped(section.title), notes=notes), shown
    if len(sections) > MAX_SECTIONS:
        yield Section("", [f"{len(sections) - MAX_SECTIONS:,} more sections are not shown."]), []


def _window(table: Table, name: str, query: Mapping[str, str]) -> Window:
    total, requested = len(table.rows), query.get(name, "")
    last = max(1, ceil(total / ROWS))
    page = min(int(requested), last) if re.fullmatch("[1-9][0-9]{0,8}", requested) else 1
    start, end = (page - 1) * ROWS, min(page * ROWS, total)
    shown = Table(
        clipped(table.title),
        [clipped(column) for column in table.columns],
        [[clipped(cell) for cell in row] for row in table.rows[start:end]],
        table.if_empty,
    )
    others = {key: value for key, value in query.items() if re.fullmatch("table[0-9]{1,4}", key)}
    links = {
        text: f"?{urlencode(others | {name: str(other)})}#{name}"
        for text, other in (("Previous", page - 1), ("Next", page + 1))
        if 1 <= other <= last
    }
    position = f"Rows {start + 1:,} to {end:,} of {total:,}" if last > 1 else ""
    return Window(shown, name, position, links)


def clipped(text: str, longest: int = MAX_CELL_CHARS) -> str:
    if len(text) <= longest:
        return text
    short = f"{text[:longest]}… ({len(text) - longest:,} more characters)"
    return Link.to(short, *text.target) if isinstance(text, Link) else short


def address(settings: ServerSettings, *target: str) -> str:
    """A path for the browser. A proxy may serve us below a path of its own, which the public URL gives."""
    parts = (quote(document.one_line(part), safe="") for part in target)
    return f"{urlsplit(settings.public_url).path}/{'/'.join(parts)}"


def html(
    settings: ServerSettings,
    request: Request,
    page: Page,
    *,
    reader: str = "",
    status: int = 200,
    template: str = "page",
    **extra: str,
) -> Response:
    """Render a page. `reader` is the name of the token that is logged in."""
    layout = _templates().get_template(f"{template}.html.j2")
    text = layout.render(
        page=page,
        sections=windows(page.sections, request.query_params),
        reader=reader,
        style=_style(),
        address=partial(address, settings),
        href=partial(_href, settings, page.repository),
        **extra,
    )
    return HTMLResponse(text.encode(errors="replace"), status, headers())


def attachment(content: bytes, name: str, media_type: str) -> Response:
    """A download. Its content may come from a pull request, so a browser must save it and never show it."""
    plain = re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII)
    saving = {"Content-Disposition": f'attachment; filename="{plain}"'}
    return Response(content, headers=headers() | saving, media_type=media_type)


def headers() -> dict[str, str]:
    style = base64.b64encode(hashlib.sha256(_style().encode()).digest()).decode()
    policy = [
        "default-src 'none'",
        f"style-src 'sha256-{style}'",
        "img-src data:",  # the icon
        "form-action 'self'",
        "base-uri 'none'",
        "frame-ancestors 'none'",
    ]
    return {
        "Content-Security-Policy": "; ".join(policy),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
    }


def _href(settings: ServerSettings, repository: str, cell: str) -> str | None:
    if not isinstance(cell, document.Link):
        return None
    above = ["r", *repository.split("/")] if cell.target[0] in _IN_A_REPOSITORY else []
    return address(settings, *above, *cell.target)


def _listing(text: str) -> str:
    """Keep lines and their indentation, and drop other control characters."""
    lines = clipped(text, MAX_LISTING_CHARS).expandtabs().splitlines()
    return "\n".join(" " * (len(line) - len(line.lstrip(" "))) + document.one_line(line) for line in lines)


@cache
def _style() -> str:
    return _templates().get_template("pages.css.j2").render()


@cache
def _templates() -> jinja2.Environment:
    loaders = [jinja2.PackageLoader(package) for package in ("gate.server.pages", "gate.reports")]
    templates = document.environment("html").overlay(loader=jinja2.ChoiceLoader(loaders))
    templates.filters = templates.filters | {"clipped": clipped, "listing": _listing}
    return templates
