"""Deciding which jobs a commit needs. Each step compares that with the job table, so it is safe to repeat."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import Connection

from gate.checks.commands import BisectCommand
from gate.checks.commit_status import accepted, needs_approval
from gate.db import queries
from gate.db.rows import load_in
from gate.db.server import jobs, repositories, runners, tables, targets, tasks
from gate.db.server.jobs import OPEN, QUEUED, JobRow
from gate.db.server.targets import Retired, Target, TargetEvent
from gate.db.server.tasks import Task
from gate.engine.errors import UsageError
from gate.engine.gating.jobs import HardwareConfig, JobSpec, named
from gate.engine.gating.policy import Policy
from gate.engine.selection import matcher
from gate.engine.text import listed
from gate.github.client import GitHub
from gate.github.transport import GitHubRefused
from gate.server.context import Service


def publish_task(about: Target | JobRow) -> Task:
    """The task that updates GitHub. All updates of one pull request share one task."""
    return Task(about.repository, "publish", f"pr/{about.pr}" if about.pr else f"commit/{about.head}")


@dataclass
class Planner:
    """Queues and cancels the jobs of one repository, within one transaction."""

    service: Service
    connection: Connection
    repository: str

    def track(self, event: TargetEvent, head: str, *, policy: Policy, **columns: Any) -> Target:
        """Store a target, and plan its jobs. By default it is current, and not from a pull request."""
        columns = {"pr": None, "fork": False, "state": "current", "policy": policy.model_dump(), **columns}
        target = targets.put(self.connection, self.repository, event, head, **columns)
        self.plan(target)
        return target

    def plan_all(self) -> None:
        for target in targets.current(self.connection, self.repository):
            self.plan(target)

    def plan(self, target: Target) -> None:
        """Queue a job for each card that should test the target and has none yet."""
        tasks.add(self.connection, publish_task(target))
        if target.state != "current":
            return
        if needs_approval(self.connection, target):
            jobs.cancel(self.connection, self._jobs_of(target), "unapproved")
            return
        offered, required = self._hardware(fork=target.fork), Policy.model_validate(target.policy).required
        unmet = [card for card in required if not any(config.meets(card) for config in offered)]
        absent = [HardwareConfig(wanted=card.label) for card in unmet]
        covered = self._cancel_orphans(target, {config.identity for config in (*offered, *absent)})
        # A new optional card does not reopen every old pull request.
        recent = tables.now(self.connection) - target.created_s < self.service.settings.queue_s
        takes_all = recent or not covered or target.event == "main"
        chosen = [config for config in offered if takes_all or any(map(config.meets, required))]
        for identity, config in {config.identity: config for config in (*chosen, *absent)}.items():
            if identity not in covered:
                self._queue(target, config)
        if target.event == "main":
            self._plan_drift(target, offered)

    def _plan_drift(self, main: Target, offered: list[HardwareConfig]) -> None:
        """Give each card a drift job once in every period. The first comes after one has passed."""
        policy, now_s = Policy.model_validate(main.policy), tables.now(self.connection)
        period_s = policy.reporting.drift.every_days * 86400
        if not period_s or policy.problems:
            return
        if now_s - (targets.first_seen_s(self.connection, self.repository) or now_s) < period_s:
            return
        last_s = jobs.last_queued_s(self.connection, self.repository, "drift")
        for config in (config for config in offered if now_s - last_s.get(config.key, 0) >= period_s):
            spec = JobSpec(
                kind="drift",
                repository=self.repository,
                folder=policy.folder,
                head=main.head,
                drift=policy.reporting.drift,
                event="main",
                profile=self.service.settings.profile,
                cards=len(offered),
                margins=self._margins_on(config),
            )
            jobs.add(self.connection, spec, config, target=None, queue_s=self.service.settings.queue_s)

    def _cancel_orphans(self, target: Target, wanted: set[str]) -> set[str]:
        """Cancel jobs that wait for a card that has gone, or has since come. Returns the others' cards."""
        valid = self._cancel_outdated(target)
        waiting = (job for job in valid if job.state == "queued" or not job.rig)
        orphans = [job for job in waiting if job.identity not in wanted]
        jobs.cancel(self.connection, orphans, "cards_changed", ("queued", "expired"))
        return {job.identity for job in valid if job not in orphans}

    def _cancel_outdated(self, target: Target) -> list[JobRow]:
        """Cancel jobs under an earlier policy, which can no longer pass the target. Returns the others."""
        policy = Policy.model_validate(target.policy)
        current = (policy.folder, policy.settings_digest)
        live = [job for job in self._jobs_of(target) if job.state != "cancelled"]
        old = [j for j in live if (j.order.get("folder", ""), j.order.get("policy_digest", "")) != current]
        jobs.cancel(self.connection, old, "policy_changed")
        return [job for job in live if job not in old]

    def retire(self, retired: Iterable[Target], state: Retired) -> None:
        """Stop testing these. A job that has begun on main may finish, or a busy main would get no result."""
        for target in (target for target in retired if target.state != state):
            targets.change(self.connection, target, state=state, check=target.check | {"said": ""})
            stopped = QUEUED if target.event == "main" else OPEN
            jobs.cancel(self.connection, self._jobs_of(target), state, stopped)
            sharing = targets.at(self.connection, self.repository, target.head)
            tasks.add(self.connection, *map(publish_task, sharing))

    def start_afresh(self, outdated: Iterable[Target]) -> None:
        """Discard the jobs of these targets, since they compared another change."""
        for target in outdated:
            jobs.cancel(self.connection, self._jobs_of(target), "superseded")
            jobs.detach_from(self.connection, target.number)

    def rerun(self, target: Target, card: str, *, reason: str) -> list[JobRow]:
        """Queue the target again. A job that is still open on a card serves as that card's rerun."""
        if target.state != "current":
            raise UsageError(f"{target.head[:7]} is not being tested, since its state is {target.state}")
        if needs_approval(self.connection, target):
            raise _unapproved(target.head)
        open_jobs = {job.rig: job for job in self._jobs_of(target) if job.state in OPEN}
        chosen = named(card, self._hardware(fork=target.fork))
        tasks.add(self.connection, publish_task(target))
        return [open_jobs.get(config.key) or self._queue(target, config, reason=reason) for config in chosen]

    def retest(self, runner: int, slot_name: str) -> None:
        """Test main again on a slot whose stack has changed."""
        pin = (runner, slot_name)
        slot = next((slot for slot in self._offered if (slot.runner, slot.slot) == pin), None)
        if not (slot and slot.serves(self.repository, fork=False)):
            return
        for target in targets.current(self.connection, self.repository, event="main"):
            earlier = [job for job in self._jobs_of(target) if job.pinned and (job.runner, job.slot) == pin]
            jobs.cancel(self.connection, earlier, "stack_changed", QUEUED)
            reason = f"the stack of {slot.runner_name} changed"
            self._queue(target, HardwareConfig.of(slot.stacks), reason=reason, pin=pin)
            tasks.add(self.connection, publish_task(target))

    def queue_bisection(self, spec: JobSpec, card: str, *, reason: str) -> JobRow:
        """If several cards fit the name, the job goes to one on which the bad commit has failed."""
        chosen = fitting = named(card, self._hardware(fork=spec.fork))
        if len(fitting) > 1:
            failing = self._failing_hardware(spec.head)
            chosen = [config for config in fitting if config.key in failing]
        if not chosen:
            raise UsageError(f"several cards fit; name one of {listed([config.label for config in fitting])}")
        spec = spec.model_copy(update={"margins": self._margins_on(chosen[0])})
        queue_s = self.service.settings.queue_s
        return jobs.add(self.connection, spec, chosen[0], target=None, queue_s=queue_s, reason=reason)

    def _queue(
        self, target: Target, config: HardwareConfig, *, reason: str = "", pin: tuple[int, str] | None = None
    ) -> JobRow:
        settings, compared = self.service.settings, target.event != "main"
        policy = Policy.model_validate(target.policy)
        backends = {card.backend for card in policy.required if card.backend and config.meets(card)}
        spec = JobSpec(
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
            backends=sorted(backends),
            cards=max(1, len(self._hardware(fork=target.fork))),
            accepted=accepted(self.connection, target),
            margins=self._margins_on(config),
        )
        queue_s = settings.queue_s
        return jobs.add(
            self.connection, spec, config, target=target.number, queue_s=queue_s, reason=reason, pin=pin
        )

    def _jobs_of(self, target: Target) -> list[JobRow]:
        return jobs.of_target(self.connection, target.number)

    def _hardware(self, *, fork: bool) -> list[HardwareConfig]:
        return runners.hardware_configs(self._offered, self.repository, fork=fork)

    def _failing_hardware(self, commit: str) -> set[str]:
        """The keys of the hardware configs on which this commit has failed."""
        known = targets.at(self.connection, self.repository, commit)
        runs = ((job.rig, job.run) for target in known for job in self._jobs_of(target) if job.run)
        return {key for key, run_id in runs if (run := load_in(self.connection, run_id)) and run.failed}

    def _margins_on(self, hardware: HardwareConfig) -> dict[str, dict[str, float]]:
        cards = {stack.card for stack in hardware.stacks}
        return {card: margins for card, margins in self._margins.items() if card in cards}

    @cached_property
    def _offered(self) -> list[runners.OfferedSlot]:
        return runners.offered_slots(self.connection, within_s=self.service.settings.forget_s)

    @cached_property
    def _margins(self) -> dict[str, dict[str, float]]:
        by_card: dict[str, dict[str, float]] = {}
        for (card, benchmark), margin in queries.margins(self.service.database, self.repository).items():
            by_card.setdefault(card, {})[benchmark] = margin
        return by_card


