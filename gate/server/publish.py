"""A commit's status, from the job table, and its check and comment on GitHub.

The publisher always posts the current status, so a late or repeated task cannot post anything stale.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from sqlalchemy import Connection

from gate.checks.evaluate import CheckTarget, evaluate, note_on_sharing, worst_target
from gate.db.rows import load_in
from gate.db.server import jobs, repositories, targets, tasks
from gate.db.server.jobs import WHY_STOPPED, JobRow
from gate.db.server.runners import OfferedSlot, hardware_configs, offered_slots
from gate.db.server.targets import Retired, Target
from gate.db.server.tasks import Task
from gate.engine.gating.decide import Decision, PendingJob, RunnerStatus
from gate.engine.gating.jobs import HardwareConfig
from gate.engine.gating.policy import Policy
from gate.engine.records import Gap, Stack
from gate.github.checks import Check
from gate.github.client import GitHub
from gate.reports.pull_request import CheckReport, report
from gate.reports.pull_request_findings import Links
from gate.server.context import LeaderLease, ServerSettings, Service
from gate.server.scheduler import accepted, check_target, needs_approval

MAX_REPLIES, MAX_BISECTIONS = 6, 3
_UNFINISHED = ("pending", "approval", "unknown")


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
            replace(runner, runs=[run for run_id in ids if (run := load_in(connection, run_id))])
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

    def report(
        self, connection: Connection, decision: Decision, settings: ServerSettings, notes: Sequence[str] = ()
    ) -> CheckReport:
        repository = self.target.repository
        page = partial(settings.page, repository)
        pages = {"Details": page("commits", self.target.commit), "Queue": f"{settings.public_url}/queue"}

        def case_url(_: object, name: str) -> str | None:
            is_stored = repositories.has_case(connection, repository, name)
            return page("cases", name) if is_stored and settings.public_url else None

        links = Links(
            case=case_url,
            run=lambda run: page("runs", run.id) or None,
            pages=pages if settings.public_url else {},
        )
        return report(decision, links, bisections=self.bisections, notes=[*notes, *self.notes])


def commit_status(
    connection: Connection, settings: ServerSettings, target: Target, *, settled: bool = True
) -> CommitStatus:
    """Until the server has `settled` after a start or an outage, every known runner counts as up."""
    own_jobs, unapproved = jobs.of_target(connection, target.number), needs_approval(connection, target)
    known = offered_slots(connection, within_s=settings.forget_s)
    offered = hardware_configs(known, target.repository, fork=target.fork)
    has_queued = settled and any(job.state == "queued" for job in own_jobs)
    up = offered_slots(connection, within_s=settings.lease_s) if has_queued else known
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
    able = (slot for slot in up if slot.rig == job.rig and slot.serves(job.repository, fork=job.fork))
    taken = any(not job.pinned or (slot.runner, slot.slot) == (job.runner, job.slot) for slot in able)
    return PendingJob("waiting" if taken else "offline", stacks)


def _progress(job: JobRow) -> str:
    progress = {"queued": "is queued", "leased": "is running"}.get(job.state, f"gave no answer: {job.error}")
    return f"The bisection of {job.head[:7]} on {job.hardware.label} {progress}."


def _replies(connection: Connection, target: Target) -> list[str]:
    """The replies to this commit's commands. Approvals and acceptances stay, however many others follow."""
    commands = repositories.commands_of(connection, target.repository, target.pr) if target.pr else []
    on_head = [command for command in commands if command.head == target.head]
    ranked = sorted(on_head, key=lambda command: command.verb in ("ok", "accept"))
    return list(dict.fromkeys(command.reply for command in ranked))[-MAX_REPLIES:]


@dataclass(frozen=True)
class _Post:
    """What to post to GitHub."""

    digest: str  # of everything that it depends on
    check: Check | None
    comment: str


@dataclass
class CheckPublisher:
    service: Service
    github: GitHub
    leader: LeaderLease
    repository: str

    def publish(self, subject: str) -> None:
        kind, _, name = subject.partition("/")
        with self.service.database.reading() as connection:
            if kind == "pr":
                affected = targets.of_pull(connection, self.repository, int(name))
            else:
                affected = [row for row in targets.at(connection, self.repository, name) if not row.pr]
        for target in sorted(affected, key=lambda target: target.state == "superseded"):
            if target.state != "superseded" or target.check.get("state") in _UNFINISHED:
                self._publish(target)

    def _publish(self, target: Target) -> None:
        with self.service.database.reading() as connection:
            if not (post := self._prepare(connection, target)):
                return
        state = post.check.state if post.check else None
        if post.check:
            self._record_check(target, state="unknown")  # a write may succeed though its reply is lost
            with self.leader.posting():
                self.github.set_check(self.repository, target.head, post.check)
        self._record_check(target, state=state)
        if not target.pr or target.state == "superseded" or self._comment(target, target.pr, post.comment):
            self._record_check(target, state=state, said=post.digest)

    def _prepare(self, connection: Connection, target: Target) -> _Post | None:
        """None if nothing has changed. A draft that was never tested gets no check."""
        same_commit = targets.at(connection, self.repository, target.head)
        sharing = [other for other in same_commit if other.state == "current"]
        involved = {other.number: other for other in (*sharing, target)}
        status_of = partial(commit_status, connection, self.service.settings, settled=self.leader.settled)
        statuses = {number: status_of(other) for number, other in involved.items()}
        status, settings = statuses[target.number], self.service.settings
        has_check = target.state == "current" or target.check.get("state")
        digest = hashlib.sha256(repr((statuses, target.state, settings.public_url)).encode()).hexdigest()
        if digest == target.check.get("said") or not (has_check or status.notes or status.bisections):
            return None
        # A commit has one check, even if it heads several pull requests. Each has its own comment.
        decisions = {other.target: other.decision(connection) for other in statuses.values()}
        candidates = [statuses[other.number] for other in sharing] or [status]
        decider = worst_target({other.target: decisions[other.target].state for other in candidates})
        deciding_status = next(other for other in candidates if other.target == decider)
        texts = deciding_status.report(connection, decisions[decider], settings)
        details = settings.page(self.repository, "commits", target.head)
        check = Check(decisions[decider].state, texts.title, texts.summary, details)
        if deciding_status is not status:
            differs = decisions[decider].state != decisions[status.target].state
            notes = note_on_sharing(status.target, decider) if differs else []
            texts = status.report(connection, decisions[status.target], settings, notes)
        return _Post(digest, check if has_check else None, texts.comment)

    def _comment(self, target: Target, pr: int, body: str) -> bool:
        with self.service.database.reading() as connection:
            known = repositories.comment_id(connection, self.repository, pr)
        with self.leader.posting():
            comment = self.github.set_comment(self.repository, pr, body, commit=target.head, known_id=known)
        with self.leader.transaction() as connection:
            if comment:
                repositories.store_comment_id(connection, self.repository, pr, comment)
            else:  # the pull request has a newer commit that we have not seen yet
                tasks.add(connection, Task(self.repository, "pull", str(pr)))
        return comment is not None

    def _record_check(self, target: Target, **check: str | None) -> None:
        with self.leader.transaction() as connection:
            targets.change(connection, target, check=check)
