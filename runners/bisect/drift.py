"""`gate drift` from start to end: time the head against an anchor, confirm a loss, and locate it."""

import math
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from gate.engine.bisect import drift
from gate.engine.bisect.models import CommitGraph, ProbeRequest
from gate.engine.bisect.records import Slowdown
from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.records import Gap, Note, Run, TestedDevice
from gate.engine.records.base import GapKind
from gate.engine.records.benchmark import Benchmark
from gate.engine.records.drift import DRIFT_ID, Drift, DriftCause, DriftPart
from gate.engine.text import listed
from gate.runners.benchmark.results import assess
from gate.runners.benchmark.session import Margins, TimingSetup
from gate.runners.bisect.anchor import Anchor
from gate.runners.bisect.builds import BuildCache, Unbuildable
from gate.runners.bisect.commits import commit_subjects, graph_between
from gate.runners.bisect.slowdowns import SlowdownProber
from gate.runners.checkout.revision import Builder, settings_files, with_repository
from gate.runners.checkout.worktrees import repository_of, scratch_for
from gate.runners.config.project import BUNDLED
from gate.runners.job import Job, Observer, Part, Quiet
from gate.runners.run.plan import NamedCard
from gate.runners.run.run import Recorder
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import describe_commit
from gate.runners.worker.discovery import BrokenSuite


@dataclass(frozen=True, kw_only=True)
class DriftRequest:
    job: Job  # for the working tree
    anchor: Anchor
    head: str
    cards: int = 1  # that share the false alarm rate
    ggml: Path | None = None  # from the project's root
    margins: Margins = field(default_factory=dict)


def check_drift(request: DriftRequest, context: WorkerContext, observer: Observer) -> Run:
    recorder, project = Recorder(request.job), request.job.project
    repository = repository_of(project.root)
    graph = graph_between(repository, request.anchor.commit, request.head, first_parent=True)
    with ExitStack() as builds:
        check = _DriftCheck(request, graph, context, observer, builds)
        complete = check.run()
    subjects = commit_subjects(repository, graph)
    parts = [p.model_copy(update={"subject": context.clean(subjects.get(p.commit, ""))}) for p in check.parts]
    found = Drift(
        anchor=graph.good,
        anchor_name=request.anchor.name,
        commits=len(graph.parents),
        bisected=check.bisected,
        cause=check.cause,
        parts=parts,
        notes=list({note.message: note for note in check.notes}.values()),
        gaps=check.gaps,
    )
    run = recorder.run(describe_commit(project.root, {}, graph.bad), [Part(complete=complete)])
    used = {benchmark.device for benchmark in check.benchmarks}
    devices = [device for device in check.devices.values() if device.id in used]
    fields = {"id": DRIFT_ID + run.id, "declared": [], "partial": False, "drift": found}
    run = run.model_copy(update=fields | {"devices": devices, "benchmarks": check.benchmarks})
    return with_repository(run, project).counted()


class _DriftCheck:
    def __init__(
        self,
        request: DriftRequest,
        graph: CommitGraph,
        context: WorkerContext,
        observer: Observer,
        builds: ExitStack,
    ) -> None:
        self._request, self._graph, self._context = request, graph, context
        self._observer, self._builds = observer, builds
        self._timers: dict[str, str] = {}  # the name of each benchmark's
        self.benchmarks: list[Benchmark] = []
        self.devices: dict[str, TestedDevice] = {}
        self.gaps: list[Gap] = []
        self.notes: list[Note] = []
        self.bisected, self.parts = "", list[DriftPart]()
        self.cause: DriftCause | None = None

    def run(self) -> bool:
        """Returns False if it was interrupted."""
        try:
            self.benchmarks = list(drift.confirmed(self._compare).values())
            if slower := [benchmark for benchmark in self.benchmarks if benchmark.blocking]:
                self._locate(max(slower, key=lambda benchmark: benchmark.slowdown))
        except Interrupted:
            return False
        except Unbuildable as error:
            self._gap("no_baseline", f"{error.revision.commit[:7]} cannot be timed: {error}")
        except (BrokenSuite, InfrastructureError) as error:
            self._gap("not_timed", str(error))
        return True

    def _gap(self, kind: GapKind, message: str, test: str = "") -> None:
        self.gaps.append(Gap(kind=kind, message=self._context.clean(message), test=test))

    def _compare(self, names: Collection[str] | None) -> dict[str, Benchmark]:
        """Each comparison has builds of its own, since two builds of one code can differ by a constant."""
        again = f" again, for {listed(list(names), most=3)}" if names else ""
        self._observer.note(f"timing {self._graph.bad[:10]} against {self._request.anchor.name}{again}")
        self._prober = self._new_prober()
        if not (pairs := self._prober.shared_pairs(names)):
            project = self._request.job.project
            if project.config.bench or project.suite() not in (None, BUNDLED) or self._request.ggml:
                self._gap("backend_untested", "the anchor and the head share no benchmark that can run here")
            else:
                self._gap("nothing_tested", "the project has no kernel and no [[bench]] to time")
            return {}
        with ExitStack() as cleanup:
            session, attempt = self._prober.decide(pairs, controls=cleanup)
        if controls := listed(attempt.unstable_controls):
            self._gap(
                "timings_discarded", f"timings discarded: control benchmark {controls} was unstable twice"
            )
        benchmarks = {}
        for pair in session.stopwatch.all_pairs:
            for assessed in assess(session, pair, attempt.decisions):
                benchmark = assessed.benchmark
                benchmarks[benchmark.name], self._timers[benchmark.name] = benchmark, pair.head.name
                if assessed.gap and not benchmark.control:
                    self._gap("not_timed", assessed.gap, benchmark.name)
        if lost := [name for name in names or () if name not in benchmarks]:
            self._gap("not_timed", f"{listed(lost)} looked slower, and could not be timed again")
        self.devices |= {device.id: device for device in session.devices.values()}
        flags = (f"While timing on {c.card}, {' and '.join(c.flags)}." for c in session.conditions if c.flags)
        self.notes += [Note(kind="timing", message=message) for message in flags]
        return benchmarks

    def _new_prober(self) -> SlowdownProber:
        request, job, quiet = self._request, self._request.job, Quiet(self._observer.warn)
        self._builds.close()
        worktrees = self._builds.enter_context(scratch_for(repository_of(job.project.root)))
        builder = Builder(worktrees, self._context, quiet, settings_files(job.project), request.ggml)
        settings = job.project.config.compare
        settings = settings.model_copy(update={"cards": max(request.cards, settings.cards)})
        setup = TimingSetup(job, self._context, settings, request.margins, worktrees.folder)
        builds, card = BuildCache(builder, job, self._observer), NamedCard(job.card, self._observer)
        return SlowdownProber(builds, setup, self._graph, self._observer, card)

    def _locate(self, worst: Benchmark) -> None:
        slowdown = Slowdown(name=worst.name, timer=self._timers[worst.name])

        def time_pair(against: str, commit: str) -> float | None:
            probe = self._prober.probe(ProbeRequest(commit, against), slowdown)
            self._observer.note(f"{probe.commit[:10]} {probe.description}")
            if probe.skip:
                self.notes.append(
                    Note(kind="timing", message=f"{probe.commit[:7]} was skipped: {probe.skip}")
                )
            return None if probe.skip else probe.loss

        self._observer.note(f"looking for the commits that slowed {worst.name}")
        self.bisected, self.cause = worst.name, "unknown"
        self.cause, self.parts = drift.locate(
            [self._graph.good, *self._graph.parents], math.log1p(worst.slowdown), time_pair
        )
