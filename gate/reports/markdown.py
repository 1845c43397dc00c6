"""The Markdown of a pull request's comment. Outside text in it can neither format, link nor notify."""

from collections.abc import Iterable
from itertools import groupby
from urllib.parse import quote

from gate.reports.document import Table, code, fence_for, markdown_literal, markdown_table, one_line

MAX_TEXT_CHARS = 400
MAX_QUOTED_LINES = 12


def clipped(text: str, max_chars: int = MAX_TEXT_CHARS) -> str:
    line = one_line(text[: 4 * max_chars])
    return line if len(line) <= max_chars else f"{line[: max_chars - 3]}..."


def prose(text: str) -> str:
    """Plain words stay as they are, and the rest go in code spans. Never start a line with the result."""
    parts = []
    for plain, words in groupby(clipped(text).split(), _is_plain):
        phrase = " ".join(words)
        if plain:
            parts.append(phrase.replace("<", "&lt;").replace(">", "&gt;"))
        else:
            core = phrase.rstrip(".,:;") or phrase
            parts.append(code(core) + phrase[len(core) :])
    return " ".join(parts)


def _is_plain(word: str) -> bool:
    core = word.rstrip(".,:;").replace("µ", "u")
    return core in ("?", "<", ">", "<=", ">=", "!=") or (bool(core) and markdown_literal(core) == core)


def link(label: str, url: str | None) -> str:
    """`label` is Markdown already."""
    if not (url and url.startswith(("https://", "http://"))):
        return label
    return f"[{label}]({quote(url, safe=':/?#=&%+@,;', errors='replace')})"


def table(plain: Table) -> str:
    columns, *rows = (list(map(prose, row)) for row in (plain.columns, *plain.rows))
    title = f"**{prose(plain.title)}**\n\n" if plain.title.strip() else ""
    return title + markdown_table(columns, rows)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def quoted(text: str) -> str:
    """A program's output. Inside a quote, none of its lines can read as a command to gate."""
    lines = text.splitlines()
    shown = [clipped(line, 200) for line in lines[:MAX_QUOTED_LINES]]
    if len(lines) > MAX_QUOTED_LINES:
        shown.append("...")
    fence = fence_for("\n".join(shown), 3)
    return "\n".join(f"> {line}" for line in (fence, *shown, fence))


def folded(title: str, body: str) -> str:
    """A collapsed block. `title` is HTML, so it must hold only gate's own words."""
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def within(limit_bytes: int, blocks: Iterable[str], *, if_cut: str) -> str:
    """Whole blocks, in order. One that does not fit is left out, and `if_cut` then ends the text."""
    kept, room, cut = [], limit_bytes - len(if_cut.encode()) - 1, False
    for block in filter(None, blocks):
        if (size := len(block.encode()) + 2) <= room:
            kept.append(block)
            room -= size
        else:
            cut = True
    return "\n\n".join([*kept, if_cut] if cut else kept) + "\n"
