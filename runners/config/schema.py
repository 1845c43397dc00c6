"""The schema of gate.toml. `Config`, at the end, is the top level.

The manual's reference is generated from each table's docstring, and from the comment or string after each
key. They are Markdown, for users.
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

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from gate.engine.benchmark.ratios import RatioRange
from gate.engine.cases.filter import parse
from gate.engine.errors import UsageError, unknown
from gate.engine.gating.policy import CardRequirement, DriftPolicy, Reporting
from gate.engine.hardware import devices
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
from gate.runners.parsers.logs import MAX_SKIPPED
from gate.runners.parsers.registry import BENCHMARK_FORMATS, TEST_FORMATS, BenchmarkFormat, LogFormat

MAX_GRID_POINTS = 1000
ICD_VARIABLES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES")

Size = Annotated[int, Field(ge=1, le=1 << 31)]
Percent = Annotated[float, Field(ge=0, le=100)]
Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class KnownFailure(ConfigTable):
    """`[[known_failure]]`: a failure that does not block. The test still runs, and other failures count."""

    test: Selection  # The tests that it covers, as a `-k` expression.
    reason: Text  # Why it fails, in your words. Reports show it.
    case: Text | None = None
    """For a kernel: a committed saved case (`.npz`), which must keep failing in the same way."""
    where: Annotated[Text, readable_by(parse)] | None = None
    """Which other cases are excused too, such as `cols % 256 != 0`. It may use sizes, parameters, `type`,
    `layout` and `values`, with `+ - * // %`, comparisons, `in`, `and`, `or` and `not`. Without it, only the
    saved case's shape and layout are excused."""
    message: Annotated[Text, readable_by(re.compile)] | None = None
    """A regular expression that the failure's reason must match. It is how to pin a failure of a `[[test]]`
    command, which has no saved case. If a test reports several errors, each must match some entry."""
    cards: Annotated[list[Text], OneOrMore] = []  # Limits the entry to these cards.
    architectures: Annotated[list[Annotated[Text, AnyCase]], OneOrMore] = []
    """Limits the entry to these architectures, such as `sm_75`."""
    driver: Annotated[Text, readable_by(devices.parse_range)] | None = None
    """Limits the entry to a range of drivers, such as `NVIDIA >= 535, < 620`. A bound compares as many parts
    as it has, so `<= 580` includes 580.95.05."""

    @model_validator(mode="after")
    def _pinned(self) -> Self:
        if not (self.case or self.message):
            raise ValueError("pin the failure: with case for a kernel, or message for a [[test]] command")
        return self


class Compile(ConfigTable):
    """`[compile]`: compile checks for NVIDIA and AMD architectures. They need no GPU."""

    architectures: Annotated[
        list[Annotated[str, AnyCase, AfterValidator(devices.architecture_named)]], OneOrMore
    ] = []
    """The architectures to compile for, such as `["sm_75", "gfx1100"]`."""
    command: Text | None = None
    """The project's own build, run once for each architecture, which also shows link errors. `{architecture}`
    becomes `sm_75` or `gfx1100`, and `{number}` becomes `75` or `1100`."""


class RequiredCard(CardRequirement, ConfigTable):
    """An entry of `[cards] required`. A card's name alone is short for `{ card = "NAME" }`."""

    card: Text  # In any common spelling. A family, such as `V100`, is met by any variant.
    backend: BackendName = ""  # The backend that must pass on it. By default, any.
    driver: Annotated[Text, readable_by(devices.parse_range)] = ""
    """A range of drivers, such as `NVIDIA >= 535`. By default, any."""


def _card_table(entry: object) -> object:
    if isinstance(entry, dict) and (extra := sorted(entry.keys() - RequiredCard.model_fields.keys())):
        raise ValueError(unknown("key", extra[0], RequiredCard.model_fields))
    table = {"card": entry} if isinstance(entry, str) else entry
    if not (isinstance(table, dict) and "card" in table):
        raise ValueError('give a card\'s name, or a table such as { card = "RTX 3090", backend = "cuda" }')
    return table


