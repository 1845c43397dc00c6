"""Screen, then confirm. docs/benchmarks.md explains the rule, and benchmarks/verdicts.py simulates it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gate.engine.records.timings import CLEARED_WITHIN, Verdict
from gate.engine.timing.estimates import Estimate, Round, loss_of

SCREEN_PAIRS = 4
LOOKS = (8, 20)  # after so many further pairs
ALPHA = 0.05  # for a whole change, in each direction
LEADERS, LEADERS_SHARE = 3, 0.9
MARGIN = 0.005  # two builds of the same code may differ by this much
LEAST_CHANGE = 0.005  # beyond the margin: a smaller mean is not worth a verdict
CLEARING_ALPHA = 0.025
CONTROL_ALPHA = 0.005  # on each side, for all controls together
FIRST_LOOK_SHARE = 0.55  # of the time cap, so that time remains for the second

Stage = Literal["screen", "confirm"]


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


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    loss: Estimate | None
    alpha: float = CLEARING_ALPHA
    reason: str = ""


@dataclass
class Attempt:
    screen: list[Round] = field(default_factory=list)
    further: list[Round] = field(default_factory=list)
    decisions: dict[str, Decision] = field(default_factory=dict)
    moved_controls: list[str] = field(default_factory=list)  # any makes the attempt void

    @property
    def rounds(self) -> list[Round]:
        return self.screen + self.further


def decide(stopwatch: Stopwatch, rule: Rule, *, retrying: Callable[[Attempt], None]) -> Attempt:
    """A void attempt is made once more. If that is void too, nothing in it is decided."""
    attempt = _attempt(stopwatch, rule)
    if attempt.moved_controls:
        retrying(attempt)
        attempt = _attempt(stopwatch, rule)
    for cell in attempt.decisions if attempt.moved_controls else ():
        reason = "a control moved in both attempts, so the timings are void"
        attempt.decisions[cell] = Decision("inconclusive", loss_of(cell, attempt.rounds), reason=reason)
    return attempt


def head_first(pair: int) -> bool:
    """ABBA, so that steady drift cancels."""
    return pair % 2 == 1


def _attempt(stopwatch: Stopwatch, rule: Rule) -> Attempt:
    attempt = Attempt()
    attempt.screen = [
        stopwatch.pair(None, head_first=head_first(n), stage="screen") for n in range(SCREEN_PAIRS)
    ]
    cells = dict.fromkeys(cell for one in attempt.screen for cell in one)
    screened = {cell: loss for cell in cells if (loss := loss_of(cell, attempt.screen))}
    controls = [cell for cell in screened if rule.is_control(cell)]
    suspects = {}
    for cell, loss in screened.items():
        if cell not in controls and _is_clear(loss, rule.margin(cell)):
            attempt.decisions[cell] = Decision("same", loss)
        elif cell not in controls:
            suspects[cell] = loss
    _confirm(attempt, suspects, controls, stopwatch, rule)
    _check_controls(attempt, controls, rule)
    return attempt


def _is_clear(loss: Estimate, margin: float) -> bool:
    size = abs(loss.mean)
    return size < margin + LEAST_CHANGE and size + loss.reach(CLEARING_ALPHA) < margin + CLEARED_WITHIN


def _confirm(
    attempt: Attempt, suspects: dict[str, Estimate], controls: list[str], stopwatch: Stopwatch, rule: Rule
) -> None:
    worst_first = sorted(suspects, key=lambda cell: -suspects[cell].mean)
    alphas = {1: _shares(worst_first, rule), -1: _shares(worst_first[::-1], rule)}
    began = stopwatch.now_s()
    for look, share in zip(LOOKS, (FIRST_LOOK_SHARE, 1), strict=True):
        pairs, left_s = look - len(attempt.further), share * rule.time_cap_s - (stopwatch.now_s() - began)
        needed = rule.also_wanted(attempt.screen, attempt.further)
        undecided = [cell for cell in suspects if cell not in attempt.decisions]
        urgent = sorted(undecided, key=lambda cell: -_urgency(cell, attempt))
        chosen = _affordable(urgent, {*controls, *needed}, stopwatch, left_s / pairs)
        for _ in range(pairs if urgent or needed else 0):
            if stopwatch.now_s() - began >= rule.time_cap_s:
                break
            order = head_first(len(attempt.further))
            attempt.further.append(stopwatch.pair(chosen, head_first=order, stage="confirm"))
        for cell in undecided:
            if decision := _look(cell, attempt, rule.margin(cell), {s: alphas[s][cell] for s in alphas}):
                attempt.decisions[cell] = decision
    for cell in suspects:
        attempt.decisions.setdefault(cell, _undecided(cell, attempt))


def _shares(ranked: list[str], rule: Rule) -> dict[str, float]:
    """Each open cell's part of the error rate at one look. The screen ranks, and is not reused."""
    alpha, others = ALPHA / len(LOOKS) / rule.cards, len(ranked) - LEADERS
    return {
        cell: alpha * (LEADERS_SHARE / LEADERS if rank < LEADERS else (1 - LEADERS_SHARE) / others)
        for rank, cell in enumerate(ranked)
    }


def _urgency(cell: str, attempt: Attempt) -> float:
    """When time is short, a possible loss comes before a gain of the same size."""
    loss = loss_of(cell, attempt.rounds)
    return max(loss.mean, -loss.mean / 2) if loss else 0.0


def _affordable(urgent: list[str], always: set[str], stopwatch: Stopwatch, pair_s: float) -> set[str]:
    chosen = always | set(urgent[:1])
    for cell in urgent[1:]:
        if stopwatch.cost_s(chosen | {cell}) <= max(pair_s, stopwatch.cost_s(chosen)):
            chosen.add(cell)
    return chosen


def _look(cell: str, attempt: Attempt, margin: float, alphas: dict[int, float]) -> Decision | None:
    """Only the further pairs can convict, since the screen chose this cell for looking bad."""
    if further := loss_of(cell, attempt.further):
        sign = 1 if further.mean > 0 else -1
        size = abs(further.mean)
        if size - further.reach(alphas[sign]) > margin and size >= margin + LEAST_CHANGE:
            return Decision("slower" if sign > 0 else "faster", further, alphas[sign])
    whole = loss_of(cell, attempt.rounds)
    return Decision("same", whole) if whole and _is_clear(whole, margin) else None


def _undecided(cell: str, attempt: Attempt) -> Decision:
    loss = loss_of(cell, attempt.rounds)
    if loss and loss.count == SCREEN_PAIRS + LOOKS[-1]:
        return Decision("inconclusive", loss, reason=f"too noisy to tell, after {loss.count} pairs")
    return Decision(
        "inconclusive", loss, reason=f"the time cap allowed only {loss.count if loss else 0} pairs"
    )


def _check_controls(attempt: Attempt, controls: list[str], rule: Rule) -> None:
    alpha = CONTROL_ALPHA / max(len(controls), 1)
    for cell in controls:
        if loss := loss_of(cell, attempt.rounds):
            if abs(loss.mean) - loss.reach(alpha) > rule.margin(cell):
                attempt.moved_controls.append(cell)
            steady = _is_clear(loss, rule.margin(cell))
            noisy = Decision("inconclusive", loss, alpha, "noisy, but not shown to have moved")
            attempt.decisions[cell] = Decision("same", loss) if steady else noisy
