"""After a push to a base branch: judging again the pull requests that passed under another policy."""

from functools import cache, partial

from gate.checks.policy import policy_at
from gate.github.actions import keeping
from gate.github.actions.publishing import Publisher
from gate.github.actions.run_files import Received
from gate.github.errors import NotFound


def recheck_pull_requests(push: Publisher) -> None:
    """Their kept runs decide. With none, the pass is taken back."""
    github, target, patiently = push.github, push.target, push.patiently

    @cache
    def holds_since(commit: str) -> bool:
        """Whether the branch has only grown since this commit, under one policy."""
        try:
            then, now = (
                policy_at(github, target.repository, one, push.policy_file) for one in (commit, target.commit)
            )
        except NotFound:
            return False
        return then.demands == now.demands and github.same_change(
            target.repository, commit, commit, target.commit
        )

    # A push that skipped the workflow may have changed the policy, so the last tested one counts too.
    tested = keeping.newest_commit(push.clone, target) if push.clone else None
    before = push.trigger.before
    outdated = push.trigger.asked == "recheck" or not all(
        patiently(partial(holds_since, one)) for one in (before, tested) if one
    )
    if before and not outdated:
        return
    pulls = patiently(lambda: github.open_pull_requests(target.repository, base=target.branch))
    for pull in sorted(pulls, key=lambda pull: pull.updated_at, reverse=True):
        if not outdated and patiently(partial(holds_since, pull.base)):
            continue
        if patiently(partial(github.has_passed, target.repository, pull.head)):
            note = (
                f"The policy or the history of {target.branch} has changed since this commit was tested. "
                f"To test it again, comment: /gate ok {pull.head}"
            )
            push.about(pull, note).publish(Received())
