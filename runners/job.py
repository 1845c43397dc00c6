"""What a run is asked to do, the results that each part of it returns, and who is told of progress."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gate.engine.benchmark.sweeps import ModelShapes, Sweeps
from gate.engine.case import Profile
from gate.engine.cases.vectors import ReferenceProvider
from gate.engine.gating.scope import Scope, Shard
from gate.engine.records import Compilation, OpCoverage, Result, TestedDevice, Untested
from gate.runners.config.project import Project
from gate.runners.worker.backend import Limits
from gate.runners.worker.discovery import Declarations
from gate.runners.worker.shared_references import SharedReferences


@dataclass(frozen=True, kw_only=True)
class Job:
    project: Project
    suite: str | None
    profile: Profile
    limits: Limits
    seed: int = 0
    backends: tuple[str, ...] = ()  # all that are usable, if empty; a name, or a device such as "cuda:1"
    selection: str = ""
    scope: Scope = field(default_factory=Scope)  # what a change can affect
    shard: Shard = field(default_factory=Shard)
    sanitizer: str = ""
    workers: int | None = None  # on each device, in place of gate.toml's
    card: str | None = None
    build: bool = False  # run the project's build steps first
    commands: bool = False  # run the project's [[test]] commands too
    is_base: bool = False  # the base of a comparison may lack a backend that is asked for
    sweeps: Sweeps | None = None  # the cases that will be timed, which are judged too
    model: Path | None = None  # a GGUF file, whose nodes are judged
    model_shapes: ModelShapes = field(default_factory=dict)  # products are judged at these too, and timed
    # Another source of a reference for the suite's own ops and formats, given an op, a type and the suite.
    references: Callable[[str, str, Declarations], ReferenceProvider | None] | None = None
    shared: SharedReferences | None = None  # the base of a comparison fills it, and the head reads it
    kept: "KeptResults | None" = None  # for the base of a comparison

    def runs_command(self, name: str, backends: Sequence[str]) -> bool:
        return self.shard.has(name) and self.scope.has_command(backends)

    @property
    def wanted_workers(self) -> int | None:
        """For each device. None leaves the number to gate."""
        return 1 if self.sanitizer else self.workers or self.project.config.workers

    @property
    def backend_names(self) -> set[str]:
        return {wanted.partition(":")[0] for wanted in self.backends}


@dataclass(frozen=True)
class Part:
    """What one part of a job, such as the build or the suite, adds to the run file."""

    devices: list[TestedDevice] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    complete: bool = True
    compilations: list[Compilation] = field(default_factory=list)
    untested_types: list[str] = field(default_factory=list)
    op_coverage: list[OpCoverage] = field(default_factory=list)
    sites: set[Path] = field(default_factory=set)  # the site-packages of the Pythons that commands ran


class KeptResults(Protocol):
    """Results of the same code, settings and machine, from earlier jobs."""

    def load(self, name: str) -> Part:
        """Empty if there are none."""

    def save(self, name: str, part: Part) -> None: ...


def unaffected(test: str, backend: str, device: str, *, kernel: str = "") -> Result:
    return Result(
        test=test,
        backend=backend,
        device=device,
        kernel=kernel,
        outcome="skipped",
        cases=0,
        reason="the change cannot affect it",
        unaffected=True,
    )


class Observer(Protocol):
    """Told of progress, possibly from several threads."""

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        """A suite's tests are about to start. `tests` counts them by device."""

    def began(self, device: str, test: str) -> None: ...

    def finished(self, result: Result) -> None: ...

    def note(self, message: str, *, transient: bool = False) -> None:
        """Something slow has started or ended, such as a build step. A terminal may drop a transient one."""

    def warn(self, message: str) -> None: ...


@dataclass(frozen=True)
class Quiet:
    """An Observer that lets only warnings through."""

    on_warning: Callable[[str], None]

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None: ...

    def began(self, device: str, test: str) -> None: ...

    def finished(self, result: Result) -> None: ...

    def note(self, message: str, *, transient: bool = False) -> None: ...

    def warn(self, message: str) -> None:
        self.on_warning(message)
