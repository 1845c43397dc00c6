"""Timing two built revisions against each other, for `gate compare`, `gate calibrate` and `gate bisect`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gate.engine.benchmark import ratios, verdicts
from gate.engine.benchmark.ratios import RatioRange
from gate.engine.benchmark.verdicts import (
    BenchmarkDecision,
    Estimate,
    Round,
    Stage,
    TimingAttempt,
    loss_of,
)
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.engine.records import TestedDevice
from gate.engine.records.benchmark import Conditions, is_bundled_control
from gate.engine.selection import matcher
from gate.runners.backends.cpu import cpu_model
from gate.runners.benchmark import kernels, steady_clock
from gate.runners.benchmark.commands import CommandTimer
from gate.runners.benchmark.comparability import ComparabilityCheck
from gate.runners.benchmark.kernels import Effort, KernelBenchmark, KernelTimer
from gate.runners.benchmark.measurements import TimerPair
from gate.runners.benchmark.stopwatch import ProcessStopwatch
from gate.runners.benchmark.telemetry import Monitor
from gate.runners.checkout.revision import BuiltRevision
from gate.runners.config.schema import CompareSettings
from gate.runners.external.run import reachable_from
from gate.runners.job import Job, Observer
from gate.runners.system import locks, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend

Margins = Mapping[tuple[str, str], float]  # from calibration, by card and benchmark


@dataclass(frozen=True)
class TimingSetup:
    """The settings that all of one command's timing sessions share. It makes their timers."""

    job: Job
    context: WorkerContext
    settings: CompareSettings
    margins: Margins
    scratch: Path

    @property
    def effort(self) -> Effort:
        return kernels.FULL if self.job.profile.full else kernels.SMOKE

    def timed_context(self, context: WorkerContext) -> WorkerContext:
        """A timed process gets a lock folder of its own, or it would wait for the session's locks."""
        return kernels.with_private_locks(context, str(self.scratch / "locks"))

    def command_timers(self, revision: BuiltRevision) -> dict[str, CommandTimer]:
        context = self.timed_context(revision.context)
        timers = kernels.command_timers(revision.job, revision.config.bench, context, reachable_from(context))
        return {timer.name: timer for timer in timers}

    def kernel_timer(
        self, revision: BuiltRevision, backend: WorkerBackend, benchmarks: Sequence[KernelBenchmark]
    ) -> KernelTimer:
        context = self.timed_context(revision.context)
        return kernels.kernel_timer(revision.job, context, backend, benchmarks, self.effort)

    def add_controls(self, pairs: Sequence[TimerPair], cleanup: ExitStack) -> None:
        """Give a control in a separate process to each pair that does not already time one."""
        by_device: dict[tuple[str, ...], TimerPair] = {}
        by_name: dict[str, TimerPair] = {}
        for pair in pairs:
            if pair.base and not (isinstance(pair.head, KernelTimer) and pair.head.control):
                device = pair.head.device
                key = (device.backend, device.name, device.uuid)
                if key not in by_device:
                    timer = kernels.control_for(
                        device, self.timed_context(self.context), self.effort, cleanup
                    )
                    by_device[key] = by_name.setdefault(timer.name, TimerPair(timer, timer))
                pair.control = by_device[key]


