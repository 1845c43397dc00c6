"""A failure that shows in some unknown share of the runs that hold the culprit, and in no others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gate.engine.bisection.graph import CommitGraph
from gate.engine.bisection.probes import Probe, ProbeRequest, SearchStatus
from gate.reference.floats import Array

RATES = (1.0, 0.9, 0.7, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.05, 0.02)
ALWAYS_FAILS = 0.25  # the prior belief in a rate of 1; while that leads, the best probe is the halfway one
TRIES_TO_REPRODUCE = 40


def entropy(chance: Array) -> Array:
    chance = np.clip(chance, 1e-300, 1 - 1e-15)
    nats: Array = -chance * np.log(chance) - (1 - chance) * np.log1p(-chance)
    return nats


@dataclass(frozen=True)
class FailureModel:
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
        fails = np.outer(graph.held_by(probe.commit), self.rates)
        # Never quite zero, so that probes which contradict each other still leave a likeliest suspect.
        logs: Array = np.log(np.maximum(fails if probe.failed else 1 - fails, 1e-30))
        return logs

    def gains(self, graph: CommitGraph, posterior: Array) -> Array:
        """The mutual information between a probe's outcome and the culprit with its rate."""
        fails, noise = graph.sums(posterior @ np.stack([self.rates, entropy(self.rates)], axis=1)).T
        gains: Array = entropy(fails) - noise
        return gains

    def question(self, graph: CommitGraph, commit: str) -> ProbeRequest:
        return ProbeRequest(commit)

    def opening(self, graph: CommitGraph, probes: Sequence[Probe]) -> ProbeRequest | SearchStatus | None:
        if [probe.failed for probe in probes if probe.commit == graph.bad] == [False] * TRIES_TO_REPRODUCE:
            return "unreproduced"
        return self.confirmation(graph.bad, [graph.good], probes)

    def confirmation(
        self, culprit: str, parents: Sequence[str], probes: Sequence[Probe]
    ) -> ProbeRequest | None:
        if not any(probe.failed for probe in probes if probe.commit == culprit):
            return ProbeRequest(culprit)
        probed = {probe.commit for probe in probes}
        return next((ProbeRequest(parent) for parent in parents if parent not in probed), None)
