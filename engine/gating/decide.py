"""The state of the one required check. It starts from what a commit owes, and passes once all of it is met.

A commit owes a pass on each required card, an answer from each listed runner, and a result for each part of
the project. With no required card, each runner owes a pass. A failure on any card blocks, and no later pass
erases it. Any job that is running is waited for, since it may yet fail.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from gate.engine.gating.eligibility import (
    WHY_EXCLUDED,
    EligibleRun,
    Exclusion,
    StackFilter,
    devices_of,
    exclusion_reason,
)
from gate.engine.gating.policy import CardRequirement, Policy, accepting
from gate.engine.records import DeclaredPart, ExitCode, Gap, Run, Stack

CheckState = Literal["success", "failure", "pending", "approval", "no_answer"]
JobState = Literal["running", "waiting", "approval", "offline", "given_up", "unreadable"]
ObligationState = Literal["passed", "failed", "no_answer", "missing"] | JobState
ObligationKind = Literal["card", "runner", "part", "any"]
_NEAREST_FIRST: tuple[JobState, ...] = ("running", "waiting", "approval", "offline")


@dataclass(frozen=True)
class PendingJob:
    """A job that has brought no run."""

    state: JobState
    stacks: Sequence[Stack] = ()  # of its card; with none, it may turn out to be any card
    reason: str = ""
    name: str = ""  # of its runner, for when the card is not known
    only: str = ""  # the label of the required card for which it waits, when no runner has that

    @property
    def may_come(self) -> bool:
        return self.state in _NEAREST_FIRST

    def may_meet(self, required: CardRequirement) -> bool:
        if self.only:
            return self.only == required.label
        return any(map(required.met_by, self.stacks)) if self.stacks else self.may_come


@dataclass(frozen=True)
class RunnerStatus:
    """A machine that was asked to test the commit. For a server, it is a kind of card with its drivers.

    A `listed` one always owes an answer. It and an `offered` one owe a pass if no card is required.
    An `optional` one owes nothing.
    """

    name: str
    duty: Literal["listed", "offered", "optional"]
    runs: Sequence[Run] = ()
    jobs: Sequence[PendingJob] = ()


@dataclass(frozen=True)
class ObligationStatus:
    """How an obligation, or one stack, stands."""

    status: ObligationState
    reason: str = ""
    run: Run | None = None


@dataclass(frozen=True)
class Obligation:
    """Something that a commit owes. With no card and no runner to name, it owes `any` passing run."""

    kind: ObligationKind
    label: str
    standing: ObligationStatus


@dataclass(frozen=True)
class Decision:
    commit: str
    state: CheckState
    policy: Policy
    obligations: list[Obligation]
    stacks: list[tuple[Stack, ObligationStatus]]  # each that a run reached
    runs: list[Run]  # those that still speak, with acceptances applied
    owed: list[PendingJob]
    excluded: list[tuple[Run, Exclusion]]
    problems: list[Gap]

    @property
    def unmet(self) -> list[Obligation]:
        return [one for one in self.obligations if one.standing.status != "passed"]

    @property
    def exit_code(self) -> ExitCode:
        return {"success": ExitCode.GOOD, "failure": ExitCode.FAILED}.get(self.state, ExitCode.NO_ANSWER)


def decide(
    commit: str,
    policy: Policy,
    runners: Sequence[RunnerStatus],
    *,
    is_change: bool = False,
    accepted: Sequence[str] = (),
    other_bases: Collection[str] = (),
    problems: Sequence[Gap] = (),
) -> Decision:
    """`accepted` holds -k expressions, of which "" takes everything. What a run accepts itself is dropped.

    A comparison with one of the `other_bases` does not count. Any of the `problems` rules out success.
    """
    received = [_RunnerResults(runner, [], []) for runner in runners]
    for one in received:
        for run in one.runner.runs:
            if reason := exclusion_reason(run, commit, is_change=is_change, other_bases=other_bases):
                one.excluded.append((run, reason))
            else:
                one.evidence.append(EligibleRun(accepting(run, accepted), policy))
    everything = _RunnerResults(
        RunnerStatus("", "optional", jobs=[job for runner in runners for job in runner.jobs]),
        [evidence for one in received for evidence in one.evidence],
        [pair for one in received for pair in one.excluded],
    )
    obligations = list(_obligations(policy, received, everything))
    runs, jobs = [one.run for one in everything.evidence], list(everything.runner.jobs)
    reached = {device.stack.digest: device.stack for run in runs for device in run.devices}
    stacks = [(stack, found) for stack in reached.values() if (found := everything.standing_on(stack.__eq__))]
    telling = {id(one.standing.run) for one in obligations} | {id(one.run) for _, one in stacks}
    speaking = {run.id: run for run in runs if run.failed or id(run) in telling or not run.devices}
    problems = [*(Gap(kind="policy_unreadable", message=one) for one in policy.problems), *problems]
    state = _state(obligations, runs, jobs, problems)
    return Decision(
        commit,
        state,
        policy,
        obligations,
        stacks,
        list(speaking.values()),
        jobs,
        everything.excluded,
        problems,
    )


def _state(
    obligations: list[Obligation], runs: list[Run], jobs: list[PendingJob], problems: list[Gap]
) -> CheckState:
    states, statuses = {job.state for job in jobs}, {one.standing.status for one in obligations}
    if any(run.failed for run in runs):
        return "failure"
    if "approval" in states:
        return "approval"
    if states & {"running", "waiting"}:
        return "pending"
    if problems:
        return "no_answer"
    if statuses == {"passed"}:
        return "success"
    return "pending" if statuses - {"passed"} == {"offline"} else "no_answer"


def _obligations(
    policy: Policy, received: list["_RunnerResults"], everything: "_RunnerResults"
) -> Iterator[Obligation]:
    for card in policy.required:
        yield Obligation("card", card.label, everything.pass_on(card))
    for one in received:
        if not policy.required and one.runner.duty != "optional":
            yield Obligation("runner", one.runner.name, one.any_pass())
        elif one.runner.duty == "listed":
            yield Obligation("runner", one.runner.name, one.delivery())
    if not policy.required and all(one.runner.duty == "optional" for one in received):
        yield Obligation("any", "any runner", everything.any_pass())
    for part in dict.fromkeys(part for one in everything.evidence for part in one.run.declared):
        if part.backend not in policy.optional_backends:
            yield Obligation("part", part.label, everything.result_for(part))


@dataclass(frozen=True)
class _RunnerResults:
    """What has come from one runner, or from all of them."""

    runner: RunnerStatus
    evidence: list[EligibleRun]
    excluded: list[tuple[Run, Exclusion]]

    def standing_on(self, chosen: StackFilter) -> ObligationStatus | None:
        reaching = ((one, devices_of(one.run, chosen)) for one in self.evidence)
        return _best([_standing(one, devices) for one, devices in reaching if devices])

    def pass_on(self, card: CardRequirement) -> ObligationStatus:
        excluded = [why for run, why in self.excluded if devices_of(run, card.met_by)]
        jobs = [job for job in self.runner.jobs if job.may_meet(card)]
        return _awaiting(self.standing_on(card.met_by), jobs, excluded)

    def any_pass(self) -> ObligationStatus:
        return self._of_runner([_standing(one, devices_of(one.run, lambda _: True)) for one in self.evidence])

    def delivery(self) -> ObligationStatus:
        """Whether it has an answer on some device. A machine on which nothing can run has none to give."""
        standings = []
        for one in self.evidence:
            if all(gap.kind == "nothing_tested" for gap in one.gaps):
                standings.append(ObligationStatus("passed"))
            else:
                each_device = [{device.id} for device in one.run.devices] or [set()]
                standings += [_standing(one, devices) for devices in each_device]
        return self._of_runner(standings)

    def _of_runner(self, standings: list[ObligationStatus]) -> ObligationStatus:
        """A file that cannot be read may have held a failure, so no earlier pass makes up for it."""
        for job in self.runner.jobs:
            if job.state == "unreadable" and self.runner.duty != "optional":
                return ObligationStatus(job.state, job.reason)
        return _awaiting(_best(standings), self.runner.jobs, [why for _, why in self.excluded])

    def result_for(self, part: DeclaredPart) -> ObligationStatus:
        ran = [_standing(one, {device}) for one in self.evidence for device in one.devices_that_ran(part)]
        standing = _awaiting(_best(ran), [job for job in self.runner.jobs if job.may_come], [])
        if standing.status != "missing":
            return standing
        untested = (untested for one in self.evidence for untested in one.run.untested)
        return ObligationStatus(
            "missing", next((one.reason for one in untested if one.backend == part.backend), "")
        )


def _standing(evidence: EligibleRun, devices: set[str]) -> ObligationStatus:
    if evidence.fails_on(devices):
        return ObligationStatus("failed", run=evidence.run)
    if gap := evidence.gap_on(devices):
        return ObligationStatus("no_answer", gap.message, evidence.run)
    return ObligationStatus("passed", run=evidence.run)


def _best(standings: list[ObligationStatus]) -> ObligationStatus | None:
    """A failure stands, a pass outranks no answer, and a newer run outranks an older one."""

    def rank(one: ObligationStatus) -> tuple[bool, bool, bool, float]:
        whole, time_s = (not one.run.is_partial, one.run.started_at.timestamp()) if one.run else (True, 0.0)
        return one.status == "failed", one.status == "passed", whole, time_s

    return max(standings, key=rank, default=None)


def _awaiting(
    standing: ObligationStatus | None, jobs: Sequence[PendingJob], excluded: list[Exclusion]
) -> ObligationStatus:
    """Until the runs give an answer, the job that is nearest to giving one speaks."""
    if standing and standing.status != "no_answer":
        return standing
    if coming := [job for job in jobs if job.may_come]:
        nearest = min(coming, key=lambda job: _NEAREST_FIRST.index(job.state))
        return ObligationStatus(nearest.state, nearest.reason)
    if standing:
        return standing
    if jobs:
        return ObligationStatus(jobs[0].state, jobs[0].reason)
    return ObligationStatus(
        "missing", f"its run does not count: {WHY_EXCLUDED[excluded[0]]}" if excluded else ""
    )
