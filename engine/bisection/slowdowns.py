"""A slowdown of unknown size, seen through pairs of processes with noise of unknown size."""

from collections.abc import Sequence

import numpy as np

from gate.engine.bisection.failures import entropy
from gate.engine.bisection.graph import ELSEWHERE, CommitGraph
from gate.engine.bisection.probes import Probe, ProbeRequest, SearchStatus
from gate.engine.timing.estimates import Estimate, estimate
from gate.engine.timing.verdicts import MARGIN, SCREEN_PAIRS
from gate.reference.floats import Array

# Every combination of a step and a noise, both as log ratios.
STEPS, NOISES = (
    grid.ravel() for grid in np.meshgrid(np.geomspace(0.01, 5, 32), np.geomspace(0.003, 0.5, 10))
)
TAILS = 5  # the degrees of freedom of the noise: one disturbed process must not decide anything
ALPHA = 0.01


def loss_between(against: str, commit: str, probes: Sequence[Probe]) -> Estimate | None:
    """None before there are enough pairs."""
    losses = [p.loss for p in probes if (p.commit, p.against) == (commit, against) and not p.skip]
    return estimate(losses) if len(losses) >= SCREEN_PAIRS else None


def _is_slower(loss: Estimate | None) -> bool:
    return loss is not None and loss.mean > max(MARGIN, loss.reach(ALPHA))


class SlowdownModel:
    """Commits are timed against the good one. The suspect that they all hold stands for no slowdown."""

    elsewhere: SearchStatus = "unreproduced"

    @property
    def prior(self) -> Array:
        return np.ones(len(STEPS))

    def log_likelihood(self, graph: CommitGraph, probe: Probe) -> Array:
        signs = graph.held_by(probe.commit).astype(int) - graph.held_by(probe.against or graph.good)
        scores = (probe.loss - np.outer([0, 1, -1], STEPS)) / NOISES
        by_sign = -(TAILS + 1) / 2 * np.log1p(scores**2 / TAILS) - np.log(NOISES)
        logs: Array = by_sign[signs]
        return logs

    def gains(self, graph: CommitGraph, posterior: Array) -> Array:
        """The noise is alike on both sides of the step, so the most even split tells the most."""
        beliefs = posterior.sum(axis=1)
        return entropy(graph.sums(beliefs) - beliefs[ELSEWHERE])

    def question(self, graph: CommitGraph, commit: str) -> ProbeRequest:
        return ProbeRequest(commit, graph.good)

    def opening(self, graph: CommitGraph, probes: Sequence[Probe]) -> ProbeRequest | None:
        return None if loss_between(graph.good, graph.bad, probes) else ProbeRequest(graph.bad, graph.good)

    def confirmation(
        self, culprit: str, parents: Sequence[str], probes: Sequence[Probe]
    ) -> ProbeRequest | None:
        unproven = (parent for parent in parents if not _is_slower(loss_between(parent, culprit, probes)))
        return next((ProbeRequest(culprit, parent) for parent in unproven), None)
