"""Commits that are checked out and built once, however often they are probed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from gate.engine.errors import Interrupted, UsageError
from gate.runners.checkouts.sides import Checkout, open_side
from gate.runners.checkouts.worktrees import Worktrees
from gate.runners.commands import running as commands
from gate.runners.commands.settings import TestCommand
from gate.runners.jobs import Job, Observer, Part, Quiet
from gate.runners.process import WorkerContext
from gate.runners.timing.settings import BenchCommand

MAX_KEPT = 12  # built checkouts on disk at once

AnyCommand = TypeVar("AnyCommand", bound=TestCommand | BenchCommand)


@dataclass(frozen=True)
class Built:
    side: Checkout
    job: Job  # to test it, without building again
    unexcused: bool  # its known failures count as failures, so its runs are not for the record


class Unbuildable(Exception):
    def __init__(self, commit: str, reason: str, part: Part | None = None) -> None:
        super().__init__(reason)
        self.commit = commit
        self.part = part or Part()  # with the result of the step that failed, if it came to that


class Builds:
    def __init__(
        self, scratch: Worktrees, job: Job, context: WorkerContext, observer: Observer, *, ggml: Path | None
    ) -> None:
        self._scratch, self._job, self._context, self._observer = scratch, job, context, observer
        self._ggml = ggml
        self._kept: dict[str, Built] = {}  # the one that was used last comes last
        self._broken: dict[str, Unbuildable] = {}
        self.count = 0

    def of(self, commit: str) -> Built:
        """Raises Unbuildable."""
        if self._context.stop.is_set():
            raise Interrupted
        if commit in self._broken:
            raise self._broken[commit]
        if commit not in self._kept and len(self._kept) >= MAX_KEPT:
            self._remove(next(iter(self._kept)))
        try:
            self._kept[commit] = self._kept.pop(commit) if commit in self._kept else self._build(commit)
        except Unbuildable as error:
            self._broken[commit] = error
            self._remove(commit)
            raise
        return self._kept[commit]

    def _remove(self, commit: str) -> None:
        self._kept.pop(commit, None)
        self._scratch.remove(commit[:12])

    def _build(self, commit: str) -> Built:
        self.count += 1
        try:
            side = open_side(
                self._scratch, self._job.project, commit, commit[:12], self._context, borrow=True
            )
        except UsageError as error:
            raise Unbuildable(commit, str(error)) from None
        own, today = side.project.config, self._job.project.config
        # A command may have been added to gate.toml for this very search, and -k may name a known failure.
        unexcused = bool(own.known_failure and self._job.selection)
        changes = {"test": _joined(own.test, today.test), "bench": _joined(own.bench, today.bench)}
        config = own.model_copy(update=changes | ({"known_failure": []} if unexcused else {}))
        side = replace(side, project=replace(side.project, config=config))
        job = replace(
            self._job, project=side.project, suite=side.suite(ggml=self._ggml), commands=self._ggml is None
        )
        if config.build:
            self._observer.note(f"{commit[:10]} building")
        part = commands.build(job, side.context, Quiet(self._observer.warn))
        if not part.complete or self._context.stop.is_set():
            raise Interrupted
        if part.results:
            raise Unbuildable(commit, f"the build fails: {part.results[0].reason}", part)
        return Built(side, job, unexcused)


def _joined(own: Sequence[AnyCommand], others: Sequence[AnyCommand]) -> list[AnyCommand]:
    names = {command.name.lower() for command in own}
    return [*own, *(command for command in others if command.name.lower() not in names)]
