"""Each commit's timers. Declared kernels are timed on the good commit's cells, so all get the same inputs.

Seeing a slowdown between the two ends, and timing that one cell at other commits.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from gate.engine.benchmark import verdicts
from gate.engine.benchmark.statistics import Estimate
from gate.engine.benchmark.sweeps import Sweeps
from gate.engine.bisect.models import CommitGraph, ProbeRequest
from gate.engine.bisect.records import BisectTarget, Probe, Slowdown, headline, judged
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import UsageError
from gate.engine.hardware.devices import Device
from gate.engine.records import TestedDevice
from gate.engine.selection import matcher
from gate.engine.testing.reproduce import outcome_of
from gate.engine.text import listed
from gate.runners.benchmark import kernels
from gate.runners.benchmark.kernels import FULL, SMOKE, KernelBenchmark
from gate.runners.benchmark.measurements import SIDES, Timer, TimerPair
from gate.runners.benchmark.session import ComparabilityCheck, RealStopwatch
from gate.runners.benchmark.telemetry import Monitor
from gate.runners.checkout.revision import Builds, Unbuildable
from gate.runners.external.run import reachable_from
from gate.runners.job import Job, Observer
from gate.runners.run.plan import NamedCard, Plan, Test, plan_suite
from gate.runners.system import locks, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.references import WorkerReferences, vectors_of


class Timers:
    def __init__(self, builds: Builds, job: Job, good: str, private_locks: Path) -> None:
        self._builds, self._job, self._good, self._locks = builds, job, good, str(private_locks)
        self.effort = FULL if job.profile.full else SMOKE
        self._plans: dict[str, Plan] = {}
        self._cells: dict[tuple[str, str], list[KernelBenchmark]] | None = None  # by test and device

    def of(self, commit: str, cell: str | None = None) -> dict[str, Timer]:
        """By name. With `cell`, a declared kernel's other cells are left out. Raises Unbuildable."""
        built = self._builds.of(commit)
        job, context = built.job, kernels.with_private_locks(built.side.context, self._locks)
        commands = kernels.command_timers(job, job.project.config.bench, context, reachable_from(context))
        timers: dict[str, Timer] = {timer.name: timer for timer in commands if job.commands}
        taken = self._taken(commit, cell)
        for backend in dict.fromkeys(test.backend for test, _ in taken):
            cells = [one for test, one in taken if test.backend is backend]
            timer = replace(kernels.kernel_timer(job, context, backend, cells, self.effort), control=None)
            timers[timer.name] = timer
        return timers

    def wrong(self, commit: str, cell: str) -> Probe | None:
        """A kernel that gets the timed case wrong says nothing by its speed."""
        built = self._builds.of(commit)
        for test, own in self._taken(commit, cell):
            with closing(WorkerReferences(built.side.context, built.job.suite or "")) as reference:
                maker = self._maker(commit, test, reference)
                try:
                    finding = test.subject(maker, built.job.limits.case_s).attempt(maker.of(own.vector.case))
                finally:
                    test.backend.finish()
            if finding:
                return judged(commit, outcome_of(finding.kind), finding.message, alike=False)
        return None

    def _taken(self, commit: str, cell: str | None) -> list[tuple[Test, KernelBenchmark]]:
        cells = self._good_cells()
        tests = self._tests(commit) if cells else []
        return [
            (test, one)
            for test in tests
            for one in cells.get((test.id, test.backend.device.id), ())
            if cell in (None, one.name)
        ]

    def _good_cells(self) -> dict[tuple[str, str], list[KernelBenchmark]]:
        if self._cells is None:
            built = self._builds.of(self._good)
            sweeps = Sweeps(self._job.project.config.sweep, self._job.profile.full)
            with closing(WorkerReferences(built.side.context, built.job.suite or "")) as reference:
                found = kernels.benchmarks_of(
                    self._tests(self._good), sweeps, lambda test: self._maker(self._good, test, reference)
                )
            self._cells = {(test.id, test.backend.device.id): cells for test, cells in found.items()}
        return self._cells

    def _tests(self, commit: str) -> list[Test]:
        built = self._builds.of(commit)
        if built.job.suite and commit not in self._plans:
            self._plans[commit] = plan_suite(built.job, built.job.suite, built.side.context)
        return self._plans[commit].tests if built.job.suite else []

    def _maker(self, commit: str, test: Test, reference: WorkerReferences) -> VectorFactory:
        return vectors_of(self._plans[commit].declarations.catalog, test.kernel.op, test.type, reference)


