"""The tables of gate.toml that say what is expected: known failures, architectures and cards."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gate.engine import conditions, drivers
from gate.engine.devices import CUDA_ARCHITECTURE
from gate.engine.errors import unknown
from gate.engine.policy import CardRequirement
from gate.runners.settings import AnyCase, BackendName, ConfigTable, OneOrMore, Selection, Text, readable_by


class KnownFailure(ConfigTable):
    test: Selection
    reason: Text
    case: Text | None = None
    where: Annotated[Text, readable_by(conditions.parse)] | None = None
    message: Annotated[Text, readable_by(re.compile)] | None = None
    cards: Annotated[list[Text], OneOrMore] = []
    architectures: Annotated[list[Annotated[Text, AnyCase]], OneOrMore] = []
    driver: Annotated[Text, readable_by(drivers.parse_range)] | None = None

    @model_validator(mode="after")
    def _pinned(self) -> "KnownFailure":
        if not (self.case or self.message):
            raise ValueError("pin the failure: with case for a kernel, or message for a [[test]] command")
        return self


def _architecture(name: str) -> str:
    if not CUDA_ARCHITECTURE.fullmatch(name):
        raise ValueError(f"{name!r} is not a CUDA architecture such as sm_75")
    return name


class Compile(ConfigTable):
    architectures: Annotated[list[Annotated[str, AnyCase, AfterValidator(_architecture)]], OneOrMore] = []
    command: Text | None = None


class RequiredCard(CardRequirement, ConfigTable):
    card: Text
    backend: BackendName = ""
    driver: Annotated[Text, readable_by(drivers.parse_range)] = ""


def _card_table(entry: object) -> object:
    if isinstance(entry, dict) and (extra := sorted(entry.keys() - RequiredCard.model_fields.keys())):
        raise ValueError(unknown("key", extra[0], RequiredCard.model_fields))
    table = {"card": entry} if isinstance(entry, str) else entry
    if not (isinstance(table, dict) and "card" in table):
        raise ValueError('give a card\'s name, or a table such as { card = "RTX 3090", backend = "cuda" }')
    return table


class Cards(ConfigTable):
    required: Annotated[list[Annotated[RequiredCard, BeforeValidator(_card_table)]], OneOrMore] = []
    optional_backends: Annotated[list[BackendName], OneOrMore] = []  # they may go untested
    wanted: Annotated[list[Text], OneOrMore] = []
    # Both count back from the newest code that has a result, so that no answer depends on today's date.
    stale_after_days: Annotated[int, Field(gt=0)] = 90
    stale_after_commits: Annotated[int, Field(gt=0)] | None = None
