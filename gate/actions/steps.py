"""Saying how a commit stands: before its runs, which is the plan, and after them.

After a push to a base branch: judging again the passes that had another policy or merge base.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from gate.actions import events, run_store
from gate.actions.events import Retry, Trigger, Workflow
from gate.actions.run_files import Labels, ReceivedRuns, filed_under, runners_of
from gate.actions.run_store import StoredRun
from gate.checks import commands
from gate.checks.evaluate import CheckTarget, deciding, evaluate, gives_way, note_on_sharing, policy_at
from gate.engine.errors import InfrastructureError
from gate.engine.gating.decide import Decision, PendingJob, RunnerStatus
from gate.engine.gating.policy import Policy
from gate.engine.records import Gap
from gate.github.checks import Check
from gate.github.client import GitHub, Growth
from gate.github.models import PullRequest
from gate.github.transport import NotFound
from gate.reports.pull_request import CheckReport, report
from gate.reports.pull_request_findings import Links

MAX_ROUNDS = 3


@dataclass(frozen=True)
class CheckUpdate:
    decision: Decision  # that the check shows
    check: CheckReport
    comment: str


@dataclass(frozen=True)
class PolicyAndGrants:
    """The base branch's policy, and what maintainers have said."""

    policy: Policy
    base: str  # the tip of the base branch, for a change
    approved: bool
    accepted: list[commands.Grant]


