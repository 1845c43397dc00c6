"""A run with its devices and results, and the upgrade of older run files."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from typing import Any, Final, Literal, Self

from pydantic import Field, field_validator, model_validator

from gate.engine.case import Case, CaseError
from gate.engine.errors import FindingKind, UsageError
from gate.engine.hardware.devices import UNIDENTIFIED, DeviceKind
from gate.engine.records import evidence
from gate.engine.records.base import BUILD, FAILING, JUDGED, Gap, Outcome, Record
from gate.engine.records.benchmark import CONTROL, DECIDED, Benchmark, Ratio
from gate.engine.records.comparison import Change, Comparison
from gate.engine.records.drift import Drift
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
    """A card with its software: everything outside the project that can change a result."""

    card: str  # the card's name in gate's spelling, such as `RTX 2080 Ti`
    kind: DeviceKind  # `software` is a GPU driver that runs on the CPU, such as llvmpipe
    backend: str
    vendor: str = ""
    reported_name: str = ""  # the card's name as its driver gives it
    architecture: str = ""  # such as `sm_75` or `gfx1151`
    driver_family: str = ""  # such as `NVIDIA` or `Mesa radv`; versions are ordered only within one
    driver_version: str = ""
    compiler: str = ""  # the compiler of the kernels, with its version
    os: str = ""
    os_kernel: str = ""  # the version of the operating system's kernel
    build_flags: str = ""
    container_image: str = ""  # from `GATE_CONTAINER_IMAGE`, since a container cannot see its own image
    power_profile: str = ""
    env: dict[str, str] = {}  # the environment variables that were recorded

    @field_validator("env")
    @classmethod
    def _without_logins(cls, env: dict[str, str]) -> dict[str, str]:
        return {name: masked_variable(name, value) for name, value in env.items()}

    @property
    def driver(self) -> str:
        return f"{self.driver_family} {self.driver_version}".strip() or "unknown"

    @property
    def label(self) -> str:
        """The card's name for reports. A software device is always marked as one."""
        if self.kind == "software":
            return f"{self.card} (software device)"
        if self.kind == "gpu" and self.architecture not in self.card:
            return f"{self.card} ({self.architecture})"
        return self.card


class TestedDevice(Record):
    """A device that the run used."""

    __test__ = False  # not a pytest class

    id: str  # such as `cuda:0`; results and benchmarks name their device by it
    uuid: str = ""  # the same on every backend that reaches one physical card
    stack: Stack
    library: str = ""  # the version of the code under test, where that reports one, as libggml does


class Failure(Record):
    """How a kernel failed, and the case that shows it."""

    kind: FindingKind
    case: Case  # the smallest failing case that was found
    after: Case | None = None  # an earlier case that must run first, in the same process
    shrunk: bool = False  # the search for a smaller case ran to its end
    repeated: int = 0  # how many of the `reruns` failed too
    reruns: int = 0  # how many times the case was run again
    file: str | None = None  # the saved case, for `gate replay`
    diagnosis: list[str] = []  # likely causes, each of which was tested against the kernel's output
    cause: str = ""  # equal for failures that the diagnosis traced to the same thing
    where: str = ""  # a condition on the case, outside which every case that was tried passed
    elsewhere: dict[str, Outcome] = {}  # the same case's outcome on other devices, by `DEVICE KERNEL`
    region: str = Field(default="", exclude=True, repr=False)  # `where`, or else a guess for --pin-failures


class Accuracy(Record):
    """How far a test's passing outputs lie from the answer, relative to each answer's root mean square."""

    worst: float  # the largest error of any element
    typical: float  # the median, over the cases, of the upper quartile of a case's errors


class Excused(Record):
    """How a command's test failed, where a known failure excuses that."""

    outcome: Outcome
    reason: str


