"""What many runs say together. Status is always derived from the runs, and never stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from gate.engine.records import FAILING, Outcome, Result, Run, Stack


@dataclass(frozen=True)
class Entry:
    """One device in one run. The run is without its results."""

    run: Run
    stack: Stack
    outcomes: dict[Outcome, int]
    cases: int

    @property
    def revision(self) -> tuple[object, ...]:
        """Equal for two entries that tested the same code."""
        run = self.run
        if run.bundled:
            return (run.gate_version,)
        return (run.commit,) if self.is_committed else (run.commit, run.changes, sorted(run.files.items()))

    @property
    def is_committed(self) -> bool:
        return self.run.bundled or (self.run.commit is not None and not self.run.dirty)

    @property
    def age(self) -> tuple[datetime, datetime]:
        """Orders code by when it was committed, so that rerunning an old commit does not make it new."""
        run = self.run
        return (run.started_at if run.bundled else run.committed_at or run.started_at, run.started_at)

    def supersedes(self, earlier: "Entry") -> bool:
        """Whether a pass here closes a failure there: newer code, on the same card and driver."""
        same_place = all(getattr(self.stack, name) == getattr(earlier.stack, name) for name in _PLACE)
        same_project = (self.run.bundled, self.run.source) == (earlier.run.bundled, earlier.run.source) and (
            self.run.bundled or self.run.repository == earlier.run.repository
        )
        newer_code = self.revision != earlier.revision and self.age > earlier.age
        # Uncommitted work and a pull request say nothing about the commits that they started from.
        counts = (self.is_committed or not earlier.is_committed) and self.run.pr in (None, earlier.run.pr)
        return same_place and same_project and newer_code and counts


_PLACE = ("card", "reported_name", "backend", "driver_family", "driver_version", "env")


@dataclass(frozen=True)
class Sighting:
    entry: Entry
    result: Result


def open_failures(sightings: Iterable[Sighting]) -> list[Sighting]:
    """The failures that newer code has neither passed nor failed again, one for each stack and revision.

    A pass at the same revision closes nothing: the failure happened, and may be a race.
    """
    by_test: dict[str, list[Sighting]] = {}
    for sighting in sorted(sightings, key=lambda sighting: sighting.entry.age, reverse=True):
        if sighting.result.outcome in (*FAILING, "pass", "known_failure"):
            by_test.setdefault(sighting.result.test, []).append(sighting)
    still_open: list[Sighting] = []
    for test in sorted(by_test):
        kept: list[Sighting] = []
        for failure in (sighting for sighting in by_test[test] if sighting.result.outcome != "pass"):
            again = any(
                (s.entry.stack, s.entry.revision) == (failure.entry.stack, failure.entry.revision)
                for s in kept
            )
            if not again and not any(later.entry.supersedes(failure.entry) for later in by_test[test]):
                kept.append(failure)
        still_open += kept
    return still_open


def status(entries: Iterable[Entry]) -> str:
    """One word for runs of one revision on one stack. A later pass never erases a failure."""
    entries = list(entries)
    if any(FAILING & entry.outcomes.keys() for entry in entries):
        return "fail"
    whole = [entry for entry in entries if entry.run.complete and "error" not in entry.outcomes]
    if not whole:
        return "error" if any("error" in entry.outcomes for entry in entries) else "incomplete"
    seen = {outcome for entry in whole for outcome in entry.outcomes}
    return next((word for word in ("known_failure", "pass", "unsupported") if word in seen), "untested")
