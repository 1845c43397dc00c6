"""The rule that decides whether a benchmark is slower, faster or the same, and its margins.

A short first pass times everything. Whatever is not clearly the same is then re-measured, and only those
new pairs can confirm a regression. Estimates and intervals are in log ratios.

docs/explanation/verdicts.md explains the rule, and benchmarks/verdicts.py simulates it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, Protocol

from gate.engine.records.benchmark import (
    CLEARED_WITHIN,
    Direction,
    Range,
    Verdict,
    is_bundled_control,
    is_likely_regression,
)

FIRST_PASS_PAIRS = 4
ALPHA = 0.05  # the false alarm rate of a whole change, in each direction
TOP_SUSPECTS, TOP_SUSPECTS_SHARE = 3, 0.9  # the worst of the first pass get most of ALPHA
MARGIN = 0.005  # two builds of the same code may differ by this much
MIN_CHANGE = 0.005  # beyond the margin: a smaller mean is not worth a verdict
SAME_ALPHA = 0.025  # on each side of the interval that shows a benchmark to be the same
CONTROL_ALPHA = 0.005  # on each side, for all controls together

CALIBRATION_PAIRS = 12
MARGIN_SPREADS = 2.0  # standard deviations of the bias between builds that a calibrated margin adds
MAX_BIAS = 0.1  # beyond it the builds are not of the same code, and a margin would hide real regressions
MAX_POOLED_BIAS = 0.02  # an outlier widens its own margin, and the others' only this much

Stage = Literal["screen", "confirm"]  # as run files name the first pass and the re-measuring


@dataclass(frozen=True)
class PairedTiming:
    """One benchmark in two consecutive processes: the median of each side that has it."""

    base: float | None
    head: float | None
    better: Direction = "lower"

    @property
    def loss(self) -> float | None:
        """The log ratio of the two sides, positive if the head is worse."""
        if not (self.base and self.head):
            return None
        return math.log(self.head / self.base) * (1 if self.better == "lower" else -1)


Round = Mapping[str, PairedTiming]  # one pair of processes, by benchmark


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # the standard error of the mean
    count: int

    def half_width(self, alpha: float) -> float:
        """Half of the Student's t interval that the true mean exceeds with chance `alpha` on each side."""
        return _t_quantile(self.count - 1, alpha) * self.error

    def interval(self, alpha: float) -> Range:
        return self.mean - self.half_width(alpha), self.mean + self.half_width(alpha)


