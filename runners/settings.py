"""The pieces from which the tables of gate.toml are made."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Text = Annotated[str, Field(min_length=1)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86_400)]
OneOrMore = BeforeValidator(_listed)
AnyCase = BeforeValidator(_lowered)


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)
