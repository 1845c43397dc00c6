"""Markdown for GitHub, in which outside text can neither format, link nor notify."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from urllib.parse import quote

from gate.reports.document import Table, fence_for, markdown_literal, one_line

MAX_TEXT_CHARS = 400
MAX_QUOTED_LINES = 12


def clipped(text: str, longest: int = MAX_TEXT_CHARS) -> str:
    line = one_line(text[: 4 * longest])
    return line if len(line) <= longest else f"{line[: longest - 3]}..."


def code(text: str) -> str:
    text = one_line(text)
    fence = fence_for(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`" if text else ""


def prose(text: str) -> str:
    """Plain words stay as they are, and the rest go in code spans. Never start a line with the result."""
    parts = []
    for plain, words in groupby(clipped(text).split(), _is_plain):
        phrase = " ".join(words)
        core = phrase.rstrip(".,:;") or phrase
        parts.append(
            phrase.replace("<", "&lt;").replace(">", "&gt;") if plain else code(core) + phrase[len(core) :]
        )
    return " ".join(parts)


def _is_plain(word: str) -> bool:
    core = word.rstrip(".,:;").replace("µ", "u")
    return core in ("?", "<", ">", "<=", ">=", "!=") or (bool(core) and markdown_literal(core) == core)


def link(label: str, url: str | None) -> str:
    """`label` is Markdown already."""
    if not (url and url.startswith(("https://", "http://"))):
        return label
    return f"[{label}]({quote(url, safe=':/?#=&%+@,;', errors='replace')})"


def grid(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def table(plain: Table) -> str:
    title = f"**{prose(plain.title)}**\n\n" * bool(plain.title.strip())
    return title + grid(list(map(prose, plain.columns)), (list(map(prose, row)) for row in plain.rows))


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def quoted(text: str) -> str:
    """A program's output. Inside a quote, none of its lines can read as a command to gate."""
    lines = text.splitlines()
    shown = [clipped(line, 200) for line in lines[:MAX_QUOTED_LINES]] + ["..."] * (
        len(lines) > MAX_QUOTED_LINES
    )
    fence = fence_for("\n".join(shown), 3)
    return "\n".join(f"> {line}" for line in (fence, *shown, fence))


def folded(title: str, body: str) -> str:
    """`title` is HTML, so it holds only our own words."""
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
    return "\n\n".join(kept + [if_cut] * cut) + "\n"
