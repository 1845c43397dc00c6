"""Sections and tables, rendered for a terminal, Markdown or HTML. Outside text stays text in each."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from gate.engine.text import masked
from gate.reports.plots import LINE_COLOURS, Plot, draw

if TYPE_CHECKING:
    import jinja2

LOG_WIDTH = 1000  # a log is not wrapped: its lines are searched and pasted
_CONTROLS = r"\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff"  # beyond the first 32
_PLAIN_MARKDOWN = re.compile(
    r"(?!.*(?:www\.|GH-\d))(?:[A-Za-z0-9 ,;()'%=/+-]|(?<=\w)[_.]|:(?= |\d\d\b))*", re.I
)
_STYLES = {
    **dict.fromkeys(("pass", "passed", "success", "faster"), "green"),
    **dict.fromkeys(("fail", "failed", "failure", "crash", "timeout", "flaky", "slower"), "bold red"),
    **dict.fromkeys(
        ("error", "incomplete", "partial", "known_failure", "inconclusive", "no_answer"), "yellow"
    ),
}


class Link(str):
    """A cell that names a record. A web page links it to that record's page; elsewhere it is plain text."""

    target: tuple[str, ...]  # such as ("commits", HASH)
    status: str  # as in Coloured

    @classmethod
    def to(cls, text: str, *target: str, like: str | None = None) -> "Link":
        link = cls(text)
        link.target, link.status = target, status_of(text) if like is None else like
        return link


class Coloured(str):
    """A cell of any text that takes the colour of an outcome or a verdict."""

    status: str

    @classmethod
    def like(cls, status: str, text: str) -> "Coloured":
        cell = cls(text)
        cell.status = status
        return cell


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    if_empty: str = "None."
    legend: Sequence[str] = ()  # only HTML shows it. It makes the table a grid, whose cells are filled

    def trimmed(self) -> "Table":
        """Without the columns that are blank in every row."""
        return self.without([n for n in range(len(self.columns)) if not any(row[n] for row in self.rows)])

    def without(self, dropped: list[int]) -> "Table":
        columns, *rows = (
            [cell for n, cell in enumerate(row) if n not in dropped] for row in (self.columns, *self.rows)
        )
        return replace(self, columns=columns, rows=rows)


@dataclass(frozen=True)
class Section:
    title: str
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)  # only HTML shows them


def one_line(text: str) -> str:
    """The text without control characters or passwords, since not all of it comes from a record."""
    return re.sub(rf"[\x00-\x1f{_CONTROLS}]+", " ", masked(text)).strip()


def status_of(cell: str) -> str:
    return cell.status if isinstance(cell, Coloured | Link) else cell


def _style_of(cell: str) -> str:
    """A cell is coloured if it is the value of an outcome or a verdict, or was given one."""
    return _STYLES.get(status_of(cell), "")


def styled(status: str, text: str | None = None) -> Text:
    return Text(one_line(status) if text is None else text, _style_of(status))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Carry on without output. Rich would exit 1, which would lose the run and mean a failure."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def terminal(*, stderr: bool = False) -> Console:
    console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    return console


def show(sections: list[Section], format: str) -> None:
    if format == "table":
        _show_in_terminal(terminal(), sections)
    else:
        show_text(render(sections, format).rstrip())


def render(sections: list[Section], format: str) -> str:
    """`format` is table, markdown or html."""
    if format == "table":
        text = io.StringIO()
        plain = Console(
            file=text, width=LOG_WIDTH, force_terminal=False, markup=False, highlight=False, emoji=False
        )
        _show_in_terminal(plain, sections)
        return text.getvalue()
    if format == "markdown":
        return "\n\n".join(_markdown_blocks(sections)) + "\n"
    return environment(format).get_template("document.html.j2").render(sections=sections).rstrip() + "\n"


@cache
def environment(format: str) -> "jinja2.Environment":
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gate.reports"),
        autoescape=format == "html",
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"one_line": one_line, "draw": draw}
    templates.filters["colour"] = lambda cell: _style_of(cell).removeprefix("bold ")
    templates.globals["line_colours"] = LINE_COLOURS
    return templates


