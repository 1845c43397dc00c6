"""`gate bisect commits` from start to end: list the commits, reproduce the fault, and search for it."""

import hashlib
import json
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from gate.engine.bisect.models import CommitGraph, FailureModel, ProbeRequest, SlowdownModel, loss_between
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
from gate.engine.records import Run
from gate.engine.text import counted, listed
from gate.runners.benchmark.session import Margins, TimingSetup
from gate.runners.bisect.builds import BuildCache, Unbuildable
from gate.runners.bisect.failures import FailureProber, why_nothing_was_judged
from gate.runners.bisect.slowdowns import SlowdownProber
from gate.runners.checkout.revision import Builder, settings_files
from gate.runners.checkout.worktrees import repository_of, resolve, scratch_for
from gate.runners.config.project import SUITE_FILE, Project
from gate.runners.config.schema import ICD_VARIABLES
from gate.runners.job import Job, Observer, Quiet
from gate.runners.run.plan import NamedCard
from gate.runners.system import environment
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git
from gate.runners.worker.discovery import BrokenSuite

MAX_COMMITS = 10_000
FAULTS = ("failure", "slowdown")
_CHOOSE_A_DEVICE = ("_VISIBLE_DEVICES", *ICD_VARIABLES, "LD_LIBRARY_PATH")  # endings of variable names


def graph_between(repository: Path, good: str, bad: str, *, first_parent: bool = False) -> CommitGraph:
    old, new = resolve(repository, good), resolve(repository, bad)
    if old == new:
        raise UsageError(f"--good and --bad are the same commit, {old[:10]}")
    if not (base := git(repository, "merge-base", old, new)):
        raise UsageError(f"{good} and {bad} share no history here; if the clone is shallow, fetch more of it")
    if base == new:
        raise UsageError(f"--bad {bad} is older than --good {good}; are the two swapped?")
    walk = ["--topo-order", f"--max-count={MAX_COMMITS + 1}"]
    if first_parent:
        walk.append("--first-parent")
    output = git(repository, "rev-list", "--parents", *walk, new, f"^{old}", "--")
    if not output:
        raise UsageError(f"git cannot list the commits from {good} to {bad}")
    rows = [line.split() for line in reversed(output.split("\n"))]
    if len(rows) > MAX_COMMITS:
        raise UsageError(
            f"more than {MAX_COMMITS:,} commits lie between {good} and {bad}; "
            "name a newer --good, or try --first-parent"
        )
    return CommitGraph(old, {commit: parents[:1] if first_parent else parents for commit, *parents in rows})


def commit_subjects(repository: Path, graph: CommitGraph) -> dict[str, str]:
    output = git(repository, "rev-list", "--format=%H %s", graph.bad, f"^{graph.good}", "--") or ""
    return dict(line.partition(" ")[::2] for line in output.split("\n"))


class Journal:
    """A search's file, from which it resumes. The first line is the target, and each further one a probe."""

    def __init__(self, project: Project, context: WorkerContext, request: object) -> None:
        """Probes are shared only by searches with the same request, settings and environment."""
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
            target = BisectTarget.model_validate_json(first)
        except (OSError, ValidationError):
            return None
        probes = []
        for line in lines:
            with suppress(ValidationError):  # a kill may have cut it short
                probes.append(Probe.model_validate_json(line))
        return target, [probe for probe in probes if not probe.error]

    def begin(self, target: BisectTarget) -> None:
        self._write(target.model_dump_json(exclude_defaults=True), "w")

    def add(self, probe: Probe) -> None:
        self._write("\n" + probe.model_dump_json(exclude_defaults=True), "a")

    def _write(self, text: str, mode: str) -> None:
        try:
            self._project.make_state_folder()
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise UsageError(f"cannot save the probes in {self._path.parent}: {error.strerror}") from None


@dataclass(frozen=True, kw_only=True)
class BisectRequest:
    good: str
    bad: str
    budget: int  # of further probes
    faults: tuple[str, ...] = FAULTS
    first_parent: bool = False
    ggml: Path | None = None  # from the project's root
    fresh: bool = False
    margins: Margins = field(default_factory=dict)


def bisect_commits(
    request: BisectRequest, job: Job, context: WorkerContext, observer: Observer, keep: Callable[[Run], None]
) -> CommitBisection:
    repository = repository_of(job.project.root)
    graph = graph_between(repository, request.good, request.bad, first_parent=request.first_parent)
    options = [request.faults, request.first_parent, request.ggml, job.selection, job.backends, job.limits]
    options += [job.card, sorted(request.margins.items())]
    journal = Journal(job.project, context, [graph.good, graph.bad, job.seed, job.profile.name, *options])
    # A search times no controls, and shares its false alarm rate with no other card.
    settings = job.project.config.compare.model_copy(update={"control": [], "cards": 1})
    with scratch_for(repository) as worktrees:
        builder = Builder(worktrees, context, Quiet(observer.warn), settings_files(job.project), request.ggml)
        builds, card = BuildCache(builder, job, observer), NamedCard(job.card, observer)
        setup = TimingSetup(job, context, settings, request.margins, worktrees.folder)
        slowdowns = SlowdownProber(builds, setup, graph, observer, card)
        failures = FailureProber(builds, observer, keep, card)
        bisection = _CommitSearch(graph, failures, slowdowns, journal, observer)
        conclusion = bisection.run(request)
    search, subjects = bisection.search, commit_subjects(repository, graph)
    probes, skipped = (search.probes, search.skipped) if search else ([], set())
    culprit = conclusion.culprit or ""
    parents = list(graph.parents.get(culprit, ()))
    return CommitBisection(
        **dict(bisection.target),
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
        steps=list(_steps([(graph.good, graph.bad), *((parent, culprit) for parent in parents)], probes)),
        skipped={probe.commit: probe.skip for probe in probes if probe.skip and probe.commit in skipped},
        probes=probes,
        resumed=bisection.resumed,
        builds=builds.count,
        notes=bisection.notes,
    )


