import math
from functools import partial

import numpy as np
import pytest

from gate.engine.benchmark import ratios, verdicts
from gate.engine.benchmark.verdicts import Estimate, PairedTiming, estimate


class Simulated:
    """`changes` gives each name's ratio of head to base, or a function of the pair's number that does."""

    def __init__(self, changes, *, noise=0.002, seed=0, better="lower", levels=None):
        self.changes, self.noise, self.better, self.levels = changes, noise, better, levels or {}
        self.rng, self.asked, self.clock = np.random.default_rng(seed), [], 0.0

    def pair(self, names, *, head_first, stage):
        self.asked.append((stage, head_first, set(names or self.changes)))
        self.clock += self.cost_s(names or self.changes)
        return {name: self._timed(name) for name in sorted(names or self.changes)}

    def _timed(self, name):
        change = self.changes[name](len(self.asked)) if callable(self.changes[name]) else self.changes[name]
        base, head = self.levels.get(name, 1) * np.exp(self.rng.normal(0, self.noise, 2))
        return PairedTiming(base, head * change, self.better)

    def cost_s(self, names):
        return len(names)

    def now_s(self):
        return self.clock


def decide(stopwatch, **settings):
    rule = verdicts.Rule(**{"time_cap_s": 1e6, "is_control": "control".__eq__} | settings)
    return verdicts.decide(stopwatch, rule)


def verdicts_of(attempt):
    return {name: decision.verdict for name, decision in attempt.decisions.items()}


def test_the_interval_is_students():
    result = estimate([1.0, 2.0, None, 3.0, 4.0])

    assert result.interval(0.025) == pytest.approx((0.44574, 4.55426), abs=1e-5)
    assert estimate([1.0]) is None


def test_only_what_the_first_pass_suspects_is_timed_again_and_in_abba_order():
    stopwatch = Simulated({"slow": 1.03, "fast": 0.97, "still": 1, "slight": 1.004, "control": 1})

    attempt = decide(stopwatch)

    assert verdicts_of(attempt) == {
        "slow": "slower",
        "fast": "faster",
        "still": "same",
        "slight": "same",
        "control": "same",
    }
    assert [head_first for _, head_first, _ in stopwatch.asked] == [False, True] * 6
    assert stopwatch.asked[4:] == [("confirm", n % 2 == 1, {"slow", "fast", "control"}) for n in range(8)]
    assert attempt.decisions["slow"].loss.count == 8


def test_a_rate_that_falls_is_slower():
    assert verdicts_of(decide(Simulated({"a": 0.9, "b": 1.1}, better="higher"))) == {
        "a": "slower",
        "b": "faster",
    }


def test_the_first_pass_alone_never_finds_a_regression():
    assert verdicts_of(decide(Simulated({"a": lambda pair: 1.05 if pair <= 4 else 1})))["a"] != "slower"


def test_a_noisy_machine_gives_no_guess():
    attempts = [decide(Simulated(dict.fromkeys("abcde", 1), noise=0.15, seed=seed)) for seed in range(10)]

    assert {verdict for attempt in attempts for verdict in verdicts_of(attempt).values()} == {"inconclusive"}
    assert min(d.loss.count for attempt in attempts for d in attempt.decisions.values()) == 24


def swinging(change, swing):
    """Each two pairs in a row have `change` as their geometric mean."""
    return lambda pair: change * swing ** (-1) ** pair


def test_only_a_likely_regression_gets_the_rest_of_the_time():
    changes = {"loss": swinging(1.15, 1.4), "noisy": swinging(1.02, 1.4), "gain": swinging(0.85, 1.4)}

    attempt = decide(Simulated(changes))

    assert verdicts_of(attempt) == {"loss": "slower", "noisy": "inconclusive", "gain": "inconclusive"}
    assert attempt.decisions["loss"].loss.count > 24 == attempt.decisions["noisy"].loss.count


def test_a_likely_regression_is_not_dropped_when_its_estimate_dips():
    def dips(pair):
        return swinging(0.9 if 24 < pair <= 44 else 1.15, 1.5)(pair)

    assert decide(Simulated({"a": dips})).decisions["a"].loss.mean > math.log(1.05)


def test_a_likely_regression_comes_before_any_gain_when_time_is_short():
    stopwatch = Simulated({"loss": 1.06, **{f"gain{n}": 0.5 for n in range(5)}})

    assert verdicts_of(decide(stopwatch, time_cap_s=8))["loss"] == "slower"


def test_a_named_control_that_is_likely_regression_is_timed_until_it_is_shown_to_be_unstable():
    attempt = decide(Simulated({"a": 1, "control": swinging(1.15, 1.2)}))

    assert attempt.unstable_controls == ["control"]


