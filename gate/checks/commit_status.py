"""A commit's status from the server's job table, for its check and its pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from sqlalchemy import Connection

from gate.checks.evaluate import CheckTarget, evaluate
from gate.db.rows import load_in
from gate.db.server import jobs, repositories, targets
from gate.db.server.jobs import WHY_STOPPED, JobRow
from gate.db.server.runners import OfferedSlot, hardware_configs, offered_slots
from gate.db.server.targets import Retired, Target
from gate.engine.gating.decide import Decision, PendingJob, RunnerStatus, decide
from gate.engine.gating.jobs import HardwareConfig
from gate.engine.gating.policy import Policy
from gate.engine.records import Gap, Run, Stack

MAX_REPLIES, MAX_BISECTIONS = 6, 3


@dataclass(frozen=True)
class RunnerLimits:
    """How long a runner may stay silent."""

    lease_s: float = 120.0  # before it counts as offline
    forget_s: float = 7 * 24 * 3600.0  # before it gets no more jobs


def check_target(target: Target) -> CheckTarget:
    event: Literal["pr", "queue", "main"] = "queue" if target.event == "branch" else target.event
    return CheckTarget(target.repository, event, target.head, target.branch, target.pr, target.fork)


def needs_approval(connection: Connection, target: Target) -> bool:
    if not (check_target(target).needs_approval and target.pr):
        return False
    return not repositories.is_approved(connection, target.repository, target.pr, target.head)


def accepted(connection: Connection, target: Target) -> list[str]:
    if target.pr:
        return repositories.accepted(connection, target.repository, target.pr, target.head)
    return Policy.model_validate(target.policy).accepted


def job_decision(connection: Connection, job: JobRow, run: Run) -> Decision:
    """One job's verdict. It requires no card, and no backend that the job's machine lacks."""
    target, elsewhere = targets.find(connection, job.target), [untested.backend for untested in run.untested]
    policy = Policy(folder=run.folder, optional_backends=elsewhere, settings_digest=None)
    runner = RunnerStatus(job.hardware.label or job.card, "listed", [run])
    return decide(job.head, policy, [runner], accepted=accepted(connection, target) if target else ())


def able_slots(job: JobRow, slots: Sequence[OfferedSlot]) -> list[OfferedSlot]:
    """Those that may take the job."""
    alike = (slot for slot in slots if slot.rig == job.rig and slot.serves(job.repository, fork=job.fork))
    return [slot for slot in alike if not job.pinned or (slot.runner, slot.slot) == (job.runner, job.slot)]


@dataclass(frozen=True)
class CommitStatus:
    """Everything that a report depends on. It is cheap to gather, since it holds only the ids of runs."""

    target: CheckTarget
    policy: Policy
    runners: list[tuple[RunnerStatus, list[str]]]  # each with the ids of its runs
    approved: bool
    offered: list[tuple[Stack, ...]]  # the cards that would test it, while it waits for approval
    accepted: list[str]
    problems: list[Gap]
    notes: list[str]
    bisections: list[dict[str, Any]]

    def decision(self, connection: Connection) -> Decision:
        runners = [
            replace(
                runner, runs=[run for run_id in ids if (run := load_in(connection, run_id, samples=False))]
            )
            for runner, ids in self.runners
        ]
        return evaluate(
            self.target,
            self.policy,
            runners,
            approved=self.approved,
            accepted=self.accepted,
            problems=self.problems,
            offered=self.offered,
        )


def commit_status(
    connection: Connection, limits: RunnerLimits, target: Target, *, settled: bool = True
) -> CommitStatus:
    """Until the server has `settled` after a start or an outage, every known runner counts as up."""
    own_jobs, unapproved = jobs.of_target(connection, target.number), needs_approval(connection, target)
    known = offered_slots(connection, within_s=limits.forget_s)
    offered = hardware_configs(known, target.repository, fork=target.fork)
    has_queued = settled and any(job.state == "queued" for job in own_jobs)
    up = offered_slots(connection, within_s=limits.lease_s) if has_queued else known
    earlier = [job.run for job in _of_earlier_pulls(connection, target) if job.run]
    cut_short = unapproved or not own_jobs or any(job.stop_reason in get_args(Retired) for job in own_jobs)
    if target.event == "main" and any(job.state in ("leased", "done") for job in own_jobs):
        cut_short = False  # a newer commit cancels only what was queued, and a required card shows as missing
    problems = []
    if target.state != "current" and cut_short and target.check.get("state") != "success":
        problems.append(Gap(kind="stopped", message=WHY_STOPPED[target.state]))
    awaits_approval = unapproved and target.state == "current"
    bisections = []
    if target.pr:
        bisections = jobs.bisections(connection, target.repository, target.pr, limit=MAX_BISECTIONS)
    return CommitStatus(
        target=check_target(target),
        policy=Policy.model_validate(target.policy),
        runners=[*_runners(own_jobs, offered, up), (RunnerStatus("", "optional"), earlier)],
        approved=not awaits_approval,
        offered=[config.stacks for config in offered] if awaits_approval else [],
        accepted=accepted(connection, target),
        problems=problems,
        notes=[*_replies(connection, target), *(_progress(job) for job in bisections if not job.bisection)],
        bisections=[job.bisection for job in bisections if job.bisection],
    )


def _runners(
    own_jobs: Sequence[JobRow], offered: Sequence[HardwareConfig], up: Sequence[OfferedSlot]
) -> Iterator[tuple[RunnerStatus, list[str]]]:
    """One for each hardware config that was given a job. One that is no longer offered is optional."""
    keys = {config.key for config in offered}
    for identity in dict.fromkeys(job.identity for job in own_jobs):
        group = [job for job in own_jobs if job.identity == identity]
        name = group[0].hardware.label or group[0].card
        pending = [replace(_pending(job, up), name=name if job.rig else "") for job in _outstanding(group)]
        runner = RunnerStatus(name, "offered" if identity in keys else "optional", jobs=pending)
        yield runner, [job.run for job in group if job.run]


def _of_earlier_pulls(connection: Connection, target: Target) -> Iterator[JobRow]:
    """The jobs of earlier pull requests with this commit and branch. A new one must not erase a failure."""
    for other in targets.at(connection, target.repository, target.head) if target.pr else ():
        if other.pr and other.branch == target.branch and other.number < target.number:
            yield from jobs.of_target(connection, other.number)


def _outstanding(on_one_card: Sequence[JobRow]) -> list[JobRow]:
    """The open jobs, and the newest job if it ended without a run. An older such job no longer counts."""
    live = [job for job in on_one_card if job.state != "cancelled"]
    return [job for job in live if job.state in jobs.OPEN or (job.state != "done" and job is live[-1])]


def _pending(job: JobRow, up: Sequence[OfferedSlot]) -> PendingJob:
    stacks = job.hardware.stacks
    if not job.rig:
        reason = "no runner that takes forks offers it" if job.fork else "no runner offers it"
        return PendingJob("offline" if job.state == "queued" else "given_up", reason=reason, only=job.card)
    if job.state == "leased":
        return PendingJob("running", stacks)
    if job.state != "queued":
        return PendingJob("given_up", stacks, job.error)
    return PendingJob("waiting" if able_slots(job, up) else "offline", stacks)


def _progress(job: JobRow) -> str:
    progress = {"queued": "is queued", "leased": "is running"}.get(job.state, f"gave no answer: {job.error}")
    return f"The bisection of {job.head[:7]} on {job.hardware.label} {progress}."


def _replies(connection: Connection, target: Target) -> list[str]:
    """The replies to this commit's commands. Approvals and acceptances stay, however many others follow."""
    commands = repositories.commands_of(connection, target.repository, target.pr) if target.pr else []
    on_head = [command for command in commands if command.head == target.head]
    ranked = sorted(on_head, key=lambda command: command.verb in ("ok", "accept"))
    return list(dict.fromkeys(command.reply for command in ranked))[-MAX_REPLIES:]
