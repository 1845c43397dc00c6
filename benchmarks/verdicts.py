"""Drive gate's verdict code with simulated timings, beside asv's rule and fixed thresholds.

    python benchmarks/verdicts.py [--prs 2000] [--seed 0]

This is a simulation, and no GPU takes part. The noise: 0.3 to 3% for each sample (log-uniform by
benchmark), with 5% of samples spiking upward; an offset for each process of 0.3 to 1%, half of whose
variance all benchmarks share; and warm-up drift of up to 1.5%. Time is counted in samples. Both sides
together get 10,000, where starting a process costs 60 and warming up a benchmark costs 2.
"""

import argparse
from collections import Counter
from itertools import product

import numpy as np
from scipy.stats import mannwhitneyu

from gate.engine.benchmark import verdicts
from gate.engine.benchmark.verdicts import PairedTiming, loss_of
from gate.engine.records.benchmark import is_likely_regression

BENCHMARKS, SAMPLES, BUDGET, START, WARM_UP = 60, 5, 10_000, 60, 2
CONTROL = "control/cpu:0"
NAMES = [*(f"benchmark{index}" for index in range(BENCHMARKS)), CONTROL]
INDEX = {name: index for index, name in enumerate(NAMES)}
DRIFT_SETTLES = 2000


class Machine:
    """A Stopwatch whose first benchmark is slower by `slowdown`, and varies by `jitter` between processes."""

    def __init__(self, rng, slowdown=0.0, build_bias=0.0, jitter=0.0):
        self.jitter = jitter
        self.rng, self.clock, self.build_bias = rng, 0.0, build_bias
        self.noise = np.exp(rng.uniform(np.log(0.003), np.log(0.03), len(NAMES)))
        self.offset, self.drift = rng.uniform(0.003, 0.01), rng.uniform(0, 0.015)
        self.rebuild(slowdown)

    def rebuild(self, slowdown):
        self.clock = 0.0
        self.head = self.rng.normal(0, self.build_bias, len(NAMES))
        self.head[0] += np.log1p(slowdown)
        self.head[-1] = 0

    def process(self, benchmarks, head, samples=SAMPLES):
        rng, shape = self.rng, (len(benchmarks), samples)
        times = self.clock + START + (WARM_UP + samples) * np.arange(len(benchmarks))
        self.clock += START + (WARM_UP + samples) * len(benchmarks)
        level = self.offset * 0.5**0.5 * (rng.normal() + rng.normal(size=len(benchmarks)))
        level += self.drift * (1 - np.exp(-times / DRIFT_SETTLES)) + (self.head[benchmarks] if head else 0)
        if self.jitter:
            level += (benchmarks == 0) * rng.normal(0, self.jitter)
        noise = self.noise[benchmarks, None]
        spikes = (rng.random(shape) < 0.05) * rng.exponential(5, shape)
        return np.exp(level[:, None] + noise * (rng.normal(size=shape) + spikes))

    def pair(self, benchmarks, *, head_first, stage="screen"):
        chosen = np.array(sorted(INDEX[benchmark] for benchmark in benchmarks or NAMES))
        medians = {
            head: np.median(self.process(chosen, head), axis=1).tolist()
            for head in (head_first, not head_first)
        }
        return {
            NAMES[benchmark]: PairedTiming(*both)
            for benchmark, *both in zip(chosen, medians[False], medians[True], strict=True)
        }

    def cost_s(self, benchmarks):
        return 2 * (START + (WARM_UP + SAMPLES) * len(benchmarks))

    def now_s(self):
        return self.clock


def gate(machine, margins=None):
    """The verdict of each benchmark, or "no answer" for an inconclusive, likely regression."""
    cap = BUDGET - verdicts.FIRST_PASS_PAIRS * machine.cost_s(NAMES)
    rule = verdicts.Rule(
        time_cap_s=cap,
        is_control=CONTROL.__eq__,
        margin=lambda benchmark: (margins or {}).get(benchmark, verdicts.MARGIN),
    )
    attempt = verdicts.decide(machine, rule)
    return [
        verdict_of(attempt.decisions[benchmark], rule.margin(benchmark)) for benchmark in NAMES[:BENCHMARKS]
    ]


def verdict_of(decision, margin):
    if decision.verdict == "inconclusive" and (loss := decision.loss):
        estimate, least = np.expm1([loss.mean, loss.interval(decision.alpha)[0]])
        if is_likely_regression(estimate, least, margin):
            return "no answer"
    return decision.verdict


