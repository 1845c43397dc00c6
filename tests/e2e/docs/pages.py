"""What the Markdown pages hold: blocks, commands, inline code, links and anchors."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.toolchains import REPOSITORY

SHELLS = ("sh", "bash", "shell", "console")
OPERATORS = {"|", "||", "&", "&&", ";"}
_MARKDOWN = MarkdownIt("commonmark").enable("table")


@dataclass(frozen=True)
class Snippet:
    """A block, one command of a block, a span of code or a link's target."""

    place: str  # as in docs/tutorial.md:5
    text: str
    language: str = ""


@dataclass(frozen=True)
class Page:
    path: Path

    @property
    def name(self):
        return self.path.relative_to(REPOSITORY).as_posix() if REPOSITORY in self.path.parents else "page.md"

    @cached_property
    def _tokens(self):
        return _MARKDOWN.parse(self.path.read_text())

    def blocks(self, *languages):
        return [
            Snippet(f"{self.name}:{token.map[0] + 1}", token.content, token.info.partition(" ")[0])
            for token in self._tokens
            if token.type in ("fence", "code_block")
            and (not languages or token.info.partition(" ")[0] in languages)
        ]

    def commands(self):
        return [Snippet(block.place, text) for block in self.blocks(*SHELLS) for text in _commands(block)]

    def spans(self):
        return [
            Snippet(place, token.content) for place, token in self._inline() if token.type == "code_inline"
        ]

    def links(self):
        targets = ((place, token.attrGet("href") or token.attrGet("src")) for place, token in self._inline())
        return [Snippet(place, target) for place, target in targets if target]

    def anchors(self):
        """As GitHub makes them."""
        seen, anchors = Counter(), set()
        for opening, heading in pairwise(self._tokens):
            if opening.type == "heading_open":
                title = "".join(token.content for token in heading.children)
                slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
                anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
                seen[slug] += 1
        return anchors

    def _inline(self):
        for token in self._tokens:
            yield from ((f"{self.name}:{token.map[0] + 1}", child) for child in token.children or ())


def _commands(block):
    """One line each, but for continued lines and here-documents. In a console block, the rest is output."""
    lines = iter(block.text.replace("\\\n", " ").splitlines())
    for line in lines:
        if block.language == "console" and not line.startswith("$ "):
            continue
        text = line.removeprefix("$ ").strip()
        if here := re.search(r"<<\s*['\"]?(\w+)", text):
            text = "\n".join([text, *iter(lambda: next(lines), here[1]), here[1]])
        if words_of(text):
            yield text


def words_of(command):
    """Of its first line, with each operator as a word, and with no comment."""
    line = re.sub(r" \d(?=[<>])", " ", command.partition("\n")[0])
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(lexer)


def calls_in(command):
    """Each program that the command starts, with its arguments, less sudo, variables and redirections."""
    for is_operator, words in groupby(words_of(command), OPERATORS.__contains__):
        if not is_operator:
            line = re.sub(r" '[<>&]+' \S+", "", shlex.join(words))
            line = re.sub(r"^(sudo (-\w*u \S+ )?)?(('\w+=[^']*'|\w+=\S*)( |$))*", "", line)
            if call := shlex.split(line):
                yield [Path(call[0]).name, *call[1:]]


def pages(*patterns):
    return [Page(path) for pattern in patterns for path in sorted(REPOSITORY.glob(pattern))]


TUTORIAL = Page(REPOSITORY / "docs/tutorial.md")
MANUAL = pages("README.md", "docs/**/*.md")  # their commands are run; the other pages' are only parsed
EVERY_PAGE = [
    *MANUAL,
    *pages("CONTRIBUTING.md", "benchmarks/RESULTS.md", "kernels/README.md", "examples/*/README.md"),
]