def estimate(values: Iterable[float | None]) -> Estimate | None:
    """The mean of the values. None for fewer than two, which say nothing about their noise."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    mean = math.fsum(known) / len(known)
    variance = math.fsum((value - mean) ** 2 for value in known) / (len(known) - 1)
    return Estimate(mean, math.sqrt(variance / len(known)), len(known))


def loss_of(name: str, rounds: Sequence[Round]) -> Estimate | None:
    return estimate(pair[name].loss for pair in rounds if name in pair)


@lru_cache(maxsize=4096)
def _t_quantile(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, alpha))


@dataclass(frozen=True)
class Checkpoint:
    """A point at which the undecided benchmarks are judged."""

    pairs: int  # since the first pass
    error_share: float  # of ALPHA
    time_share: float = 1.0  # of the time cap


# The first leaves time for the second.
CHECKPOINTS = (Checkpoint(8, 0.5, time_share=0.55), Checkpoint(20, 0.44))
# Only for what would otherwise leave the comparison with no answer.
EXTRA_CHECKPOINTS = (Checkpoint(40, 0.02), Checkpoint(80, 0.02), Checkpoint(160, 0.02))


class Stopwatch(Protocol):
    def pair(self, names: Collection[str] | None, *, head_first: bool, stage: Stage) -> Round:
        """Time these benchmarks, or all, in a fresh process on each side. More may come back, or fewer."""

    def cost_s(self, names: Collection[str]) -> float:
        """How long a pair of these would take."""

    def now_s(self) -> float: ...


@dataclass(frozen=True)
class BenchmarkDecision:
    verdict: Verdict
    loss: Estimate | None
    alpha: float = SAME_ALPHA
    reason: str = ""


@dataclass
class TimingAttempt:
    first_pass: list[Round] = field(default_factory=list)
    confirmation: list[Round] = field(default_factory=list)
    decisions: dict[str, BenchmarkDecision] = field(default_factory=dict)
    unstable_controls: list[str] = field(default_factory=list)  # if there are any, the attempt is discarded

    @property
    def rounds(self) -> list[Round]:
        return self.first_pass + self.confirmation


@dataclass(frozen=True, kw_only=True)
class Rule:
    time_cap_s: float  # for the pairs after the first pass
    cards: int = 1  # that judge the same change, and so share its false alarm rate
    margin: Callable[[str], float] = lambda name: MARGIN
    is_control: Callable[[str], bool] = lambda name: False
    # The benchmarks that something else, such as a ratio, still needs timed.
    also_needed: Callable[[TimingAttempt], set[str]] = lambda attempt: set()
    # Those of them that would leave the comparison with no answer.
    needed_for_answer: Callable[[TimingAttempt], set[str]] = lambda attempt: set()


def decide(
    stopwatch: Stopwatch, rule: Rule, *, on_retry: Callable[[TimingAttempt], None] = lambda attempt: None
) -> TimingAttempt:
    """Time and judge. If a control is unstable, try once more; if it is again, all is inconclusive."""
    attempt = _attempt(stopwatch, rule)
    if attempt.unstable_controls:
        on_retry(attempt)
        attempt = _attempt(stopwatch, rule)
    if attempt.unstable_controls:
        reason = "timings discarded: a control benchmark was unstable twice"
        for name in attempt.decisions:
            loss = loss_of(name, attempt.rounds)
            attempt.decisions[name] = BenchmarkDecision("inconclusive", loss, reason=reason)
    return attempt


def head_first(pair: int) -> bool:
    """Pairs run in ABBA order, so that a steady drift cancels."""
    return pair % 2 == 1


def _attempt(stopwatch: Stopwatch, rule: Rule) -> TimingAttempt:
    rounds = [stopwatch.pair(None, head_first=head_first(n), stage="screen") for n in range(FIRST_PASS_PAIRS)]
    attempt, controls, suspects = TimingAttempt(rounds), [], {}
    for name in dict.fromkeys(name for pair in rounds for name in pair):
        if not (loss := loss_of(name, rounds)):
            continue
        if rule.is_control(name):
            controls.append(name)
        elif _is_same(loss, rule.margin(name)):
            attempt.decisions[name] = BenchmarkDecision("same", loss)
        else:
            suspects[name] = loss
    _confirm(attempt, suspects, controls, stopwatch, rule)
    _check_controls(attempt, controls, rule)
    return attempt


def _is_same(loss: Estimate, margin: float) -> bool:
    size = abs(loss.mean)
    return size < margin + MIN_CHANGE and size + loss.half_width(SAME_ALPHA) < margin + CLEARED_WITHIN


def _confirm(
    attempt: TimingAttempt,
    suspects: dict[str, Estimate],
    controls: list[str],
    stopwatch: Stopwatch,
    rule: Rule,
) -> None:
    """Re-measure the suspects until each is decided, or the checkpoints or the time run out."""
    worst_first = sorted(suspects, key=lambda name: -suspects[name].mean)
    shares = {1: _alpha_shares(worst_first, rule), -1: _alpha_shares(worst_first[::-1], rule)}
    began = stopwatch.now_s()

    def measure(checkpoint: Checkpoint, names: Iterable[str], needed: set[str]) -> None:
        pairs = checkpoint.pairs - len(attempt.confirmation)
        left_s = checkpoint.time_share * rule.time_cap_s - (stopwatch.now_s() - began)
        needed = needed | _suspect_controls(attempt, controls, rule)
        urgent = sorted(names, key=lambda name: _urgency(name, attempt, rule), reverse=True)
        chosen = _affordable(urgent, {*controls, *needed}, stopwatch, left_s / pairs)
        for _ in range(pairs if urgent or needed else 0):
            if stopwatch.now_s() - began >= rule.time_cap_s:
                break
            order = head_first(len(attempt.confirmation))
            attempt.confirmation.append(stopwatch.pair(chosen, head_first=order, stage="confirm"))
        for name in urgent:
            alphas = {sign: checkpoint.error_share * shares[sign][name] for sign in shares}
            if decision := _judge(name, attempt, rule.margin(name), alphas):
                attempt.decisions[name] = decision

    def undecided(names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in attempt.decisions]

    for checkpoint in CHECKPOINTS:
        measure(checkpoint, undecided(suspects), rule.also_needed(attempt))
    # Go on until the whole interval is clear: stopping when the estimate dips would let noise hide a loss.
    losses = [name for name in undecided(suspects) if _is_likely_regression(name, attempt, rule)]
    for checkpoint in EXTRA_CHECKPOINTS:
        losses = [name for name in undecided(losses) if _may_be_likely_regression(name, attempt, rule)]
        measure(checkpoint, losses, rule.needed_for_answer(attempt))
    for name in undecided(suspects):
        attempt.decisions[name] = _undecided(name, attempt)


def _alpha_shares(ranked: list[str], rule: Rule) -> dict[str, float]:
    """Each suspect's share of the false alarm rate. The first pass only ranks them, and is not evidence."""
    alpha, others = ALPHA / rule.cards, len(ranked) - TOP_SUSPECTS
    top, rest = TOP_SUSPECTS_SHARE / TOP_SUSPECTS, (1 - TOP_SUSPECTS_SHARE) / max(others, 1)
    return {name: alpha * (top if rank < TOP_SUSPECTS else rest) for rank, name in enumerate(ranked)}


def _is_likely_regression(name: str, attempt: TimingAttempt, rule: Rule) -> bool:
    if not (loss := loss_of(name, attempt.rounds)):
        return False
    least, _ = loss.interval(SAME_ALPHA)
    return is_likely_regression(_slowdown(loss.mean), _slowdown(least), rule.margin(name))


