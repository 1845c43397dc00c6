"""A run, with its devices and results."""

from datetime import datetime
from enum import IntEnum
from typing import Literal, Self

from pydantic import Field, model_validator

from gate.engine.cases import Case
from gate.engine.devices import UNIDENTIFIED, DeviceKind
from gate.engine.faults import FindingKind
from gate.engine.records.base import BUILD, FAILING, Outcome, Record
from gate.engine.records.changes import Comparison
from gate.engine.records.timings import CONTROL, Benchmark
from gate.engine.words import PLACEHOLDER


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
    required: bool = False  # it was asked for by name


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
    changes: str = ""  # a hash of the uncommitted changes
    branch: str | None = None
    event: Literal["pr", "main", "branch", "local"] = "local"
    pr: int | None = None
    files: dict[str, str] = {}  # the SHA-256 of each project file that was loaded


class Run(Code):
    format: Literal[1]
    id: str
    gate_version: str
    started_at: datetime
    duration_s: float
    suite: str
    bundled: bool  # gate's own kernels: this checked the hardware, not the project
    profile: str
    seed: int
    selection: str = ""
    sanitizer: str = ""
    setup: list[str] = []  # the commands that a runner's owner has it run first
    assets: dict[str, str] = {}  # the SHA-256 of each file that a runner supplied, by its path in the project
    source: Literal["measured", "reported"]
    complete: bool
    devices: list[TestedDevice]
    untested: list[Untested] = []
    results: list[Result]
    compilations: list[Compilation] = []
    benchmarks: list[Benchmark] = []
    comparison: Comparison | None = None
    base: "Run | None" = None  # what a comparison ran at its base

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
        return [r for r in self.results if r.outcome in FAILING or r.outcome in ("pass", "known_failure")]

    @property
    def tested_a_gpu(self) -> bool:
        stacks = (self.stack_of(result) for result in self.judged)
        return any(stack.kind == "gpu" and stack.card != UNIDENTIFIED for stack in stacks)

    @property
    def gaps(self) -> list[str]:
        """Why this run cannot vouch for the code, whether or not something failed."""
        errors = sum(result.outcome == "error" for result in self.results)
        gaps = [f"{u.backend} could not run: {u.reason}" for u in self.untested if u.required]
        if not self.complete:
            gaps.append("the run is incomplete")
        if errors:
            gaps.append(f"{errors} of {len(self.results)} tests ended in an error")
        if self.comparison:
            gaps += self.comparison.gaps
        elif self.profile == "compile":
            statuses = [one.status for one in self.compilations]
            gaps += [f"{statuses.count('error')} could not be compiled here"] * ("error" in statuses)
            gaps += ["nothing was compiled"] * (not {"compiles", "compile_error"} & set(statuses))
        elif not self.judged:
            gaps.append("nothing was tested")
        return gaps

    @property
    def failed(self) -> bool:
        """In a comparison, only what the change is to blame for counts."""
        if compared := self.comparison:
            parts = (compared.changes, compared.ratios, self.benchmarks)
            return any(one.blocking for part in parts for one in part)
        compile_errors = any(one.status == "compile_error" for one in self.compilations)
        return compile_errors or any(result.outcome in FAILING for result in self.results)

    @property
    def exit_code(self) -> ExitCode:
        if self.failed:
            return ExitCode.FAILED
        return ExitCode.NO_ANSWER if self.gaps else ExitCode.GOOD
