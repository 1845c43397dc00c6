"""The tables of gate.toml that say what `gate compare` times, and how it judges."""

import re
from itertools import product
from math import prod
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gate.engine.records.timings import Direction
from gate.engine.timing.bands import RatioRange
from gate.runners.settings import (
    AnyCase,
    BackendName,
    ConfigTable,
    InsideProject,
    OneOrMore,
    Seconds,
    Selection,
    Text,
    regular_expression,
)

MAX_GRID_POINTS = 1000

Size = Annotated[int, Field(ge=1, le=1 << 31)]
Percent = Annotated[float, Field(ge=0, le=100)]


def _values(given: object) -> object:
    listed = given if isinstance(given, list) else [given]
    return [str(value) if type(value) in (int, float) else value for value in listed]


def _captures_a_value(pattern: str) -> str:
    if not regular_expression(pattern).groups:
        raise ValueError("it must capture the figure, as in 'took (?P<value>\\S+) ms'")
    return pattern


class BenchCommand(ConfigTable):
    name: Text
    command: Text
    format: Annotated[
        Literal["llama-bench", "google-benchmark", "pytest-benchmark", "jsonl", "regex"], AnyCase
    ]
    backend: BackendName | None = None
    grid: dict[str, Annotated[list[Text], BeforeValidator(_values), Field(min_length=1)]] = {}
    result_file: InsideProject | None = None
    pattern: Annotated[Text, AfterValidator(_captures_a_value)] | None = None
    unit: str = ""
    better: Annotated[Direction, AnyCase] | None = None
    timeout_s: Seconds = 600.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.format == "regex" and not self.pattern:
            raise ValueError("the regex format needs a pattern, as in 'took (?P<value>\\S+) ms'")
        if self.pattern and not (self.unit or self.better or re.search("<(unit|direction)>", self.pattern)):
            raise ValueError('the regex format needs a unit, such as "ms", or better = "lower" or "higher"')
        if self.format != "regex" and (self.pattern or self.unit or self.better):
            raise ValueError('pattern, unit and better belong to format = "regex"')
        if unused := [axis for axis in self.grid if not placeholder(axis).search(self.command)]:
            raise ValueError(f"it has grid.{unused[0]}, but its command has no {{{unused[0]}}}")
        if prod(map(len, self.grid.values())) > MAX_GRID_POINTS:
            raise ValueError(f"its grid has more than {MAX_GRID_POINTS:,} points")
        return self

    @property
    def points(self) -> list[dict[str, str]]:
        values = (dict.fromkeys(listed) for listed in self.grid.values())
        return [dict(zip(self.grid, point, strict=True)) for point in product(*values)]


def placeholder(axis: str) -> re.Pattern[str]:
    """With any quotes around it. Keys of gate.toml are read in lower case, with underscores for hyphens."""
    return re.compile(rf"""(["']?)\{{{re.escape(axis).replace("_", "[_-]")}\}}\1""", re.I)


class KernelSweep(ConfigTable):
    test: Selection
    shapes: list[dict[str, Size]] = []
    batch: Annotated[list[Size], BeforeValidator(lambda v: [v] if isinstance(v, int) else v)] = []


EVERY_KERNEL = KernelSweep.model_construct(test="")


class RatioSettings(ConfigTable):
    name: Text
    cell: Text
    to: Text
    min: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    max: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min and self.max and self.min >= self.max:
            raise ValueError(f"min ({self.min:g}) must be below max ({self.max:g})")
        return self

    @property
    def expected(self) -> RatioRange:
        return RatioRange(**dict(self))


class CompareSettings(ConfigTable):
    bench: bool = True
    kernels: bool = True
    control: Annotated[list[Selection], OneOrMore] = []
    time_cap_s: Seconds | None = None
    margin_percent: Percent = 0.5
    require_verdicts: bool = False
    cards: Annotated[int, Field(ge=1, le=1000)] = 1

    def margin(self, calibrated: float = 0.0) -> float:
        """A cell's margin, as a fraction. Calibration can only widen it."""
        return max(self.margin_percent / 100, calibrated)