class Result(Record):
    """The result of one test on one device."""

    test: str  # the test's id, such as `cuda/matmul/matvec[Q4_0]`
    backend: str
    device: str  # the `id` of one of the run's `devices`
    outcome: Outcome
    cases: int = Field(ge=0)  # how many cases were judged; a pass needs at least one
    reason: str | None = None  # why it did not pass
    kernel: str = ""  # the kernel's name; empty for a command's test
    op: str = ""
    type: str = ""  # the data type that was tested, such as `Q4_0`
    left_out: int = 0  # how many cases were too large for the device's memory
    largest_share: float = 1.0  # for a suite's own op, its largest judged case as a share of all its `dims`
    declined: int = 0  # how many cases the kernel said it does not support
    note: str = ""  # a remark, such as that a known failure has started to pass
    variants: dict[str, int] = {}  # the code paths that ran, and how many cases each took
    duration_s: float = 0.0
    failure: Failure | None = None  # the details, if a kernel failed
    further: list["Result"] = []  # the same test's later failures, each of which has another cause
    accuracy: Accuracy | None = None  # over the cases that a kernel passed
    excused: Excused | None = None  # the details, if a command's test is a known failure
    reused: bool = False  # it is a base's, from an earlier job with the same code and stack
    unaffected: bool = False  # it was `skipped`, because the change cannot affect it
    # A comparison needs these, and they are never stored.
    declined_cases: list[Case] = Field(default=[], exclude=True, repr=False)
    passed_cases: list[Case] = Field(default=[], exclude=True, repr=False)  # of a test that failed
    case_errors: dict[Case, CaseError] = Field(default={}, exclude=True, repr=False)
    uncut_reason: str = Field(default="", exclude=True, repr=False)  # a command's, if it is long
    whole_output: bool = Field(default=False, exclude=True, repr=False)  # the reason is all that it printed
    mode: str = Field(default="", exclude=True, repr=False)  # what a pass means, if unusual: "should panic"
    is_stall: bool = Field(default=False, exclude=True, repr=False)  # it passed a time limit only once

    @property
    def whole_reason(self) -> str:
        return self.uncut_reason or self.reason or ""

    @model_validator(mode="after")
    def _has_evidence(self) -> Self:
        if self.outcome == "pass" and not self.cases:
            raise ValueError(f"{self.test} passes without a judged case")
        if self.outcome != "pass" and not self.reason:
            raise ValueError(f"{self.test} is {self.outcome} without a reason")
        return self


class Untested(Record):
    """A backend that had no usable device."""

    backend: str
    reason: str
    tests: int = 0  # how many tests did not run
    required: bool = False  # it was asked for by name, or looking for its devices failed


class OpCoverage(Record):
    """Which ops of a libggml build were judged on one device. Each is named as by `ggml_op_desc`."""

    device: str
    judged: int
    others: list[str]  # gate has no reference for them, the device declines them, or `-k` left them out


class DeclaredPart(Record):
    """A part of the project that must have results: the suite's kernels, or a command, on one backend."""

    kind: Literal["kernels", "test", "bench"]  # `test` and `bench` are commands in gate.toml
    name: str = ""  # the command's name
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
    """With `needs`, it needs another architecture, or a card. With `error`, the check could not run."""
    reason: str = ""
    compiler: str = ""
    registers: int | None = None  # the most that any of its launches uses; on AMD, VGPRs
    spill_bytes: int | None = None  # the bytes that spill from registers to memory, for each thread
    shared_bytes: int | None = None  # for each block
    occupancy: int | None = None  # on AMD, the waves that fit on one SIMD; the fewest of any launch


class Code(Record):
    """Which code was tested. Outside a git repository only `files` is known."""

    repository: str = ""  # such as `owner/name`
    commit: str | None = None
    tree: str | None = None  # the hash of the commit's git tree
    committed_at: datetime | None = None
    dirty: bool = False  # the code differs from the commit, so the run cannot pass it
    dirty_files: list[str] = []  # the first 100 files that differ, from the top of the repository
    changes: str = ""  # a hash of the uncommitted changes
    branch: str | None = None
    event: Literal["pr", "main", "branch", "local"] = "local"  # what the run was for
    pr: int | None = None  # the pull request's number
    folder: str = ""  # the project's folder, from the top of the repository
    files: dict[str, str] = {}  # the SHA-256 of each project file that the suite names or loads


