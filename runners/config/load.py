"""Reading gate.toml, and explaining what is wrong with it, line by line."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from gate.engine.errors import UsageError, unknown
from gate.runners.config.schema import Config
from gate.runners.config.types import ConfigTable
from gate.runners.system.text import read_source

_MISNAMED = re.compile(r"\.?gate\.(?:toml(?:\.txt)?|tml|tom|tmol)", re.I)
MAX_BYTES = 1 << 20
Location = tuple[str | int, ...]

AnyTable = TypeVar("AnyTable", bound=ConfigTable)


def read_config(path: Path, *, check_suite: bool = True) -> Config:
    if not os.path.lexists(path):
        if misnamed := sorted(filter(_MISNAMED.fullmatch, (file.name for file in path.parent.glob("*")))):
            raise UsageError(f"there is no {path.name}, and gate does not read {misnamed[0]}; rename it")
        return Config()
    return read_toml(path, Config, context={"root": path.parent} if check_suite else None)


def read_toml(path: Path, model: type[AnyTable], *, context: dict[str, Any] | None = None) -> AnyTable:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path.name} is larger than {MAX_BYTES >> 20} MiB")
        text = read_source(path)
    except OSError as error:
        raise UsageError(f"cannot read {path.name}: {error.strerror}") from None
    return _parse_toml(text, path, model, context)


def parse_config(text: str, path: Path = Path("gate.toml")) -> Config:
    return _parse_toml(text, path, Config, None)


def _parse_toml(text: str, path: Path, model: type[AnyTable], context: dict[str, Any] | None) -> AnyTable:
    try:
        return model.model_validate(_lower_keys(tomllib.loads(text), ()), context=context)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).partition(" (at ")
        position = re.match(r"line (\d+)", place)
        line = int(position[1]) if position else len(text.rstrip().split("\n"))
        raise UsageError(f"{path.name}:{line}: {cause}{_hint(text.split(chr(10))[line - 1])}") from None
    except RecursionError:
        raise UsageError(f"{path.name} nests too deeply") from None
    except _RepeatedKey as error:
        location = error.args[0]
        raise UsageError(f"{path.name}:{_line_number(text, location)}: {location[-1]} is set twice") from None
    except ValidationError as error:
        problems = [
            f"{path.name}:{_line_number(text, p['loc'])}: {_explain(p, model)}" for p in error.errors()[:5]
        ]
        raise UsageError("\n".join(problems)) from None


class _RepeatedKey(Exception):
    pass


def _lower_keys(value: Any, location: Location) -> Any:
    if isinstance(value, list):
        return [_lower_keys(item, (*location, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    lowered: dict[str, Any] = {}
    for spelling, item in value.items():
        key = spelling.lower().replace("-", "_")
        if key in lowered:
            raise _RepeatedKey((*location, key))
        lowered[key] = _lower_keys(item, (*location, key))
    return lowered


def _hint(line: str) -> str:
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "; use straight quotes"
    if line.startswith("```"):
        return "; remove the Markdown fence"
    if "\u00a0" in line:
        return "; replace the no-break space with a plain one"
    return "; in \"double quotes\" a backslash is an escape, so use 'single' ones" if "\\" in line else ""


def _explain(problem: Any, model: type[ConfigTable]) -> str:
    keys = [part for part in problem["loc"] if isinstance(part, str)]
    if problem["type"] == "extra_forbidden":
        if keys[1:] and keys[-1] in model.model_fields and f"{keys[-1]}s" not in _keys_of(model, keys[0]):
            return f"{keys[-1]} belongs above the first table; here it is part of {keys[0]}"
        return unknown("key", keys[-1], _keys_of(model, keys[0]) if keys[1:] else model.model_fields)
    if problem["type"] == "missing":
        return f"[[{keys[0]}]] needs {keys[-1]}" if keys[1:] else f"{keys[0]} is missing"
    if problem["type"] == "value_error":
        return ": ".join([*keys[-1:], problem["msg"].removeprefix("Value error, ")])
    if problem["type"] in ("string_too_short", "too_short"):
        return (
            f"{keys[-1]} has an empty entry"
            if isinstance(problem["loc"][-1], int)
            else f"{keys[-1]} is empty"
        )
    if problem["type"] == "list_type" and isinstance(problem["input"], dict):
        return f"write [[{keys[-1]}]], with two brackets"
    if problem["type"] == "model_type" and isinstance(problem["input"], list):
        return f"write [{keys[-1]}], with one bracket"
    return f"{keys[-1]} is {repr(problem['input'])[:80]}; {problem['msg'].replace('Input', 'it', 1)}"


def _keys_of(model: type[ConfigTable], name: str) -> list[str]:
    annotation: Any = model.model_fields[name].annotation
    table = next(iter(get_args(annotation)), annotation)  # a [[table]] is a list of them
    return list(table.model_fields)


def _line_number(text: str, location: Location) -> int:
    """tomllib keeps no positions, so follow the location through the text: a table, its index, a key."""
    lines = text.lower().replace("-", "_").split("\n")
    line = 0
    for part, following in zip(location, (*location[1:], None), strict=False):
        if isinstance(part, str):
            pattern = re.compile(rf"""(?:^|[{{,])\s*(?:\[+\s*)?["']?{re.escape(part)}["']?\s*[=\].]""")
            matches = [number for number in range(line, len(lines)) if pattern.search(lines[number])]
            headers = [number for number in matches if lines[number].lstrip().startswith("[[")]
            if isinstance(following, int) and following < len(headers):
                line = headers[following]
            elif matches:
                line = matches[0]
    return line + 1
