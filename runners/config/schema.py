"""The tables of gate.toml that say what is expected: known failures, architectures and cards.

A `[[test]]` table of gate.toml.

The tables of gate.toml that say what `gate compare` times, and how it judges.
"""

import hashlib
import json
import os
import re
import shlex
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_validator,
)

from gate.engine.benchmark.ratios import RatioRange
from gate.engine.cases.filter import parse
from gate.engine.errors import UsageError, unknown
from gate.engine.gating.policy import CardRequirement
from gate.engine.hardware import devices
from gate.engine.hardware.devices import CUDA_ARCHITECTURE
from gate.engine.records.benchmark import Direction
from gate.runners.config.types import (
    AnyCase,
    BackendName,
    ConfigTable,
    InsideProject,
    OneOrMore,
    Seconds,
    Selection,
    Text,
    not_secret,
    readable_by,
    regular_expression,
    repeated_name,
)

MAX_SKIPPED = 0.5  # the share of a backend's tests that may skip


MAX_GRID_POINTS = 1000

Size = Annotated[int, Field(ge=1, le=1 << 31)]
Percent = Annotated[float, Field(ge=0, le=100)]


ICD_VARIABLES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")


class KnownFailure(ConfigTable):
    test: Selection
    reason: Text
    case: Text | None = None
    where: Annotated[Text, readable_by(parse)] | None = None
    message: Annotated[Text, readable_by(re.compile)] | None = None
    cards: Annotated[list[Text], OneOrMore] = []
    architectures: Annotated[list[Annotated[Text, AnyCase]], OneOrMore] = []
    driver: Annotated[Text, readable_by(devices.parse_range)] | None = None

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
    driver: Annotated[Text, readable_by(devices.parse_range)] = ""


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


def _assignment(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*=[^\0]*", text):
        raise ValueError(f"{text!r} is not of the form NAME=VALUE")
    not_secret(text.partition("=")[0])
    return text


class DriverOverride(ConfigTable):
    """A `[[driver]]` table of gate.toml."""

    name: Text | None = None
    icd: Text | None = None
    env: Annotated[list[Annotated[Text, AfterValidator(_assignment)]], OneOrMore] = []

    @model_validator(mode="after")
    def _switches_something(self) -> Self:
        if not (self.icd or self.env):
            raise ValueError('it needs icd = "FILE.json", or env = ["NAME=VALUE"]')
        return self

    @classmethod
    def parse(cls, text: str) -> "DriverOverride":
        """A `--driver` option: an ICD file, or assignments as a shell reads them."""
        if not re.match(r"\s*[A-Za-z_]\w*=", text):
            return cls(icd=str(Path(text).expanduser().absolute()))
        try:
            return cls(env=[_assignment(word) for word in shlex.split(text)])
        except ValueError as error:
            raise UsageError(f"cannot read --driver: {error}") from None

    def variables(self, root: Path) -> dict[str, str]:
        """A value may name variables, as in PATH=/opt/cuda-12/bin:$PATH."""
        pairs = (assignment.partition("=") for assignment in self.env)
        variables = {name: os.path.expandvars(value) for name, _, value in pairs}
        if not self.icd:
            return variables
        if not (icd := root / Path(self.icd).expanduser()).is_file():
            raise UsageError(f"the driver's ICD file {self.icd} is not there, or is no file")
        return variables | dict.fromkeys(ICD_VARIABLES, str(icd))


def _existing_file(name: str, info: ValidationInfo) -> str:
    name = name.replace("\\", "/")
    if info.context and not (info.context["root"] / name).is_file():
        raise ValueError(f"{name} does not exist")
    return name


def _distinct_names(tests: list[TestCommand | BenchCommand]) -> list[TestCommand | BenchCommand]:
    if repeated := repeated_name(test.name for test in tests):
        raise ValueError(f"two commands are named {repeated!r}, and their results would be mixed up")
    return tests


class Config(ConfigTable):
    suite: Annotated[Text, AfterValidator(_existing_file)] | None = None
    ggml: InsideProject | None = None
    env: Annotated[list[Annotated[Text, AfterValidator(not_secret)]], OneOrMore] = []
    timeout_s: Seconds = 20.0
    compile_timeout_s: Seconds = 120.0
    build: Annotated[list[Text], OneOrMore] = []
    build_timeout_s: Seconds = 3600.0
    test: Annotated[list[TestCommand], AfterValidator(_distinct_names)] = []
    bench: Annotated[list[BenchCommand], AfterValidator(_distinct_names)] = []
    sweep: list[KernelSweep] = []
    ratio: list[RatioSettings] = []
    compare: CompareSettings = CompareSettings()
    assets: Annotated[list[InsideProject], OneOrMore] = []
    known_failure: list[KnownFailure] = []
    driver: list[DriverOverride] = []
    compile: Compile = Compile()
    cards: Cards = Cards()

    @property
    def policy_digest(self) -> str:
        """A hash of the settings that a comparison takes from the base branch. Empty for the defaults."""
        shared = self.model_dump(
            mode="json",
            exclude_defaults=True,
            include={"env": True, "known_failure": True, "compare": True, "sweep": True, "ratio": True}
            | {"compile": {"architectures"}},
            exclude={"known_failure": {"__all__": {"reason"}}},
        )
        settings = {key: value for key, value in shared.items() if value}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest() if settings else ""