class Run(Code):
    """A run file: what one run tested, where, and what it found. It holds no host name or home path."""

    format: Literal[2]  # the version of this format; gate upgrades format 1 as it reads
    id: str
    gate_version: str
    started_at: datetime
    duration_s: float
    suite: str  # the file or module that declares the kernels
    bundled: bool  # these were gate's own kernels, so the run checked the hardware and not the project
    profile: str  # `smoke` or `full`, or `compile` for `gate compile`
    seed: int  # the seed from which the cases were drawn
    selection: str = ""  # the `-k` expression
    partial: bool = False  # it holds only part of the project's tests, as when a suite is named
    shard: tuple[int, int] | None = None  # from `--shard`: its number, and how many there are
    shard_options: list[str] = []  # the further options that must be the same in each shard
    scoped: bool = False  # it leaves out what the change cannot affect
    sanitizer: str = ""  # the tool that `--sanitizer` named
    setup: list[str] = []  # the commands that a runner's owner has it run first
    assets: dict[str, str] = {}  # the SHA-256 of each file that a runner supplied, by its path in the project
    source: Literal["measured", "reported"]  # gate ran it, or it was imported from someone's output
    complete: bool  # false after an interruption
    declared: list[DeclaredPart] = []  # all that the project declares, whether or not it could run here
    optional_backends: list[str] = []  # the backends that gate.toml lets go untested
    devices: list[TestedDevice]
    untested: list[Untested] = []  # the backends that had no usable device
    untested_types: list[str] = []  # the types of a libggml build that gate has no format for
    op_coverage: list[OpCoverage] = []  # for a libggml build
    result_counts: dict[str, int] = {}
    """How many results and benchmarks each device gave. A file that holds fewer has no answer."""
    results: list[Result]
    compilations: list[Compilation] = []  # from `gate compile`, and from a build's reports of registers
    benchmarks: list[Benchmark] = []  # from `gate compare`, or imported
    comparison: Comparison | None = None  # from `gate compare`
    drift: Drift | None = None  # from `gate drift`
    base: "Run | None" = None  # the run of a comparison's base

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, record: Any) -> Any:
        return from_format_1(record) if isinstance(record, dict) and record.get("format") == 1 else record

    @model_validator(mode="after")
    def _results_name_their_device(self) -> Self:
        named = {result.device for result in self.results} | {bench.device for bench in self.benchmarks}
        if missing := named - {device.id for device in self.devices}:
            raise ValueError(f"results name devices that the run does not list: {sorted(missing)}")
        return self

    def stack_of(self, result: Result | Benchmark) -> Stack:
        return next(device.stack for device in self.devices if device.id == result.device)

    @property
    def projects_devices(self) -> list[TestedDevice]:
        """The devices, without those that ran nothing but gate's own control."""
        controls = {b.device for b in self.benchmarks if b.control and b.name.startswith(CONTROL)}
        controls -= {result.device for result in self.results}
        controls -= {b.device for b in self.benchmarks if not b.name.startswith(CONTROL)}
        return [device for device in self.devices if device.id not in controls]

    @property
    def failed_build(self) -> Outcome | None:
        """The outcome of the build, if it failed. A build that works leaves no result."""
        return next((result.outcome for result in self.results if result.test == BUILD), None)

    @property
    def judged_only_the_placeholder(self) -> bool:
        return {result.kernel for result in self.judged} == {PLACEHOLDER}

    @property
    def judged(self) -> list[Result]:
        return [result for result in self.results if result.outcome in JUDGED]

    @property
    def timed(self) -> list[Benchmark]:
        """The project's benchmarks that have a verdict, or a ratio that has one."""
        ratios = self.comparison.ratios if self.comparison else ()
        in_ratios = {ratio.cell for ratio in ratios if ratio.verdict in ("inside", "outside")}
        benchmarks = (bench for bench in self.benchmarks if not bench.control)
        return [b for b in benchmarks if b.verdict in DECIDED or b.accepted or b.name in in_ratios]

    @property
    def is_partial(self) -> bool:
        """Whether -k, --shard or a named suite left part of the project out."""
        return (self.partial or bool(self.selection or self.shard)) and not self.affects_nothing

    @property
    def affects_nothing(self) -> bool:
        return self.comparison is not None and self.comparison.affects_nothing

    def requires(self, backend: str) -> bool:
        """Whether a pass needs this backend. The bundled kernels check whatever hardware is here."""
        return not self.bundled and backend not in self.optional_backends

    def count_results(self) -> dict[str, int]:
        return dict(Counter(item.device for part in (self.results, self.benchmarks) for item in part))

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
    def _findings(self) -> list[Change | Ratio | Benchmark]:
        """What a comparison can block on, or accept."""
        if not self.comparison:
            return []
        return [*self.comparison.changes, *self.comparison.ratios, *self.benchmarks]

    @property
    def failed(self) -> bool:
        """Whether anything failed. In a comparison, only what the change is to blame for counts."""
        if self.comparison:
            return any(finding.blocking for finding in self._findings)
        if self.drift:
            return any(benchmark.blocking for benchmark in self.benchmarks)
        compile_errors = any(compilation.status == "compile_error" for compilation in self.compilations)
        return compile_errors or any(result.outcome in FAILING for result in self.results)

    @property
    def has_accepted(self) -> bool:
        return any(finding.accepted for finding in self._findings)

    @property
    def exit_code(self) -> ExitCode:
        if self.failed:
            return ExitCode.FAILED
        return ExitCode.NO_ANSWER if self.gaps else ExitCode.GOOD


def from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a run file. Whatever is malformed is left for validation to report.

    Format 1 held gaps and notes as sentences, and cleared `blocking` for what was accepted.
    """
    upgraded = record | {"format": 2}
    if isinstance(benchmarks := record.get("benchmarks"), list):
        upgraded["benchmarks"] = list(map(benchmark_from_format_1, benchmarks))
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
