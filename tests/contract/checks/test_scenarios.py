"""GitHub Actions and the server give the same verdict in each scenario."""

import pytest

from tests.contract.checks.scenarios import SCENARIOS, after_a_push

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_verdict(route, name):
    play, expected = SCENARIOS[name]

    assert route.verdict(play(route)) == expected


@pytest.mark.parametrize(
    "policy", ['[compare]\nmargin_percent = 5\n[cards]\nrequired = ["V100"]', "", "[cards"]
)
def test_a_pass_under_an_earlier_policy_is_taken_back(route, policy):
    """A server queues new jobs, and a workflow asks for `/gate ok`."""
    assert route.verdict(after_a_push(route, policy)) in ("pending", "no_answer")


@pytest.mark.parametrize(
    ("pushed", "verdicts"), [("below", ("pending", "no_answer")), ("beside", ("success",))]
)
def test_a_pass_is_taken_back_when_the_base_takes_part_of_the_change(route, pushed, verdicts):
    """What is left of it may undo that part, which no comparison with the old merge base shows."""
    route.set_up()
    commits = {"below": route.new_commit(), "beside": route.new_commit()}
    route.answer(number := route.open(route.new_commit(commits["below"])))
    assert route.verdict(number) == "success"

    route.push(commits[pushed])

    assert route.verdict(number) in verdicts


def test_no_run_counts_for_a_fork_that_is_not_approved(route):
    route.set_up()
    number = route.open(fork=True)
    route.delete(route.say(number, f"/gate ok {route.head(number)}"))

    route.answer(number)

    assert route.verdict(number) in ("pending", "no_answer")
