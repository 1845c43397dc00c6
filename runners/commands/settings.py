"""A `[[test]]` table of gate.toml."""

from typing import Annotated, Literal

from gate.runners.settings import AnyCase, OneOrMore, Table, Text


class TestCommand(Table):
    name: Text
    command: Text
    format: Annotated[Literal["cargo", "junit", "test-backend-ops"], AnyCase]
    backends: Annotated[list[Annotated[Text, AnyCase]], OneOrMore] = ["cpu"]