class TimingSession:
    """Times pairs of timers with the devices locked, and applies the rule of engine/benchmark/verdicts.py."""

    def __init__(
        self,
        setup: TimingSetup,
        pairs: Sequence[TimerPair],
        base: BuiltRevision,
        head: BuiltRevision,
        observer: Observer,
    ) -> None:
        self._setup, self._margins, self._observer = setup, setup.margins, observer
        self._named_controls = [matcher(expression) for expression in setup.settings.control]
        self.monitor = Monitor(cards.cpu_name(cpu_model()))
        self.stopwatch = ProcessStopwatch(
            pairs,
            ComparabilityCheck(base, head),
            self.monitor,
            observer,
            starts_together=1 not in (setup.job.workers, base.config.workers, head.config.workers),
        )
        self.devices: dict[tuple[str, str, str], TestedDevice] = {}
        self.conditions: list[Conditions] = []
        self.retried_for: list[str] = []  # the controls that were unstable in a first attempt

    def decide(self, ranges: Sequence[RatioRange] = ()) -> TimingAttempt:
        """Time until the benchmarks and these ratios are decided, or the time cap is reached."""
        settings = self._setup.settings
        rule = verdicts.Rule(
            time_cap_s=settings.time_cap_s or self._setup.effort.time_cap_s,
            cards=settings.cards,
            margin=self.margin,
            is_control=self.is_control,
            also_needed=partial(ratios.undecided_benchmarks, ranges),
            needed_for_answer=partial(ratios.suspect_benchmarks, ranges),
        )
        with self._locked():
            attempt = verdicts.decide(self.stopwatch, rule, on_retry=self._on_retry)
        if attempt.unstable_controls:
            self.stopwatch.discard()
        return attempt

    def calibrate(self) -> TimingAttempt:
        """Set the margins from two builds of one commit. A benchmark that gets one is "same"."""
        rounds = self.time_pairs(range(verdicts.CALIBRATION_PAIRS), "screen")
        losses = {name: loss for name in self.stopwatch.logs if (loss := loss_of(name, rounds))}
        by_card: dict[str, dict[str, Estimate]] = {}
        for name, loss in losses.items():
            by_card.setdefault(self._card_of(name), {})[name] = loss
        self._margins = {
            (card, name): margin
            for card, card_losses in by_card.items()
            for name, margin in verdicts.calibrated_margins(card_losses).items()
        }
        attempt = TimingAttempt(rounds)
        for name, loss in losses.items():
            if (self._card_of(name), name) in self._margins:
                attempt.decisions[name] = BenchmarkDecision("same", loss)
            else:
                reason = "not calibrated: it is too noisy, or its two builds are too far apart"
                attempt.decisions[name] = BenchmarkDecision("inconclusive", loss, reason=reason)
        return attempt

    def time_pairs(self, numbers: Sequence[int], stage: Stage) -> list[Round]:
        """Time every benchmark in one pair of processes for each number, which decides who goes first."""
        with self._locked():
            return [
                self.stopwatch.pair(None, head_first=verdicts.head_first(n), stage=stage) for n in numbers
            ]

    def margin(self, name: str) -> float:
        return self._setup.settings.margin(self._margins.get((self._card_of(name), name), 0))

    def is_control(self, name: str) -> bool:
        return is_bundled_control(name) or any(matches(name) for matches in self._named_controls)

    def identify(self, device: Device) -> TestedDevice:
        """The points of one command's grid may run on different cards, and each card gets its own id."""
        key = (device.id, device.name, device.uuid)
        if key not in self.devices:
            if same_id := sum(other[0] == device.id for other in self.devices):
                device = replace(device, via=f"{device.via}-{same_id + 1}")
            extra_env = self._setup.context.extra_env
            self.devices[key] = stacks.identify(device, extra_env=extra_env, card_name=self._setup.job.card)
        return self.devices[key]

    def _card_of(self, name: str) -> str:
        log = next(pair.logs[name] for pair in self.stopwatch.all_pairs if name in pair.logs)
        return self.identify(log.latest.device).stack.card

    @contextmanager
    def _locked(self) -> Iterator[None]:
        keys = {key for pair in self.stopwatch.all_pairs for key in pair.head.locks}
        context = self._setup.context
        devices = [pair.head.device for pair in self.stopwatch.pairs if isinstance(pair.head, KernelTimer)]
        with locks.holding(keys, context, alone=True), steady_clock.held(devices, context.env) as is_steady:
            # Otherwise each side must be as new as the other when it is timed.
            self.stopwatch.starts_together &= is_steady
            self.monitor.begin()
            yield
            self.conditions = self.monitor.conditions(uses_cpu=locks.CPU in keys)

    def _on_retry(self, attempt: TimingAttempt) -> None:
        self.stopwatch.discard()
        self.retried_for = attempt.unstable_controls
        self._observer.warn("a control benchmark was unstable, so timing starts again")
