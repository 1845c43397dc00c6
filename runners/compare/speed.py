"""A comparison's benchmarks: which are timed, which regressions block, and what leaves no answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gate.engine.benchmark.ratios import RatioRange, judge_ratios
from gate.engine.benchmark.sweeps import Sweeps
from gate.engine.benchmark.verdicts import TimingAttempt
from gate.engine.hardware.devices import Device, api_of
from gate.engine.records import FAILING, JUDGED, Gap, Note, TestedDevice
from gate.engine.records.benchmark import DECIDED, Benchmark, Conditions, Ratio
from gate.engine.records.comparison import Change, ChangeKind
from gate.engine.selection import matcher
from gate.engine.text import counted, listed
from gate.runners.benchmark import kernels
from gate.runners.benchmark.commands import CommandTimer
from gate.runners.benchmark.kernels import KernelBenchmark, KernelTimer
from gate.runners.benchmark.measurements import TimerPair
from gate.runners.benchmark.peaks import measure_peaks, work_of
from gate.runners.benchmark.results import assess
from gate.runners.benchmark.session import TimingSession, TimingSetup
from gate.runners.compare.baseline import References, ResultKey, TestedRevision
from gate.runners.compare.identity import Identity
from gate.runners.config.schema import Config
from gate.runners.job import Observer
from gate.runners.run.plan import Test
from gate.runners.worker.backend import WorkerBackend

COST_OF_FIX = "the cost of a fix: the baseline gives wrong results"


@dataclass
class Pairing:
    setup: TimingSetup
    base: TestedRevision
    head: TestedRevision
    references: References
    changes: Sequence[Change]  # in correctness
    pairs: list[TimerPair] = field(default_factory=list)
    withheld: list[tuple[str, Device]] = field(default_factory=list)  # not timed, since a test failed
    identical: list[tuple[KernelBenchmark, Device]] = field(default_factory=list)  # not timed either
    already_failing: set[str] = field(default_factory=set)  # the benchmarks that are wrong on both sides
    tests: dict[str, ResultKey] = field(default_factory=dict)  # the test of each kernel benchmark

    def add_kernels(self, sweeps: Sweeps, identity: Identity | None) -> None:
        head, wrong_on_both = self.head, self._wrong_on_both()
        results = {(result.test, result.device): result for result in head.run.results}
        judged = [
            test for key, test in head.tests.items() if key in results and results[key].outcome in JUDGED
        ]
        by_test = kernels.benchmarks_of(judged, sweeps, lambda test: self.references.vectors(head, test))
        by_backend: dict[WorkerBackend, dict[Test, list[KernelBenchmark]]] = {}
        for test, benchmarks in by_test.items():
            key = test.id, test.backend.device.id
            self.tests |= {benchmark.name: key for benchmark in benchmarks}
            if results[key].outcome in FAILING:
                wrong = [b.name for b in benchmarks if b.vector.case not in results[key].passed_cases]
                if key in wrong_on_both:
                    self.already_failing.update(wrong)
                else:
                    self.withheld += [(name, test.backend.device) for name in wrong]
                    benchmarks = [benchmark for benchmark in benchmarks if benchmark.name not in wrong]
            if identity and benchmarks and results[key].outcome == "pass" and identity.is_same(test):
                declined = results[key].declined_cases
                self.identical += [
                    (b, test.backend.device) for b in benchmarks if b.vector.case not in declined
                ]
            elif benchmarks:
                by_backend.setdefault(test.backend, {})[test] = benchmarks
        for backend, by_test in by_backend.items():
            benchmarks = [benchmark for of_test in by_test.values() for benchmark in of_test]
            timer, on_base = (
                self.setup.kernel_timer(head.built, backend, benchmarks),
                self._base_timer(by_test),
            )
            self.pairs.append(TimerPair(on_base, timer if on_base else replace(timer, control=None)))

    def add_commands(self) -> None:
        base, selected = self.base, matcher(self.head.job.selection)
        on_base = {} if base.failed_build else self.setup.command_timers(base.built)
        for name, timer in self.setup.command_timers(self.head.built).items():
            if self._backend_has(timer, "new_failure"):
                self.withheld.append((name, timer.device))
            elif name in on_base:
                self.pairs.append(TimerPair(on_base[name], timer, selected))
            else:
                borrowed = replace(timer, context=self.setup.timed_context(base.built.context))
                self.pairs.append(
                    TimerPair(None if base.failed_build else borrowed, timer, selected, is_new=True)
                )

    def is_fixed(self, name: str, pair: TimerPair) -> bool:
        """Whether the change fixes a test of this benchmark's kernel, or of its command's backend."""
        if isinstance(pair.head, CommandTimer):
            return self._backend_has(pair.head, "fixed")
        return self.tests.get(name) in self._changed("fixed")

    def _changed(self, kind: ChangeKind) -> set[ResultKey]:
        return {(change.test, change.device) for change in self.changes if change.kind == kind}

    def _wrong_on_both(self) -> set[ResultKey]:
        """The tests whose old failure must not hide a new regression. One that crashes cannot be timed."""
        results = self.head.run.results
        working = {result.device for result in results if result.outcome == "pass"}  # others have no answer
        wrong = {(result.test, result.device) for result in results if result.outcome in ("fail", "flaky")}
        return {
            (test, device) for test, device in wrong & self._changed("already_failing") if device in working
        }

    def _base_timer(self, by_test: dict[Test, list[KernelBenchmark]]) -> KernelTimer | None:
        """A timer for those of the head's benchmarks that the base accepts too."""
        base, head = self.base, self.head
        supported = {(r.test, r.device) for r in base.run.results if r.outcome != "unsupported"}
        tests, backend, shared = base.tests, None, []
        for test, benchmarks in by_test.items():
            key = (test.id, test.backend.device.id)
            if key in supported and self.references.agree(head.plan.declarations, test.kernel.op, test.type):
                backend = tests[key].backend
                kernel = tests[key].subject(self.references.vectors(head, test), 0)
                shared += [benchmark for benchmark in benchmarks if kernel.accepts(benchmark.vector.case)]
        return self.setup.kernel_timer(base.built, backend, shared) if backend else None

    def _backend_has(self, timer: CommandTimer, kind: ChangeKind) -> bool:
        """Whether a test on the command's backend has such a change. With no backend named, any counts."""
        backends = {api_of(device.partition(":")[0]) for _, device in self._changed(kind) if device}
        return api_of(timer.bench.backend) in backends if timer.bench.backend else bool(backends)


