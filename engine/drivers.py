"""Driver versions, which have an order only within one family."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

from gate.engine.errors import UsageError

Version = tuple[int, ...]

_COMPARISONS: dict[str, Callable[[Version, Version], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_RANGE = re.compile(r"\s*([A-Za-z][\w ()-]*?)\s*((?:(?:[<>=!]=|[<>]| )\s*\d+(?:\.\d+)*\s*,?\s*)*)")
_BOUND = re.compile(r"([<>=!]=|[<>])?\s*(\d+(?:\.\d+)*)")


def parse_version(text: str) -> Version | None:
    """Each part is an integer, so 535.309 follows 535.54. Mesa's "26.0.0-devel" precedes 26.0.0."""
    if not (found := re.match(r"\d+(?:\.\d+)*", text)):
        return None
    *leading, last = map(int, found[0].split("."))
    return (*leading, last - bool(re.search(r"-(devel|rc)", text)))


@dataclass(frozen=True)
class DriverRange:
    family: str
    bounds: tuple[tuple[str, Version], ...]

    def contains(self, family: str, version: str) -> bool:
        """A bound compares as many parts as it has: `== 580` and `<= 580` both take in 580.95.05."""
        if not set(self.family.lower().split()) <= set(family.lower().split()):
            return False
        parts = parse_version(version)
        return all(
            parts is not None and _COMPARISONS[sign]((*parts, 0, 0, 0)[: len(bound)], bound)
            for sign, bound in self.bounds
        )


def parse_range(text: str) -> DriverRange:
    if len(text) > 200 or not (found := _RANGE.fullmatch(text)):
        raise UsageError(f'cannot read {text[:200]!r}; name the family first, as in "NVIDIA >= 535, < 580"')
    bounds = tuple((sign or "==", parse_version(number) or ()) for sign, number in _BOUND.findall(found[2]))
    return DriverRange(found[1], bounds)
