"""From a commit's runs to its verdict, and from the verdicts that share a commit to its one check."""

from collections.abc import Collection, Sequence

from gate.checks.target import CheckTarget
from gate.engine.gating import CheckState, Decision, PendingJob, RunnerStatus, decide
from gate.engine.policy import Policy
from gate.engine.records import Gap, Stack

_BEST_FIRST: tuple[CheckState, ...] = ("success", "pending", "no_answer", "failure", "approval")


def evaluate(
    target: CheckTarget,
    policy: Policy,
    runners: Sequence[RunnerStatus],
    *,
    approved: bool,
    accepted: Sequence[str] = (),
    other_bases: Collection[str] = (),
    problems: Sequence[Gap] = (),
    offered: Sequence[Sequence[Stack]] = (),
) -> Decision:
    """No run counts for a fork's commit until it is `approved`. The `offered` cards then show as waiting."""
    if target.needs_approval and not approved:
        runners = [
            RunnerStatus("", "optional", jobs=[PendingJob("approval", stacks) for stacks in (*offered, ())])
        ]
    return decide(
        target.commit,
        policy,
        runners,
        is_change=target.is_change,
        accepted=accepted,
        other_bases=other_bases,
        problems=problems,
    )


def gives_way(target: CheckTarget, state: CheckState, sharing: Collection[CheckTarget]) -> bool:
    """Whether its verdict must leave the commit's check to the others.

    Anyone can open a pull request from a fork with another's commit. While that is not approved, it takes
    the check only from a fork's commit that has been judged for other branches alone.
    """
    others = (one for one in sharing if one != target)
    return state == "approval" and any(not one.fork or one.branch == target.branch for one in others)


def deciding(states: dict[CheckTarget, CheckState]) -> CheckTarget:
    """A commit has one check, even where it heads several pull requests. The worst verdict decides it."""

    def rank(target: CheckTarget) -> tuple[bool, bool, int]:
        state = states[target]
        return not gives_way(target, state, states), target.event != "main", _BEST_FIRST.index(state)

    return max(states, key=rank)


def note_on_sharing(target: CheckTarget, decider: CheckTarget) -> list[str]:
    if decider == target or not decider.pr:
        return []
    return [f"This commit also heads pull request {decider.pr}, and its one check shows that verdict."]
