"""Which jobs a commit is owed. Each step compares that with the job table, so it is safe to repeat.

Sending a commit bisection to a card. It runs only code that an ordinary job could have run.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from sqlalchemy import ColumnElement, Connection

from gate.checks.commands import BisectCommand
from gate.checks.evaluate import CheckTarget
from gate.db import queries
from gate.db.rows import load_in
from gate.db.server import repositories, runners, tables, targets, tasks
from gate.db.server.jobs import OPEN, JobRow, StopReason, add, disown, end, of_target
from gate.db.server.targets import Retired, Target
from gate.db.server.tasks import Task
from gate.engine.errors import UsageError
from gate.engine.gating import jobs
from gate.engine.gating.jobs import HardwareConfig, JobSpec
from gate.engine.gating.policy import Policy
from gate.engine.selection import matcher
from gate.engine.text import listed
from gate.github.client import GitHub
from gate.github.transport import GitHubRefused
from gate.server.context import Service

_JOB = tables.jobs.c


def publication(of: Target | JobRow) -> Task:
    """All news of one pull request is one task."""
    return Task(of.repository, "publish", f"pr/{of.pr}" if of.pr else f"commit/{of.head}")


def check_target(target: Target) -> CheckTarget:
    event: Literal["pr", "queue", "main"] = "queue" if target.event == "branch" else target.event
    return CheckTarget(target.repository, event, target.head, target.branch, target.pr, target.fork)


def needs_approval(connection: Connection, target: Target) -> bool:
    if not (check_target(target).needs_approval and target.pr):
        return False
    return not repositories.is_approved(connection, target.repository, target.pr, target.head)


def unapproved(commit: str) -> UsageError:
    return UsageError(f"{commit[:7]} comes from a fork, and needs `/gate ok {commit}` first")


def accepted(connection: Connection, target: Target) -> list[str]:
    if target.pr:
        return repositories.accepted(connection, target.repository, target.pr, target.head)
    return Policy.model_validate(target.policy).accepted


@dataclass
class Planner:
    """One repository, within one transaction."""

    service: Service
    connection: Connection
    repository: str

    def plan_all(self) -> None:
        for target in targets.current(self.connection, self.repository):
            self.plan(target)

    def plan(self, target: Target) -> None:
        tasks.add(self.connection, publication(target))
        if target.state != "current":
            return
        if needs_approval(self.connection, target):
            self._cancel("unapproved", _JOB.target == target.number, _JOB.state.in_(OPEN))
            return
        offered, required = self.rigs(fork=target.fork), Policy.model_validate(target.policy).required
        absent = [
            HardwareConfig(wanted=card.label)
            for card in required
            if not any(rig.meets(card) for rig in offered)
        ]
        have = self._without_orphans(target, {rig.identity for rig in (*offered, *absent)})
        # A new optional card does not reopen every old pull request.
        recent = tables.now(self.connection) - target.created_s < self.service.settings.queue_s
        takes_all = recent or not have or target.event == "main"
        owed = [rig for rig in offered if takes_all or any(map(rig.meets, required))]
        for identity, rig in {rig.identity: rig for rig in (*owed, *absent)}.items():
            if identity not in have:
                self._add(target, rig)

    def _without_orphans(self, target: Target, wanted: set[str]) -> set[str]:
        """Cancel what waits for a card that is gone, or that has since come. Returns what is left."""
        own = self._under_this_policy(target)
        waiting = (job for job in own if job.state == "queued" or not job.rig)
        if orphans := [job.number for job in waiting if job.identity not in wanted]:
            untaken = _JOB.state.in_(("queued", "expired"))
            self._cancel("cards_changed", _JOB.number.in_(orphans), untaken)
        return {job.identity for job in own if job.number not in orphans}

    def _under_this_policy(self, target: Target) -> list[JobRow]:
        """Its jobs. One under an earlier policy can no longer pass it, so it is cancelled or done anew."""
        policy = Policy.model_validate(target.policy)
        own = [job for job in of_target(self.connection, target.number) if job.state != "cancelled"]
        now = (policy.folder, policy.settings_digest)
        old = {j.number for j in own if (j.order.get("folder", ""), j.order.get("policy_digest", "")) != now}
        if old:
            self._cancel("policy_changed", _JOB.number.in_(old), _JOB.state.in_(OPEN))
        return [job for job in own if job.number not in old]

    def retire(self, retired: Iterable[Target], state: Retired) -> None:
        """A job that has begun on main may finish, or a busy main would never get a result."""
        for target in (one for one in retired if one.state != state):
            targets.change(self.connection, target, state=state, check=target.check | {"said": ""})
            stopped = _JOB.state.in_(("queued",) if target.event == "main" else OPEN)
            self._cancel(state, _JOB.target == target.number, stopped)
            tasks.add(
                self.connection, *map(publication, targets.at(self.connection, self.repository, target.head))
            )

    def start_afresh(self, outdated: Iterable[Target]) -> None:
        """Their jobs compared another change, and no longer count."""
        for target in outdated:
            self._cancel("superseded", _JOB.target == target.number, _JOB.state.in_(OPEN))
            disown(self.connection, target.number)

    def rerun(self, target: Target, card: str, *, reason: str) -> list[int]:
        """Returns the jobs. One that is under way on the card already serves as its rerun."""
        if target.state != "current":
            raise UsageError(f"{target.head[:7]} is not being tested, since its state is {target.state}")
        if needs_approval(self.connection, target):
            raise unapproved(target.head)
        own = of_target(self.connection, target.number)
        under_way = {job.rig: job.number for job in own if job.state in OPEN}
        chosen = jobs.named(card, self.rigs(fork=target.fork))
        tasks.add(self.connection, publication(target))
        return [under_way.get(rig.key) or self._add(target, rig, reason=reason) for rig in chosen]

    def retest(self, runner: int, slot: str) -> None:
        """Test main again on a slot whose stack has changed."""
        found = (one for one in self._offered if (one.runner, one.slot) == (runner, slot))
        offered = next((one for one in found if one.serves(self.repository, fork=False)), None)
        if not offered:
            return
        for target in targets.current(self.connection, self.repository, event="main"):
            earlier = (_JOB.target == target.number, _JOB.state == "queued", _JOB.pinned)
            self._cancel("stack_changed", *earlier, _JOB.runner == runner, _JOB.slot == slot)
            reason = f"the stack of {offered.runner_name} changed"
            self._add(target, HardwareConfig.of(offered.stacks), reason=reason, pin=(runner, slot))
            tasks.add(self.connection, publication(target))

    def rigs(self, *, fork: bool) -> list[HardwareConfig]:
        return runners.hardware_configs(self._offered, self.repository, fork=fork)

    def _cancel(self, why: StopReason, *conditions: ColumnElement[bool]) -> None:
        end(self.connection, "cancelled", why, *conditions)

    def _add(
        self, target: Target, rig: HardwareConfig, *, reason: str = "", pin: tuple[int, str] | None = None
    ) -> int:
        settings, compared = self.service.settings, target.event != "main"
        policy = Policy.model_validate(target.policy)
        order = JobSpec(
            kind="compare" if compared else "run",
            repository=self.repository,
            folder=policy.folder,
            policy_digest=policy.settings_digest or "",
            head=target.head,
            base=target.base if compared else None,
            event=target.event,
            pr=target.pr,
            fork=target.fork,
            profile=settings.profile,
            backends=sorted({card.backend for card in policy.required if card.backend and rig.meets(card)}),
            cards=max(1, len(self.rigs(fork=target.fork))),
            accepted=accepted(self.connection, target),
            margins=self.margins_on(rig),
        )
        return add(
            self.connection,
            order,
            rig,
            target=target.number,
            queue_s=settings.queue_s,
            reason=reason,
            pin=pin,
        )

    def margins_on(self, rig: HardwareConfig) -> dict[str, dict[str, float]]:
        own = {stack.card for stack in rig.stacks}
        return {card: cells for card, cells in self._margins.items() if card in own}

    @cached_property
    def _offered(self) -> list[runners.OfferedSlot]:
        return runners.offered_slots(self.connection, within_s=self.service.settings.forget_s)

    @cached_property
    def _margins(self) -> dict[str, dict[str, float]]:
        by_card: dict[str, dict[str, float]] = {}
        for (card, cell), margin in queries.margins(self.service.database, self.repository).items():
            by_card.setdefault(card, {})[cell] = margin
        return by_card


def order_for(
    service: Service, github: GitHub, repository: str, asked: BisectCommand, pull: Target | None
) -> JobSpec:
    """The good end is taken back to its merge base with the bad one, so only the bad one needs vetting."""
    matcher(asked.selection)
    good, bad = asked.good or (pull and pull.base), asked.bad or (pull and pull.head)
    if not (good and bad):
        raise UsageError("a bisection needs --good and --bad, or a pull request")
    try:
        bad = github.merge_base(repository, bad, bad)
        good = github.merge_base(repository, good, bad)
    except GitHubRefused as error:
        if error.status not in (404, 422):
            raise
        raise UsageError(f"{repository} has no history that holds both {good} and {bad}") from None
    if good == bad:
        raise UsageError(f"the good commit must come before the bad one, {bad[:7]}")
    return JobSpec(
        kind="bisect",
        repository=repository,
        folder=service.settings.folder_of(repository),
        head=bad,
        base=good,
        event="pr" if pull else "branch",
        pr=pull.pr if pull else None,
        fork=_is_from_a_fork(service, github, repository, bad),
        profile=service.settings.profile,
        selection=asked.selection,
    )


def _is_from_a_fork(service: Service, github: GitHub, repository: str, commit: str) -> bool:
    """GitHub serves every fork's commits under the repository's name, so being there proves nothing."""
    with service.database.reading() as connection:
        known = targets.at(connection, repository, commit)
        allowed = [target.fork for target in known if not needs_approval(connection, target)]
        main = repositories.find(connection, repository).default_branch
    if allowed:
        return all(allowed)
    if main and github.merge_base(repository, commit, github.branch_tip(repository, main)) == commit:
        return False
    if known:
        raise unapproved(commit)
    raise UsageError(f"{commit[:7]} is neither on the main branch nor the head of a pull request")


def queue(planner: Planner, order: JobSpec, card: str, *, reason: str) -> int:
    """Where several cards fit the name, it goes to one on which the bad commit has failed."""
    fitting = jobs.named(card, planner.rigs(fork=order.fork))
    failing = _failing_rigs(planner.connection, order) if fitting[1:] else {fitting[0].key}
    if not (chosen := [rig for rig in fitting if rig.key in failing]):
        raise UsageError(f"name one card of {listed([rig.label for rig in fitting])}")
    order = order.model_copy(update={"margins": planner.margins_on(chosen[0])})
    queue_s = planner.service.settings.queue_s
    return add(planner.connection, order, chosen[0], target=None, queue_s=queue_s, reason=reason)


def _failing_rigs(connection: Connection, order: JobSpec) -> set[str]:
    known = targets.at(connection, order.repository, order.head)
    done = (job for target in known for job in of_target(connection, target.number))
    return {job.rig for job in done if job.run and (run := load_in(connection, job.run)) and run.failed}
