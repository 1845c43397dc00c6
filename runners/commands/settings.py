"""A `[[test]]` table of gate.toml."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gate.runners.settings import (
    AnyCase,
    BackendName,
    ConfigTable,
    InsideProject,
    OneOrMore,
    Seconds,
    Text,
    regular_expression,
)

MAX_SKIPPED = 0.5  # the share of a backend's tests that may skip


def _pattern(text: str) -> str:
    if regular_expression(text).search(""):
        raise ValueError(f"{text!r} matches empty output, so it is evidence of nothing")
    return text


def _pattern_or_none(text: str) -> str:
    return text and _pattern(text)


def _by_backend(example: str) -> BeforeValidator:
    def check(value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError(f"name the backend, as in {example}")
        return value

    return BeforeValidator(check)


class TestCommand(ConfigTable):
    __test__ = False  # not a pytest class

    name: Text
    command: Text
    format: Annotated[Literal["cargo", "junit", "test-backend-ops"], AnyCase]
    backends: Annotated[list[BackendName], OneOrMore, Field(min_length=1)] = ["cpu"]
    evidence: Annotated[
        dict[str, Annotated[Text, AfterValidator(_pattern)]],
        _by_backend("evidence.cuda = 'CUDA device: (.+)'"),
    ] = {}
    skip: Annotated[
        dict[str, Annotated[str, AfterValidator(_pattern_or_none)]],
        _by_backend("skip.cuda = 'no CUDA device'"),
    ] = {}
    max_skipped: Annotated[float, Field(ge=0, le=1)] = MAX_SKIPPED
    result_file: InsideProject | None = None
    timeout_s: Seconds = 3600.0

    @model_validator(mode="after")
    def _patterns_are_for_its_backends(self) -> Self:
        for key, patterns in (("evidence", self.evidence), ("skip", self.skip)):
            if strays := sorted(patterns.keys() - map(_as_key, self.backends)):
                raise ValueError(
                    f"it has {key}.{strays[0]}, but {strays[0]} is not one of this command's backends"
                )
        return self

    @property
    def owed(self) -> list[str]:
        """The backends on which it must run. test-backend-ops names its own, so by default it owes none."""
        by_default = "backends" not in self.model_fields_set
        return [] if by_default and self.format == "test-backend-ops" else list(dict.fromkeys(self.backends))

    def pattern(self, backend: str) -> str | None:
        return self.evidence.get(_as_key(backend))

    def skip_pattern(self, backend: str) -> str | None:
        return self.skip.get(_as_key(backend))


def _as_key(backend: str) -> str:
    """In the keys of gate.toml, a hyphen is read as an underscore."""
    return backend.replace("-", "_")