@dataclass
class Publisher:
    github: GitHub
    workflow: Workflow
    trigger: Trigger
    policy_file: str
    patiently: Retry
    labels: Labels
    clone: Path | None = None  # where the kept runs are reached, with --keep
    dry_run: bool = False
    notes: Sequence[str] = ()
    _problems: list[Gap] = field(default_factory=list, init=False)

    @property
    def target(self) -> CheckTarget:
        return self.trigger.target

    def about(self, pull: PullRequest, *notes: str) -> "Publisher":
        """For another pull request, of whose jobs nothing is known."""
        trigger = events.of_pull(self.target.repository, pull, pull.head)
        return replace(self, trigger=trigger, labels=replace(self.labels, after=None), notes=notes)

    def terms(self) -> PolicyAndGrants:
        return self.patiently(self._terms)

    def _terms(self) -> PolicyAndGrants:
        """What was accepted of a pull request goes with it into the merge queue."""
        github, target = self.github, self.target
        tip = github.branch_tip(target.repository, target.branch) if target.is_change else ""
        can_write = cache(partial(github.can_write, target.repository))
        grants = [
            grant
            for pull in self.trigger.pulls
            for grant in commands.grants(github.comments(target.repository, pull.number), can_write)
            if grant.commit == (pull.head if target.event == "queue" else target.commit)
        ]
        return PolicyAndGrants(
            policy_at(github, target.repository, tip or target.commit, self.policy_file),
            tip,
            approved=not target.needs_approval or any(grant.verb == "ok" for grant in grants),
            accepted=[grant for grant in grants if grant.verb == "accept"],
        )

    def covers_change(self, commit: str, tip: str) -> bool:
        """Whether a comparison with this commit covers all that the change brings to the base branch."""
        target = self.target
        return self.patiently(
            lambda: self.github.covers_change(target.repository, target.commit, commit, tip)
        )

    def _is_right_base(self, commit: str, tip: str) -> bool:
        """A pull request needs its merge base. A queued commit's stays good while those ahead are merged."""
        target = self.target
        if target.event == "queue":
            return self.covers_change(commit, tip)
        return self.patiently(lambda: self.github.same_change(target.repository, target.commit, commit, tip))

    def plan(self) -> dict[str, object]:
        """Returns the workflow's outputs."""
        target, asked, terms = self.target, self.trigger.asked, self.terms()
        wanted = self.trigger.is_current
        if wanted and asked not in ("accept", "calibrate"):
            names = self.labels.every or [""]
            waiting = [
                RunnerStatus(name, "optional", jobs=[PendingJob("waiting", name=name)]) for name in names
            ]
            self._say(self._evaluate(terms, waiting), terms, [])
        margins = run_store.margins(self.clone) if self.clone and target.is_change else {}
        return {
            "test": wanted and terms.approved and asked != "accept",
            "publish": wanted and terms.approved,
            "head": target.commit,
            "base": terms.base,
            "fork": target.fork,
            "cards": max(len(self.labels.every), terms.policy.cards),
            "main": target.event == "main",
            "group": f"pr-{target.pr}" if target.pr else target.commit,
            "calibrate": asked == "calibrate",
            "margins": json.dumps(margins, separators=(",", ":")),
        }

    def publish(self, received: ReceivedRuns) -> CheckUpdate | None:
        """None if an acceptance came before any run: the workflow that has the runs will honour it.

        Another workflow may be publishing too. Whichever writes last looks again, and so has the last word.
        """
        own = [
            StoredRun(filed_under(run, self.target), self.workflow.run_id, run_store.key_of(runner))
            for runner, runs in received.runs.items()
            for run in runs
        ]
        said, before = None, None
        for _ in range(MAX_ROUNDS):
            terms = self.terms()
            kept = self._with_kept(own, add=terms.approved and not (said or self.dry_run))
            if self.trigger.asked == "accept" and not (kept or self._problems):
                return None
            decision = self._evaluate(terms, runners_of(self.labels, received, kept))
            if (words := self._report(decision, terms, kept)) == before:
                break
            said, before = self._say(decision, terms, kept), words
        return said

    def _with_kept(self, own: list[StoredRun], *, add: bool) -> list[StoredRun]:
        """An earlier run may have failed, so nothing passes unless the kept runs can be read."""
        earlier = []
        try:
            if self.clone and add:
                run_store.keep(self.clone, self.target, own)
            earlier = run_store.kept(self.clone, self.target) if self.clone else []
        except InfrastructureError as error:
            problem = Gap(kind="runs_not_kept", message=f"the runs could not be kept: {error}")
            self._problems = self._problems or [problem]
        merged = {(one.run.digest, one.runner): one for one in (*own, *earlier)}
        return [merged[key] for key in sorted(merged)]

    def _evaluate(self, terms: PolicyAndGrants, runners: Sequence[RunnerStatus]) -> Decision:
        runs = (run for runner in runners for run in runner.runs if run.commit == self.target.commit)
        bases = {run.comparison.base_commit for run in runs if run.comparison and terms.base}
        return evaluate(
            self.target,
            terms.policy,
            runners,
            approved=terms.approved,
            accepted=[grant.expression for grant in terms.accepted],
            other_bases={base for base in bases if not self._is_right_base(base, terms.base)},
            problems=self._problems,
        )

    def _from_kept_runs(self) -> tuple[Decision, CheckReport]:
        terms, kept = self.terms(), self._with_kept([], add=False)
        decision = self._evaluate(terms, runners_of(self.labels, ReceivedRuns(), kept))
        return decision, self._report(decision, terms, kept)

    def _say(self, decision: Decision, terms: PolicyAndGrants, kept: Sequence[StoredRun]) -> CheckUpdate:
        """Post the verdict. The check is left to another pull request with this commit, if that is worse."""
        target, own = self.target, self._report(decision, terms, kept)
        if not (self.dry_run or self.notes):
            self.workflow.append("GITHUB_STEP_SUMMARY", own.comment)  # first, in case GitHub is down
        rivals = self._rivals if self._could_overrule_others(decision) else []
        verdicts = {target: (decision, own)}
        if decision.state == "success":
            # One for the same branch is the same change, and shares its failures.
            others = (one for one in rivals if one.target.branch != target.branch)
            verdicts |= {one.target: one._from_kept_runs() for one in others}
        decider = deciding({one: found.state for one, (found, _) in verdicts.items()})
        comment = self._report(decision, terms, kept, note_on_sharing(target, decider)).comment
        said = CheckUpdate(*verdicts[decider], comment)
        if not self.dry_run:
            self._post(said, check=not gives_way(target, decision.state, [one.target for one in rivals]))
        return said

    def _could_overrule_others(self, decision: Decision) -> bool:
        """Listing the open pull requests is costly, so it is done only where the check is at stake."""
        if decision.state not in ("success", "approval") or self.target.event == "queue":
            return False
        passed = self.patiently(lambda: self.github.has_passed(self.target.repository, self.target.commit))
        return not passed if decision.state == "success" else passed is not None

    @cached_property
    def _rivals(self) -> list["Publisher"]:
        """The other pull requests that this commit heads."""
        target = self.target
        pulls = self.patiently(lambda: self.github.open_pull_requests(target.repository))
        sharing = (pull for pull in pulls if pull.head == target.commit and not pull.draft)
        return [self.about(pull) for pull in sharing if pull.number != target.pr]

    def _report(
        self, decision: Decision, terms: PolicyAndGrants, kept: Sequence[StoredRun], more: Sequence[str] = ()
    ) -> CheckReport:
        accepted = (
            f"{grant.author} accepted {grant.expression or 'every slowdown and all lost coverage'}"
            for grant in terms.accepted
        )
        pages = {one.run.id: self.workflow.page(self.target.repository, one.workflow_run) for one in kept}
        links = Links(
            case=lambda run, name: pages[run.id] and f"{pages[run.id]}#artifacts",
            run=lambda run: pages[run.id],
            pages={"Workflow": self._page} if self._page else {},
        )
        notes = [*self.notes, *more, *dict.fromkeys(accepted)]
        return report(decision, links, notes=notes, commands=self.target.event == "pr")

    @property
    def _page(self) -> str:
        return self.workflow.page(self.target.repository, self.workflow.run_id)

    def _post(self, said: CheckUpdate, *, check: bool) -> None:
        repository, commit, number = self.target.repository, self.target.commit, self.target.pr
        if check:
            shown = Check(said.decision.state, said.check.title, said.check.summary, details_url=self._page)
            self.patiently(lambda: self.github.set_check(repository, commit, shown))
        if number:
            self.patiently(lambda: self.github.set_comment(repository, number, said.comment, commit=commit))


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
    tested = run_store.newest_commit(push.clone, target) if push.clone else None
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
