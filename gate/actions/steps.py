"""The workflow's steps: planning what to test, publishing the verdict, and rechecking earlier passes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from gate.actions import events, run_store
from gate.actions.events import Retry, Trigger, Workflow
from gate.actions.run_files import ReceivedRuns, RunnerLabels, runners_of, stamped
from gate.actions.run_store import StoredRun
from gate.checks import commands
from gate.checks.evaluate import (
    CheckTarget,
    defers_to_others,
    evaluate,
    note_on_sharing,
    policy_at,
    worst_target,
)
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
    decision: Decision  # the one that the check shows
    check: CheckReport
    comment: str


@dataclass(frozen=True)
class PolicyAndGrants:
    """The base branch's policy, and the maintainers' `/gate ok` and `/gate accept` commands."""

    policy: Policy
    base: str  # the tip of the base branch, for a change
    approved: bool
    accepted: list[commands.Grant]


@dataclass
class Publisher:
    """Decides and posts the check and the comment of one workflow event."""

    github: GitHub
    workflow: Workflow
    trigger: Trigger
    policy_file: str
    retry: Retry
    labels: RunnerLabels
    clone: Path | None = None  # with --keep, the clone through which runs are stored
    dry_run: bool = False
    notes: Sequence[str] = ()
    _problems: list[Gap] = field(default_factory=list, init=False)

    @property
    def target(self) -> CheckTarget:
        return self.trigger.target

    def for_pull(self, pull: PullRequest, *notes: str) -> "Publisher":
        """A publisher for another pull request, about whose jobs nothing is known."""
        trigger = events.of_pull(self.target.repository, pull, pull.head)
        return replace(self, trigger=trigger, labels=replace(self.labels, after=None), notes=notes)

    def rules(self) -> PolicyAndGrants:
        return self.retry(self._read_rules)

    def _read_rules(self) -> PolicyAndGrants:
        """A pull request's acceptances go with it into the merge queue."""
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
        return self.retry(lambda: self.github.covers_change(target.repository, target.commit, commit, tip))

    def _is_right_base(self, commit: str, tip: str) -> bool:
        """A pull request needs its merge base. A queued commit's base stays valid as those ahead merge."""
        target = self.target
        if target.event == "queue":
            return self.covers_change(commit, tip)
        return self.retry(lambda: self.github.same_change(target.repository, target.commit, commit, tip))

    def plan(self) -> dict[str, object]:
        """Post a pending check, and return the workflow's outputs."""
        target, request, rules = self.target, self.trigger.request, self.rules()
        wanted = self.trigger.is_current and (
            request != "drift" or rules.policy.reporting.drift.every_days > 0
        )
        if wanted and request != "accept" and not self.trigger.only_measures:
            names = self.labels.all or [""]
            jobs = [PendingJob("waiting", name=name) for name in names]
            waiting = [RunnerStatus(job.name, "optional", jobs=[job]) for job in jobs]
            self._post_verdict(self._evaluate(rules, waiting), rules, [])
        margins = (
            run_store.margins(self.clone) if self.clone and (target.is_change or request == "drift") else {}
        )
        return {
            "test": wanted and rules.approved and request != "accept",
            "publish": wanted and rules.approved,
            "head": target.commit,
            "base": rules.base,
            "fork": target.fork,
            "cards": max(len(self.labels.all), rules.policy.cards),
            "main": target.event == "main",
            "group": f"pr-{target.pr}" if target.pr else target.commit,
            "calibrate": request == "calibrate",
            "drift": request == "drift",
            "margins": json.dumps(margins, separators=(",", ":")),
        }

    def publish(self, received: ReceivedRuns) -> CheckUpdate | None:
        """Post the verdict. None if an acceptance came before any run, whose workflow will apply it.

        Another workflow may be publishing too. Each reads again after posting, so the last post is current.
        """
        new = [
            StoredRun(stamped(run, self.target), self.workflow.run_id, run_store.key_of(runner))
            for runner, runs in received.runs.items()
            for run in runs
        ]
        update, before = None, None
        for _ in range(MAX_ROUNDS):
            rules = self.rules()
            stored = self._with_stored(new, add=rules.approved and not (update or self.dry_run))
            if self.trigger.request == "accept" and not (stored or self._problems):
                return None
            decision = self._evaluate(rules, runners_of(self.labels, received, stored))
            if (texts := self._report(decision, rules, stored)) == before:
                break
            update, before = self._post_verdict(decision, rules, stored), texts
        return update

    def _with_stored(self, new: list[StoredRun], *, add: bool) -> list[StoredRun]:
        """Add the stored runs. An earlier one may have failed, so nothing passes if they cannot be read."""
        earlier = []
        try:
            if self.clone and add:
                run_store.store(self.clone, self.target, new)
            earlier = run_store.load(self.clone, self.target) if self.clone else []
        except InfrastructureError as error:
            problem = Gap(kind="runs_not_kept", message=f"the runs could not be stored: {error}")
            self._problems = self._problems or [problem]
        merged = {(entry.run.digest, entry.runner): entry for entry in (*new, *earlier)}
        return [merged[key] for key in sorted(merged)]

    def _evaluate(self, rules: PolicyAndGrants, runners: Sequence[RunnerStatus]) -> Decision:
        runs = (run for runner in runners for run in runner.runs if run.commit == self.target.commit)
        bases = {run.comparison.base_commit for run in runs if run.comparison and rules.base}
        return evaluate(
            self.target,
            rules.policy,
            runners,
            approved=rules.approved,
            accepted=[grant.expression for grant in rules.accepted],
            other_bases={base for base in bases if not self._is_right_base(base, rules.base)},
            problems=self._problems,
        )

    def _from_stored_runs(self) -> tuple[Decision, CheckReport]:
        rules, stored = self.rules(), self._with_stored([], add=False)
        decision = self._evaluate(rules, runners_of(self.labels, ReceivedRuns(), stored))
        return decision, self._report(decision, rules, stored)

    def _post_verdict(
        self, decision: Decision, rules: PolicyAndGrants, stored: Sequence[StoredRun]
    ) -> CheckUpdate:
        """Post the verdict. The check is left to another pull request with this commit, if that is worse."""
        target, texts = self.target, self._report(decision, rules, stored)
        if not (self.dry_run or self.notes):
            self.workflow.append("GITHUB_STEP_SUMMARY", texts.comment)  # first, in case GitHub is down
        sharing = self._sharing_commit if self._could_overrule_others(decision) else []
        verdicts = {target: (decision, texts)}
        if decision.state == "success":
            # A pull request for the same branch is the same change, and shares its failures.
            others = (other for other in sharing if other.target.branch != target.branch)
            verdicts |= {other.target: other._from_stored_runs() for other in others}
        decider = worst_target({other: verdict.state for other, (verdict, _) in verdicts.items()})
        comment = self._report(decision, rules, stored, *note_on_sharing(target, decider)).comment
        update = CheckUpdate(*verdicts[decider], comment)
        if not self.dry_run:
            others_decide = defers_to_others(target, decision.state, [other.target for other in sharing])
            self._post(update, check=not others_decide)
        return update

    def _could_overrule_others(self, decision: Decision) -> bool:
        """Listing the open pull requests is costly, so it is done only where the check is at stake."""
        if decision.state not in ("success", "approval") or self.target.event == "queue":
            return False
        passed = self.retry(lambda: self.github.has_passed(self.target.repository, self.target.commit))
        return not passed if decision.state == "success" else passed is not None

    @cached_property
    def _sharing_commit(self) -> list["Publisher"]:
        """Publishers for the other pull requests that have this commit as their head."""
        target = self.target
        pulls = self.retry(lambda: self.github.open_pull_requests(target.repository))
        sharing = (pull for pull in pulls if pull.head == target.commit and not pull.draft)
        return [self.for_pull(pull) for pull in sharing if pull.number != target.pr]

    def _report(
        self, decision: Decision, rules: PolicyAndGrants, stored: Sequence[StoredRun], *notes: str
    ) -> CheckReport:
        accepted = (
            f"{grant.author} accepted {grant.expression or 'all regressions and lost coverage'}"
            for grant in rules.accepted
        )
        this_page = self._page(self.workflow.run_id)
        pages = {run.id: this_page for run in decision.runs}  # merged shards are not among the stored
        pages |= {entry.run.id: self._page(entry.workflow_run) for entry in stored}
        links = Links(
            case=lambda run, name: pages[run.id] and f"{pages[run.id]}#artifacts",
            run=lambda run: pages[run.id],
            pages={"Workflow": this_page} if this_page else {},
        )
        all_notes = [*self.notes, *notes, *dict.fromkeys(accepted)]
        return report(decision, links, notes=all_notes, commands=self.target.event == "pr")

    def _page(self, workflow_run: str) -> str:
        return self.workflow.page(self.target.repository, workflow_run)

    def _post(self, update: CheckUpdate, *, check: bool) -> None:
        repository, commit, number = self.target.repository, self.target.commit, self.target.pr
        if check:
            details_url = self._page(self.workflow.run_id)
            shown = Check(update.decision.state, update.check.title, update.check.summary, details_url)
            self.retry(lambda: self.github.set_check(repository, commit, shown))
        if number:
            self.retry(lambda: self.github.set_comment(repository, number, update.comment, commit=commit))


