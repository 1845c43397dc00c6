"""Bayesian bisection: a posterior over the culprit and the fault's strength picks each next probe."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gate.engine.bisect.models import ELSEWHERE, CommitGraph, FaultModel, ProbeRequest
from gate.engine.bisect.records import Probe, SearchStatus
from gate.reference.floats import Array

CERTAINTY = 0.99
NOT_IN_RANGE = 0.02  # the prior belief that the range holds no culprit
ALREADY_BUILT = 1.1  # a commit that needs no build is worth a slightly poorer probe
TIED_GAIN = 1e-12  # closer gains differ only by rounding, which must not choose the probe


@dataclass(frozen=True)
class Conclusion:
    status: SearchStatus
    suspects: dict[str, float]  # oldest first, each with the belief in it

    @property
    def culprit(self) -> str | None:
        return next(iter(self.suspects)) if self.status == "found" else None


class Search:
    """Its state follows from the probes alone, so a search that is given them again resumes."""

    def __init__(self, graph: CommitGraph, model: FaultModel, probes: Iterable[Probe] = ()) -> None:
        self.graph, self._model = graph, model
        self.probes: list[Probe] = []
        self._answers: Counter[str] = Counter()
        self._skips: Counter[str] = Counter()
        beliefs = np.full(len(graph.suspects), (1 - NOT_IN_RANGE) / len(graph.parents))
        beliefs[ELSEWHERE] = NOT_IN_RANGE
        self._log_posterior = np.log(np.outer(beliefs, model.prior))
        for probe in probes:
            self.add(probe)

    def add(self, probe: Probe) -> None:
        self.probes.append(probe)
        if probe.skip:
            self._skips[probe.commit] += 1
        else:
            self._answers[probe.commit] += 1
            if probe.against:
                self._answers[probe.against] += 1
            self._log_posterior += self._model.log_likelihood(self.graph, probe)

    def run(self, ask: Callable[[ProbeRequest], Probe], *, budget: int) -> Conclusion:
        for _ in range(budget):
            if isinstance(step := self._step(), Conclusion):
                return step
            self.add(ask(step))
        return self.conclusion()

    def conclusion(self) -> Conclusion:
        if isinstance(step := self._step(), Conclusion):
            return step
        beliefs = self._posterior().sum(axis=1)
        likeliest = np.argsort(-beliefs, kind="stable")
        enough = np.searchsorted(np.cumsum(beliefs[likeliest]), CERTAINTY) + 1
        return self._concluded("unfinished", np.sort(likeliest[:enough]), beliefs)

    @property
    def skipped(self) -> set[str]:
        """The commits that cannot be tested. An occasional skip does not rule out one that has answered."""
        return {commit for commit, skips in self._skips.items() if skips > 3 * self._answers[commit]}

    def _step(self) -> ProbeRequest | Conclusion:
        graph, skipped = self.graph, self.skipped
        answered = [probe for probe in self.probes if not probe.skip]
        if skipped & {graph.good, graph.bad}:
            return Conclusion("untestable", {})
        if at_ends := self._model.check_ends(graph, answered):
            return at_ends if isinstance(at_ends, ProbeRequest) else Conclusion(at_ends, {})
        posterior, testable = self._posterior(), ~self._mask(skipped)
        beliefs = posterior.sum(axis=1)
        leaders = graph.indistinguishable(int(beliefs.argmax()), testable)
        if beliefs[leaders].sum() < CERTAINTY:
            gains = self._model.gains(graph, posterior) * self._worth(testable)
            is_best = testable & (gains >= gains[testable].max() - TIED_GAIN)
            return self._model.request(graph, graph.commits[int(is_best.argmax())])
        if ELSEWHERE in leaders:
            return Conclusion(self._model.elsewhere, {})
        culprit = graph.suspects[leaders[0]]
        if len(leaders) > 1 or culprit in skipped:
            return self._concluded("hidden", leaders, beliefs)
        parents = [parent for parent in graph.parents[culprit] if parent not in skipped]
        request = self._model.confirmation(culprit, parents, answered)
        return request or self._concluded("found", leaders, beliefs)

    def _worth(self, testable: Array) -> Array:
        """A weight for probing each commit. Broken builds come in runs, so it is lower near one."""
        built = self._mask(self._answers)
        if testable.all():
            return np.where(built, ALREADY_BUILT, 1.0)
        known = np.flatnonzero(built | ~testable)
        builds = np.interp(np.arange(len(built)), known, testable[known])
        return np.where(built, ALREADY_BUILT, 0.05 + 0.95 * builds)

    def _mask(self, commits: Iterable[str]) -> Array:
        mask = np.zeros(len(self.graph.commits), bool)
        mask[[self.graph.row[commit] for commit in commits]] = True
        return mask

    def _posterior(self) -> Array:
        weights: Array = np.exp(self._log_posterior - self._log_posterior.max())
        weights /= weights.sum()
        return weights

    def _concluded(self, status: SearchStatus, suspects: Array, beliefs: Array) -> Conclusion:
        return Conclusion(
            status, {self.graph.suspects[s]: float(beliefs[s]) for s in suspects if s != ELSEWHERE}
        )
