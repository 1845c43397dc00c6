"""Pairing the head's timers with the base's, and leaving out what is wrong.

The timed part of a comparison: pairs of processes under the locks, and what they mean.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter

from gate.engine.benchmark import verdicts
from gate.engine.benchmark.ratios import RatioRange, doubtful, judge_ratios, unsettled
from gate.engine.benchmark.statistics import Estimate, loss_of
from gate.engine.benchmark.verdicts import BenchmarkDecision, Rule, Stage, TimingAttempt
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device, api_of
from gate.engine.records import FAILING, JUDGED, Gap, Note, TestedDevice
from gate.engine.records.benchmark import DECIDED, Benchmark, Conditions, Ratio, is_bundled_control
from gate.engine.records.comparison import Change, ChangeKind
from gate.engine.selection import matcher
from gate.engine.text import counted, listed
from gate.runners.backends.cpu import cpu_model
from gate.runners.benchmark import kernels, session
from gate.runners.benchmark.commands import CommandTimer
from gate.runners.benchmark.kernels import Effort, KernelBenchmark, KernelTimer
from gate.runners.benchmark.measurements import TimerPair
from gate.runners.benchmark.results import Assessor
from gate.runners.benchmark.session import RealStopwatch
from gate.runners.benchmark.telemetry import Monitor
from gate.runners.compare.baseline import References, TestedRevision
from gate.runners.compare.request import CompareRequest
from gate.runners.config.schema import Config
from gate.runners.external.run import reachable_from
from gate.runners.job import Observer
from gate.runners.run.plan import Test
from gate.runners.system import locks, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend

WRONG = "the head is wrong here, so it gets no speed figure"


COST_OF_THE_FIX = "the cost of the fix: the base is wrong here"


@dataclass
class Pairing:
    base: TestedRevision
    head: TestedRevision
    references: References
    changes: Sequence[Change]
    effort: Effort
    private: Callable[[WorkerContext], WorkerContext]  # for processes that run under this job's locks
    timer_pairs: list[TimerPair] = field(default_factory=list)
    withheld: list[tuple[str, Device]] = field(default_factory=list)
    already_failing: set[str] = field(default_factory=set)  # the cells of kernels wrong on both sides
    tests: dict[str, tuple[str, str]] = field(default_factory=dict)  # each kernel cell's test and device

    def add_kernels(self) -> None:
        if self.head.job.sweeps is None:
            return
        outcomes = {(result.test, result.device): result.outcome for result in self.head.run.results}
        ran = [t for key, t in self.head.tests.items() if outcomes.get(key) in JUDGED]
        cells = kernels.benchmarks_of(
            ran, self.head.job.sweeps, lambda test: self.references.maker(self.head, test)
        )
        wrong_alike = self._wrong_alike()
        by_backend: dict[WorkerBackend, dict[Test, list[KernelBenchmark]]] = {}
        for test, own in cells.items():
            key = (test.id, test.backend.device.id)
            self.tests |= dict.fromkeys((cell.name for cell in own), key)
            if key in wrong_alike:
                self.already_failing |= {cell.name for cell in own}
            if outcomes[key] in FAILING and key not in wrong_alike:
                self.withheld += [(cell.name, test.backend.device) for cell in own]
            elif own:
                by_backend.setdefault(test.backend, {})[test] = own
        for backend, own_cells in by_backend.items():
            head = self._timer(self.head, backend, [cell for own in own_cells.values() for cell in own])
            base = self._base_timer(own_cells)
            self.timer_pairs.append(TimerPair(base, head if base else replace(head, control=None)))

    def _wrong_alike(self) -> set[tuple[str, str]]:
        """The tests whose old failure must not hide a new slowdown. One that crashes cannot be timed."""
        results = self.head.run.results
        working = {result.device for result in results if result.outcome == "pass"}  # others have no answer
        wrong = {
            (r.test, r.device) for r in results if r.outcome in ("fail", "flaky") and r.device in working
        }
        return wrong & {(c.test, c.device) for c in self.changes if c.kind == "already_failing"}

    def _timer(
        self, tested: TestedRevision, backend: WorkerBackend, cells: list[KernelBenchmark]
    ) -> KernelTimer:
        return kernels.kernel_timer(
            tested.job, self.private(tested.side.context), backend, cells, self.effort
        )

    def _base_timer(self, cells: dict[Test, list[KernelBenchmark]]) -> KernelTimer | None:
        """With the head's cells that the base takes too."""
        tests, backend, shared = self.base.tests, None, []
        supported = {(r.test, r.device) for r in self.base.run.results if r.outcome != "unsupported"}
        for test, own in cells.items():
            key = (test.id, test.backend.device.id)
            if key in supported and self.references.agree(
                self.head.plan.declarations, test.kernel.op, test.type
            ):
                backend, subject = (
                    tests[key].backend,
                    tests[key].subject(self.references.maker(self.head, test), 0),
                )
                shared += [cell for cell in own if subject.accepts(cell.vector.case)]
        return self._timer(self.base, backend, shared) if backend else None

    def add_commands(self) -> None:
        heads = {timer.name: timer for timer in self._commands(self.head)}
        bases = {} if self.base.failed_build else {timer.name: timer for timer in self._commands(self.base)}
        selected = matcher(self.head.job.selection)
        for name, head in heads.items():
            if self._touches(head, "new_failure"):
                self.withheld.append((name, head.device))
                continue
            borrowed = (
                None
                if self.base.failed_build
                else replace(head, context=self.private(self.base.side.context))
            )
            self.timer_pairs.append(
                TimerPair(bases.get(name) or borrowed, head, selected, is_new=name not in bases)
            )

    def _commands(self, tested: TestedRevision) -> Iterator[CommandTimer]:
        context = self.private(tested.side.context)
        return kernels.command_timers(
            tested.job, tested.job.project.config.bench, context, reachable_from(context)
        )

    def is_fixed(self, cell: str, timer_pair: TimerPair) -> bool:
        if isinstance(timer_pair.head, CommandTimer):
            return self._touches(timer_pair.head, "fixed")
        return any((c.test, c.device) == self.tests.get(cell) for c in self.changes if c.kind == "fixed")

    def _touches(self, timer: CommandTimer, kind: ChangeKind) -> bool:
        """Whether a test on the command's backend has changed so. One that names none may use any."""
        devices = (change.device for change in self.changes if change.kind == kind and change.device)
        backends = {api_of(device.partition(":")[0]) for device in devices}
        return api_of(timer.bench.backend) in backends if timer.bench.backend else bool(backends)

    def add_controls(self, context: WorkerContext, owned: ExitStack) -> None:
        """gate's own workers time one already. Every other timer gets one in a process apart."""
        by_place: dict[tuple[str, ...], TimerPair] = {}
        by_name: dict[str, TimerPair] = {}
        for timer_pair in self.timer_pairs:
            if timer_pair.base and not (isinstance(timer_pair.head, KernelTimer) and timer_pair.head.control):
                device = timer_pair.head.device
                if (place := (device.backend, device.name, device.uuid)) not in by_place:
                    timer = kernels.control_for(device, self.private(context), self.effort, owned)
                    by_place[place] = by_name.setdefault(timer.name, TimerPair(timer, timer))
                timer_pair.control = by_place[place]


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