def _may_be_likely_regression(name: str, attempt: TimingAttempt, rule: Rule) -> bool:
    if not (loss := loss_of(name, attempt.rounds)):
        return False
    least, most = map(_slowdown, loss.interval(SAME_ALPHA))
    return is_likely_regression(most, least, rule.margin(name))


def _slowdown(log_ratio: float) -> float:
    return math.expm1(min(log_ratio, 700))


def _suspect_controls(attempt: TimingAttempt, controls: list[str], rule: Rule) -> set[str]:
    """The project's own controls that are likely regressions, but are not yet shown to be unstable."""
    named = (name for name in controls if not is_bundled_control(name))
    losses = (name for name in named if _is_likely_regression(name, attempt, rule))
    return {name for name in losses if not _is_unstable(name, attempt, _control_alpha(controls), rule)}


def _urgency(name: str, attempt: TimingAttempt, rule: Rule) -> tuple[bool, float]:
    """When time is short, a likely regression comes first, and any loss before a gain of the same size."""
    loss = loss_of(name, attempt.rounds)
    return _is_likely_regression(name, attempt, rule), max(loss.mean, -loss.mean / 2) if loss else 0.0


def _affordable(urgent: list[str], always: set[str], stopwatch: Stopwatch, pair_s: float) -> set[str]:
    """The benchmarks that fit in a pair of `pair_s` seconds. The most urgent one is always timed."""
    chosen = always | set(urgent[:1])
    for name in urgent[1:]:
        if stopwatch.cost_s(chosen | {name}) <= max(pair_s, stopwatch.cost_s(chosen)):
            chosen.add(name)
    return chosen


def _judge(
    name: str, attempt: TimingAttempt, margin: float, alphas: dict[int, float]
) -> BenchmarkDecision | None:
    """Only re-measured pairs can confirm a change, since the first pass chose it for looking bad."""
    if confirmed := loss_of(name, attempt.confirmation):
        sign = 1 if confirmed.mean > 0 else -1
        size = abs(confirmed.mean)
        if size - confirmed.half_width(alphas[sign]) > margin and size >= margin + MIN_CHANGE:
            return BenchmarkDecision("slower" if sign > 0 else "faster", confirmed, alphas[sign])
    overall = loss_of(name, attempt.rounds)
    return BenchmarkDecision("same", overall) if overall and _is_same(overall, margin) else None


def _undecided(name: str, attempt: TimingAttempt) -> BenchmarkDecision:
    loss = loss_of(name, attempt.rounds)
    pairs = loss.count if loss else 0
    if sum(name in pair for pair in attempt.rounds) >= FIRST_PASS_PAIRS + CHECKPOINTS[-1].pairs:
        return BenchmarkDecision("inconclusive", loss, reason=f"too noisy to tell, after {pairs} pairs")
    return BenchmarkDecision("inconclusive", loss, reason=f"the time cap allowed only {pairs} pairs")


def _control_alpha(controls: list[str]) -> float:
    return CONTROL_ALPHA / max(len(controls), 1)


def _is_unstable(control: str, attempt: TimingAttempt, alpha: float, rule: Rule) -> bool:
    loss = loss_of(control, attempt.rounds)
    return loss is not None and abs(loss.mean) - loss.half_width(alpha) > rule.margin(control)


def _check_controls(attempt: TimingAttempt, controls: list[str], rule: Rule) -> None:
    alpha = _control_alpha(controls)
    for name in controls:
        if loss := loss_of(name, attempt.rounds):
            if _is_unstable(name, attempt, alpha, rule):
                attempt.unstable_controls.append(name)
            steady = _is_same(loss, rule.margin(name))
            noisy = BenchmarkDecision("inconclusive", loss, alpha, "noisy, but not shown to be unstable")
            attempt.decisions[name] = BenchmarkDecision("same", loss) if steady else noisy


def calibrated_margins(losses: Mapping[str, Estimate]) -> dict[str, float]:
    """Margins from the differences between two builds of one commit, on one card.

    Builds of the same code differ by a bias that more pairs do not reduce. One calibration draws that
    bias once for each benchmark, so each gets the spread over all of them, or its own bias if that is
    larger. A benchmark that is too noisy to show its bias gets no margin.
    """
    losses = {name: loss for name, loss in losses.items() if abs(loss.mean) < MAX_BIAS}
    losses = {name: loss for name, loss in losses.items() if loss.half_width(SAME_ALPHA) < CLEARED_WITHIN}
    weights = {name: 1 / (loss.error**2 + MARGIN**2) for name, loss in losses.items()}
    excess = {name: min(loss.mean**2 - loss.error**2, MAX_POOLED_BIAS**2) for name, loss in losses.items()}
    variance = sum(weights[name] * excess[name] for name in losses) / (sum(weights.values()) or 1)
    spread = math.sqrt(max(variance, 0))
    return {
        name: MARGIN + max(MARGIN_SPREADS * spread, abs(loss.mean) - loss.half_width(SAME_ALPHA))
        for name, loss in losses.items()
    }
