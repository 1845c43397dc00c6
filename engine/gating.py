"""The state of the one required check, from what a commit is owed and what has come back.

Only tested-and-passed is success. A failure on any card blocks, and no later pass erases it. An optional
card is waited for while a runner that is up has its job, since it may yet fail; if it is offline or ends in
an error, the check goes on without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gate.engine import vouching
from gate.engine.acceptance import accepting
from gate.engine.records import ExitCode, Run, Stack
from gate.engine.required import Required

State = Literal["success", "failure", "pending", "approval", "no_answer"]
JobState = Literal["running", "waiting", "approval", "offline", "given_up"]
Status = Literal["passed", "failed", "no_answer", "missing"] | JobState
_NEAREST_FIRST: tuple[JobState, ...] = ("running", "waiting", "approval", "offline", "given_up")


@dataclass(frozen=True)
class Owed:
    """A job that has brought no run."""

    state: JobState
    stacks: Sequence[Stack] = ()  # of its card; with none, it may turn out to be any card
    reason: str = ""
    name: str = ""  # of its runner, for when the card is not known
    only: str = ""  # the label of the required card for which it waits, when no runner has that

    def may_meet(self, required: Required) -> bool:
        if self.only:
            return self.only == required.label
        return any(map(required.met_by, self.stacks)) if self.stacks else self.state != "given_up"


@dataclass(frozen=True)
class Standing:
    """How a required card, or one stack, stands."""

    status: Status
    reason: str = ""
    run: Run | None = None


@dataclass(frozen=True)
class Decision:
    commit: str
    state: State
    required: list[tuple[Required, Standing]]
    stacks: list[tuple[Stack, Standing]]  # each that a run reached
    runs: list[Run]  # those that still speak, with acceptances applied
    owed: list[Owed]
    ignored: list[tuple[Run, str]]  # with the reason
    problems: list[str]

    @property
    def exit_code(self) -> ExitCode:
        return {"success": ExitCode.GOOD, "failure": ExitCode.FAILED}.get(self.state, ExitCode.NO_ANSWER)


def decide(
    commit: str,
    required: Sequence[Required],
    runs: Sequence[Run],
    owed: Sequence[Owed] = (),
    *,
    accepted: Sequence[str] = (),
    problems: Sequence[str] = (),
) -> Decision:
    """`accepted` holds readable -k expressions, of which "" takes everything.

    Any of the `problems`, such as a policy that cannot be read, rules out success. A run that was narrowed
    with -k can fail the commit, but cannot pass it.
    """
    objections = [(run, vouching.objection(run, commit)) for run in runs]
    valid = [accepting(run, accepted) for run, objection in objections if not objection]
    ignored = [(run, objection) for run, objection in objections if objection]
    cards = [(card, _card(card, valid, owed, ignored)) for card in required]
    reached = {device.stack.digest: device.stack for run in valid for device in run.devices}
    stacks = [(stack, one) for stack in reached.values() if (one := _standing(valid, stack.__eq__))]
    telling = {id(standing.run) for _, standing in (*cards, *stacks)}
    speaking = [run for run in valid if run.failed or id(run) in telling or not run.devices]
    state = _state([standing.status for _, standing in cards], valid, owed, problems)
    return Decision(commit, state, cards, stacks, speaking, list(owed), ignored, list(problems))


def _standing(runs: Sequence[Run], chosen: vouching.Chooser) -> Standing | None:
    if not (run := vouching.most_telling(runs, chosen)):
        return None
    if vouching.fails_on(run, chosen):
        return Standing("failed", run=run)
    doubts = vouching.doubts(run, chosen)
    return Standing("no_answer", doubts[0], run) if doubts else Standing("passed", run=run)


def _card(card: Required, runs: list[Run], owed: Sequence[Owed], ignored: list[tuple[Run, str]]) -> Standing:
    standing = _standing(runs, card.met_by)
    if standing and standing.status != "no_answer":
        return standing
    jobs = sorted(
        (job for job in owed if job.may_meet(card)), key=lambda job: _NEAREST_FIRST.index(job.state)
    )
    if jobs and not (standing and jobs[0].state == "given_up"):
        return Standing(jobs[0].state, jobs[0].reason)
    objections = (
        f"its run does not count: {why}" for run, why in ignored if vouching.devices_of(run, card.met_by)
    )
    return standing or Standing("missing", next(objections, ""))


def _state(cards: list[Status], runs: list[Run], owed: Sequence[Owed], problems: Sequence[str]) -> State:
    jobs = {job.state for job in owed}
    if any(run.failed for run in runs):
        return "failure"
    if "approval" in jobs:
        return "approval"
    if jobs & {"running", "waiting"}:
        return "pending"
    if problems:
        return "no_answer"
    if cards:
        unmet = set(cards) - {"passed"}
        return "success" if not unmet else "pending" if unmet == {"offline"} else "no_answer"
    if any(not vouching.doubts(run, lambda stack: True) for run in runs):
        return "success"
    return "pending" if "offline" in jobs else "no_answer"
