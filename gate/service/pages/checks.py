"""The required check of a commit, decided and worded as it is on GitHub."""

from collections.abc import Iterator

from sqlalchemy import Connection

from gate.db.service import jobs, tables, targets
from gate.db.service.targets import Target
from gate.engine.acceptance import accepting
from gate.engine.eligibility import WHY_EXCLUDED
from gate.engine.gating import CheckState, Decision, ObligationStatus
from gate.engine.history.facts import shortened
from gate.engine.records import FAILING, Run
from gate.reports.documents import Section, Table
from gate.reports.phrases import place
from gate.reports.pull_request import report
from gate.reports.pull_request_findings import blamed_tests
from gate.service.pages.page import Badge, Tone, filled
from gate.service.pages.runs import result_link, run_link
from gate.service.planning import accepted
from gate.service.settings import ServerSettings
from gate.service.situations import commit_status

_TONES: dict[CheckState, Tone] = {"success": "green", "failure": "red"}
_WORDS = {"passed": "pass", "failed": "fail", "given_up": "not tested", "missing": "not tested"}


def subject(target: Target) -> str:
    if target.event == "pr":
        return f"PR #{target.pr}" + " from a fork" * target.fork
    return target.branch if target.event == "main" else f"The merge queue of {target.branch}"


def last_posted(target: Target) -> str:
    state = target.check.get("state") or ""
    words = {"success": "pass", "failure": "fail", "approval": "needs approval", "unknown": "being posted"}
    return words.get(state, state.replace("_", " "))


def check(connection: Connection, settings: ServerSettings, target: Target) -> tuple[Badge, Section]:
    found = commit_status(connection, settings, target)
    decision = found.decision(connection)
    name = subject(target) + f" ({target.state})" * (target.state != "current")
    notes = [*found.notes, *(f"A run does not count: {WHY_EXCLUDED[why]}." for _, why in decision.excluded)]
    notes += [f"Problem: {problem.message}." for problem in decision.problems]
    if decision.state == "approval":
        notes.append(f"To test it, someone with write access reads it and comments: /gate ok {target.head}")
    shown = filled(*_tables(decision))
    verdict = (_TONES.get(decision.state, "yellow"), f"{name} · {report(decision).title}")
    return verdict, Section(f"Check of {name}" * bool(notes or shown), notes, shown)


def _tables(decision: Decision) -> Iterator[Table]:
    rows = [
        [result_link(run, index), result.outcome, place(run.stack_of(result)), shortened(result.reason or "")]
        for run, blamed in ((run, blamed_tests(run)) for run in decision.runs)
        for index, result in enumerate(run.results)
        if result.outcome in FAILING and (result.test, result.device) in blamed
    ]
    yield Table("Failures that block it", ["Test", "Outcome", "Where", "Reason"], rows)
    rows = [[one.label, *_cells(one.standing)] for one in decision.obligations if one.kind == "card"]
    yield Table("Required cards", ["Card", "Status", "Run", "Why"], rows)
    rows = [[one.label, *_cells(one.standing)] for one in decision.unmet if one.kind in ("runner", "part")]
    yield Table("Also owed", ["What", "Status", "Run", "Why"], rows)
    owed = ((stack, ObligationStatus(job.state, job.reason)) for job in decision.owed for stack in job.stacks)
    rows = [[place(stack), stack.backend, *_cells(standing)] for stack, standing in (*decision.stacks, *owed)]
    yield Table("The verdict of each card", ["Card", "Backend", "Status", "Run", "Why"], rows)


def _cells(standing: ObligationStatus) -> list[str]:
    word, run = _WORDS.get(standing.status, standing.status.replace("_", " ")), standing.run
    return [word, run_link(run.id) if run else "", standing.reason]


def as_accepted(connection: Connection, run: Run) -> Run:
    """A maintainer may have accepted a slowdown since the run was stored."""
    for job in jobs.where(connection, tables.jobs.c.run == run.id):
        if target := targets.find(connection, job.target):
            run = accepting(run, accepted(connection, target))
    return run
