"""Where a commit's verdict is decided: `decide` turns its runs and jobs into the state of its check.

1. Merge shards, set aside the runs that do not count, and apply acceptances to the rest (eligibility.py).
2. List what the commit must have, and find the status of each such obligation (`_obligations`).
3. Combine those into one state (`_check_state`).

A failure on any card blocks, required or not, and no later pass erases it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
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
from gate.engine.gating.shards import merging
from gate.engine.records import DeclaredPart, ExitCode, Gap, Run, Stack

CheckState = Literal["success", "failure", "pending", "approval", "no_answer"]
JobState = Literal["running", "waiting", "approval", "offline", "given_up", "unreadable"]
ObligationState = Literal["passed", "failed", "no_answer", "missing"] | JobState
ObligationKind = Literal["card", "runner", "part", "any"]
# The states of a job that may still deliver a run, the soonest first.
_OPEN_STATES: tuple[JobState, ...] = ("running", "waiting", "approval", "offline")


@dataclass(frozen=True)
class PendingJob:
    """A job that has not delivered a run."""

    state: JobState
    stacks: Sequence[Stack] = ()  # its card's; with none, it may turn out to be any card
    reason: str = ""
    name: str = ""  # its runner's, for when the card is not known
    only: str = ""  # the label of the required card for which it waits, when no runner has that card

    @property
    def is_open(self) -> bool:
        return self.state in _OPEN_STATES

    def may_meet(self, required: CardRequirement) -> bool:
        if self.only:
            return self.only == required.label
        return any(map(required.met_by, self.stacks)) if self.stacks else self.is_open


@dataclass(frozen=True)
class RunnerStatus:
    """A machine that was asked to test the commit. For a server, it is a hardware config.

    A `listed` runner must always give an answer. If no card is required, a `listed` or `offered` runner
    must pass. Nothing is required of an `optional` one.
    """

    name: str
    duty: Literal["listed", "offered", "optional"]
    runs: Sequence[Run] = ()
    jobs: Sequence[PendingJob] = ()


@dataclass(frozen=True)
class ObligationStatus:
    """The status of an obligation or of a stack, with the run that it comes from."""

    status: ObligationState
    reason: str = ""
    run: Run | None = None


@dataclass(frozen=True)
class Obligation:
    """Something that a commit must have in order to pass."""

    kind: ObligationKind
    label: str
    progress: ObligationStatus


@dataclass(frozen=True)
class Decision:
    """A commit's verdict, with the evidence for it."""

    commit: str
    state: CheckState
    policy: Policy
    obligations: list[Obligation]
    stacks: list[tuple[Stack, ObligationStatus]]  # each stack that a run reached
    runs: list[Run]  # those that no other run supersedes, with acceptances applied
    pending_jobs: list[PendingJob]  # the jobs that have not delivered a run
    excluded: list[tuple[Run, Exclusion]]  # the runs that do not count
    problems: list[Gap]

    @property
    def unmet(self) -> list[Obligation]:
        return [obligation for obligation in self.obligations if obligation.progress.status != "passed"]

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
    """The verdict for a commit. `is_change` means that it needs a comparison, as a pull request does.

    `accepted` holds -k expressions, of which "" selects everything. What a run accepts itself is dropped.
    A comparison with one of the `other_bases` does not count. Any of the `problems` rules out success.
    """
    everything, by_runner = _Evidence(), []
    whole = merging([run for runner in runners for run in runner.runs])
    for runner in runners:
        evidence = _Evidence(jobs=list(runner.jobs))
        for run in {whole[run.id].id: whole[run.id] for run in runner.runs}.values():
            if reason := exclusion_reason(run, commit, is_change=is_change, other_bases=other_bases):
                evidence.excluded.append((run, reason))
            else:
                evidence.eligible.append(EligibleRun(accepting(run, accepted), policy))
        by_runner.append((runner, evidence))
        everything.add(evidence)

    obligations = list(_obligations(policy, by_runner, everything))
    # Every runner would find the same in the same two commits, so one that is busy need not be waited for.
    if harmless := next((e.run for e in everything.eligible if e.run.affects_nothing and not e.gaps), None):
        obligations = [Obligation("any", "any runner", ObligationStatus("passed", run=harmless))]
        everything.jobs = [job for job in everything.jobs if not job.is_open]
    runs = [eligible.run for eligible in everything.eligible]
    problems = [*(Gap(kind="policy_unreadable", message=text) for text in policy.problems), *problems]
    state = _check_state(obligations, runs, everything.jobs, problems)

    stacks = everything.status_of_each_stack()
    shown = _runs_to_show(runs, [o.progress for o in obligations] + [status for _, status in stacks])
    return Decision(
        commit, state, policy, obligations, stacks, shown, everything.jobs, everything.excluded, problems
    )


def _obligations(
    policy: Policy, by_runner: list[tuple[RunnerStatus, "_Evidence"]], everything: "_Evidence"
) -> Iterator[Obligation]:
    # A pass on each required card.
    for card in policy.required:
        yield Obligation("card", card.label, everything.pass_on(card))
    # An answer from each listed runner. With no required card, a pass from each runner that is not optional.
    for runner, evidence in by_runner:
        if not policy.required and runner.duty != "optional":
            yield Obligation("runner", runner.name, evidence.unreadable() or evidence.any_pass())
        elif runner.duty == "listed":
            yield Obligation("runner", runner.name, evidence.unreadable() or evidence.any_answer())
    # If that asks for nothing, a pass from any runner.
    if not policy.required and all(runner.duty == "optional" for runner, _ in by_runner):
        yield Obligation("any", "any runner", everything.any_pass())
    # A result, from any runner, for each part that the project declares.
    for part in dict.fromkeys(part for eligible in everything.eligible for part in eligible.run.declared):
        if part.backend not in policy.optional_backends:
            yield Obligation("part", part.label, everything.result_for(part))


