"""Screen, then confirm. docs/benchmarks.md explains the rule, and benchmarks/verdicts.py simulates it.

Margins from two separate builds of one commit.

Builds of the same code differ by a bias that more pairs do not reduce. One calibration draws that
bias once for each cell, so a cell is given the spread over all cells, or its own bias if that is larger.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gate.engine.benchmark.statistics import Estimate, Round, loss_of
from gate.engine.records.benchmark import CLEARED_WITHIN, Verdict, is_bundled_control, looks_like_a_clear_loss

SCREEN_PAIRS = 4
ALPHA = 0.05  # for a whole change, in each direction
LEADERS, LEADERS_SHARE = 3, 0.9
MARGIN = 0.005  # two builds of the same code may differ by this much
MIN_CHANGE = 0.005  # beyond the margin: a smaller mean is not worth a verdict
CLEARING_ALPHA = 0.025
CONTROL_ALPHA = 0.005  # on each side, for all controls together

Stage = Literal["screen", "confirm"]


CALIBRATION_PAIRS = 12
SPREADS = 2.0
MAX_BIAS = 0.1  # beyond it the builds are not of the same code, and a margin would hide real losses
MAX_POOLED = 0.02  # a cell that is far out widens its own margin, and the others' only this much


@dataclass(frozen=True)
class Checkpoint:
    """A point at which the undecided cells are judged."""

    pairs: int  # since the screen
    error_share: float  # of ALPHA
    time_share: float = 1.0  # of the time cap


# The first leaves time for the second.
LOOKS = (Checkpoint(8, 0.5, time_share=0.55), Checkpoint(20, 0.44))
# What would otherwise leave the comparison without an answer gets the rest of the time.
EXTRA_LOOKS = (Checkpoint(40, 0.02), Checkpoint(80, 0.02), Checkpoint(160, 0.02))


class Stopwatch(Protocol):
    def pair(self, cells: Collection[str] | None, *, head_first: bool, stage: Stage) -> Round:
        """Time these cells, or all, in a fresh process on each side. More may come back, or fewer."""

    def cost_s(self, cells: Collection[str]) -> float:
        """How long a pair of these would take."""

    def now_s(self) -> float: ...


@dataclass(frozen=True, kw_only=True)
class Rule:
    time_cap_s: float  # for the pairs after the screen
    cards: int = 1  # that judge the same change, and so share its error rate
    margin: Callable[[str], float] = lambda cell: MARGIN
    is_control: Callable[[str], bool] = lambda cell: False
    # The cells that something else still needs timed, given the screen and the further pairs.
    also_wanted: Callable[[Sequence[Round], Sequence[Round]], set[str]] = lambda screen, further: set()
    # Those of them that would leave the comparison without an answer.
    still_wanted: Callable[[Sequence[Round], Sequence[Round]], set[str]] = lambda screen, further: set()


@dataclass(frozen=True)
class BenchmarkDecision:
    verdict: Verdict
    loss: Estimate | None
    alpha: float = CLEARING_ALPHA
    reason: str = ""


@dataclass
class TimingAttempt:
    screen: list[Round] = field(default_factory=list)
    further: list[Round] = field(default_factory=list)
    decisions: dict[str, BenchmarkDecision] = field(default_factory=dict)
    moved_controls: list[str] = field(default_factory=list)  # any makes the attempt void

    @property
    def rounds(self) -> list[Round]:
        return self.screen + self.further


def decide(stopwatch: Stopwatch, rule: Rule, *, retrying: Callable[[TimingAttempt], None]) -> TimingAttempt:
    """A void attempt is made once more. If that is void too, nothing in it is decided."""
    attempt = _attempt(stopwatch, rule)
    if attempt.moved_controls:
        retrying(attempt)
        attempt = _attempt(stopwatch, rule)
    for cell in attempt.decisions if attempt.moved_controls else ():
        reason = "a control moved in both attempts, so the timings are void"
        attempt.decisions[cell] = BenchmarkDecision(
            "inconclusive", loss_of(cell, attempt.rounds), reason=reason
        )
    return attempt


def head_first(pair: int) -> bool:
    """ABBA, so that steady drift cancels."""
    return pair % 2 == 1


def _attempt(stopwatch: Stopwatch, rule: Rule) -> TimingAttempt:
    attempt = TimingAttempt()
    attempt.screen = [
        stopwatch.pair(None, head_first=head_first(n), stage="screen") for n in range(SCREEN_PAIRS)
    ]
    cells = dict.fromkeys(cell for one in attempt.screen for cell in one)
    screened = {cell: loss for cell in cells if (loss := loss_of(cell, attempt.screen))}
    controls = [cell for cell in screened if rule.is_control(cell)]
    suspects = {}
    for cell, loss in screened.items():
        if cell not in controls and _is_clear(loss, rule.margin(cell)):
            attempt.decisions[cell] = BenchmarkDecision("same", loss)
        elif cell not in controls:
            suspects[cell] = loss
    _confirm(attempt, suspects, controls, stopwatch, rule)
    _check_controls(attempt, controls, rule)
    return attempt


def _is_clear(loss: Estimate, margin: float) -> bool:
    size = abs(loss.mean)
    return size < margin + MIN_CHANGE and size + loss.reach(CLEARING_ALPHA) < margin + CLEARED_WITHIN


def _confirm(
    attempt: TimingAttempt,
    suspects: dict[str, Estimate],
    controls: list[str],
    stopwatch: Stopwatch,
    rule: Rule,
) -> None:
    worst_first = sorted(suspects, key=lambda cell: -suspects[cell].mean)
    shares = {1: _shares(worst_first, rule), -1: _shares(worst_first[::-1], rule)}
    began = stopwatch.now_s()

    def measure(look: Checkpoint, cells: Iterable[str], needed: set[str]) -> None:
        pairs = look.pairs - len(attempt.further)
        left_s = look.time_share * rule.time_cap_s - (stopwatch.now_s() - began)
        needed = needed | _doubtful_controls(attempt, controls, rule)
        urgent = sorted(cells, key=lambda cell: _urgency(cell, attempt, rule), reverse=True)
        chosen = _affordable(urgent, {*controls, *needed}, stopwatch, left_s / pairs)
        for _ in range(pairs if urgent or needed else 0):
            if stopwatch.now_s() - began >= rule.time_cap_s:
                break
            order = head_first(len(attempt.further))
            attempt.further.append(stopwatch.pair(chosen, head_first=order, stage="confirm"))
        for cell in urgent:
            alphas = {sign: look.error_share * shares[sign][cell] for sign in shares}
            if decision := _look(cell, attempt, rule.margin(cell), alphas):
                attempt.decisions[cell] = decision

    def undecided(cells: Iterable[str]) -> list[str]:
        return [cell for cell in cells if cell not in attempt.decisions]

    for look in LOOKS:
        measure(look, undecided(suspects), rule.also_wanted(attempt.screen, attempt.further))
    # To stop as soon as an estimate dips would let noise clear a real loss, so its whole interval must.
    losses = [cell for cell in undecided(suspects) if _is_clear_loss(cell, attempt, rule)]
    for look in EXTRA_LOOKS:
        losses = [cell for cell in undecided(losses) if _may_be_clear_loss(cell, attempt, rule)]
        measure(look, losses, rule.still_wanted(attempt.screen, attempt.further))
    for cell in undecided(suspects):
        attempt.decisions[cell] = _undecided(cell, attempt)


def _shares(ranked: list[str], rule: Rule) -> dict[str, float]:
    """Each open cell's part of the error rate. The screen ranks, and is not reused."""
    alpha, others = ALPHA / rule.cards, len(ranked) - LEADERS
    return {
        cell: alpha * (LEADERS_SHARE / LEADERS if rank < LEADERS else (1 - LEADERS_SHARE) / others)
        for rank, cell in enumerate(ranked)
    }


