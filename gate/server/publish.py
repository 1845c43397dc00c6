"""How a commit stands, from the job table, and the report that follows from it.

The outbox's work. It posts how things stand now, so a late or repeated task cannot say anything old.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from sqlalchemy import Connection

from gate.checks.evaluate import CheckTarget, deciding, evaluate, note_on_sharing
from gate.db.rows import load_in
from gate.db.server import jobs, repositories, tables, targets, tasks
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
    """All that a report depends on. It is cheap to gather, since runs appear only by their ids."""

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
            replace(runner, runs=[run for one in ids if (run := load_in(connection, one))])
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
        links = Links(
            case=lambda _, name: (
                (repositories.has_case(connection, repository, name) and page("cases", name)) or None
            ),
            run=lambda run: page("runs", run.id) or None,
            pages=pages if settings.public_url else {},
        )
        return report(decision, links, bisections=self.bisections, notes=[*notes, *self.notes])


def commit_status(
    connection: Connection, settings: ServerSettings, target: Target, *, settled: bool = True
) -> CommitStatus:
    """Until the server has `settled`, every runner that it remembers counts as up."""
    own, unapproved = jobs.of_target(connection, target.number), needs_approval(connection, target)
    known = offered_slots(connection, within_s=settings.forget_s)
    offered = hardware_configs(known, target.repository, fork=target.fork)
    waits = settled and any(job.state == "queued" for job in own)
    up = offered_slots(connection, within_s=settings.lease_s) if waits else known
    earlier = [job.run for job in _of_earlier_pulls(connection, target) if job.run]
    cut_short = unapproved or not own or any(job.stop_reason in get_args(Retired) for job in own)
    if target.event == "main" and any(job.state in ("leased", "done") for job in own):
        cut_short = False  # a newer commit cancels only what was queued, and a required card shows as missing
    problems = []
    if target.state != "current" and cut_short and target.check.get("state") != "success":
        problems.append(Gap(kind="stopped", message=WHY_STOPPED[target.state]))
    awaits_approval = unapproved and target.state == "current"
    bisections = _bisections(connection, target)
    return CommitStatus(
        target=check_target(target),
        policy=Policy.model_validate(target.policy),
        runners=[*_runners(own, offered, up), (RunnerStatus("", "optional"), earlier)],
        approved=not awaits_approval,
        offered=[rig.stacks for rig in offered] if awaits_approval else [],
        accepted=accepted(connection, target),
        problems=problems,
        notes=[*_replies(connection, target), *(_progress(job) for job in bisections if not job.bisection)],
        bisections=[job.bisection for job in bisections if job.bisection],
    )


def _runners(
    own: Sequence[JobRow], offered: Sequence[HardwareConfig], up: Sequence[OfferedSlot]
) -> Iterator[tuple[RunnerStatus, list[str]]]:
    """One for each kind of card that was given a job. A card that is no longer offered owes nothing."""
    keys = {rig.key for rig in offered}
    for identity in dict.fromkeys(job.identity for job in own):
        its = [job for job in own if job.identity == identity]
        name = HardwareConfig.of(its[0].stacks).label or its[0].card
        owed = [replace(_owed(job, up), name=name if job.rig else "") for job in _outstanding(its)]
        runner = RunnerStatus(name, "offered" if identity in keys else "optional", jobs=owed)
        yield runner, [job.run for job in its if job.run]


def _of_earlier_pulls(connection: Connection, target: Target) -> Iterator[JobRow]:
    """Opening another pull request for the same commit and branch does not erase a failure."""
    for other in targets.at(connection, target.repository, target.head) if target.pr else ():
        if other.pr and other.branch == target.branch and other.number < target.number:
            yield from jobs.of_target(connection, other.number)


def _outstanding(own: Sequence[JobRow]) -> Iterator[JobRow]:
    """A job that came to nothing no longer counts once its card has had another."""
    counted = [job for job in own if job.state != "cancelled"]
    newest = {job.identity: job for job in counted}
    for job in counted:
        if job.state in jobs.OPEN or (job.state != "done" and newest[job.identity] is job):
            yield job


def _owed(job: JobRow, up: Sequence[OfferedSlot]) -> PendingJob:
    stacks = HardwareConfig.of(job.stacks).stacks
    if not job.rig:
        reason = "no runner that takes forks offers it" if job.fork else "no runner offers it"
        return PendingJob("offline" if job.state == "queued" else "given_up", reason=reason, only=job.card)
    if job.state == "leased":
        return PendingJob("running", stacks)
    if job.state != "queued":
        return PendingJob("given_up", stacks, job.error)
    able = (one for one in up if one.rig == job.rig and one.serves(job.repository, fork=job.fork))
    taken = any(not job.pinned or (one.runner, one.slot) == (job.runner, job.slot) for one in able)
    return PendingJob("waiting" if taken else "offline", stacks)


def _bisections(connection: Connection, target: Target) -> list[JobRow]:
    job = tables.jobs.c
    own = (job.repository == target.repository, job.pr == target.pr, job.kind == "bisect")
    return jobs.where(connection, *own, most=MAX_BISECTIONS) if target.pr else []


def _progress(job: JobRow) -> str:
    progress = {"queued": "is queued", "leased": "is running"}.get(job.state, f"gave no answer: {job.error}")
    return f"The bisection of {job.head[:7]} on {HardwareConfig.of(job.stacks).label} {progress}."


def _replies(connection: Connection, target: Target) -> list[str]:
    """Who approved and accepted this commit stays in view, however many commands follow."""
    given = repositories.commands_of(connection, target.repository, target.pr) if target.pr else []
    own = [one for one in given if one.head == target.head]
    ranked = sorted(own, key=lambda one: one.verb in ("ok", "accept"))
    return list(dict.fromkeys(one.reply for one in ranked))[-MAX_REPLIES:]


@dataclass(frozen=True)
class _Post:
    said: str  # a hash of all that it depends on
    check: Check | None
    comment: str


@dataclass
class CheckPublisher:
    service: Service
    github: GitHub
    turn: LeaderLease
    repository: str

    def publish(self, subject: str) -> None:
        kind, _, name = subject.partition("/")
        with self.service.database.reading() as connection:
            if kind == "pr":
                own = targets.of_pull(connection, self.repository, int(name))
            else:
                own = [one for one in targets.at(connection, self.repository, name) if not one.pr]
        for target in sorted(own, key=lambda one: one.state == "superseded"):
            if target.state != "superseded" or target.check.get("state") in _UNFINISHED:
                self._publish(target)

    def _publish(self, target: Target) -> None:
        with self.service.database.reading() as connection:
            if not (post := self._post(connection, target)):
                return
        state = post.check.state if post.check else None
        if post.check:
            self._note(target, state="unknown")  # a write may succeed though its reply is lost
            with self.turn.posting():
                self.github.set_check(self.repository, target.head, post.check)
        self._note(target, state=state)
        if not target.pr or target.state == "superseded" or self._comment(target, target.pr, post.comment):
            self._note(target, state=state, said=post.said)

    def _post(self, connection: Connection, target: Target) -> _Post | None:
        """None if there is no news. A draft that was never tested gets no check."""
        sharing = [
            one for one in targets.at(connection, self.repository, target.head) if one.state == "current"
        ]
        involved = {one.number: one for one in (*sharing, target)}
        settings, settled = self.service.settings, self.turn.settled
        found = {n: commit_status(connection, settings, one, settled=settled) for n, one in involved.items()}
        own, checked = found[target.number], target.state == "current" or target.check.get("state")
        said = hashlib.sha256(repr((found, target.state, settings.public_url)).encode()).hexdigest()
        if said == target.check.get("said") or not (checked or own.notes or own.bisections):
            return None
        decisions = {one.target: one.decision(connection) for one in found.values()}
        rivals = [found[one.number] for one in sharing] or [own]
        decider = deciding({one.target: decisions[one.target].state for one in rivals})
        speaker = next(one for one in rivals if one.target == decider)
        words = speaker.report(connection, decisions[decider], settings)
        details = settings.page(self.repository, "commits", target.head)
        check = Check(decisions[decider].state, words.title, words.summary, details)
        if speaker is not own:
            worse = decisions[decider].state != decisions[own.target].state
            notes = note_on_sharing(own.target, decider) if worse else []
            words = own.report(connection, decisions[own.target], settings, notes)
        return _Post(said, check if checked else None, words.comment)

    def _comment(self, target: Target, pr: int, body: str) -> bool:
        with self.service.database.reading() as connection:
            known = repositories.comment_id(connection, self.repository, pr)
        with self.turn.posting():
            comment = self.github.set_comment(self.repository, pr, body, commit=target.head, known_id=known)
        with self.turn.writing() as connection:
            if comment:
                repositories.keep_comment_id(connection, self.repository, pr, comment)
            else:  # there is a newer commit, of which we have not heard yet
                tasks.add(connection, Task(self.repository, "pull", str(pr)))
        return comment is not None

    def _note(self, target: Target, **check: str | None) -> None:
        with self.turn.writing() as connection:
            targets.change(connection, target, check=check)
