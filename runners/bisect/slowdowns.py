"""Finding a regression between the good and the bad commit, and timing that one benchmark at others."""

from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count

from gate.engine.benchmark import verdicts
from gate.engine.benchmark.sweeps import Sweeps
from gate.engine.benchmark.verdicts import TimingAttempt
from gate.engine.bisect.models import CommitGraph, ProbeRequest
from gate.engine.bisect.records import BisectTarget, Probe, Slowdown, headline, probe_from
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import UsageError
from gate.engine.selection import matcher
from gate.engine.testing.reproduce import outcome_of
from gate.engine.text import counted, listed
from gate.runners.benchmark import kernels
from gate.runners.benchmark.kernels import KernelBenchmark
from gate.runners.benchmark.measurements import SIDES, Timer, TimerPair
from gate.runners.benchmark.session import TimingSession, TimingSetup
from gate.runners.bisect.builds import BuildCache, Unbuildable
from gate.runners.job import Observer, Quiet
from gate.runners.run.plan import NamedCard, Plan, Test, plan_suite
from gate.runners.worker.references import WorkerReferences, vectors_of


class SlowdownProber:
    """Declared kernels are timed on the good commit's benchmarks, so every commit gets the same inputs."""

    def __init__(
        self, builds: BuildCache, setup: TimingSetup, graph: CommitGraph, observer: Observer, card: NamedCard
    ) -> None:
        self._builds, self._setup, self._graph = builds, setup, graph
        self._observer, self._card = observer, card
        self._plans: dict[str, Plan] = {}
        self._benchmarks: dict[tuple[str, str], list[KernelBenchmark]] | None = None  # by test and device
        self._pair_numbers = count()
        self._correct: set[str] = set()  # the commits that get the timed case right

    def find_regression(self, notes: list[str], *, eager: bool) -> tuple[BisectTarget, list[Probe]] | None:
        """The surest regression, by the rule of `gate compare`. With `eager`, an inconclusive one will do."""
        good, bad = self._graph.good, self._graph.bad
        if not (pairs := self.shared_pairs()):
            notes.append("The good and the bad commit share no selected benchmark.")
            return None
        self._observer.note(f"{bad[:10]} timing the bad commit against the good one")
        session, attempt = self.decide(pairs)
        slower, unsure = (_worst_first(session, attempt, verdict) for verdict in ("slower", "inconclusive"))
        if not (slower or (eager and unsure)):
            notes.append(_why_no_regression(attempt, unsure, pairs))
            return None
        name = (slower or unsure)[0]
        timer = next(pair.head.name for pair in pairs if name in pair.logs)
        # The first pass chose this benchmark for looking bad, so only the later pairs are evidence.
        losses = [timings[name].loss for timings in attempt.confirmation if name in timings]
        probes = [Probe(commit=bad, against=good, loss=loss) for loss in losses if loss is not None]
        return BisectTarget(slowdown=Slowdown(name=name, timer=timer), others=slower[1:]), probes

    def shared_pairs(self, names: Collection[str] | None = None) -> list[TimerPair]:
        """The timers that both ends have, for these benchmarks or else for the selected ones."""
        selected = matcher(self._setup.job.selection) if names is None else names.__contains__
        heads = self._timers(self._graph.bad, names)
        bases = self._timers(self._graph.good, names) if heads else {}
        return [TimerPair(bases[name], heads[name], selected) for name in heads if name in bases]

    def decide(
        self, pairs: list[TimerPair], *, controls: ExitStack | None = None
    ) -> tuple[TimingSession, TimingAttempt]:
        """Judge the bad commit against the good one. Controls are timed if given a stack to close them."""
        if controls:
            self._setup.add_controls(pairs, controls)
        session = self._session(pairs, self._graph.good, self._graph.bad)
        attempt = session.decide()
        logs = (log for pair in pairs for log in pair.logs.values())
        timed_on = (session.identify(log.latest.device) for log in logs)
        self._card.check(list({device.id: device for device in timed_on}.values()))
        return session, attempt

    def probe(self, request: ProbeRequest, slowdown: Slowdown) -> Probe:
        """Time one pair of processes. A skip names whichever of the two commits could not be timed."""
        commits, timers = (request.against or "", request.commit), []
        for commit in commits:
            try:
                if commit not in self._correct and (skip := self._skip_if_wrong(commit, slowdown.name)):
                    return skip
                self._correct.add(commit)
                timer = self._timers(commit, [slowdown.name]).get(slowdown.timer)
            except Unbuildable as error:
                return error.skip
            except UsageError as error:
                return Probe(commit=commit, skip=headline(str(error)))
            if not timer:
                return Probe(commit=commit, skip="it does not have the benchmark")
            timers.append(timer)
        pair = TimerPair(timers[0], timers[1], lambda name: name == slowdown.name)
        session = self._session([pair], *commits)
        for _ in range(2):  # the first may only show that both sides must be timed without CUDA graphs
            (timings,) = session.time_pairs([next(self._pair_numbers)], "confirm")
            if timings or not pair.without_graphs:
                break
        loss = timings[slowdown.name].loss if timings else None
        if loss is None:
            return _skip(pair, *commits)
        return Probe(commit=request.commit, against=request.against, loss=loss)

    def _session(self, pairs: list[TimerPair], base: str, head: str) -> TimingSession:
        revisions = self._builds.get(base), self._builds.get(head)
        return TimingSession(self._setup, pairs, *revisions, Quiet(self._observer.warn))

    def _timers(self, commit: str, only: Collection[str] | None = None) -> dict[str, Timer]:
        """A commit's timers by name. With `only`, a declared kernel's other benchmarks are left out."""
        built = self._builds.get(commit)
        timers: dict[str, Timer] = dict(self._setup.command_timers(built)) if built.job.commands else {}
        planned = self._kernel_benchmarks(commit, only)
        for backend in dict.fromkeys(test.backend for test, _ in planned):
            benchmarks = [benchmark for test, benchmark in planned if test.backend is backend]
            timer = replace(self._setup.kernel_timer(built, backend, benchmarks), control=None)
            timers[timer.name] = timer
        return timers

    def _skip_if_wrong(self, commit: str, name: str) -> Probe | None:
        """The speed of a kernel that gets the timed case wrong means nothing."""
        built = self._builds.get(commit)
        for test, benchmark in self._kernel_benchmarks(commit, [name]):
            with closing(WorkerReferences(built.context, built.job.suite or "")) as references:
                vectors = self._vectors(commit, test, references)
                try:
                    kernel = test.subject(vectors, built.job.limits.case_s)
                    finding = kernel.attempt(vectors.of(benchmark.vector.case))
                finally:
                    test.backend.finish()
            if finding:
                return probe_from(commit, outcome_of(finding.kind), finding.message, same_failure=False)
        return None

    def _kernel_benchmarks(
        self, commit: str, only: Collection[str] | None
    ) -> list[tuple[Test, KernelBenchmark]]:
        by_test = self._good_benchmarks()
        return [
            (test, benchmark)
            for test in (self._tests(commit) if by_test else [])
            for benchmark in by_test.get((test.id, test.backend.device.id), ())
            if only is None or benchmark.name in only
        ]

    def _good_benchmarks(self) -> dict[tuple[str, str], list[KernelBenchmark]]:
        if self._benchmarks is None:
            good, job = self._graph.good, self._setup.job
            built, sweeps = self._builds.get(good), Sweeps(job.project.config.sweep, job.profile.full)
            with closing(WorkerReferences(built.context, built.job.suite or "")) as references:
                by_test = kernels.benchmarks_of(
                    self._tests(good), sweeps, lambda test: self._vectors(good, test, references)
                )
            self._benchmarks = {(test.id, test.backend.device.id): by_test[test] for test in by_test}
        return self._benchmarks

    def _tests(self, commit: str) -> list[Test]:
        built = self._builds.get(commit)
        if built.job.suite and commit not in self._plans:
            self._plans[commit] = plan_suite(built.job, built.job.suite, built.context)
        return self._plans[commit].tests if built.job.suite else []

    def _vectors(self, commit: str, test: Test, references: WorkerReferences) -> VectorFactory:
        return vectors_of(self._plans[commit].declarations.catalog, test.kernel.op, test.type, references)


