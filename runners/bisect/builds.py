"""The commits of a bisection, each built once however often it is probed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from gate.engine.bisect.records import Probe, headline
from gate.engine.errors import Interrupted
from gate.engine.records import Result
from gate.runners.checkout.revision import Builder, BuiltRevision
from gate.runners.config.schema import BenchCommand, TestCommand
from gate.runners.job import Job, Observer

MAX_KEPT = 12  # built checkouts on disk at once

AnyCommand = TypeVar("AnyCommand", bound=TestCommand | BenchCommand)


class Unbuildable(Exception):
    """A commit that is needed has a failed build."""

    def __init__(self, revision: BuiltRevision, failure: Result) -> None:
        super().__init__(f"the build fails: {failure.reason}" if revision.has_config else failure.reason)
        self.revision, self.failure = revision, failure
        self.skip = Probe(commit=revision.commit, skip=headline(str(self)), error=failure.outcome == "error")


@dataclass
class BuildCache:
    builder: Builder
    job: Job  # for the working tree
    observer: Observer
    count: int = 0
    ignores_known_failures: set[str] = field(default_factory=set)  # commits; their known failures fail
    _kept: dict[str, BuiltRevision] = field(default_factory=dict)  # the most recently used comes last
    _failed: dict[str, Unbuildable] = field(default_factory=dict)

    def get(self, commit: str) -> BuiltRevision:
        """Raises Unbuildable."""
        if self.builder.context.stop.is_set():
            raise Interrupted
        if commit in self._failed:
            raise self._failed[commit]
        self._kept[commit] = self._kept.pop(commit) if commit in self._kept else self._build(commit)
        return self._kept[commit]

    def _build(self, commit: str) -> BuiltRevision:
        if len(self._kept) >= MAX_KEPT:
            self.builder.worktrees.remove(self._kept.pop(next(iter(self._kept))).commit[:12])
        self.count += 1
        revision = self.builder.build(commit, commit[:12], self.job, partial(self._configure, commit))
        if not revision.build.complete or self.builder.context.stop.is_set():
            raise Interrupted
        if revision.failure:
            self.builder.worktrees.remove(commit[:12])
            self._failed[commit] = Unbuildable(revision, revision.failure)
            raise self._failed[commit]
        return revision

    def _configure(self, commit: str, job: Job) -> Job:
        config, current = job.project.config, self.job.project.config
        if config.build:
            self.observer.note(f"{commit[:10]} building")
        # A command may have been added to gate.toml for this very search, and -k may name a known failure.
        changes = {"test": _joined(config.test, current.test), "bench": _joined(config.bench, current.bench)}
        if config.known_failure and job.selection:
            self.ignores_known_failures.add(commit)
            changes["known_failure"] = []
        project = replace(job.project, config=config.model_copy(update=changes))
        return replace(job, project=project, commands=self.builder.ggml is None)


def _joined(commands: Sequence[AnyCommand], others: Sequence[AnyCommand]) -> list[AnyCommand]:
    names = {command.name.lower() for command in commands}
    return [*commands, *(command for command in others if command.name.lower() not in names)]