def calibrated(machine, slowdown):
    machine.rebuild(0.0)
    rounds = [
        machine.pair(None, head_first=verdicts.head_first(n)) for n in range(verdicts.CALIBRATION_PAIRS)
    ]
    machine.rebuild(slowdown)
    return verdicts.calibrated_margins({benchmark: loss_of(benchmark, rounds) for benchmark in NAMES})


def peers(machine):
    """asv: two alternating rounds a side, Mann-Whitney U at 0.002, and a factor."""
    benchmarks, samples = np.arange(BENCHMARKS), (BUDGET // 4 - START) // BENCHMARKS - WARM_UP
    runs = [machine.process(benchmarks, head, samples) for head in (False, True, True, False)]
    base, head = np.hstack([runs[0], runs[3]]), np.hstack(runs[1:3])
    ratio = np.median(head, axis=1) / np.median(base, axis=1)
    differs = mannwhitneyu(base, head, axis=1).pvalue < 0.002
    return {
        "asv, default factor of 1.1": differs & (ratio > 1.1),
        "asv, factor of 1.03": differs & (ratio > 1.03),
        "fixed 5%": ratio > 1.05,
        "fixed 2%": ratio > 1.02,
    }


def simulate(prs, seed):
    rates, seen, spent = {}, Counter(), []
    for column, slowdown in enumerate((0, 0.02, 0.03, 0.05)):
        for pr in range(prs):
            rng = np.random.default_rng([seed, column, pr])
            machine = Machine(rng, slowdown)
            outcomes = np.array(gate(machine))
            slower = {"gate": outcomes == "slower"} | peers(Machine(rng, slowdown))
            if not slowdown:
                seen.update(outcomes)
                seen["PRs with a false gain"] += (outcomes == "faster").any()
                seen["PRs with no answer"] += (outcomes == "no answer").any()
                spent.append(machine.clock)
            for rule, benchmarks in slower.items():
                rates.setdefault(rule, np.zeros(4))[column] += (
                    benchmarks[0] if slowdown else benchmarks.any()
                ) / prs
    print(
        "| Rule | Unchanged PRs that alarm | One benchmark 2% slower, caught | 3% | 5% |\n" + "|---" * 5 + "|"
    )
    for rule, row in rates.items():
        print(f"| {rule} | " + " | ".join(f"{rate:.2%}" for rate in row) + " |")
    print(
        f"\nUnchanged: {seen['inconclusive'] / prs / BENCHMARKS:.1%} of benchmarks are inconclusive;", end=" "
    )
    print(f"{seen['PRs with no answer'] / prs:.2%} of PRs have no answer;", end=" ")
    print(
        f"{seen['PRs with a false gain'] / prs:.2%} of PRs show a gain; median time {np.median(spent):,.0f}"
    )


def simulate_bias(prs, seed):
    print("\n| Bias | Calibrated | Unchanged PRs that alarm | 3% caught | 5% |\n" + "|---" * 5 + "|")
    for bias in (0.003, 0.005):
        for calibrate in (False, True):
            row = np.zeros(3)
            for column, slowdown in enumerate((0, 0.03, 0.05)):
                for pr in range(prs):
                    machine = Machine(np.random.default_rng([seed, 10 + column, pr]), slowdown, bias)
                    slower = np.array(gate(machine, calibrated(machine, slowdown) if calibrate else None))
                    row[column] += ("slower" in slower[: 1 if slowdown else None]) / prs
            print(
                f"| {bias:.1%} | {'yes' if calibrate else 'no'} | "
                + " | ".join(f"{r:.1%}" for r in row)
                + " |"
            )


def simulate_a_noisy_benchmark(prs, seed):
    print("\n| Noise of one benchmark | Its slowdown | Fails | No answer | Passes |\n" + "|---" * 5 + "|")
    for row, (jitter, slowdown) in enumerate(product((0.1, 0.35), (0, 0.1, 0.15))):
        ends = Counter()
        for pr in range(prs):
            outcomes = gate(Machine(np.random.default_rng([seed, 20 + row, pr]), slowdown, jitter=jitter))
            ends[next((end for end in ("slower", "no answer") if end in outcomes), "pass")] += 1
        rates = " | ".join(f"{ends[end] / prs:.1%}" for end in ("slower", "no answer", "pass"))
        print(f"| {jitter:.0%} | {slowdown:.0%} | {rates} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    simulate(arguments.prs, arguments.seed)
    simulate_bias(arguments.prs // 4, arguments.seed)
    simulate_a_noisy_benchmark(arguments.prs // 4, arguments.seed)
