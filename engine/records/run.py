"""A run, with its devices and results.

Reading the run files of earlier releases. What is malformed is left for validation to report.
"""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from typing import Any, Final, Literal, Self

from pydantic import Field, field_validator, model_validator

from gate.engine.case import Case
from gate.engine.errors import FindingKind, UsageError
from gate.engine.hardware.devices import UNIDENTIFIED, DeviceKind
from gate.engine.records import evidence
from gate.engine.records.base import BUILD, FAILING, JUDGED, Gap, Outcome, Record
from gate.engine.records.benchmark import CONTROL, DECIDED, Benchmark
from gate.engine.records.comparison import Comparison
from gate.engine.selection import matcher
from gate.engine.text import PLACEHOLDER, masked_variable

FORMAT: Final = 2


# Format 1 held these two facts at the end of a benchmark's note.
_ACCEPTED = re.compile(r"(?:^|; )accepted for this commit$")
_REPORTER = re.compile(r"(?:^|; )source: (.*)", re.S)


class ExitCode(IntEnum):
    GOOD = 0
    FAILED = 1
    USAGE = 2
    NO_ANSWER = 3


class Stack(Record):
    """All that can change an answer."""

    card: str
    kind: DeviceKind
    backend: str
    vendor: str = ""
    reported_name: str = ""
    architecture: str = ""
    driver_family: str = ""
    driver_version: str = ""
    compiler: str = ""
    os: str = ""
    os_kernel: str = ""
    build_flags: str = ""
    container_image: str = ""
    power_profile: str = ""
    env: dict[str, str] = {}

    @field_validator("env")
    @classmethod
    def _without_logins(cls, env: dict[str, str]) -> dict[str, str]:
        return {name: masked_variable(name, value) for name, value in env.items()}

    @property
    def driver(self) -> str:
        return f"{self.driver_family} {self.driver_version}".strip() or "unknown"

    @property
    def label(self) -> str:
        """The card, in words that never pass a software device off as hardware."""
        if self.kind == "software":
            return f"{self.card} (software device)"
        adds_to_it = self.kind == "gpu" and self.architecture not in self.card
        return f"{self.card} ({self.architecture})" if adds_to_it else self.card


class TestedDevice(Record):
    __test__ = False  # not a pytest class

    id: str  # such as "cuda:0"
    uuid: str = ""
    stack: Stack
    library: str = ""  # the version of the code under test, where that reports one


class Failure(Record):
    kind: FindingKind
    case: Case
    after: Case | None = None  # an earlier case that must run first, in the same process
    shrunk: bool = False  # the search for a smaller case ran to its end
    repeated: int = 0
    reruns: int = 0
    file: str | None = None
    diagnosis: list[str] = []  # each sentence was tested against the kernel's output
    cause: str = ""  # equal for failures that the diagnosis traced to the same thing
    where: str = ""  # a condition on the case, outside which every case that was tried passed
    elsewhere: dict[str, Outcome] = {}  # the same case on other devices, by "device kernel"


class Excused(Record):
    """How a command's test failed, where a known failure excuses that."""

    outcome: Outcome
    reason: str


class Result(Record):
    test: str
    backend: str
    device: str
    outcome: Outcome
    cases: int = Field(ge=0)
    reason: str | None = None
    kernel: str = ""
    op: str = ""
    type: str = ""
    left_out: int = 0  # cases too large for the device's memory
    declined: int = 0  # cases that the kernel said it does not support
    note: str = ""  # such as a known failure that has started to pass
    variants: dict[str, int] = {}  # the code paths that ran, and how many cases each took
    duration_s: float = 0.0
    failure: Failure | None = None
    excused: Excused | None = None
    # A comparison needs these, and they are never stored.
    declined_cases: list[Case] = Field(default=[], exclude=True, repr=False)
    uncut_reason: str = Field(default="", exclude=True, repr=False)  # a command's, if it is long
    whole_output: bool = Field(default=False, exclude=True, repr=False)  # the reason is all that it printed
    mode: str = Field(default="", exclude=True, repr=False)  # what a pass means, if unusual: "should panic"

    @property
    def whole_reason(self) -> str:
        return self.uncut_reason or self.reason or ""

    @model_validator(mode="after")
    def _explained(self) -> Self:
        if self.outcome == "pass" and not self.cases:
            raise ValueError(f"{self.test} passes without a judged case")
        if self.outcome != "pass" and not self.reason:
            raise ValueError(f"{self.test} is {self.outcome} without a reason")
        return self


