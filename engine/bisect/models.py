"""The commit graph that a bisection searches, and the statistical models of a failure and a regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

import numpy as np

from gate.engine.benchmark.verdicts import FIRST_PASS_PAIRS, MARGIN, Estimate, estimate
from gate.engine.bisect.records import Probe, SearchStatus
from gate.reference.floats import Array

ELSEWHERE = 0  # the suspect that stands for a cause outside the range: every commit contains it
_ROWS_AT_ONCE = 500

RATES = (1.0, 0.9, 0.7, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.05, 0.02)  # of failure
ALWAYS_FAILS = 0.25  # the prior belief in a rate of 1; while that leads, the best probe is the halfway one

# Every combination of a step and a noise, both as log ratios.
STEPS, NOISES = (
    grid.ravel() for grid in np.meshgrid(np.geomspace(0.01, 5, 32), np.geomspace(0.003, 0.5, 10))
)
TAILS = 5  # the degrees of freedom of the noise: one disturbed process must not decide anything
ALPHA = 0.01


class CommitGraph:
    """The commits between a good one and a bad one, and which of them contains which suspect's change.

    `parents` has the commits of the range, each after its parents, and so the bad one last.
    """

    def __init__(self, good: str, parents: Mapping[str, Sequence[str]]) -> None:
        self.good, self.bad, self.parents = good, list(parents)[-1], parents
        outside = [parent for commit in parents for parent in parents[commit] if parent not in parents]
        self.commits = list(dict.fromkeys([good, *outside, *parents]))  # all that may be probed
        self.suspects = ["", *parents]
        self.row = {commit: row for row, commit in enumerate(self.commits)}
        self.contains = np.zeros((len(self.commits), len(self.suspects)), bool)
        self.contains[:, ELSEWHERE] = True
        for column, commit in enumerate(parents, 1):
            inherited = [0, *(self.row[parent] for parent in parents[commit])]
            self.contains[self.row[commit]] = self.contains[inherited].any(axis=0)
            self.contains[self.row[commit], column] = True

    @classmethod
    def line(cls, names: Sequence[str]) -> "CommitGraph":
        """A history without merges, from the good commit to the bad one."""
        return cls(names[0], {name: [before] for before, name in pairwise(names)})

    def suspects_in(self, commit: str) -> Array:
        row: Array = self.contains[self.row[commit]]
        return row

    def sums(self, weights: Array) -> Array:
        """For each commit, the sum of the weights of the suspects that it contains."""
        starts = range(0, len(self.commits), _ROWS_AT_ONCE)  # NumPy widens what it multiplies
        return np.concatenate([self.contains[start : start + _ROWS_AT_ONCE] @ weights for start in starts])

    def indistinguishable(self, suspect: int, testable: Array) -> Array:
        """The suspects that no testable commit tells from this one."""
        containing = self.contains[:, suspect]
        return np.flatnonzero(
            self.contains[testable & containing].all(axis=0)
            & ~self.contains[testable & ~containing].any(axis=0)
        )


@dataclass(frozen=True)
class ProbeRequest:
    commit: str
    against: str | None = None  # the other side of a timed pair


class FaultModel(Protocol):
    """How a fault shows. Arrays of beliefs have a row for each suspect, and a column for each strength."""

    @property
    def elsewhere(self) -> SearchStatus:
        """What it means if no commit of the range is to blame."""

    @property
    def prior(self) -> Array:
        """The prior over the strengths."""

    def log_likelihood(self, graph: CommitGraph, probe: Probe) -> Array: ...

    def gains(self, graph: CommitGraph, posterior: Array) -> Array:
        """For each commit, the expected information gain of probing it."""

    def request(self, graph: CommitGraph, commit: str) -> ProbeRequest: ...

    def check_ends(self, graph: CommitGraph, probes: Sequence[Probe]) -> ProbeRequest | SearchStatus | None:
        """The next probe needed to reproduce both ends, or the status if they cannot be."""

    def confirmation(
        self, culprit: str, parents: Sequence[str], probes: Sequence[Probe]
    ) -> ProbeRequest | None:
        """The next probe needed to show that the culprit differs from each of these parents."""


def entropy(chance: Array) -> Array:
    chance = np.clip(chance, 1e-300, 1 - 1e-15)
    nats: Array = -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)
    return nats


@dataclass(frozen=True)
class FailureModel:
    """A failure that shows in an unknown share of the runs that contain the culprit, and in no others."""

    TRIES_TO_REPRODUCE = 40

    rates: Array = field(default_factory=lambda: np.array(RATES))
    elsewhere: SearchStatus = "older"

    @classmethod
    def steady(cls) -> "FailureModel":
        """For a failure that is already known to repeat every time."""
        return cls(np.ones(1))

    @property
    def prior(self) -> Array:
        return np.where(self.rates == 1, ALWAYS_FAILS, (1 - ALWAYS_FAILS) / (len(RATES) - 1))

    def log_likelihood(self, graph: CommitGraph, probe: Probe) -> Array:
        fails = np.outer(graph.suspects_in(probe.commit), self.rates)
        # Never quite zero, so that probes which contradict each other still leave a likeliest suspect.
        logs: Array = np.log(np.maximum(fails if probe.failed else 1 - fails, 1e-30))
        return logs

    def gains(self, graph: CommitGraph, posterior: Array) -> Array:
        """The mutual information between a probe's outcome and the culprit with its rate."""
        fails, noise = graph.sums(posterior @ np.stack([self.rates, entropy(self.rates)], axis=1)).T
        gains: Array = entropy(fails) - noise
        return gains

    def request(self, graph: CommitGraph, commit: str) -> ProbeRequest:
        return ProbeRequest(commit)

    def check_ends(self, graph: CommitGraph, probes: Sequence[Probe]) -> ProbeRequest | SearchStatus | None:
        failed = [probe.failed for probe in probes if probe.commit == graph.bad]
        if len(failed) == self.TRIES_TO_REPRODUCE and not any(failed):
            return "unreproduced"
        return self.confirmation(graph.bad, [graph.good], probes)

    def confirmation(
        self, culprit: str, parents: Sequence[str], probes: Sequence[Probe]
    ) -> ProbeRequest | None:
        if not any(probe.failed for probe in probes if probe.commit == culprit):
            return ProbeRequest(culprit)
        probed = {probe.commit for probe in probes}
        return next((ProbeRequest(parent) for parent in parents if parent not in probed), None)