@dataclass
class _CommitSearch:
    graph: CommitGraph
    failures: FailureProber
    slowdowns: SlowdownProber
    journal: Journal
    observer: Observer
    target: BisectTarget = field(default_factory=BisectTarget)
    search: Search | None = None
    resumed: int = 0
    passes: int = 0  # runs of the bad commit with passes, and no new failure
    notes: list[str] = field(default_factory=list)

    def run(self, request: BisectRequest) -> Conclusion:
        try:
            return self._run(request)
        except (Interrupted, InfrastructureError) as error:
            self.notes = [f"The search stopped: {str(error) or 'it was interrupted'}."]
            return self.search.conclusion() if self.search else Conclusion("unfinished", {})

    def _run(self, request: BisectRequest) -> Conclusion:
        if not request.fresh and (earlier := self.journal.read()):
            self.target, probes = earlier
            # Whatever kept an end from being tested may have been fixed since.
            probes = [p for p in probes if not (p.skip and p.commit in (self.graph.good, self.graph.bad))]
            self.resumed = len(probes)
            self.observer.note(f"resuming after {counted(len(probes), 'probe')}; use --fresh to restart")
        elif isinstance(seen := self._reproduce(request), str):
            return Conclusion(seen, {})
        else:
            self.target, probes = seen
            self.notes.clear()  # they only say what was not found
            self.journal.begin(self.target)
            for probe in probes:
                self.journal.add(probe)
        self.observer.note(f"looking for {self.target.description}")
        self.search = Search(self.graph, FailureModel() if self.target.failure else SlowdownModel(), probes)
        left = request.budget - (len(probes) - self.resumed)
        return self.search.run(partial(self._ask, self.search), budget=left)

    def _reproduce(self, request: BisectRequest) -> tuple[BisectTarget, list[Probe]] | SearchStatus:
        """Look for a failure, a regression, then a flaky failure. Return it and its probes, or a status."""
        faults = request.faults
        try:
            target = self._failure() if "failure" in faults else None
            timed = not target and "slowdown" in faults
            if timed and (seen := self.slowdowns.find_regression(self.notes, eager=not self.passes)):
                return seen
            while not target and 0 < self.passes < min(FailureModel.TRIES_TO_REPRODUCE, request.budget):
                target = self._failure()
        except Unbuildable as error:
            wanted = "failure" in faults and error.revision.commit == self.graph.bad
            if wanted and (target := self.failures.broken_build(error)):
                return target, [Probe(commit=self.graph.bad, failed=True)]
            self.notes.append(f"{error.revision.commit[:10]} cannot be tested: {error}")
            return "untestable"
        except BrokenSuite as error:
            self.notes.append(f"The suite does not load: {error}")
            return "untestable"
        if target:
            return target, self._probes(target)
        if self.passes:
            self.notes.append(f"No new failure showed in {counted(self.passes, 'run')} of the bad commit.")
        if self.failures.old:
            self.notes.append(f"These fail at the good commit too: {listed(sorted(self.failures.old))}.")
        return "older" if self.failures.old else "unreproduced"

    def _failure(self) -> BisectTarget | None:
        again = f" again, after {counted(self.passes, 'run')} with no new failure" if self.passes else ""
        self.observer.note(f"{self.graph.bad[:10]} testing the bad commit{again}")
        run = self.failures.run(self.graph.bad)
        if target := self.failures.new_failure(run, self.graph.good):
            return target
        if not run.judged:
            self.notes.append(f"No test was judged at the bad commit: {why_nothing_was_judged(run)}.")
        self.passes = self.passes + 1 if any(result.outcome == "pass" for result in run.results) else 0
        return None

    def _probes(self, target: BisectTarget) -> list[Probe]:
        """The runs so far, as probes. A declared kernel's do not count: its probes run one saved case."""
        if not target.failure or target.failure.case:
            return []
        return [*[Probe(commit=self.graph.bad)] * self.passes, Probe(commit=self.graph.bad, failed=True)]

    def _ask(self, search: Search, request: ProbeRequest) -> Probe:
        if failure := self.target.failure:
            probe = self.failures.probe(request.commit, failure)
        else:
            assert self.target.slowdown is not None
            probe = self.slowdowns.probe(request, self.target.slowdown)
        # If the good commit has the test, its absence is no pass: it was renamed, or removed for a while.
        at_good = [p for p in search.probes if p.commit == self.graph.good and not p.skip]
        if probe.absent and at_good and not at_good[0].absent:
            probe = Probe(commit=probe.commit, skip="it does not have the test")
        self.journal.add(probe)
        self.observer.note(f"[{len(search.probes) + 1}] {probe.commit[:10]} {probe.description}")
        return probe


def _steps(pairs: list[tuple[str, str]], probes: list[Probe]) -> Iterator[SlowdownStep]:
    for against, commit in dict.fromkeys(pairs):
        if loss := loss_between(against, commit, probes):
            mean, low, high = map(math.expm1, (loss.mean, *loss.interval(0.025)))
            yield SlowdownStep(
                against=against, commit=commit, loss=mean, interval=(low, high), pairs=loss.count
            )
