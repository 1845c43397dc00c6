import math
import random
from types import SimpleNamespace

import pytest

from gate.engine.bisect.drift import confirmed, locate


def located(losses, *, noise=0.005, broken=(), seed=0):
    """`losses` has what each commit after the anchor loses."""
    rng, line = random.Random(seed), [str(number) for number in range(len(losses) + 1)]

    def time_pair(against, commit):
        if not {int(against), int(commit)} & set(broken):
            return sum(losses[int(against) : int(commit)]) + rng.gauss(0, noise)
        return None

    return locate(line, sum(losses), time_pair)


@pytest.mark.parametrize("seed", range(10))
def test_ten_small_losses_are_many_and_one_large_loss_is_one(seed):
    many, parts = located([0.008] * 10, seed=seed)
    one, around = located([0] * 70 + [0.08] + [0] * 57, seed=seed)

    assert many == "many_commits" and sum(part.commits for part in parts) == 10
    assert sum(math.log1p(part.loss) for part in parts) == pytest.approx(0.08, abs=0.03)
    assert (one, max(around, key=lambda part: part.loss).commit) == ("one_commit", "71")


def test_two_commits_that_share_a_loss_are_both_named():
    cause, parts = located([0.05, *[0] * 20, 0.05, 0, 0])

    assert cause == "many_commits"
    assert [(part.commit, part.commits) for part in parts if part.loss > 0.03] == [("1", 1), ("22", 1)]


def test_a_commit_that_cannot_be_timed_is_passed_by_and_never_blamed():
    losses = [0] * 9 + [0.08] + [0] * 6

    assert located(losses, broken=[8])[0] == "one_commit"
    assert located(losses, broken=[10])[0] == "unknown"


def test_noise_seldom_gives_a_cause_and_hardly_ever_the_wrong_one():
    causes = [located([0] * 9 + [0.03] + [0] * 6, noise=0.05, seed=seed)[0] for seed in range(100)]

    assert causes.count("many_commits") <= 2 and causes.count("unknown") > 50


def test_only_what_is_slower_twice_stays_slower():
    asked, rounds = (
        [],
        [{"a": "slower", "b": "slower", "c": "same"}, {"a": "slower", "b": "same", "c": "slower"}],
    )

    def compare(names):
        asked.append(names)
        return {name: SimpleNamespace(verdict=verdict) for name, verdict in rounds.pop(0).items()}

    verdicts = {name: judged.verdict for name, judged in confirmed(compare).items()}

    assert (asked, verdicts) == ([None, ["a", "b"]], {"a": "slower", "b": "same", "c": "same"})
