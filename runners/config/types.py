"""The field types and validators that the tables of gate.toml and runner.toml share."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from gate.engine.errors import UsageError
from gate.engine.selection import matcher
from gate.runners.system.environment import looks_secret


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _backend(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise ValueError(f'{name!r} is not a backend\'s name; list them as in ["cuda", "vulkan"]')
    return name


def _inside_the_project(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{name} is not a path inside the project")
    if any("**" in part and part != "**" for part in path.parts):
        raise ValueError(f"in {name}, ** must stand alone between slashes")
    return str(path)


def regular_expression(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


def not_secret(name: str) -> str:
    if looks_secret(name):
        raise ValueError(f"{name} looks like a secret, and variables that are passed go into the run file")
    return name


def repeated_name(names: Iterable[str]) -> str | None:
    """The first name that occurs twice, in any letter case."""
    return next((name for name, times in Counter(map(str.lower, names)).items() if times > 1), None)


def readable_by(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        try:
            parse(text)
        except (UsageError, re.error) as error:
            raise ValueError(str(error)) from None
        return text

    return AfterValidator(check)


Text = Annotated[str, Field(min_length=1)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86_400)]
OneOrMore = BeforeValidator(_listed)
AnyCase = BeforeValidator(_lowered)
BackendName = Annotated[Text, AnyCase, AfterValidator(_backend)]
InsideProject = Annotated[Text, AfterValidator(_inside_the_project)]
Selection = Annotated[Text, readable_by(matcher)]


class ConfigTable(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)