def loss_between(against: str, commit: str, probes: Sequence[Probe]) -> Estimate | None:
    """The mean loss of a commit against another. None before there are enough pairs."""
    losses = [p.loss for p in probes if (p.commit, p.against) == (commit, against) and not p.skip]
    return estimate(losses) if len(losses) >= FIRST_PASS_PAIRS else None


def _is_slower(loss: Estimate | None) -> bool:
    return loss is not None and loss.mean > max(MARGIN, loss.half_width(ALPHA))


class SlowdownModel:
    """A regression of unknown size, seen through timed pairs with noise of unknown size.

    Commits are timed against the good one. ELSEWHERE stands for there being no regression.
    """

    elsewhere: SearchStatus = "unreproduced"

    @property
    def prior(self) -> Array:
        return np.ones(len(STEPS))

    def log_likelihood(self, graph: CommitGraph, probe: Probe) -> Array:
        signs = graph.suspects_in(probe.commit).astype(int) - graph.suspects_in(probe.against or graph.good)
        scores = (probe.loss - np.outer([0, 1, -1], STEPS)) / NOISES
        by_sign = -(TAILS + 1) / 2 * np.log1p(scores**2 / TAILS) - np.log(NOISES)
        logs: Array = by_sign[signs]
        return logs

    def gains(self, graph: CommitGraph, posterior: Array) -> Array:
        """The noise is the same on both sides of the step, so the most even split tells the most."""
        beliefs = posterior.sum(axis=1)
        return entropy(graph.sums(beliefs) - beliefs[ELSEWHERE])

    def request(self, graph: CommitGraph, commit: str) -> ProbeRequest:
        return ProbeRequest(commit, graph.good)

    def check_ends(self, graph: CommitGraph, probes: Sequence[Probe]) -> ProbeRequest | None:
        return None if loss_between(graph.good, graph.bad, probes) else ProbeRequest(graph.bad, graph.good)

    def confirmation(
        self, culprit: str, parents: Sequence[str], probes: Sequence[Probe]
    ) -> ProbeRequest | None:
        unproven = (parent for parent in parents if not _is_slower(loss_between(parent, culprit, probes)))
        return next((ProbeRequest(culprit, parent) for parent in unproven), None)
