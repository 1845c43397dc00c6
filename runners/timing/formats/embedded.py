"""JSON objects that stand among other output."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gate.runners.timing.formats.readings import Unreadable

MAX_FALSE_STARTS = 1000
_START = re.compile(r'\{\s*"')
_C_FLOAT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|-?\b(?:(nan)(?:\(ind\))?|inf)(?=\s*[,\]}])')


def with_json_floats(text: str) -> str:
    """printf writes nan and inf, where Python's decoder takes NaN and Infinity."""
    if "nan" not in text and "inf" not in text:
        return text
    return _C_FLOAT.sub(lambda found: found[1] or ("NaN" if found[2] else "Infinity"), text)


def objects(text: str, *, key: str, signs: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Each outermost object that has `key`. A broken one that shows it, or one of `signs`, is an error."""
    text, decoder = with_json_floats(text), json.JSONDecoder(strict=False)
    position = false_starts = 0
    while start := _START.search(text, position):
        try:
            found, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            read = text[start.start() : error.pos]
            false_starts += 1
            if false_starts > MAX_FALSE_STARTS or any(f'"{sign}"' in read for sign in (key, *signs)):
                cause = "breaks off" if "}" not in text[error.pos :] else f"is broken ({error.msg})"
                raise Unreadable(f"the JSON {cause} at line {error.lineno}") from None
            position = max(error.pos, start.end())
        except (RecursionError, ValueError):
            raise Unreadable("the JSON nests too deeply, or holds a number of thousands of digits") from None
        else:
            if key in found:
                yield found


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