def _is_clear_loss(cell: str, attempt: TimingAttempt, rule: Rule) -> bool:
    if not (loss := loss_of(cell, attempt.rounds)):
        return False
    least, _ = loss.interval(CLEARING_ALPHA)
    return looks_like_a_clear_loss(_slowdown(loss.mean), _slowdown(least), rule.margin(cell))


def _may_be_clear_loss(cell: str, attempt: TimingAttempt, rule: Rule) -> bool:
    if not (loss := loss_of(cell, attempt.rounds)):
        return False
    least, most = map(_slowdown, loss.interval(CLEARING_ALPHA))
    return looks_like_a_clear_loss(most, least, rule.margin(cell))


def _slowdown(log_ratio: float) -> float:
    return math.expm1(min(log_ratio, 700))


def _doubtful_controls(attempt: TimingAttempt, controls: list[str], rule: Rule) -> set[str]:
    """The project's own that look like a clear loss, and are not shown to have moved."""
    named = (cell for cell in controls if not is_bundled_control(cell))
    losses = (cell for cell in named if _is_clear_loss(cell, attempt, rule))
    return {cell for cell in losses if not _has_moved(cell, attempt, _control_alpha(controls), rule)}


def _urgency(cell: str, attempt: TimingAttempt, rule: Rule) -> tuple[bool, float]:
    """When time is short, a clear loss comes first, and any loss before a gain of the same size."""
    loss = loss_of(cell, attempt.rounds)
    return _is_clear_loss(cell, attempt, rule), max(loss.mean, -loss.mean / 2) if loss else 0.0


