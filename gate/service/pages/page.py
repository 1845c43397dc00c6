"""What a page says, before it becomes HTML."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from gate.reports.documents import Link, Section, Table

Tone = Literal["green", "red", "yellow"]
Badge = tuple[Tone, str]


class PageNotFound(Exception):
    """There is no such page. The message says what was not found."""


@dataclass(frozen=True)
class Page:
    title: str
    sections: list[Section] = field(default_factory=list)
    repository: str = ""  # under which its links lie, unless they begin with "r"
    verdicts: list[Badge] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)  # the empty ones are left out
    download: Link | None = None
    listings: dict[str, str] = field(default_factory=dict)  # text that keeps its lines, by heading


def in_repository(repository: str, text: str, *target: str) -> Link:
    """A link that works from any page."""
    return Link.to(text, "r", *repository.split("/"), *target)


def commit_link(repository: str, commit: str | None, *, digits: int = 7) -> str:
    if not commit:
        return ""
    return in_repository(repository, commit[:digits] if len(commit) >= 40 else commit, "commits", commit)


def filled(*tables: Table) -> list[Table]:
    return [table.trimmed() for table in tables if table.rows]


def minute(moment: datetime | float | None) -> str:
    if moment is None:
        return ""
    moment = moment.astimezone(UTC) if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
