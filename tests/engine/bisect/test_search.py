"""The search itself, on made-up histories."""

import sys

import numpy as np
import pytest

from gate.engine.bisect.models import CommitGraph, FailureModel, SlowdownModel
from gate.engine.bisect.records import Probe, gist
from gate.engine.bisect.search import Search
from tests.support import toolchains

sys.path.insert(0, str(toolchains.REPOSITORY / "benchmarks"))
import bisection as simulation

LINE = CommitGraph.line([str(number) for number in range(65)])


def searched(graph, fails, *, skips=(), model=None):
    def ask(request):
        if request.commit in skips:
            return Probe(commit=request.commit, skip="broken")
        return Probe(commit=request.commit, failed=fails(request.commit))

    search = Search(graph, model or FailureModel())
    return search.run(ask, budget=500), search


def descendants(graph, commit):
    commits = {commit}
    for child, parents in graph.parents.items():
        if commits & set(parents):
            commits.add(child)
    return commits


@pytest.mark.parametrize("seed", range(3))
def test_every_commit_of_a_history_with_merges_can_be_found(seed):
    graph = simulation.history(24, np.random.default_rng(seed))

    for culprit in graph.parents:
        assert searched(graph, descendants(graph, culprit).__contains__)[0].culprit == culprit


@pytest.mark.parametrize("seed", range(30))
def test_skips_never_lose_the_culprit(seed):
    random = np.random.default_rng(seed)
    graph = simulation.history(24, random)
    culprit, skips = str(random.integers(24)), set(map(str, random.choice(23, 8)))

    conclusion, _ = searched(graph, descendants(graph, culprit).__contains__, skips=skips)

    assert conclusion.status in ("found", "hidden")
    assert culprit in conclusion.suspects


def test_a_steady_failure_takes_only_the_halvings():
    conclusion, search = searched(LINE, lambda commit: int(commit) >= 23, model=FailureModel.steady())

    assert (conclusion.culprit, len(search.probes)) == ("23", 2 + 6)


def test_a_long_broken_stretch_is_not_built_commit_by_commit():
    conclusion, search = searched(LINE, lambda commit: int(commit) >= 55, skips=set(map(str, range(10, 50))))

    assert conclusion.culprit == "55"
    assert len(search.skipped) <= 6


def test_a_fault_from_before_the_fork_is_not_blamed_on_the_branch():
    graph = CommitGraph("fixed on main", {"first": ["fork"], "second": ["first"]})

    assert searched(graph, lambda commit: commit != "fixed on main")[0].status == "older"


def test_a_flake_that_the_good_commit_has_too_gets_no_culprit():
    random = np.random.default_rng(0)

    assert {searched(LINE, lambda _: random.random() < 0.3)[0].status for _ in range(10)} == {"older"}


def test_noise_alone_gets_no_culprit():
    random = np.random.default_rng(0)

    def ask(request):
        return Probe(commit=request.commit, against=request.against, loss=random.normal(0, 0.01))

    assert {Search(LINE, SlowdownModel()).run(ask, budget=200).status for _ in range(5)} == {"unreproduced"}


def test_a_search_that_is_given_its_probes_again_concludes_alike():
    conclusion, search = searched(LINE, lambda commit: int(commit) >= 23, skips={"32"})

    assert Search(LINE, FailureModel(), search.probes).conclusion() == conclusion


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fails 30% of runs", "3% slower"])
def test_in_simulation_it_is_right_where_git_bisect_is_not(fault):
    ours, gits = (
        simulation.score(simulation.METHODS[fault, name], searches=40)[0] for name in ("gate", "git bisect")
    )

    assert ours >= 0.97
    assert gits < 0.8


def test_a_failure_is_the_same_whatever_its_numbers_and_paths():
    panic = "thread 'sum' panicked at {}:\n{}\nnote: run with `RUST_BACKTRACE=1`"
    first = gist(panic.format("src/lib.rs:10:5", "error 1.5e-3 exceeds 0.001"))

    assert first == gist(panic.format("src/ops/sum.rs:99:1", "error NaN exceeds 0.002"))
    assert first != gist(panic.format("src/lib.rs:10:5", "index out of bounds"))