class SlowdownProber:
    def __init__(
        self,
        timers: Timers,
        job: Job,
        context: WorkerContext,
        observer: Observer,
        *,
        card: NamedCard,
        margins: Mapping[tuple[str, str], float],
    ) -> None:
        self._timers, self._job, self._context, self._observer = timers, job, context, observer
        self._card, self._margins = card, margins
        self._identified: dict[tuple[str, str, str], TestedDevice] = {}
        self._pairs = count()
        self._right: set[str] = set()

    def slowdown(
        self, graph: CommitGraph, notes: list[str], *, eager: bool
    ) -> tuple[BisectTarget, list[Probe]] | None:
        """The surest slowdown, by the rule of `gate compare`. With `eager`, a doubtful one will do."""
        heads = self._timers.of(graph.bad)
        bases = self._timers.of(graph.good) if heads else {}
        timer_pairs = [
            TimerPair(bases[name], heads[name], matcher(self._job.selection))
            for name in heads
            if name in bases
        ]
        if not timer_pairs:
            notes.append("The two ends share no selected benchmark.")
            return None
        self._observer.note(f"{graph.bad[:10]} timing the bad commit against the good one")
        with self._stopwatch(timer_pairs, graph.good, graph.bad) as stopwatch:
            rule = verdicts.Rule(
                time_cap_s=self._job.project.config.compare.time_cap_s or self._timers.effort.time_cap_s,
                margin=partial(self._margin, stopwatch),
            )
            attempt = verdicts.decide(stopwatch, rule, retrying=lambda void: None)
        timed_on = (self._identify(cell.latest.device) for cell in stopwatch.cells.values())
        self._card.check(list({device.id: device for device in timed_on}.values()))
        slower, doubtful = (_worst_first(attempt, one, rule.margin) for one in ("slower", "inconclusive"))
        if not (slower or (eager and doubtful)):
            notes.append(_no_slowdown(attempt, doubtful, timer_pairs))
            return None
        cell = (slower or doubtful)[0]
        timer = next(timer_pair.head.name for timer_pair in timer_pairs if cell in timer_pair.cells)
        # The screen chose this cell for looking bad, so only the further pairs are evidence.
        losses = [one[cell].loss for one in attempt.further if cell in one]
        probes = [
            Probe(commit=graph.bad, against=graph.good, loss=loss) for loss in losses if loss is not None
        ]
        return BisectTarget(slowdown=Slowdown(name=cell, timer=timer), others=slower[1:]), probes

    def probe(self, question: ProbeRequest, slowdown: Slowdown) -> Probe:
        """A skip names whichever of the two commits could not be timed."""
        commits, timers = (question.against or "", question.commit), []
        for commit in commits:
            try:
                if commit not in self._right and (wrong := self._timers.wrong(commit, slowdown.name)):
                    return wrong
                self._right.add(commit)
                timers.append(self._timers.of(commit, slowdown.name).get(slowdown.timer))
            except (Unbuildable, UsageError) as error:
                return Probe(commit=commit, skip=headline(str(error)))
            if not timers[-1]:
                return Probe(commit=commit, skip="the benchmark is not there")
        base, head = filter(None, timers)
        timer_pair = TimerPair(base, head, slowdown.name.__eq__)
        with self._stopwatch([timer_pair], *commits) as stopwatch:
            for _ in range(2):  # the first may only show that the two sides need another clock
                timed = stopwatch.pair(
                    None, head_first=verdicts.head_first(next(self._pairs)), stage="confirm"
                )
                if not timer_pair.without_graphs or timed:
                    break
        if (loss := timed[slowdown.name].loss if timed else None) is None:
            return _skip(timer_pair, commits)
        return Probe(commit=question.commit, against=question.against, loss=loss)

    def _margin(self, stopwatch: RealStopwatch, cell: str) -> float:
        card = self._identify(stopwatch.log_of(cell).latest.device).stack.card
        return self._job.project.config.compare.margin(self._margins.get((card, cell), 0))

    def _identify(self, device: Device) -> TestedDevice:
        if (key := (device.id, device.name, device.uuid)) not in self._identified:
            extra_env = self._context.extra_env
            self._identified[key] = stacks.identify(device, extra_env=extra_env, card_name=self._job.card)
        return self._identified[key]

    @contextmanager
    def _stopwatch(self, timer_pairs: list[TimerPair], base: str, head: str) -> Iterator[RealStopwatch]:
        keys = {key for timer_pair in timer_pairs for key in timer_pair.head.locks}
        guard = ComparabilityCheck(self._job.project.root, base, head)
        with locks.holding(keys, self._context, alone=True):
            yield RealStopwatch(timer_pairs, guard.unlike, Monitor(locks.CPU), lambda stage, cells: None)


def _worst_first(attempt: verdicts.TimingAttempt, verdict: str, margin: Callable[[str], float]) -> list[str]:
    losses: dict[str, Estimate] = {
        cell: one.loss
        for cell, one in attempt.decisions.items()
        if one.verdict == verdict and one.loss and one.loss.mean >= margin(cell) + verdicts.MIN_CHANGE
    }
    return sorted(losses, key=lambda cell: -losses[cell].interval(verdicts.CLEARING_ALPHA)[0])


def _no_slowdown(attempt: verdicts.TimingAttempt, doubtful: list[str], timer_pairs: list[TimerPair]) -> str:
    if doubtful:
        return f"Too noisy to tell: {listed(doubtful)}. `--find slowdown` goes on timing the worst."
    if attempt.decisions:
        return f"No benchmark is slower, of the {len(attempt.decisions):,} that were timed."
    skips = (_skip(timer_pair, ("the good commit", "the bad commit")) for timer_pair in timer_pairs)
    return "No benchmark was timed: " + "; ".join(f"at {one.commit}, {one.skip}" for one in skips)[:1000]


def _skip(timer_pair: TimerPair, commits: tuple[str, str]) -> Probe:
    for side, commit in zip(SIDES, commits, strict=True):
        accounts = [timer_pair.processes[side], *(cell.accounts[side] for cell in timer_pair.cells.values())]
        if trouble := next((one for account in accounts for one in account.troubles), None):
            return judged(commit, trouble.outcome, trouble.reason, alike=False)
    unlike = timer_pair.unlike or next((cell.unlike for cell in timer_pair.cells.values() if cell.unlike), "")
    base_lacks = any(not cell.accounts["base"].figures for cell in timer_pair.cells.values())
    return Probe(commit=commits[not base_lacks], skip=unlike or "it gives no figure for a selected benchmark")