def show_text(text: str) -> None:
    """Print the text as it is. Rich would take a second over a large report."""
    console = terminal()
    try:
        encoded = f"{text}\n".encode(console.encoding, "backslashreplace")
        console.file.write(encoded.decode(console.encoding))
        console.file.flush()
    except BrokenPipeError:
        console.on_broken_pipe()


def show_json(text: str) -> None:
    """Print JSON with every control character escaped, as a terminal obeys some that JSON allows."""
    show_text(re.sub(f"[{_CONTROLS}]", lambda found: f"\\u{ord(found[0]):04x}", text))


def _markdown_blocks(sections: list[Section]) -> Iterator[str]:
    for section in sections:
        yield f"## {markdown_literal(section.title)}"
        yield from map(markdown_literal, section.notes)
        for table in section.tables:
            if table.title:
                yield f"### {markdown_literal(table.title)}"
            columns, *rows = (list(map(markdown_literal, row)) for row in (table.columns, *table.rows))
            yield markdown_table(columns, rows) if rows else markdown_literal(table.if_empty)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def markdown_literal(text: str) -> str:
    """Anything but the plainest words goes in a code span, where it can neither format, link nor notify."""
    text = one_line(text)
    return text if _PLAIN_MARKDOWN.fullmatch(text) else code(text)


def code(text: str) -> str:
    """A Markdown code span."""
    text = one_line(text)
    if "`" in text:
        return f"{fence_for(text, 1)} {text} {fence_for(text, 1)}"
    return f"`{text}`" if text else ""


def fence_for(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def show_table(console: Console, table: Table) -> None:
    if console.is_terminal and not _fits(table, console):
        table = _without_shared_columns(table, console)
        if not _fits(table, console):
            console.print(_wrapped(table))
            return
    # Rich lays out only the tables that must wrap: it is slow, and leaves spaces at the ends of lines.
    widths, rows = _widths(table), [table.columns, *table.rows]
    padded = [list(map(_padded, map(one_line, row), widths)) for row in rows]
    if not console.is_terminal:
        console.out("\n".join("  ".join(row).rstrip() for row in padded))
        return
    lines = [Text("  ").join(map(styled, *pair)) for pair in zip(rows, padded, strict=True)]
    lines[0].stylize("bold")
    console.print(Text("\n").join(lines), soft_wrap=True)


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - cell_len(cell))


def _widths(table: Table) -> list[int]:
    columns = zip_longest(table.columns, *table.rows, fillvalue="")
    return [min(LOG_WIDTH, max(cell_len(one_line(cell)) for cell in column)) for column in columns]


def _fits(table: Table, console: Console) -> bool:
    return sum(width + 2 for width in _widths(table)) - 2 <= console.width


def _without_shared_columns(table: Table, console: Console) -> Table:
    """Say once, above the table, what every row says."""
    first, *others = table.rows or [[]]
    shared = [n for n in range(1, len(first)) if others and all(row[n:][:1] == [first[n]] for row in others)]
    if common := "; ".join(f"{table.columns[n]}: {first[n]}" for n in shared if first[n]):
        console.print(Text(one_line(common)))
    return table.without(shared)


def _wrapped(table: Table) -> RichTable:
    grid = RichTable(box=None, pad_edge=False, padding=(0, 2, 0, 0))
    for column in table.columns:
        grid.add_column(Text(one_line(column)), overflow="fold")
    for row in table.rows:
        grid.add_row(*map(styled, row))
    return grid


def _show_in_terminal(console: Console, sections: list[Section]) -> None:
    for number, section in enumerate(sections):
        if number:
            console.print()
        console.print(one_line(section.title), style="bold")
        for note in section.notes:
            console.print(one_line(note))
        for table in section.tables:
            console.print(f"\n{one_line(table.title)}" if table.title else "", style="bold")
            if table.rows:
                show_table(console, table)
            else:
                console.print(one_line(table.if_empty))


def rounded(value: float, *, digits: int = 5) -> str:
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:.{digits}g}"