class Untested(Record):
    """A backend that had no usable device."""

    backend: str
    reason: str
    tests: int = 0
    required: bool = False  # it was asked for by name, or looking for its devices failed


class DeclaredPart(Record):
    """A part of the project that owes results: the suite's kernels on one backend, or a command on one."""

    kind: Literal["kernels", "test", "bench"]
    name: str = ""  # of a command
    backend: str = ""  # empty for a command that names none

    @property
    def label(self) -> str:
        if self.kind == "kernels":
            return f"the {self.backend} kernels"
        command = f"the [[{self.kind}]] {self.name}"
        return f"{command} on {self.backend}" if self.backend else command


class Compilation(Record):
    """A kernel, or the project's own build, compiled for a card that need not be here. It was not tested."""

    test: str
    architecture: str
    status: Literal["compiles", "needs", "compile_error", "error"]
    reason: str = ""
    compiler: str = ""
    registers: int | None = None  # the most that any of its launches uses
    spill_bytes: int | None = None


class Code(Record):
    """Which code was tested. Outside a git repository only `files` is known."""

    repository: str = ""
    commit: str | None = None
    tree: str | None = None
    committed_at: datetime | None = None
    dirty: bool = False
    dirty_files: list[str] = []  # the first of those that differ, from the top of the repository
    changes: str = ""  # a hash of the uncommitted changes
    branch: str | None = None
    event: Literal["pr", "main", "branch", "local"] = "local"
    pr: int | None = None
    folder: str = ""  # the project's, from the top of the repository
    files: dict[str, str] = {}  # the SHA-256 of each project file that was loaded


