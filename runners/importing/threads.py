"""A thread as `gh pr view --comments` or `gh issue view --comments` prints it into a pipe."""

import re
from dataclasses import dataclass

_HEADING = re.compile(r"^author:[ \t]+(\S{1,100})\n(?=association:[ \t])", re.M)


@dataclass(frozen=True)
class PastedComment:
    number: int  # from 1; the text before the first comment is 0
    author: str
    text: str

    def __str__(self) -> str:
        return f"comment {self.number} by {self.author}" if self.number else "before comment 1"


def comments_of(text: str) -> list[PastedComment]:
    """Empty if the text is no thread."""
    opening, *rest = _HEADING.split(text)
    comments = [
        PastedComment(number, *pair) for number, pair in enumerate(zip(rest[::2], rest[1::2], strict=True), 1)
    ]
    return [PastedComment(0, "", opening), *comments] if comments else []