def test_a_ratio_that_looks_outside_its_range_gets_the_rest_of_the_time():
    expected = [ratios.RatioRange("decode", "a", "b", max=1.0)]
    stopwatch = Simulated({"a": swinging(1.15, 1.4), "b": 1}, levels={"a": 0.99}, better="higher")
    wanted = {
        "also_needed": partial(ratios.undecided_benchmarks, expected),
        "needed_for_answer": partial(ratios.suspect_benchmarks, expected),
    }

    attempt = decide(stopwatch, **wanted)

    first_20 = verdicts.TimingAttempt(attempt.first_pass, attempt.confirmation[:20])
    assert ratios.judge_ratios(expected, first_20)[0].verdict == "inconclusive"
    assert ratios.judge_ratios(expected, attempt)[0].verdict == "outside"


def test_the_time_cap_holds_and_goes_to_the_worst_benchmarks(snapshot):
    stopwatch = Simulated({f"b{n}": 1.02 + n / 100 for n in range(30)})

    attempt = decide(stopwatch, time_cap_s=50)

    assert stopwatch.clock - 4 * 30 <= 50
    assert verdicts_of(attempt)["b29"] == "slower"
    assert attempt.decisions["b0"].loss.count == 4
    assert attempt.decisions["b0"].reason == snapshot


def test_a_control_that_moves_once_costs_a_retry():
    assert (
        verdicts_of(decide(Simulated({"a": 1.1, "control": lambda pair: 1.05 if pair <= 12 else 1})))["a"]
        == "slower"
    )


def test_a_control_that_keeps_moving_leaves_nothing_decided():
    attempt = decide(Simulated({"a": 1.1, "b": 1, "control": 1.02}))

    assert attempt.unstable_controls == ["control"]
    assert set(verdicts_of(attempt).values()) == {"inconclusive"}


def test_cards_share_the_error_rate():
    alone, shared = (decide(Simulated({"a": 1.1}), cards=cards).decisions["a"].alpha for cards in (1, 5))

    assert (alone, shared) == pytest.approx((0.0075, 0.0015))


def test_a_margin_absorbs_the_bias_between_builds_but_no_more():
    result = verdicts_of(decide(Simulated({"biased": 1.015, "slow": 1.05}), margin=lambda name: 0.02))

    assert result == {"biased": "same", "slow": "slower"}


def test_calibration_pools_bias_and_does_not_mistake_noise_for_it():
    biased = {f"c{n}": Estimate(0.005 * (-1) ** n, 1e-5, 12) for n in range(40)}
    noisy = {f"c{n}": Estimate(0.005 * (-1) ** n, 0.006, 12) for n in range(40)}

    assert verdicts.calibrated_margins(biased)["c0"] == pytest.approx(0.015, abs=1e-4)
    assert verdicts.calibrated_margins(noisy)["c0"] == verdicts.MARGIN
    margins = verdicts.calibrated_margins(biased | {"odd": Estimate(0.08, 1e-5, 12)})
    assert margins["odd"] == pytest.approx(0.085, abs=1e-4)
    assert margins["c0"] < 0.018
    assert (
        verdicts.calibrated_margins({"wild": Estimate(0.01, 0.05, 12), "apart": Estimate(0.7, 0, 12)}) == {}
    )


@pytest.mark.parametrize(
    ("base", "head", "verdict"),
    [
        (0.89, 0.86, "inside"),
        (0.89, 0.09, "outside"),
        (0.89, 0.95, "outside"),
        (0.36, 0.36, "already_outside"),
    ],
)
def test_only_leaving_a_range_blocks(base, head, verdict):
    expected = [ratios.RatioRange("decode", "turbo", "q8_0", 0.85, 0.90)]
    stopwatch = Simulated({"turbo3": head / base, "q8_0": 1}, levels={"turbo3": base}, better="higher")

    attempt = decide(stopwatch, also_needed=partial(ratios.undecided_benchmarks, expected))
    (ratio,) = ratios.judge_ratios(expected, attempt)

    assert ratio.verdict == verdict
    assert ratio.blocking == (verdict == "outside")
    assert math.isclose(ratio.value, head, rel_tol=0.01)


def test_a_ratio_must_name_one_benchmark(snapshot):
    attempt = decide(Simulated({"a1": 1, "a2": 1, "b": 1}))

    several, none = ratios.judge_ratios(
        [ratios.RatioRange("r", "a", "b"), ratios.RatioRange("s", "a1", "c")], attempt
    )

    assert several.verdict == none.verdict == "not_comparable"
    assert [several.reason, none.reason] == snapshot