def _check_state(
    obligations: list[Obligation], runs: list[Run], jobs: list[PendingJob], problems: list[Gap]
) -> CheckState:
    """The first rule that applies decides."""
    job_states = {job.state for job in jobs}
    statuses = {obligation.progress.status for obligation in obligations}
    if any(run.failed for run in runs):
        return "failure"
    if "approval" in job_states:
        return "approval"
    if job_states & {"running", "waiting"}:  # even an optional job may yet fail
        return "pending"
    if problems:
        return "no_answer"
    if statuses == {"passed"}:
        return "success"
    if statuses - {"passed"} == {"offline"}:  # the runner may come back
        return "pending"
    return "no_answer"


def _runs_to_show(runs: list[Run], statuses: list[ObligationStatus]) -> list[Run]:
    """The runs that failed, that a status comes from, or that reached no device."""
    cited = {id(status.run) for status in statuses}
    return list({run.id: run for run in runs if run.failed or id(run) in cited or not run.devices}.values())


@dataclass
class _Evidence:
    """What has come from one runner, or from all of them."""

    eligible: list[EligibleRun] = field(default_factory=list)
    excluded: list[tuple[Run, Exclusion]] = field(default_factory=list)
    jobs: list[PendingJob] = field(default_factory=list)

    def add(self, other: "_Evidence") -> None:
        self.eligible += other.eligible
        self.excluded += other.excluded
        self.jobs += other.jobs

    def pass_on(self, card: CardRequirement) -> ObligationStatus:
        excluded = [(run, why) for run, why in self.excluded if devices_of(run, card.met_by)]
        jobs = [job for job in self.jobs if job.may_meet(card)]
        return _overall(self._statuses_on(card.met_by), jobs, excluded)

    def any_pass(self) -> ObligationStatus:
        statuses = [_status(eligible, devices_of(eligible.run, lambda _: True)) for eligible in self.eligible]
        return _overall(statuses, self.jobs, self.excluded)

    def any_answer(self) -> ObligationStatus:
        """An answer on any one device will do. A machine on which nothing can run need not give one."""
        statuses = []
        for eligible in self.eligible:
            if all(gap.kind == "nothing_tested" for gap in eligible.gaps):
                statuses.append(ObligationStatus("passed"))
            else:
                each_device = [{device.id} for device in eligible.run.devices] or [set()]
                statuses += [_status(eligible, devices) for devices in each_device]
        return _overall(statuses, self.jobs, self.excluded)

    def unreadable(self) -> ObligationStatus | None:
        """A run file that cannot be read may have held a failure, so no earlier pass makes up for it."""
        job = next((job for job in self.jobs if job.state == "unreadable"), None)
        return ObligationStatus(job.state, job.reason) if job else None

    def result_for(self, part: DeclaredPart) -> ObligationStatus:
        statuses = [_status(e, {device}) for e in self.eligible for device in e.devices_that_ran(part)]
        open_jobs = [job for job in self.jobs if job.is_open]
        if statuses or open_jobs:
            return _overall(statuses, open_jobs, [])
        reasons = (u.reason for e in self.eligible for u in e.run.untested if u.backend == part.backend)
        return ObligationStatus("missing", next(reasons, ""))

    def status_of_each_stack(self) -> list[tuple[Stack, ObligationStatus]]:
        stacks = {device.stack.digest: device.stack for e in self.eligible for device in e.run.devices}
        return [(stack, max(self._statuses_on(stack.__eq__), key=_rank)) for stack in stacks.values()]

    def _statuses_on(self, chosen: StackFilter) -> list[ObligationStatus]:
        """The status of each run that reached one of the chosen stacks."""
        reached = ((eligible, devices_of(eligible.run, chosen)) for eligible in self.eligible)
        return [_status(eligible, devices) for eligible, devices in reached if devices]


def _status(eligible: EligibleRun, devices: set[str]) -> ObligationStatus:
    """What one run shows on these devices."""
    if eligible.fails_on(devices):
        return ObligationStatus("failed", run=eligible.run)
    if gap := eligible.gap_on(devices):
        return ObligationStatus("no_answer", gap.message, eligible.run)
    return ObligationStatus("passed", run=eligible.run)


def _rank(status: ObligationStatus) -> tuple[bool, bool, bool, float]:
    """A failure outranks a pass, and a pass no answer. Then a complete run wins, and then the newest."""
    run = status.run
    complete, time_s = (not run.is_partial, run.started_at.timestamp()) if run else (True, 0.0)
    return status.status == "failed", status.status == "passed", complete, time_s


def _overall(
    statuses: list[ObligationStatus], jobs: list[PendingJob], excluded: list[tuple[Run, Exclusion]]
) -> ObligationStatus:
    """One status from several runs. Until a run passes or fails, a job that is still open comes first."""
    best = max(statuses, key=_rank, default=None)
    if best and best.status != "no_answer":
        return best
    if open_jobs := [job for job in jobs if job.is_open]:
        soonest = min(open_jobs, key=lambda job: _OPEN_STATES.index(job.state))
        return ObligationStatus(soonest.state, soonest.reason)
    if best:
        return best
    if jobs:
        return ObligationStatus(jobs[0].state, jobs[0].reason)
    if excluded:
        _, why = excluded[0]
        return ObligationStatus("missing", f"its run does not count: {WHY_EXCLUDED[why]}")
    return ObligationStatus("missing")
