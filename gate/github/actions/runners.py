"""A workflow's runners, and what has come from each."""

from collections.abc import Sequence
from dataclasses import dataclass

from gate.engine.errors import UsageError, unknown
from gate.engine.gating import PendingJob, RunnerStatus
from gate.github.actions.keeping import StoredRun, key_of
from gate.github.actions.run_files import ReceivedRuns


@dataclass(frozen=True)
class Labels:
    listed: Sequence[str] = ()  # each owes a run file
    optional: Sequence[str] = ()
    after: str | None = None  # the one whose job is known to have ended; None if all have

    def __post_init__(self) -> None:
        if repeated := next((label for label in self.every if self.every.count(label) > 1), None):
            raise UsageError(f"the runner {repeated!r} is listed twice")
        if self.after is not None and self.after not in self.every:
            raise UsageError(f"--after names an {unknown('runner', self.after, self.every)}")

    @property
    def every(self) -> list[str]:
        return [*self.listed, *self.optional]


def runners_of(labels: Labels, received: ReceivedRuns, kept: Sequence[StoredRun]) -> list[RunnerStatus]:
    """`kept` holds the runs just received too. Those of a runner that is no longer listed still count."""
    names = dict.fromkeys([*labels.every, *received.runs, *received.unreadable])
    runners = []
    for name in names:
        runs = [one.run for one in kept if one.runner == key_of(name)]
        if name in received.unreadable:
            jobs = [PendingJob("unreadable", reason=received.unreadable[name], name=name)]
        else:
            jobs = [] if runs else [_silent(name, labels)]
        runners.append(RunnerStatus(name, "optional" if name in labels.optional else "listed", runs, jobs))
    keys = set(map(key_of, names))
    return [*runners, RunnerStatus("", "optional", [one.run for one in kept if one.runner not in keys])]


def _silent(name: str, labels: Labels) -> PendingJob:
    if labels.after in (None, name):
        return PendingJob("given_up", reason="no run file has come from it", name=name)
    return PendingJob("offline" if name in labels.optional else "waiting", name=name)
