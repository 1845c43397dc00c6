"""Parsing the `/gate` commands in a pull request's comments."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, ValidationError

from gate.engine.errors import UsageError, unknown
from gate.engine.gating.jobs import FULL_HASH
from gate.engine.records import Record
from gate.engine.selection import matcher
from gate.github.models import Comment

MAX_LINES = 10
MAX_LINE_CHARS = 5000
VERBS = ("ok", "accept", "rerun", "bisect")
_OPTIONS = {"--good": "good", "--bad": "bad", "--card": "card", "-k": "selection"}
_HIDDEN = re.compile(r"<!--.*?(?:-->|\Z)|^ {0,3}(```|~~~).*?(?:^ {0,3}\1|\Z)", re.S | re.M)
_STRAIGHT = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2014": "--"})

GitRevision = Annotated[str, Field(max_length=200, pattern=r"^(?:\w(?:\.?[\w/+-])*)?$")]
PullNumber = Annotated[int, Field(ge=1, lt=2**31)]


class BisectCommand(Record):
    """For `/gate bisect`. In a pull request, `good` and `bad` default to its merge base and head."""

    good: GitRevision = ""
    bad: GitRevision = ""
    card: str = ""
    selection: str = ""
    pr: PullNumber | None = None


@dataclass(frozen=True)
class SlashCommand:
    verb: str
    commit: str = ""  # for ok and accept
    text: str = ""  # accept's expression, or rerun's card
    bisection: BisectCommand | None = None


@dataclass(frozen=True)
class Grant:
    """A maintainer's `ok` or `accept`. Editing or deleting the comment withdraws it."""

    comment: int
    line: int
    author: str
    verb: str
    commit: str
    expression: str


def grants(comments: Iterable[Comment], can_write: Callable[[str], bool]) -> Iterator[Grant]:
    for comment in comments:
        for number, line in enumerate(lines(comment.body)):
            with suppress(UsageError):
                command, author = given_in(comment, line), comment.author
                if command.commit and can_write(author):
                    yield Grant(comment.id, number, author, command.verb, command.commit, command.text)


def given_in(comment: Comment, line: str) -> SlashCommand:
    comment.check_unedited()
    return parse(line)


def lines(body: str) -> list[str]:
    """What follows each `/gate` that starts a line. Quotations, code blocks and hidden text hold none."""
    shown = _HIDDEN.sub("<>", body.replace("\r\n", "\n"))
    return [rest.strip() for rest in re.findall(r"^ {0,3}/gate(?=\s|$)(.*)", shown, re.M | re.I)][:MAX_LINES]


def parse(line: str) -> SlashCommand:
    if len(line) > MAX_LINE_CHARS:
        raise UsageError(f"the line is longer than {MAX_LINE_CHARS:,} characters")
    verb, rest = _first_word(line.translate(_STRAIGHT))
    if verb not in VERBS:
        raise UsageError(unknown("command", verb, VERBS))
    if verb == "rerun":
        return SlashCommand(verb, text=_unquoted(rest))
    if verb == "bisect":
        return SlashCommand(verb, bisection=_bisection(rest))
    commit, rest = _first_word(rest)
    commit = _unquoted(commit)
    if not re.fullmatch(FULL_HASH, commit):
        raise UsageError(f"{verb} needs the commit's full 40-digit hash, since a short one can be ambiguous")
    expression = _unquoted(rest.removeprefix("-k ")) if verb == "accept" else ""
    matcher(expression)  # raises if it is malformed
    return SlashCommand(verb, commit, expression)


def _first_word(text: str) -> tuple[str, str]:
    first, rest = (*text.split(maxsplit=1), "", "")[:2]
    return first.lower(), rest


def _unquoted(text: str) -> str:
    return text.strip().strip("`\"'")


def _bisection(text: str) -> BisectCommand:
    try:
        words = shlex.split(text.replace("`", ""))
    except ValueError:
        raise UsageError("a quotation mark is not closed") from None
    fields: dict[str, list[str]] = {"card": []}
    while words:
        word = words.pop(0)
        option, equals, value = word.partition("=")
        if not word.startswith("-"):
            fields["card"].append(word)
        elif option not in _OPTIONS:
            raise UsageError(unknown("option", option, _OPTIONS))
        elif not (equals or words):
            raise UsageError(f"{option} needs a value")
        else:
            fields[_OPTIONS[option]] = [value if equals else words.pop(0)]
    return bisection_of(**{name: " ".join(parts) for name, parts in fields.items()})


def bisection_of(**fields: str) -> BisectCommand:
    try:
        return BisectCommand.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        option, value = problem["loc"][0], problem["input"]
        raise UsageError(f"--{option} is {value!r}; give a hash, a branch or a tag") from None
