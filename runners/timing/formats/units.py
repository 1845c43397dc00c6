"""Units, and the way in which a value gets better."""

import re

from gate.engine.records.timings import Direction

_SECONDS = {
    r"ps|picoseconds?": 1e-12,
    r"ns|nsecs?|nanos|nanoseconds?": 1e-9,
    r"[uµμ](?:s|secs?)|micros|microseconds?": 1e-6,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hours?": 3600.0,
}
_PER = re.compile(r"/|[ _]per[ _]")
_RATE = re.compile(r"[kmgtp]?(?:fl)?ops|[kmgt]?bps|[tfqri]ps")
_DIRECTIONS: dict[Direction, re.Pattern[str]] = {
    "lower": re.compile(r"(?:low(?:er)?|less|small(?:er)?|down|min(?:imi[sz]e|imum)?)(?:(?:is)?better)?"),
    "higher": re.compile(
        r"(?:high(?:er)?|more|bigger|larger|greater|up|max(?:imi[sz]e|imum)?)(?:(?:is)?better)?"
    ),
}


def _seconds(unit: str) -> float | None:
    word = unit.strip().lower()
    return next((factor for names, factor in _SECONDS.items() if re.fullmatch(names, word)), None)


def to_common(unit: str) -> tuple[str, float]:
    """Seconds for any time, also per something ("ms/token"), with the factor that converts a value."""
    time, *per = _PER.split(unit, maxsplit=1)
    factor = _seconds(time)
    if factor is None or (per and _seconds(per[0])):  # "MS/s" counts samples
        return unit, 1.0
    return "/".join(["s", *map(str.strip, per)]), factor


def direction_of_unit(unit: str) -> Direction | None:
    """Only where the unit leaves no doubt."""
    first, *per = _PER.split(unit.lower(), maxsplit=1)
    if (per and _seconds(per[0])) or _RATE.fullmatch(unit.strip().lower()):
        return "higher"
    return "lower" if _seconds(first) else None


def direction_named(words: str) -> Direction | None:
    letters = re.sub(r"[\s_-]", "", words.lower())
    return next((direction for direction, names in _DIRECTIONS.items() if names.fullmatch(letters)), None)