class Cards(ConfigTable):
    """`[cards]`: the cards that the project must or would like to be tested on."""

    required: Annotated[list[Annotated[RequiredCard, BeforeValidator(_card_table)]], OneOrMore] = []
    """The cards on which every change must pass. A CPU or a software device never stands in for one."""
    optional_backends: Annotated[list[BackendName], OneOrMore] = []
    """Backends that may go untested. A failure on one still counts."""
    wanted: Annotated[list[Text], OneOrMore] = []  # Cards that are listed while untested. They never block.
    stale_after_days: Annotated[int, Field(gt=0)] = 90
    """A result is stale when its commit is more than this many days older than the newest commit that has a
    result. Today's date plays no part."""
    stale_after_commits: Annotated[int, Field(gt=0)] | None = None
    """The same limit, counted in commits. By default there is none."""


def _pattern(text: str) -> str:
    if regular_expression(text).search(""):
        raise ValueError(f"{text!r} matches empty output, so it is evidence of nothing")
    return text


EvidencePattern = Annotated[Text, AfterValidator(_pattern)]
SkipPattern = Annotated[str, AfterValidator(lambda text: text and _pattern(text))]


def _by_backend(example: str) -> BeforeValidator:
    def check(value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError(f"name the backend, as in {example}")
        return value

    return BeforeValidator(check)


class TestCommand(ConfigTable):
    """`[[test]]`: a command that runs tests which the project already has."""

    __test__ = False  # not a pytest class

    name: Text  # Unique among the `[[test]]` tables. A result's id is `backend/name/test`.
    command: Text  # Run once under bash in the project's root, however many backends it covers.
    format: Annotated[Literal[*TEST_FORMATS], AnyCase]  # type: ignore[valid-type]
    """The format of its results."""
    backends: Annotated[list[BackendName], OneOrMore, Field(min_length=1)] = ["cpu"]
    """The backends that it must test, such as `cuda`, `vulkan`, `rocm` or `metal`. For `test-backend-ops` the
    default is whichever it ran."""
    evidence: Annotated[dict[str, EvidencePattern], _by_backend("evidence.cuda = 'CUDA device: (.+)'")] = {}
    """`evidence.BACKEND` is a regular expression for the output line that shows the backend in use. Its first
    group, or the one named `device`, captures the device's name. On a GPU, a pass counts only with evidence
    of the device."""
    skip: Annotated[dict[str, SkipPattern], _by_backend("skip.cuda = 'no CUDA device'")] = {}
    """`skip.BACKEND` is a regular expression for the line with which a passing test says that it skipped. By
    default, on a GPU, that is a line or clause that starts with "skip", "skipped" or "skipping". An empty
    string turns this off."""
    max_skipped: Annotated[float, Field(ge=0, le=1)] = MAX_SKIPPED
    """The share of a backend's tests that may skip. If more do, the command gets an `error`."""
    result_file: InsideProject | None = None
    """A path or glob to read in place of standard output. Only files that this run wrote are read."""
    rerun: Text | None = None
    """A command that runs only some tests, with `{tests}` for their names as quoted words. A comparison uses
    it to repeat failures. pytest, `cargo test`, ctest and test-backend-ops need none."""
    timeout_s: Seconds = 3600.0  # The time limit for the whole command, in seconds.

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.rerun and not placeholder("tests").search(self.rerun):
            raise ValueError("its rerun command has no {tests}")
        for key, patterns in (("evidence", self.evidence), ("skip", self.skip)):
            if strays := sorted(patterns.keys() - map(_as_key, self.backends)):
                raise ValueError(
                    f"it has {key}.{strays[0]}, but {strays[0]} is not one of this command's backends"
                )
        return self

    @property
    def log_format(self) -> LogFormat:
        return TEST_FORMATS[self.format]

    @property
    def required_backends(self) -> list[str]:
        """The backends that it must test. If its format names the devices, there are none by default."""
        if self.log_format.names_devices and "backends" not in self.model_fields_set:
            return []
        return list(dict.fromkeys(self.backends))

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
        raise ValueError("it must capture the value, as in 'took (?P<value>\\S+) ms'")
    return pattern


class BenchCommand(ConfigTable):
    """`[[bench]]`: a benchmark command, which `gate compare` runs on the base and the head."""

    name: Text  # Unique among the `[[bench]]` tables. A benchmark's id is `name/row[axis=value]`.
    command: Text  # Run under bash in the project's root, once for each measurement.
    format: Annotated[Literal[*BENCHMARK_FORMATS], AnyCase]  # type: ignore[valid-type]
    """The format of its output."""
    backend: BackendName | None = None
    """Where it must run. Output that shows another backend is refused. Without this key, and with no device
    in the output, the results are filed under the CPU."""
    grid: dict[str, Annotated[list[Text], BeforeValidator(_values), Field(min_length=1)]] = {}
    """`grid.NAME` is a list of values. The command runs for each combination, up to 1,000, with `{NAME}`
    replaced by the value as one quoted word."""
    result_file: InsideProject | None = None
    """A path or glob to read in place of standard output. Only files that this run wrote are read."""
    pattern: Annotated[Text, AfterValidator(_captures_a_value)] | None = None
    """For `regex`: a regular expression with the group `value`, and optionally `name`, `unit` and
    `direction`."""
    unit: str = ""  # For `regex`: the unit of the value, such as `ms` or `tok/s`.
    better: Annotated[Direction, AnyCase] | None = None
    """For `regex`: which way is better. A time or a rate needs none."""
    timeout_s: Seconds = 600.0  # The time limit for one run of the command, in seconds.

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.benchmark_format.takes_pattern and not self.pattern:
            raise ValueError("the regex format needs a pattern, as in 'took (?P<value>\\S+) ms'")
        if self.pattern and not (self.unit or self.better or re.search("<(unit|direction)>", self.pattern)):
            raise ValueError('the regex format needs a unit, such as "ms", or better = "lower" or "higher"')
        if not self.benchmark_format.takes_pattern and (self.pattern or self.unit or self.better):
            raise ValueError('pattern, unit and better belong to format = "regex"')
        if unused := [axis for axis in self.grid if not placeholder(axis).search(self.command)]:
            raise ValueError(f"it has grid.{unused[0]}, but its command has no {{{unused[0]}}}")
        if prod(map(len, self.grid.values())) > MAX_GRID_POINTS:
            raise ValueError(f"its grid has more than {MAX_GRID_POINTS:,} points")
        return self

    @property
    def backends(self) -> list[str]:
        return [self.backend] if self.backend else []

    @property
    def benchmark_format(self) -> BenchmarkFormat:
        return BENCHMARK_FORMATS[self.format]

    @property
    def points(self) -> list[dict[str, str]]:
        values = (dict.fromkeys(listed) for listed in self.grid.values())
        return [dict(zip(self.grid, point, strict=True)) for point in product(*values)]


def placeholder(axis: str) -> re.Pattern[str]:
    """Matches `{axis}` and any quotes around it, in any letter case and with - or _, as keys are read."""
    return re.compile(rf"""(["']?)\{{{re.escape(axis).replace("_", "[_-]")}\}}\1""", re.I)


class KernelSweep(ConfigTable):
    """`[[sweep]]`: the shapes at which declared kernels are timed. Sweeps replace the default shapes."""

    test: Selection  # The kernels to time, as a `-k` expression. It must select at least one.
    shapes: list[dict[str, Size]] = []
    """Such as `[{ rows = 14336, cols = 4096 }]`. The op's defaults fill in the other sizes."""
    batch: Annotated[list[Size], BeforeValidator(lambda v: [v] if isinstance(v, int) else v)] = []
    """The batch sizes at which each shape is timed."""


EVERY_KERNEL = KernelSweep.model_construct(test="")


class RatioSettings(ConfigTable):
    """`[[ratio]]`: an allowed range for the ratio of two benchmarks, both measured on the head.

    A ratio outside its range blocks, unless the base's ratio is outside on the same side.
    """

    name: Text  # Shown in reports, and given to `--accept`.
    cell: Text  # The numerator: a benchmark's id, or a `-k` expression that selects one benchmark.
    to: Text  # The denominator, given in the same way.
    min: Ratio | None = None  # The lowest allowed ratio.
    max: Ratio | None = None  # The highest allowed ratio.

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min and self.max and self.min >= self.max:
            raise ValueError(f"min ({self.min:g}) must be below max ({self.max:g})")
        return self

    @property
    def expected(self) -> RatioRange:
        return RatioRange(**dict(self))


class Affects(ConfigTable):
    """`[[affects]]`: what a change to some files can affect. It is read from the base branch.

    `gate compare` leaves out the rest only if each changed file is a document, or matches one of these.
    """

    paths: Annotated[list[InsideProject], OneOrMore, Field(min_length=1)]
    """Globs from the project's root, such as `ggml/src/ggml-cuda/**`. A leading `!` leaves files out."""
    backends: Annotated[list[BackendName], OneOrMore] = []
    """The backends whose kernels and commands they affect. By default, all."""
    tests: Selection | None = None
    """The kernels that they affect, as a `-k` expression. By default, all. Commands always run whole."""
    nothing: bool = False  # `true` treats them as documents: a change to them alone is not even built.

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.nothing and (self.backends or self.tests):
            raise ValueError("nothing = true leaves no room for backends or tests")
        return self


class CompareSettings(ConfigTable):
    """`[compare]`: how `gate compare` times and judges. It is read from the base branch."""

    bench: bool = True  # `false` times nothing, like `--no-bench`.
    kernels: bool = True  # `false` times only the `[[bench]]` commands.
    control: Annotated[list[Selection], OneOrMore] = []
    """`-k` expressions for benchmarks that no change to this project can affect. If one of them moves, the
    timings are discarded and taken once more."""
    time_cap_s: Seconds | None = None
    """The time budget for re-measuring suspected regressions, in seconds. The default is 120, or 1,800 in the
    full profile."""
    margin_percent: Percent = 0.5
    """A benchmark is `slower` or `faster` only if it surely moved by more than this. Raising it moves the 1%
    and 3% thresholds by as much."""
    require_verdicts: bool = False  # `true` exits 3 if any benchmark is `inconclusive`.
    cards: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many jobs judge each change. They share the 5% rate of false alarms."""

    def margin(self, calibrated: float = 0.0) -> float:
        """A benchmark's margin, as a fraction. Calibration can only widen it."""
        return max(self.margin_percent / 100, calibrated)


class DriftSettings(ConfigTable):
    """`[drift]`: the older commit with which `gate drift` compares the main branch."""

    anchor: Text | None = None  # A tag or a commit. The default is the last release.
    tags: str = DriftPolicy().tags
    """A glob for the tags that are releases. With `""`, no tag is one."""
    days: Annotated[int, Field(gt=0, le=36_500)] = DriftPolicy().days
    """If there is no release, the anchor is the commit that is this many days older than the newest."""
    every_days: Annotated[int, Field(ge=0)] = DriftPolicy().every_days
    """How often the server checks each card. A workflow has its own schedule. 0 turns both off."""


def _web_address(text: str) -> str:
    if not re.fullmatch(r"https?://[\w.:-]+(?:/[\w.~%/+-]*)?", text, re.ASCII):
        raise ValueError(f"{text!r} is not an address such as https://team.github.io/kernels/")
    return text


def _assignment(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*=[^\0]*", text):
        raise ValueError(f"{text!r} is not of the form NAME=VALUE")
    not_secret(text.partition("=")[0])
    return text


class DriverOverride(ConfigTable):
    """`[[driver]]`: a driver or toolkit that `gate bisect` can switch to. It needs `icd` or `env`.

    ICD files are ordered by version. List other drivers oldest first.
    """

    name: Text | None = None  # What reports call it.
    icd: Text | None = None  # The path of a Vulkan driver's ICD file.
    env: Annotated[list[Annotated[Text, AfterValidator(_assignment)]], OneOrMore] = []
    """Variables to set, such as `["PATH=/opt/cuda-12.9/bin:$PATH"]`."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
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
    """The top level of gate.toml. These keys go above the first table. All are optional."""

    suite: Annotated[Text, AfterValidator(_existing_file)] | None = None
    """The suite file. The default is `gate_suite.py`."""
    ggml: InsideProject | None = None
    """A folder in which the build leaves libggml, to test in place of the suite."""
    env: Annotated[list[Annotated[Text, AfterValidator(not_secret)]], OneOrMore] = []
    """More environment variables to pass to the project's code and record. `*` matches any text. A name that
    looks like a secret is refused."""
    timeout_s: Seconds = 20.0  # The time limit for one case of a kernel, in seconds.
    compile_timeout_s: Seconds = 120.0  # The time limit for compiling a kernel, in seconds.
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many processes test kernels on each device at once. The default is one for each core, up to 16, as
    far as the memory goes. A benchmark always has the device to itself."""
    build: Annotated[list[Text], OneOrMore] = []
    """Commands to run in order before anything else. The first that fails ends the run."""
    build_timeout_s: Seconds = 3600.0  # The time limit for each build command, in seconds.
    test: Annotated[list[TestCommand], AfterValidator(_distinct_names)] = []  # Existing test commands.
    bench: Annotated[list[BenchCommand], AfterValidator(_distinct_names)] = []  # Benchmark commands.
    sweep: list[KernelSweep] = []  # The shapes at which kernels are timed.
    ratio: list[RatioSettings] = []  # Allowed ratios between benchmarks.
    affects: list[Affects] = []  # Which tests a change to some files can affect.
    compare: CompareSettings = CompareSettings()  # How timings are judged.
    assets: Annotated[list[InsideProject], OneOrMore] = []
    """Untracked files, such as models, to link into temporary checkouts. Globs are allowed. A build or test
    that changes one gets an `error`."""
    known_failure: list[KnownFailure] = []  # Failures that do not block.
    driver: list[DriverOverride] = []  # Drivers to bisect over.
    compile: Compile = Compile()  # Compile checks.
    cards: Cards = Cards()  # Required and wanted cards.
    drift: DriftSettings = DriftSettings()  # How slow losses on the main branch are found.
    site_url: Annotated[Text, AfterValidator(_web_address)] | None = None
    """Where the project's pages are published. SUPPORTED_GPUS.md links to it."""

    @property
    def reporting(self) -> Reporting:
        drift = DriftPolicy(**self.drift.model_dump(exclude_none=True))
        return Reporting(
            ratios=[ratio.expected for ratio in self.ratio],
            stale_after_days=self.cards.stale_after_days,
            stale_after_commits=self.cards.stale_after_commits,
            drift=drift if self.compare.bench else drift.model_copy(update={"every_days": 0}),
        )

    @property
    def policy_digest(self) -> str:
        """A hash of the settings that a comparison takes from the base branch. Empty for the defaults."""
        shared = self.model_dump(
            mode="json",
            exclude_defaults=True,
            include={"env": True, "known_failure": True, "compare": True, "sweep": True, "ratio": True}
            | {"affects": True, "compile": {"architectures"}},
            exclude={"known_failure": {"__all__": {"reason"}}},
        )
        settings = {key: value for key, value in shared.items() if value}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest() if settings else ""
