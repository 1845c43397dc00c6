"""How often `gate bisect commits` names the right commit, in simulation, beside `git bisect`.

Nothing here runs on a GPU. The timings have the noise of verdicts.py.
A run is one process, so that a timed pair counts as two.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from verdicts import Machine

from gate.engine.benchmark.verdicts import head_first
from gate.engine.bisect.models import CommitGraph, FailureModel, ProbeRequest, SlowdownModel
from gate.engine.bisect.records import Probe
from gate.engine.bisect.search import Search

BUDGET = 500


@dataclass
class World:
    graph: CommitGraph
    culprit: str
    random: np.random.Generator
    runs: int = 0

    def __post_init__(self) -> None:
        self._column = self.graph.suspects.index(self.culprit)
        self._machine = Machine(self.random)

    def is_bad(self, commit: str) -> bool:
        return bool(self.graph.suspects_in(commit)[self._column])

    def fails(self, commit: str, rate: float) -> bool:
        self.runs += 1
        return self.is_bad(commit) and self.random.random() < rate

    def log_time(self, commit: str, slowdown: float) -> float:
        self.runs += 1
        samples = self._machine.process(np.array([0]), head=False)
        return float(np.log(np.median(samples)) + (np.log1p(slowdown) if self.is_bad(commit) else 0))


def history(commits: int, random: np.random.Generator) -> CommitGraph:
    """A main line into which branches of up to five commits are merged."""
    parents: dict[str, list[str]] = {}
    main = ["good"]

    def commit(*its_parents: str) -> str:
        name = str(len(parents))
        parents[name] = list(its_parents)
        return name

    while len(parents) < commits:
        merged = []
        if commits - len(parents) > 6 and random.random() < 0.2:
            tip = main[-int(random.integers(1, min(len(main), 4) + 1))]
            for _ in range(random.integers(1, 6)):
                tip = commit(tip)
            merged = [tip]
        main.append(commit(main[-1], *merged))
    return CommitGraph("good", parents)


def gate_on_failure(world: World, rate: float) -> str | None:
    def ask(request: ProbeRequest) -> Probe:
        return Probe(commit=request.commit, failed=world.fails(request.commit, rate))

    return Search(world.graph, FailureModel()).run(ask, budget=BUDGET).culprit


def gate_on_slowdown(world: World, slowdown: float) -> str | None:
    def ask(request: ProbeRequest) -> Probe:
        commit, against = request.commit, request.against or ""
        order = (commit, against) if head_first(world.runs // 2) else (against, commit)
        times = {side: world.log_time(side, slowdown) for side in order}
        return Probe(commit=commit, against=against, loss=times[commit] - times[against])

    return Search(world.graph, SlowdownModel()).run(ask, budget=BUDGET).culprit


def git_bisect(graph: CommitGraph, is_bad: Callable[[str], bool]) -> str:
    """git's rule: test the commit that splits the remaining ones most evenly, and believe the answer."""
    left = np.arange(len(graph.suspects)) > 0
    while left.sum() > 1:
        commit = graph.commits[int(np.abs(2 * graph.sums(left.astype(float)) - left.sum()).argmin())]
        left &= graph.suspects_in(commit) == is_bad(commit)
    return graph.suspects[int(left.argmax())]


def git_on_failure(world: World, rate: float, tries: int) -> str:
    return git_bisect(world.graph, lambda commit: any(world.fails(commit, rate) for _ in range(tries)))


def git_on_slowdown(world: World, slowdown: float, tries: int) -> str:
    """A commit is bad if it lies nearer to the bad end's time than to the good end's."""

    def timed(commit: str) -> float:
        return fmean(world.log_time(commit, slowdown) for _ in range(tries))

    middle = (timed(world.graph.good) + timed(world.graph.bad)) / 2
    return git_bisect(world.graph, lambda commit: timed(commit) > middle)


def score(method: Callable[[World], str | None], *, searches: int, commits: int = 128) -> tuple[float, ...]:
    """The shares of right and of wrong answers, and the mean number of runs."""
    outcomes = []
    for seed in range(searches):
        random = np.random.default_rng(seed)
        world = World(history(commits, random), str(random.integers(commits)), random)
        named = method(world)
        outcomes.append((named == world.culprit, named not in (world.culprit, None), world.runs))
    return tuple(np.mean(outcomes, axis=0))


METHODS: dict[tuple[str, str], Callable[[World], str | None]] = {
    ("always fails", "gate"): lambda world: gate_on_failure(world, 1.0),
    ("always fails", "git bisect"): lambda world: git_on_failure(world, 1.0, 1),
    ("fails 30% of runs", "gate"): lambda world: gate_on_failure(world, 0.3),
    ("fails 30% of runs", "git bisect"): lambda world: git_on_failure(world, 0.3, 1),
    ("fails 30% of runs", "git bisect, 15 tries each"): lambda world: git_on_failure(world, 0.3, 15),
    ("fails 10% of runs", "gate"): lambda world: gate_on_failure(world, 0.1),
    ("fails 10% of runs", "git bisect, 50 tries each"): lambda world: git_on_failure(world, 0.1, 50),
    ("3% slower", "gate"): lambda world: gate_on_slowdown(world, 0.03),
    ("3% slower", "git bisect"): lambda world: git_on_slowdown(world, 0.03, 1),
    ("3% slower", "git bisect, 9 tries each"): lambda world: git_on_slowdown(world, 0.03, 9),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=1000)
    searches = parser.parse_args().searches
    print("| Fault | Method | Right | Wrong | Runs |\n|---|---|---:|---:|---:|")
    for (fault, name), method in METHODS.items():
        right, wrong, runs = score(method, searches=searches)
        print(f"| {fault} | {name} | {right:.1%} | {wrong:.1%} | {runs:.0f} |", flush=True)


if __name__ == "__main__":
    main()
