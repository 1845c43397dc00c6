"""After a push to a base branch: judging again the passes that had another policy or merge base."""

from functools import cache, partial

from gate.checks.policy import policy_at
from gate.github.actions import keeping
from gate.github.actions.publishing import Publisher
from gate.github.actions.run_files import ReceivedRuns
from gate.github.client import Growth
from gate.github.errors import NotFound
from gate.github.items import PullRequest


def recheck_pull_requests(push: Publisher) -> None:
    """Their kept runs decide. With none, the pass is taken back."""
    github, target, patiently = push.github, push.target, push.patiently

    @cache
    def growth_since(commit: str) -> Growth:
        """Another policy outdates as much as a rewritten branch does."""
        try:
            then, now = (
                policy_at(github, target.repository, one, push.policy_file) for one in (commit, target.commit)
            )
        except NotFound:
            return "rewritten"
        if then.demands != now.demands:
            return "rewritten"
        return github.growth(target.repository, commit, target.commit)

    def is_outdated(pull: PullRequest, old_tips: list[str]) -> bool:
        return not all(
            github.keeps_change(target.repository, pull.head, tip, target.commit, growth_since(tip))
            for tip in old_tips
        )

    # A push that skipped the workflow may have changed the policy, so the last tested one counts too.
    tested = keeping.newest_commit(push.clone, target) if push.clone else None
    before, is_asked = push.trigger.before, push.trigger.asked == "recheck"
    old_tips = list(dict.fromkeys(filter(None, (before, tested))))
    if (
        before
        and not is_asked
        and {patiently(partial(growth_since, tip)) for tip in old_tips} == {"new_commits"}
    ):
        return
    pulls = patiently(lambda: github.open_pull_requests(target.repository, base=target.branch))
    for pull in sorted(pulls, key=lambda pull: pull.updated_at, reverse=True):
        own_tips = old_tips if before else [*old_tips, pull.base]
        if not (is_asked or patiently(partial(is_outdated, pull, own_tips))):
            continue
        if patiently(partial(github.has_passed, target.repository, pull.head)):
            note = (
                f"The policy or the history of {target.branch} has changed since this commit was tested. "
                f"To test it again, comment: /gate ok {pull.head}"
            )
            push.about(pull, note).publish(ReceivedRuns())