class Run(Code):
    format: Literal[2]
    id: str
    gate_version: str
    started_at: datetime
    duration_s: float
    suite: str
    bundled: bool  # gate's own kernels: this checked the hardware, not the project
    profile: str
    seed: int
    selection: str = ""
    partial: bool = False  # a named suite took the place of some of the project's tests
    sanitizer: str = ""
    setup: list[str] = []  # the commands that a runner's owner has it run first
    assets: dict[str, str] = {}  # the SHA-256 of each file that a runner supplied, by its path in the project
    source: Literal["measured", "reported"]
    complete: bool
    declared: list[DeclaredPart] = []  # by the project, whether or not it could run here
    optional_backends: list[str] = []  # those that gate.toml lets go untested
    devices: list[TestedDevice]
    untested: list[Untested] = []
    untested_types: list[str] = []  # those of a libggml build that gate has no format for
    result_counts: dict[str, int] = {}  # how many results and benchmarks each device gave
    results: list[Result]
    compilations: list[Compilation] = []
    benchmarks: list[Benchmark] = []
    comparison: Comparison | None = None
    base: "Run | None" = None  # what a comparison ran at its base

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, record: Any) -> Any:
        return from_format_1(record) if isinstance(record, dict) and record.get("format") == 1 else record

    @model_validator(mode="after")
    def _results_name_their_device(self) -> Self:
        named = {result.device for result in self.results} | {cell.device for cell in self.benchmarks}
        if missing := named - {device.id for device in self.devices}:
            raise ValueError(f"results name devices that the run does not list: {sorted(missing)}")
        return self

    def stack_of(self, result: Result | Benchmark) -> Stack:
        return next(device.stack for device in self.devices if device.id == result.device)

    @property
    def projects_devices(self) -> list[TestedDevice]:
        """Without those that ran nothing but gate's own control."""
        controls = {cell.device for cell in self.benchmarks if cell.control and cell.name.startswith(CONTROL)}
        controls -= {result.device for result in self.results}
        controls -= {cell.device for cell in self.benchmarks if not cell.name.startswith(CONTROL)}
        return [device for device in self.devices if device.id not in controls]

    @property
    def failed_build(self) -> Outcome | None:
        """How it ended. A build that works leaves no result."""
        return next((result.outcome for result in self.results if result.test == BUILD), None)

    @property
    def judged_only_the_placeholder(self) -> bool:
        return {result.kernel for result in self.judged} == {PLACEHOLDER}

    @property
    def judged(self) -> list[Result]:
        return [r for r in self.results if r.outcome in JUDGED]

    @property
    def timed(self) -> list[Benchmark]:
        """The project's benchmarks that have a verdict, or a ratio that has one."""
        ratios = self.comparison.ratios if self.comparison else ()
        in_ratios = {ratio.cell for ratio in ratios if ratio.verdict in ("inside", "outside")}
        own = (cell for cell in self.benchmarks if not cell.control)
        return [cell for cell in own if cell.verdict in DECIDED or cell.accepted or cell.name in in_ratios]

    @property
    def is_partial(self) -> bool:
        """Whether -k or a named suite left part of the project out."""
        return self.partial or bool(self.selection)

    def owes(self, backend: str) -> bool:
        return not self.bundled and backend not in self.optional_backends

    def count_results(self) -> dict[str, int]:
        return dict(Counter(one.device for part in (self.results, self.benchmarks) for one in part))

    def counted(self) -> "Run":
        """The finished run, with the counts by which a reader notices a lost result."""
        return self.model_copy(update={"result_counts": self.count_results()})

    @property
    def tested_a_gpu(self) -> bool:
        stacks = (self.stack_of(result) for result in self.judged)
        return any(stack.kind == "gpu" and stack.card != UNIDENTIFIED for stack in stacks)

    @property
    def gaps(self) -> list[Gap]:
        """The evidence that it lacks for a pass, whether or not something failed."""
        return evidence.gaps_of(self)

    @property
    def failed(self) -> bool:
        """In a comparison, only what the change is to blame for counts."""
        if compared := self.comparison:
            parts = (compared.changes, compared.ratios, self.benchmarks)
            return any(one.blocking for part in parts for one in part)
        compile_errors = any(one.status == "compile_error" for one in self.compilations)
        return compile_errors or any(result.outcome in FAILING for result in self.results)

    @property
    def has_accepted(self) -> bool:
        if not (compared := self.comparison):
            return False
        return any(
            one.accepted for part in (compared.changes, compared.ratios, self.benchmarks) for one in part
        )

    @property
    def exit_code(self) -> ExitCode:
        if self.failed:
            return ExitCode.FAILED
        return ExitCode.NO_ANSWER if self.gaps else ExitCode.GOOD


def from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held gaps and notes as sentences, and cleared `blocking` for what was accepted."""
    upgraded = record | {"format": 2}
    if isinstance(benchmarks := record.get("benchmarks"), list):
        upgraded["benchmarks"] = [benchmark_from_format_1(one) for one in benchmarks]
    if isinstance(compared := record.get("comparison"), dict):
        compared = compared | {key: _typed(compared[key]) for key in ("gaps", "notes") if key in compared}
        with suppress(AttributeError, KeyError, TypeError, UsageError):
            compared["ratios"] = _with_accepted(compared["ratios"], compared["accepted"])
        upgraded["comparison"] = compared
    return upgraded


def benchmark_from_format_1(benchmark: Any) -> Any:
    if not isinstance(benchmark, dict) or not isinstance(note := benchmark.get("note"), str):
        return benchmark
    if benchmark.get("verdict") == "slower" and _ACCEPTED.search(note):
        return benchmark | {"accepted": True, "note": _ACCEPTED.sub("", note)}
    if named := _REPORTER.search(note):
        return benchmark | {"reporter": named[1]}
    return benchmark


def _typed(sentences: Any) -> Any:
    if not isinstance(sentences, list):
        return sentences
    return [{"kind": "unclassified", "message": sentence} for sentence in sentences]


def _with_accepted(ratios: Any, expressions: Any) -> Any:
    matchers = [matcher(expression) for expression in expressions]
    return [
        ratio | {"accepted": True}
        if ratio.get("verdict") == "outside" and any(matches(ratio["name"]) for matches in matchers)
        else ratio
        for ratio in ratios
    ]