def recheck_pull_requests(push: Publisher) -> None:
    """After a push to a base branch, judge again the passes that had another policy or merge base.

    Their stored runs decide. A pass with no stored run is withdrawn.
    """
    github, target, retry = push.github, push.target, push.retry

    @cache
    def growth_since(commit: str) -> Growth:
        """A changed policy counts as a rewritten branch, since both outdate every pass."""
        try:
            then = policy_at(github, target.repository, commit, push.policy_file)
            now = policy_at(github, target.repository, target.commit, push.policy_file)
        except NotFound:
            return "rewritten"
        if then.requirements != now.requirements:
            return "rewritten"
        return github.growth(target.repository, commit, target.commit)

    def is_outdated(pull: PullRequest, old_tips: list[str]) -> bool:
        return not all(
            github.keeps_change(target.repository, pull.head, tip, target.commit, growth_since(tip))
            for tip in old_tips
        )

    # A push that skipped the workflow may have changed the policy, so the last tested one counts too.
    tested = run_store.newest_commit(push.clone, target) if push.clone else None
    before, forced = push.trigger.before, push.trigger.request == "recheck"
    old_tips = [tip for tip in dict.fromkeys((before, tested)) if tip]
    if before and not forced and {retry(partial(growth_since, tip)) for tip in old_tips} == {"new_commits"}:
        return
    pulls = retry(lambda: github.open_pull_requests(target.repository, base=target.branch))
    for pull in sorted(pulls, key=lambda pull: pull.updated_at, reverse=True):
        own_tips = old_tips if before else [*old_tips, pull.base]
        if not (forced or retry(partial(is_outdated, pull, own_tips))):
            continue
        if retry(partial(github.has_passed, target.repository, pull.head)):
            note = (
                f"The policy or the history of {target.branch} has changed since this commit was tested. "
                f"To test it again, comment: /gate ok {pull.head}"
            )
            push.for_pull(pull, note).publish(ReceivedRuns())
