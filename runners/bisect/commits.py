"""The commits that a bisection searches, as git has them.

Each search's probes, in a file of its own, so that it resumes after an interruption.

Finding out what is wrong at the bad commit: a failure, a slowdown, or a flaky failure.

`gate bisect commits` from start to end.
"""

import hashlib
import json
import math
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from gate.engine.bisect.models import (
    TRIES_TO_REPRODUCE,
    CommitGraph,
    FailureModel,
    ProbeRequest,
    SlowdownModel,
    loss_between,
)
from gate.engine.bisect.records import (
    BisectTarget,
    CommitBisection,
    Probe,
    SearchStatus,
    SlowdownStep,
    Suspect,
)
from gate.engine.bisect.search import Conclusion, Search
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.records import Record, Run
from gate.engine.text import counted, listed
from gate.runners.bisect.failures import FailureProber, why_nothing_was_judged
from gate.runners.bisect.slowdowns import SlowdownProber, Timers
from gate.runners.checkout.revision import Builds, Unbuildable
from gate.runners.checkout.worktrees import repository_of, resolve, scratch_for
from gate.runners.config.project import SUITE_FILE, Project
from gate.runners.config.schema import ICD_VARIABLES
from gate.runners.job import Job, Observer
from gate.runners.run.plan import NamedCard
from gate.runners.system import environment
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git
from gate.runners.worker.discovery import BrokenSuite

MAX_COMMITS = 10_000


FAULTS = ("failure", "slowdown")


def graph_between(repository: Path, good: str, bad: str, *, first_parent: bool = False) -> CommitGraph:
    old, new = resolve(repository, good), resolve(repository, bad)
    if old == new:
        raise UsageError(f"--good and --bad are the same commit, {old[:10]}")
    if not (base := git(repository, "merge-base", old, new)):
        raise UsageError(f"{good} and {bad} share no history here; if the clone is shallow, fetch more of it")
    if base == new:
        raise UsageError(f"--bad {bad} is older than --good {good}; are the two swapped?")
    walk = ["--topo-order", f"--max-count={MAX_COMMITS + 1}", *["--first-parent"] * first_parent]
    listed = git(repository, "rev-list", "--parents", *walk, new, f"^{old}", "--")
    if not listed:
        raise UsageError(f"git cannot list the commits from {good} to {bad}")
    rows = [line.split() for line in reversed(listed.split("\n"))]
    if len(rows) > MAX_COMMITS:
        raise UsageError(
            f"more than {MAX_COMMITS:,} commits lie between {good} and {bad}; "
            "name a newer --good, or try --first-parent"
        )
    return CommitGraph(old, {commit: parents[:1] if first_parent else parents for commit, *parents in rows})


def commit_subjects(repository: Path, graph: CommitGraph) -> dict[str, str]:
    listed = git(repository, "rev-list", "--format=%H %s", graph.bad, f"^{graph.good}", "--") or ""
    return dict(line.partition(" ")[::2] for line in listed.split("\n"))


_CHOOSE_A_DEVICE = ("_VISIBLE_DEVICES", *ICD_VARIABLES, "LD_LIBRARY_PATH")


class Journal:
    """The first line says what is sought, and each further line is a probe."""

    def __init__(self, project: Project, context: WorkerContext, request: object) -> None:
        """Probes are shared only by searches with the same request, settings and surroundings."""
        suite = project.root / (project.config.suite or SUITE_FILE)
        key = [
            request,
            project.config.model_dump(mode="json", exclude_defaults=True),
            suite.read_bytes().hex() if suite.is_file() else "",
            environment.recorded(context.extra_env),
            {name: value for name, value in context.env.items() if name.endswith(_CHOOSE_A_DEVICE)},
            platform.release(),
        ]
        name = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:16]
        self._project = project
        self._path: Path = project.cases.with_name("bisections") / f"{name}.jsonl"

    def read(self) -> tuple[BisectTarget, list[Probe]] | None:
        try:
            first, *lines = self._path.read_bytes().split(b"\n")
            sought = BisectTarget.model_validate_json(first)
        except (OSError, ValidationError):
            return None
        probes = []
        for line in lines:
            with suppress(ValidationError):  # a kill may have cut it short
                probes.append(Probe.model_validate_json(line))
        return sought, [probe for probe in probes if not probe.error]

    def begin(self, sought: BisectTarget) -> None:
        self._write(sought, "w")

    def add(self, probe: Probe) -> None:
        self._write(probe, "a")

    def _write(self, record: Record, mode: str) -> None:
        try:
            self._project.make_state_folder()
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open(mode, encoding="utf-8") as file:
                file.write("\n" * (mode == "a") + record.model_dump_json(exclude_defaults=True))
        except OSError as error:
            raise UsageError(f"cannot keep the probes in {self._path.parent}: {error.strerror}") from None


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
    graph = graph_between(repository, request.good, request.bad, first_parent=request.first_parent)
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
    search, subjects = bisection.search, commit_subjects(repository, graph)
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