def bisection_spec(
    service: Service, github: GitHub, repository: str, command: BisectCommand, pull: Target | None
) -> JobSpec:
    """The job spec of a bisection, which may run only code that an ordinary job could have run.

    The good commit is replaced by its merge base with the bad one, so only the bad one needs vetting.
    """
    matcher(command.selection)  # raises for a malformed expression
    good, bad = command.good or (pull and pull.base), command.bad or (pull and pull.head)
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
        selection=command.selection,
    )


def _is_from_a_fork(service: Service, github: GitHub, repository: str, commit: str) -> bool:
    """Raises UsageError for a commit that may not run at all.

    GitHub serves every fork's commits under the repository's name, so finding one there proves nothing.
    """
    with service.database.reading() as connection:
        known = targets.at(connection, repository, commit)
        allowed = [target for target in known if not needs_approval(connection, target)]
        main = repositories.find(connection, repository).default_branch
    if allowed:
        return all(target.fork for target in allowed)
    if main and github.merge_base(repository, commit, github.branch_tip(repository, main)) == commit:
        return False
    if known:
        raise _unapproved(commit)
    raise UsageError(f"{commit[:7]} is neither on the main branch nor the head of a pull request")


def _unapproved(commit: str) -> UsageError:
    return UsageError(f"{commit[:7]} comes from a fork, and needs `/gate ok {commit}` first")
