"""How a commit stands, from the job table, and the report that follows from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from sqlalchemy import Connection

from gate.checks.evaluate import evaluate
from gate.checks.target import CheckTarget
from gate.db.runs import load_in
from gate.db.service import jobs, offers, pulls, repositories, tables, targets
from gate.db.service.jobs import WHY_STOPPED, JobRow
from gate.db.service.offers import OfferedSlot
from gate.db.service.targets import Retired, Target
from gate.engine.gating import Decision, PendingJob, RunnerStatus
from gate.engine.policy import Policy
from gate.engine.records import Gap, Stack
from gate.engine.rigs import HardwareConfig
from gate.reports.pull_request import CheckReport, report
from gate.reports.pull_request_findings import Links
from gate.service.planning import accepted, check_target, needs_approval
from gate.service.settings import ServerSettings

MAX_REPLIES, MAX_BISECTIONS = 6, 3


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
    known = offers.listing(connection, within_s=settings.forget_s)
    offered = offers.rigs(known, target.repository, fork=target.fork)
    waits = settled and any(job.state == "queued" for job in own)
    up = offers.listing(connection, within_s=settings.lease_s) if waits else known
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
    given = pulls.given(connection, target.repository, target.pr) if target.pr else []
    own = [one for one in given if one.head == target.head]
    ranked = sorted(own, key=lambda one: one.verb in ("ok", "accept"))
    return list(dict.fromkeys(one.reply for one in ranked))[-MAX_REPLIES:]