def _affordable(urgent: list[str], always: set[str], stopwatch: Stopwatch, pair_s: float) -> set[str]:
    chosen = always | set(urgent[:1])
    for cell in urgent[1:]:
        if stopwatch.cost_s(chosen | {cell}) <= max(pair_s, stopwatch.cost_s(chosen)):
            chosen.add(cell)
    return chosen


def _look(
    cell: str, attempt: TimingAttempt, margin: float, alphas: dict[int, float]
) -> BenchmarkDecision | None:
    """Only the further pairs can convict, since the screen chose this cell for looking bad."""
    if further := loss_of(cell, attempt.further):
        sign = 1 if further.mean > 0 else -1
        size = abs(further.mean)
        if size - further.reach(alphas[sign]) > margin and size >= margin + MIN_CHANGE:
            return BenchmarkDecision("slower" if sign > 0 else "faster", further, alphas[sign])
    whole = loss_of(cell, attempt.rounds)
    return BenchmarkDecision("same", whole) if whole and _is_clear(whole, margin) else None


def _undecided(cell: str, attempt: TimingAttempt) -> BenchmarkDecision:
    loss = loss_of(cell, attempt.rounds)
    if loss and loss.count >= SCREEN_PAIRS + LOOKS[-1].pairs:
        return BenchmarkDecision("inconclusive", loss, reason=f"too noisy to tell, after {loss.count} pairs")
    return BenchmarkDecision(
        "inconclusive", loss, reason=f"the time cap allowed only {loss.count if loss else 0} pairs"
    )


def _control_alpha(controls: list[str]) -> float:
    return CONTROL_ALPHA / max(len(controls), 1)


def _has_moved(control: str, attempt: TimingAttempt, alpha: float, rule: Rule) -> bool:
    loss = loss_of(control, attempt.rounds)
    return loss is not None and abs(loss.mean) - loss.reach(alpha) > rule.margin(control)


def _check_controls(attempt: TimingAttempt, controls: list[str], rule: Rule) -> None:
    alpha = _control_alpha(controls)
    for cell in controls:
        if loss := loss_of(cell, attempt.rounds):
            if _has_moved(cell, attempt, alpha, rule):
                attempt.moved_controls.append(cell)
            steady = _is_clear(loss, rule.margin(cell))
            noisy = BenchmarkDecision("inconclusive", loss, alpha, "noisy, but not shown to have moved")
            attempt.decisions[cell] = BenchmarkDecision("same", loss) if steady else noisy


def calibrated_margins(losses: Mapping[str, Estimate], *, least: float = MARGIN) -> dict[str, float]:
    """`losses` are those of cells on one card. One too noisy to show its bias gets no margin."""
    losses = {cell: loss for cell, loss in losses.items() if abs(loss.mean) < MAX_BIAS}
    losses = {cell: loss for cell, loss in losses.items() if loss.reach(CLEARING_ALPHA) < CLEARED_WITHIN}
    weights = {cell: 1 / (loss.error**2 + MARGIN**2) for cell, loss in losses.items()}
    excess = {cell: min(loss.mean**2 - loss.error**2, MAX_POOLED**2) for cell, loss in losses.items()}
    variance = sum(weights[cell] * excess[cell] for cell in losses) / (sum(weights.values()) or 1)
    spread = math.sqrt(max(variance, 0))
    return {
        cell: least + max(SPREADS * spread, abs(loss.mean) - loss.reach(CLEARING_ALPHA))
        for cell, loss in losses.items()
    }