class TimingSession:
    def __init__(
        self,
        pairing: Pairing,
        request: CompareRequest,
        policy: Config,
        context: WorkerContext,
        observer: Observer,
    ) -> None:
        self._pairing, self._request, self._policy = pairing, request, policy
        self._context, self._observer = context, observer
        self._speed = TimingResults()
        self._identified: dict[tuple[str, str, str], TestedDevice] = {}
        self._named_controls = [matcher(expression) for expression in policy.compare.control]
        ratios = {band.name: band for band in (*pairing.head.job.project.config.ratio, *policy.ratio)}
        self._bands = [band.expected for band in ratios.values()]
        guard = session.ComparabilityCheck(request.origin.root, request.commits.base, request.commits.head)
        builds = guard.unlike(*(session.of_build(one.side.context) for one in (pairing.base, pairing.head)))
        self._monitor = Monitor(cards.cpu_name(cpu_model()))
        self._stopwatch = RealStopwatch(
            pairing.timer_pairs,
            lambda base, head: builds or guard.unlike(base, head),
            self._monitor,
            self._announce,
        )
        self._pairs = 0

    def run(self) -> TimingResults:
        speed, timer_pairs = self._speed, self._pairing.timer_pairs
        if timer_pairs:
            keys = {key for timer_pair in self._stopwatch.every_timer_pair for key in timer_pair.head.locks}
            with locks.holding(keys, self._context, alone=True):
                self._monitor.begin()
                attempt = self._calibrate() if self._request.calibration else self._decide()
                speed.conditions = self._monitor.conditions(on_the_processor=locks.CPU in keys)
            self._assess(attempt)
        speed.benchmarks += [
            _withheld(name, self._identify(device).id) for name, device in self._pairing.withheld
        ]
        speed.devices = list(self._identified.values())
        return speed

    def _announce(self, stage: Stage, cells: int) -> None:
        self._pairs += 1
        of = f" {counted(cells, 'cell')}" if cells else ""
        self._observer.note(f"timing: pair {self._pairs}, to {stage}{of}", transient=True)

    def _identify(self, device: Device) -> TestedDevice:
        """The points of one command's grid may run on different cards."""
        if (key := (device.id, device.name, device.uuid)) not in self._identified:
            namesakes = sum(other[0] == device.id for other in self._identified)
            unique = replace(device, via=f"{device.via}-{namesakes + 1}") if namesakes else device
            extra_env = self._context.extra_env
            self._identified[key] = stacks.identify(unique, extra_env=extra_env, card_name=self._request.card)
        return self._identified[key]

    def _is_control(self, cell: str) -> bool:
        return is_bundled_control(cell) or any(named(cell) for named in self._named_controls)

    def _card_of(self, cell: str) -> str:
        return self._identify(self._stopwatch.log_of(cell).latest.device).stack.card

    def _margin(self, cell: str) -> float:
        return self._policy.compare.margin(self._request.margins.get((self._card_of(cell), cell), 0))

    def _decide(self) -> TimingAttempt:
        request, settings = self._request, self._policy.compare
        rule = Rule(
            time_cap_s=request.time_cap_s or settings.time_cap_s or self._pairing.effort.time_cap_s,
            cards=request.cards or settings.cards,
            margin=self._margin,
            is_control=self._is_control,
            also_wanted=partial(unsettled, self._bands),
            still_wanted=partial(doubtful, self._bands),
        )
        attempt = verdicts.decide(self._stopwatch, rule, retrying=self._retry)
        judge = partial(judge_ratios, screen=attempt.screen, further=attempt.further, cards=rule.cards)
        ratios = judge(self._bands)
        if not (self._is_partial or attempt.moved_controls):
            ratios = list(self._with_the_heads_edits(ratios, judge))
        if attempt.moved_controls:
            self._stopwatch.void()
            message = f"the timings are void, since {listed(attempt.moved_controls)} moved in both attempts"
            self._speed.gaps.append(Gap(kind="timings_discarded", message=message))
            void = {"verdict": "inconclusive", "blocking": False, "reason": "the timings are void"}
            ratios = [ratio.model_copy(update=void) for ratio in ratios]
        self._speed.ratios = ratios
        return attempt

    def _with_the_heads_edits(
        self, ratios: list[Ratio], judge: Callable[[list[RatioRange]], list[Ratio]]
    ) -> Iterator[Ratio]:
        """The base branch's ratio applies while it has a value. The head's needs one for later changes."""
        own = {band.name: band.expected for band in self._pairing.head.job.project.config.ratio}
        for band, ratio in zip(self._bands, ratios, strict=True):
            edited = own.get(band.name)
            if edited and (edited.cell, edited.to) == (band.cell, band.to):
                yield ratio
                continue
            replacement = judge([edited]) if edited else []
            if ratio.verdict == "not_comparable":
                reason = f"the change replaces or removes this ratio, which has no value: {ratio.reason}"
                self._speed.changes.append(Change(test=band.name, device="", kind="vanished", reason=reason))
                yield from replacement
            else:
                yield ratio
                yield from (one for one in replacement if one.verdict == "not_comparable")

    @property
    def _is_partial(self) -> bool:
        """A ratio's cells may rightly be absent when only part of the project runs here."""
        head = self._pairing.head
        return bool(head.job.selection or head.job.backends or head.run.untested or self._pairing.withheld)

    def _retry(self, void: TimingAttempt) -> None:
        self._stopwatch.void()
        message = f"The first attempt was void, since {listed(void.moved_controls)} moved."
        self._speed.notes.append(Note(kind="timing", message=message))
        self._observer.warn("a control moved, so timing starts again")

    def _calibrate(self) -> TimingAttempt:
        orders = map(verdicts.head_first, range(verdicts.CALIBRATION_PAIRS))
        rounds = [self._stopwatch.pair(None, head_first=order, stage="screen") for order in orders]
        losses = {cell: loss for cell in self._stopwatch.cells if (loss := loss_of(cell, rounds))}
        by_card: dict[str, dict[str, Estimate]] = {}
        for cell, loss in losses.items():
            by_card.setdefault(self._card_of(cell), {})[cell] = loss
        margins = {
            (card, cell): m
            for card, own in by_card.items()
            for cell, m in verdicts.calibrated_margins(own).items()
        }
        self._request = replace(self._request, margins=margins)
        steady = {cell for _, cell in margins}
        noisy = partial(
            BenchmarkDecision,
            "inconclusive",
            reason="too noisy, or its two builds too far apart, to calibrate",
        )
        decisions = {
            cell: BenchmarkDecision("same", loss) if cell in steady else noisy(loss)
            for cell, loss in losses.items()
        }
        return TimingAttempt([*rounds], decisions=decisions)

    def _assess(self, attempt: TimingAttempt) -> None:
        timed_on = (cell.latest.device for cell in self._stopwatch.cells.values())
        devices = {self._identify(device).id: device for device in timed_on}
        assessor = Assessor(
            attempt.decisions,
            lambda device: self._identify(device).id,
            margin=self._margin,
            is_control=self._is_control,
            clocks={name: self._monitor.clock_mhz(device) for name, device in devices.items()},
        )
        speed, due = self._speed, []
        for timer_pair in self._stopwatch.every_timer_pair:
            findings = list(assessor.findings(timer_pair))
            for finding in findings:
                cell = self._labelled(finding.benchmark, timer_pair)
                # A wrong kernel's figures are kept only where they show that the change made it worse.
                if cell.name in self._pairing.already_failing and not (cell.blocking or cell.is_clear_loss):
                    speed.benchmarks.append(_withheld(cell.name, cell.device))
                    continue
                speed.benchmarks.append(cell)
                speed.changes += filter(None, [finding.change])
                if finding.gap and not (attempt.moved_controls and cell.verdict == "inconclusive"):
                    speed.gaps.append(finding.gap)
                if finding.expected and not cell.control:
                    due.append(cell)
            if isinstance(timer_pair.head, CommandTimer):
                self._mostly_skipped([finding.benchmark for finding in findings], timer_pair.head.name)
        speed.gaps += self._undecided(due) if not attempt.moved_controls else []
        speed.gaps += self._never_timed()
        least = self._policy.compare.margin()
        if wider := [cell.margin for cell in due if cell.margin and cell.margin > least]:
            message = f"Calibration gives {counted(len(wider), 'cell')} margins of up to {max(wider):.1%}."
            speed.notes.append(Note(kind="calibration", message=message))
        unmatched = [
            e for e in self._policy.compare.control if not any(map(matcher(e), self._stopwatch.cells))
        ]
        speed.notes += [
            Note(kind="timing", message=f"The control {one!r} selects no cell here.") for one in unmatched
        ]

    def _never_timed(self) -> Iterator[Gap]:
        """A kernel that declines every timed shape could get any amount slower unseen."""
        lost = {change.test for change in self._speed.changes}
        by_test: dict[tuple[str, str], list[Benchmark]] = {}
        for cell in self._speed.benchmarks:
            if cell.name in self._pairing.tests:
                by_test.setdefault(self._pairing.tests[cell.name], []).append(cell)
        for (test, device), cells in by_test.items():
            if all(cell.outcome == "unsupported" and cell.name not in lost for cell in cells):
                advice = "declare its `limits`, or name a shape that it takes in a [[sweep]]"
                message = f"{test} declines every shape that is timed; {advice}"
                yield Gap(kind="not_timed", message=message, device=device, test=test)

    def _mostly_skipped(self, benchmarks: list[Benchmark], command: str) -> None:
        skipped = [cell for cell in benchmarks if cell.outcome == "unsupported"]
        lost = {change.test for change in self._speed.changes}
        if sum(cell.name not in lost for cell in skipped) > len(benchmarks) / 2:
            message = (
                f"{len(skipped):,} of the {len(benchmarks):,} rows of {command} skip: {skipped[0].reason}"
            )
            self._speed.gaps.append(Gap(kind="not_timed", message=message, device=skipped[0].device))

    def _labelled(self, cell: Benchmark, timer_pair: TimerPair) -> Benchmark:
        if cell.verdict != "slower":
            return cell
        ratios = [ratio for ratio in self._speed.ratios if ratio.cell == cell.name]
        # Only the base branch's bands count here, since a change could bring its own.
        limit = attrgetter("max" if cell.better == "lower" else "min")  # on the side to which it has moved
        banded = {band.name for band in self._policy.ratio if limit(band)} & {r.name for r in ratios}
        banded -= {change.test for change in self._speed.changes}
        inside = bool(banded) and all(ratio.verdict == "inside" for ratio in ratios)
        notes = {
            cell.note: bool(cell.note),
            COST_OF_THE_FIX: self._pairing.is_fixed(cell.name, timer_pair),
            "its ratio stays inside its band": inside,
        }
        note = "; ".join(note for note, applies in notes.items() if applies)
        return cell.model_copy(update={"note": note, "blocking": not inside})

    def _undecided(self, due: list[Benchmark]) -> Iterator[Gap]:
        ratios = self._speed.ratios
        inconclusive = sum(one.verdict == "inconclusive" for part in (due, ratios) for one in part)
        decided = any(cell.verdict in DECIDED for cell in due) or any(
            r.verdict in ("inside", "outside") for r in ratios
        )
        # A clear loss is a gap of its own, which a maintainer can accept.
        if not decided and not all(cell.is_clear_loss for cell in due):
            yield Gap(kind="undecided_benchmark", message="no benchmark could be decided")
        if inconclusive and self._policy.compare.require_verdicts:
            message = f"gate.toml requires verdicts, and {inconclusive:,} are inconclusive"
            yield Gap(kind="undecided_benchmark", message=message)
        for ratio in ratios:
            if ratio.verdict == "not_comparable" and not self._is_partial:
                yield Gap(kind="not_timed", message=f"the ratio {ratio.name!r} has no value: {ratio.reason}")


def _withheld(name: str, device: str) -> Benchmark:
    return Benchmark(name=name, device=device, verdict="not_comparable", reason=WRONG, outcome="skipped")
