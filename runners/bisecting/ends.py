"""Finding out what is wrong at the bad commit: a failure, a slowdown, or a flaky failure."""

from dataclasses import dataclass, field

from gate.engine.bisection.answers import BisectTarget
from gate.engine.bisection.failures import TRIES_TO_REPRODUCE
from gate.engine.bisection.graph import CommitGraph
from gate.engine.bisection.probes import Probe, SearchStatus
from gate.engine.bisection.signatures import headline
from gate.engine.records import Run
from gate.engine.words import counted, listed
from gate.runners.bisecting.builds import Unbuildable
from gate.runners.bisecting.testing import FailureProber
from gate.runners.bisecting.timing import SlowdownProber
from gate.runners.discovery import BrokenSuite
from gate.runners.jobs import Observer

FAULTS = ("failure", "slowdown")


@dataclass
class Endpoints:
    graph: CommitGraph
    tester: FailureProber
    timing: SlowdownProber
    observer: Observer
    passes: int = 0  # runs of the bad commit with passes, and no new failure
    notes: list[str] = field(default_factory=list)

    def reproduce(
        self, faults: tuple[str, ...], *, budget: int
    ) -> tuple[BisectTarget, list[Probe]] | SearchStatus:
        """What is to be sought, with the probes that it took to see it."""
        try:
            sought = self._failure() if "failure" in faults else None
            timed = not sought and "slowdown" in faults
            if timed and (seen := self.timing.slowdown(self.graph, self.notes, eager=not self.passes)):
                return seen
            while not sought and 0 < self.passes < min(TRIES_TO_REPRODUCE, budget):
                sought = self._failure()
        except Unbuildable as error:
            wanted = "failure" in faults and error.commit == self.graph.bad
            if wanted and (sought := self.tester.broken_build(error)):
                return sought, [Probe(commit=self.graph.bad, failed=True)]
            self.notes.append(f"{error.commit[:10]} cannot be tested: {error}")
            return "untestable"
        except BrokenSuite as error:
            self.notes.append(f"The suite does not load: {error}")
            return "untestable"
        if sought:
            return sought, self._probes(sought)
        if self.passes:
            self.notes.append(f"No new failure showed in {counted(self.passes, 'run')} of the bad commit.")
        if self.tester.old:
            self.notes.append(f"Failing alike at both ends: {listed(sorted(self.tester.old))}.")
        return "older" if self.tester.old else "unreproduced"

    def _failure(self) -> BisectTarget | None:
        again = f" again, after {counted(self.passes, 'run')} with no new failure" * bool(self.passes)
        self.observer.note(f"{self.graph.bad[:10]} testing the bad commit{again}")
        run = self.tester.run(self.graph.bad)
        if sought := self.tester.new_failure(run, self.graph.good):
            return sought
        if not run.judged:
            self.notes.append(f"No test was judged at the bad commit: {why_nothing_was_judged(run)}.")
        self.passes = self.passes + 1 if any(result.outcome == "pass" for result in run.results) else 0
        return None

    def _probes(self, sought: BisectTarget) -> list[Probe]:
        """A whole run of a declared kernel is unlike a probe, which runs one saved case."""
        if not sought.failure or sought.failure.case:
            return []
        return [*[Probe(commit=self.graph.bad)] * self.passes, Probe(commit=self.graph.bad, failed=True)]


def why_nothing_was_judged(run: Run) -> str:
    reasons = [f"{one.backend}: {one.reason}" for one in run.untested]
    reasons += [f"{one.test}: {headline(one.reason or '')}" for one in run.results]
    return "; ".join(reasons[:3]) or "there is none, or none is selected"