def _worst_first(session: TimingSession, attempt: TimingAttempt, verdict: str) -> list[str]:
    """The benchmarks with this verdict whose mean loss is beyond their margin, the surest first."""
    least_loss = {
        name: loss.interval(verdicts.SAME_ALPHA)[0]
        for name, decision in attempt.decisions.items()
        if decision.verdict == verdict
        and (loss := decision.loss)
        and loss.mean >= session.margin(name) + verdicts.MIN_CHANGE
    }
    return sorted(least_loss, key=lambda name: -least_loss[name])


def _why_no_regression(attempt: TimingAttempt, unsure: list[str], pairs: list[TimerPair]) -> str:
    if unsure:
        return f"Too noisy to tell: {listed(unsure)}. Use `--find slowdown` to keep timing the worst."
    if attempt.decisions:
        return f"No regression in {counted(len(attempt.decisions), 'benchmark')}."
    skips = (_skip(pair, "the good commit", "the bad commit") for pair in pairs)
    return "No benchmark was timed: " + "; ".join(f"at {skip.commit}, {skip.skip}" for skip in skips)[:1000]


def _skip(pair: TimerPair, base: str, head: str) -> Probe:
    """Say which of the two commits kept this pair from giving a timing, and why."""
    logs = pair.logs.values()
    for side, commit in zip(SIDES, (base, head), strict=True):
        errors = [*pair.processes[side].errors, *(error for log in logs for error in log.stats[side].errors)]
        if errors:
            return probe_from(commit, errors[0].outcome, errors[0].reason, same_failure=False)
    mismatch = pair.mismatch or next((log.mismatch for log in logs if log.mismatch), "")
    commit = base if any(not log.stats["base"].values for log in logs) else head
    return Probe(commit=commit, skip=mismatch or "it gives no value for a selected benchmark")
