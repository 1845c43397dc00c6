"""Headings and tables of plain text, rendered for a terminal, Markdown or HTML. Text stays text in each."""

import os
import re
from dataclasses import dataclass, field

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

LOG_WIDTH = 1000  # a log is not wrapped: its lines are searched and pasted
_STYLES = {
    "pass": "green",
    **dict.fromkeys(("fail", "crash", "timeout", "flaky"), "bold red"),
    **dict.fromkeys(("error", "incomplete", "known_failure"), "yellow"),
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    if_empty: str = "None."


@dataclass(frozen=True)
class Section:
    title: str
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]+", " ", text).strip()


def styled(outcome: str, text: str | None = None) -> Text:
    return Text(one_line(outcome) if text is None else text, _STYLES.get(outcome, ""))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on in silence. Rich would exit 1, which would lose the run and say that a kernel failed."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def terminal() -> Console:
    console = _Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    return console


def show(sections: list[Section], format: str) -> None:
    if format == "table":
        _show_in_terminal(sections)
        return
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gate.reports"),
        autoescape=format == "html",
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters |= {"literal": markdown_literal, "one_line": one_line}
    show_text(templates.get_template(f"document.{format}.j2").render(sections=sections).rstrip())


def show_text(text: str) -> None:
    terminal().out(text)


def markdown_literal(text: str) -> str:
    """Anything but the plainest words goes in a code span, where it can neither format, link nor notify."""
    text = one_line(text)
    if re.fullmatch(r"(?!.*(?:www\.|GH-\d))(?:[A-Za-z0-9 ,;()'+-]|(?<=\w)[_.]|:(?= |\d\d\b))*", text, re.I):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text.replace('|', chr(92) + '|')} {fence}"


def show_table(console: Console, table: Table) -> None:
    grid = RichTable(box=None, pad_edge=False, padding=(0, 2, 0, 0))
    for column in table.columns:
        grid.add_column(column, overflow="fold")
    for row in table.rows:
        grid.add_row(*map(styled, row))
    if console.is_terminal:
        console.print(grid)
        return
    with console.capture() as captured:
        console.print(grid)
    console.print("\n".join(line.rstrip() for line in captured.get().splitlines()), soft_wrap=True)


def _show_in_terminal(sections: list[Section]) -> None:
    console = terminal()
    for number, section in enumerate(sections):
        console.print("\n" * bool(number) + one_line(section.title), style="bold")
        for note in section.notes:
            console.print(one_line(note))
        for table in section.tables:
            console.print(f"\n{table.title}".rstrip(" ") if table.title else "", style="bold")
            if table.rows:
                show_table(console, table)
            else:
                console.print(table.if_empty)