@dataclass
class TimingResults:
    """What timing adds to the run file."""

    benchmarks: list[Benchmark] = field(default_factory=list)
    devices: list[TestedDevice] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    conditions: list[Conditions] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


class SpeedComparison:
    def __init__(self, pairing: Pairing, policy: Config, observer: Observer) -> None:
        self._pairing, self._policy, self._results = pairing, policy, TimingResults()
        base, head = pairing.base, pairing.head
        self._session = TimingSession(pairing.setup, pairing.pairs, base.built, head.built, observer)
        self._head_ranges = {ratio.name: ratio.expected for ratio in head.built.config.ratio}
        self._ranges = list(
            (self._head_ranges | {ratio.name: ratio.expected for ratio in policy.ratio}).values()
        )
        # A ratio's benchmarks may rightly be absent when only part of the project runs here.
        self._is_partial = bool(
            head.run.is_partial
            or head.run.scoped
            or head.job.backends
            or head.run.untested
            or pairing.withheld
        )

    def run(self, calibration: bool) -> TimingResults:
        results, session = self._results, self._session
        if self._pairing.pairs:
            self._assess(session.calibrate() if calibration else self._decide())
        self._add_peak_shares()
        for name, device in self._pairing.withheld:
            results.benchmarks.append(_withheld(name, session.identify(device).id))
        for benchmark, device in self._pairing.identical:
            results.benchmarks.append(_identical(benchmark, session.identify(device).id))
        results.devices, results.conditions = list(session.devices.values()), session.conditions
        return results

    def _add_peak_shares(self) -> None:
        benchmarks = self._results.benchmarks
        for timer in (pair.head for pair in self._pairing.pairs if isinstance(pair.head, KernelTimer)):
            vectors = {b.name: b.vector for b in timer.benchmarks if any(work_of(b.vector))}
            if vectors and timer.device.kind == "gpu":
                peaks = measure_peaks(timer.device, self._pairing.setup)
                benchmarks[:] = [
                    peaks.placing(b, vectors[b.name]) if b.name in vectors else b for b in benchmarks
                ]

    def _decide(self) -> TimingAttempt:
        results, attempt = self._results, self._session.decide(self._ranges)
        if controls := listed(self._session.retried_for):
            message = f"The first timings were discarded: control benchmark {controls} was unstable."
            results.notes.append(Note(kind="timing", message=message))
        ratios = self._judge_ratios(self._ranges, attempt)
        if controls := listed(attempt.unstable_controls):
            message = f"timings discarded: control benchmark {controls} was unstable twice"
            results.gaps.append(Gap(kind="timings_discarded", message=message))
            discarded = {"verdict": "inconclusive", "blocking": False, "reason": "timings discarded"}
            ratios = [ratio.model_copy(update=discarded) for ratio in ratios]
        elif not self._is_partial:
            ratios = list(self._with_edited_ratios(ratios, attempt))
        results.ratios = ratios
        return attempt

    def _judge_ratios(self, ranges: list[RatioRange], attempt: TimingAttempt) -> list[Ratio]:
        return judge_ratios(ranges, attempt, cards=self._pairing.setup.settings.cards)

    def _with_edited_ratios(self, ratios: list[Ratio], attempt: TimingAttempt) -> Iterator[Ratio]:
        """The base branch's ratio applies while it has a value. The head's needs one for later changes."""
        for expected, ratio in zip(self._ranges, ratios, strict=True):
            edited = self._head_ranges.get(expected.name)
            if edited and (edited.cell, edited.to) == (expected.cell, expected.to):
                yield ratio
                continue
            replacements = self._judge_ratios([edited] if edited else [], attempt)
            if ratio.verdict == "not_comparable":
                reason = f"the change replaces or removes this ratio, which has no value: {ratio.reason}"
                self._results.changes.append(
                    Change(test=ratio.name, device="", kind="vanished", reason=reason)
                )
                yield from replacements
            else:
                yield ratio
                yield from (new for new in replacements if new.verdict == "not_comparable")

    def _assess(self, attempt: TimingAttempt) -> None:
        results, expected = self._results, []
        for pair in self._session.stopwatch.all_pairs:
            assessments = list(assess(self._session, pair, attempt.decisions))
            for assessment in assessments:
                benchmark = self._with_exemptions(assessment.benchmark, pair)
                name, device = benchmark.name, benchmark.device
                # An incorrect kernel's timings are kept only if they show that the change made it slower.
                if name in self._pairing.already_failing and not (
                    benchmark.blocking or benchmark.is_likely_regression
                ):
                    results.benchmarks.append(_withheld(name, device))
                    continue
                results.benchmarks.append(benchmark)
                if assessment.change:
                    results.changes.append(assessment.change)
                if assessment.gap and not (attempt.unstable_controls and benchmark.verdict == "inconclusive"):
                    results.gaps.append(
                        Gap(kind="not_timed", message=assessment.gap, device=device, test=name)
                    )
                if assessment.expects_verdict and not benchmark.control:
                    expected.append(benchmark)
            if isinstance(pair.head, CommandTimer):
                results.gaps += self._mostly_skipped([row.benchmark for row in assessments], pair.head.name)
        if not attempt.unstable_controls:
            results.gaps += self._undecided(expected)
        results.gaps += self._never_timed()
        results.notes += self._notes(expected)

    @property
    def _lost(self) -> set[str]:
        """The benchmarks and ratios that are already reported as broken or removed."""
        return {change.test for change in self._results.changes}

    def _with_exemptions(self, benchmark: Benchmark, pair: TimerPair) -> Benchmark:
        """A regression does not block if its ratios stay in range. One that comes with a fix says so."""
        if benchmark.verdict != "slower":
            return benchmark
        ratios = [ratio for ratio in self._results.ratios if ratio.cell == benchmark.name]
        # Only the base branch's limits on the slower side count, since a change could bring its own.
        limiting = {r.name for r in self._policy.ratio if (r.max if benchmark.better == "lower" else r.min)}
        limiting -= self._lost
        exempt = any(r.name in limiting for r in ratios) and all(r.verdict == "inside" for r in ratios)
        notes = [benchmark.note] if benchmark.note else []
        if self._pairing.is_fixed(benchmark.name, pair):
            notes.append(COST_OF_FIX)
        if exempt:
            notes.append("its ratio stays inside its range")
        return benchmark.model_copy(update={"note": "; ".join(notes), "blocking": not exempt})

    def _mostly_skipped(self, rows: list[Benchmark], command: str) -> Iterator[Gap]:
        skipped, lost = [row for row in rows if row.outcome == "unsupported"], self._lost
        if sum(row.name not in lost for row in skipped) > len(rows) / 2:
            message = f"{command} skips {len(skipped):,} of its {len(rows):,} benchmarks: {skipped[0].reason}"
            yield Gap(kind="not_timed", message=message, device=skipped[0].device)

    def _never_timed(self) -> Iterator[Gap]:
        """A kernel that declines every timed shape could get any amount slower unnoticed."""
        by_test: dict[ResultKey, list[Benchmark]] = {}
        for benchmark in self._results.benchmarks:
            if key := self._pairing.tests.get(benchmark.name):
                by_test.setdefault(key, []).append(benchmark)
        lost = self._lost
        for (test, device), benchmarks in by_test.items():
            if all(b.outcome == "unsupported" and b.name not in lost for b in benchmarks):
                advice = "declare its `limits`, or add a [[sweep]] with a shape that it accepts"
                message = f"{test} declines every shape that is benchmarked; {advice}"
                yield Gap(kind="not_timed", message=message, device=device, test=test)

    def _undecided(self, expected: list[Benchmark]) -> Iterator[Gap]:
        ratios = self._results.ratios
        verdicts = [item.verdict for part in (expected, ratios) for item in part]
        decided = not {*DECIDED, "inside", "outside"}.isdisjoint(verdicts)
        # A likely regression is a gap of its own, which a maintainer can accept.
        if not decided and not all(benchmark.is_likely_regression for benchmark in expected):
            yield Gap(kind="undecided_benchmark", message="no benchmark could be decided")
        if "inconclusive" in verdicts and self._policy.compare.require_verdicts:
            message = (
                f"gate.toml sets require_verdicts, and {verdicts.count('inconclusive'):,} are inconclusive"
            )
            yield Gap(kind="undecided_benchmark", message=message)
        for ratio in ratios:
            if ratio.verdict == "not_comparable" and not self._is_partial:
                yield Gap(kind="not_timed", message=f"the ratio {ratio.name!r} has no value: {ratio.reason}")

    def _notes(self, expected: list[Benchmark]) -> Iterator[Note]:
        settings = self._policy.compare
        if wider := [b.margin for b in expected if b.margin and b.margin > settings.margin()]:
            message = f"Calibration gives {counted(len(wider), 'benchmark')} margins up to {max(wider):.1%}."
            yield Note(kind="calibration", message=message)
        for control in settings.control:
            if not any(map(matcher(control), self._session.stopwatch.logs)):
                yield Note(kind="timing", message=f"The control {control!r} selects no benchmark here.")


def _identical(benchmark: KernelBenchmark, device: str) -> Benchmark:
    name, sweep, axes = benchmark.name, benchmark.sweep, benchmark.axes
    return Benchmark(name=name, device=device, verdict="same", identical=True, sweep=sweep, axes=axes)


def _withheld(name: str, device: str) -> Benchmark:
    reason = "not benchmarked: a correctness test failed"
    return Benchmark(name=name, device=device, verdict="not_comparable", reason=reason, outcome="skipped")
