"""`-k` expressions, read as pytest reads them: words match anywhere in a test id, in any letter case."""

import re
from collections.abc import Callable

from gate.engine.errors import UsageError

Matcher = Callable[[str], bool]

MAX_EXPRESSION_CHARS = 4096
MAX_NESTING = 50
_TOKEN = re.compile(r"[()]|[^\s()]+")
_WORD = re.compile(r"[\w:+\-.\[\]\\/=,@]+")


def is_word(text: str) -> bool:
    return _WORD.fullmatch(text) is not None and text not in ("and", "or", "not")


def words_in(expression: str) -> list[str]:
    return list(filter(is_word, _TOKEN.findall(expression)))


def matcher(expression: str) -> Matcher:
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise UsageError(f"the -k expression is longer than {MAX_EXPRESSION_CHARS} characters")
    tokens = _TOKEN.findall(expression)[::-1]

    def take(token: str) -> bool:
        if not tokens or tokens[-1] != token:
            return False
        tokens.pop()
        return True

    def expected(what: str) -> UsageError:
        found = repr(tokens[-1]) if tokens else "the end"
        return UsageError(f"cannot read -k {expression!r}: expected {what}, found {found}")

    def parse_or(depth: int) -> Matcher:
        choices = [parse_and(depth)]
        while take("or"):
            choices.append(parse_and(depth))
        return lambda test: any(choice(test) for choice in choices)

    def parse_and(depth: int) -> Matcher:
        parts = [parse_term(depth)]
        while take("and"):
            parts.append(parse_term(depth))
        return lambda test: all(part(test) for part in parts)

    def parse_term(depth: int) -> Matcher:
        if depth > MAX_NESTING:
            raise UsageError(f"the -k expression nests deeper than {MAX_NESTING}")
        if take("not"):
            negated = parse_term(depth + 1)
            return lambda test: not negated(test)
        if take("("):
            inner = parse_or(depth + 1)
            if not take(")"):
                raise expected("')'")
            return inner
        if not tokens or not is_word(tokens[-1]):
            raise expected("a word, 'not' or '('")
        word = tokens.pop().lower()
        return lambda test: word in test.lower()

    if not tokens:
        return lambda test: True
    matches = parse_or(0)
    if tokens:
        raise expected("'and' or 'or'")
    return matches
