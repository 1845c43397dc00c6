"""`gate bisect commits` from start to end."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gate.engine.bisection.answers import BisectTarget, CommitBisection, SlowdownStep, Suspect
from gate.engine.bisection.failures import FailureModel
from gate.engine.bisection.probes import Probe, ProbeRequest
from gate.engine.bisection.search import Conclusion, Search
from gate.engine.bisection.slowdowns import SlowdownModel, loss_between
from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.records import Run
from gate.engine.words import counted
from gate.runners.bisecting import ranges
from gate.runners.bisecting.builds import Builds
from gate.runners.bisecting.ends import FAULTS, Endpoints
from gate.runners.bisecting.journal import Journal
from gate.runners.bisecting.testing import FailureProber
from gate.runners.bisecting.timers import Timers
from gate.runners.bisecting.timing import SlowdownProber
from gate.runners.checkouts.worktrees import repository_of, scratch_for
from gate.runners.jobs import Job, Observer
from gate.runners.named_card import NamedCard
from gate.runners.process import WorkerContext


@dataclass(frozen=True, kw_only=True)
class BisectRequest:
    good: str
    bad: str
    budget: int  # of further probes
    faults: tuple[str, ...] = FAULTS
    first_parent: bool = False
    ggml: Path | None = None  # from the project's root
    fresh: bool = False
    margins: Mapping[tuple[str, str], float] = field(default_factory=dict)  # calibrated, by card and cell


def bisect_commits(
    request: BisectRequest, job: Job, context: WorkerContext, observer: Observer, keep: Callable[[Run], None]
) -> CommitBisection:
    repository = repository_of(job.project.root)
    graph = ranges.graph_between(repository, request.good, request.bad, first_parent=request.first_parent)
    asked = [request.faults, request.first_parent, request.ggml, job.selection, job.backends, job.limits]
    asked += [job.card, sorted(request.margins.items())]
    journal = Journal(job.project, context, [graph.good, graph.bad, job.seed, job.profile.name, *asked])
    with scratch_for(repository) as scratch:
        builds = Builds(scratch, job, context, observer, ggml=request.ggml)
        timers, card = (
            Timers(builds, job, graph.good, scratch.folder / "locks"),
            NamedCard(job.card, observer),
        )
        timing = SlowdownProber(timers, job, context, observer, card=card, margins=request.margins)
        ends = Endpoints(graph, FailureProber(builds, job, observer, keep, card), timing, observer)
        bisection = _CommitSearch(ends, journal)
        conclusion = bisection.run(request)
    search, subjects = bisection.search, ranges.subjects(repository, graph)
    probes, skipped = (search.probes, search.skipped) if search else ([], set())
    culprit = conclusion.culprit or ""
    parents = list(graph.parents.get(culprit, ()))
    return CommitBisection(
        **dict(bisection.sought),
        culprit=conclusion.culprit,
        parents=parents,
        status=conclusion.status,
        good=graph.good,
        bad=graph.bad,
        commits=len(graph.parents),
        suspects=[
            Suspect(commit=commit, subject=context.clean(subjects.get(commit, "")), belief=round(belief, 4))
            for commit, belief in conclusion.suspects.items()
        ],
        steps=_steps([(graph.good, graph.bad), *((parent, culprit) for parent in parents)], probes),
        skipped={probe.commit: probe.skip for probe in probes if probe.skip and probe.commit in skipped},
        probes=probes,
        resumed=bisection.resumed,
        builds=builds.count,
        notes=ends.notes,
    )


class _CommitSearch:
    def __init__(self, ends: Endpoints, journal: Journal) -> None:
        self._ends, self._journal = ends, journal
        self.sought = BisectTarget()
        self.search: Search | None = None
        self.resumed = 0

    def run(self, request: BisectRequest) -> Conclusion:
        try:
            return self._run(request)
        except (Interrupted, InfrastructureError) as error:
            self._ends.notes[:] = [f"The search stopped: {str(error) or 'it was interrupted'}."]
            return self.search.conclusion() if self.search else Conclusion("unfinished", {})

    def _run(self, request: BisectRequest) -> Conclusion:
        ends, journal = self._ends, self._journal
        if earlier := None if request.fresh else journal.read():
            self.sought, probes = earlier
            # What kept an end from being tested may have been mended since.
            probes = [
                one for one in probes if not (one.skip and one.commit in (ends.graph.good, ends.graph.bad))
            ]
            self.resumed = len(probes)
            ends.observer.note(f"resuming after {counted(len(probes), 'probe')}; --fresh starts anew")
        elif isinstance(seen := ends.reproduce(request.faults, budget=request.budget), str):
            return Conclusion(seen, {})
        else:
            self.sought, probes = seen
            ends.notes.clear()  # of what was not found on the way
            journal.begin(self.sought)
            for probe in probes:
                journal.add(probe)
        ends.observer.note(f"looking for {self.sought.description}")
        self.search = Search(ends.graph, FailureModel() if self.sought.failure else SlowdownModel(), probes)
        left = request.budget - (len(probes) - self.resumed)
        return self.search.run(partial(self._ask, self.search), budget=left)

    def _ask(self, search: Search, question: ProbeRequest) -> Probe:
        ends, good = self._ends, search.graph.good
        if failure := self.sought.failure:
            probe = ends.tester.probe(question.commit, failure)
        else:
            assert self.sought.slowdown is not None
            probe = ends.timing.probe(question, self.sought.slowdown)
        # A test that the good commit has is not yet to be written: it was renamed, or left out for a while.
        at_good = [one for one in search.probes if one.commit == good and not one.skip]
        if probe.absent and at_good and not at_good[0].absent:
            probe = Probe(commit=probe.commit, skip="the test is not there")
        self._journal.add(probe)
        ends.observer.note(f"[{len(search.probes) + 1}] {probe.commit[:10]} {probe.description}")
        return probe


def _steps(pairs: list[tuple[str, str]], probes: list[Probe]) -> list[SlowdownStep]:
    steps = []
    for against, commit in dict.fromkeys(pairs):
        if loss := loss_between(against, commit, probes):
            low, high = map(math.expm1, loss.interval(0.025))
            steps.append(
                SlowdownStep(
                    against=against,
                    commit=commit,
                    loss=math.expm1(loss.mean),
                    interval=(low, high),
                    pairs=loss.count,
                )
            )
    return steps
