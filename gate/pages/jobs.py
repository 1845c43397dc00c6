"""The queue, and the page of a job."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from pydantic import ValidationError
from sqlalchemy import Connection

from gate.checks.commit_status import RunnerLimits, able_slots, accepted, job_decision
from gate.db.rows import load_in
from gate.db.server import jobs, runners, targets, tasks
from gate.db.server.jobs import OPEN, JobRow
from gate.db.server.runners import OfferedSlot
from gate.db.server.tables import now
from gate.engine.bisect.records import CommitBisection
from gate.engine.gating.jobs import HardwareConfig
from gate.engine.records import ExitCode
from gate.engine.text import counted, listed
from gate.pages.dashboard import Dashboard
from gate.pages.page import (
    NUMBER,
    TONES,
    Answer,
    Page,
    PageNotFound,
    commit_link,
    duration,
    in_repository,
    pull_link,
    run_link,
    timestamp,
)
from gate.reports import bisect, drift
from gate.reports.document import Coloured, Link, Section, Table
from gate.reports.pull_request import title_of
from gate.runners.parsers.results import shorten

MAX_OPEN, MAX_FINISHED = 1000, 50
MAX_LINE_CHARS = 200
_RESULTS: dict[int, str] = {ExitCode.GOOD: "passed", ExitCode.FAILED: "failed"}


def queue_page(connection: Connection, limits: RunnerLimits, repositories: Sequence[str]) -> Page:
    slots = slots_serving(connection, limits, repositories)
    counts, tables = jobs.count_by_state(connection, repositories, OPEN), []
    listed_jobs: dict[str, list[JobRow]] = {
        state: jobs.in_state(connection, repositories, state, MAX_OPEN) for state in OPEN
    }
    for state, title in (("leased", "Running"), ("queued", "Waiting")):
        if counts[state] > MAX_OPEN:
            title += f" (the newest {MAX_OPEN:,})"
        tables.append(table(connection, limits, title, listed_jobs[state]))
    finished = jobs.last_finished(connection, repositories, MAX_FINISHED)
    tables += [_runners_table(slots, limits), table(connection, limits, "Recently finished", finished)]
    notes = ["Checks are delayed by GitHub's rate limit."] if tasks.is_paused(connection) else []
    up = [slot for slot in slots if slot.silent_s < limits.lease_s]
    line = f"{counted(counts['leased'], 'job')} running, and {counts['queued']:,} waiting."
    if stuck := list(dict.fromkeys(job.card for job in listed_jobs["queued"] if not able_slots(job, up))):
        line += f" No runner is up for {listed(stuck, most=4)}."
    verdict: Answer = ("yellow" if stuck else "plain", line)
    return Page(
        "Queue", [Section("", notes, tables)], [verdict], {"Cards up": f"{len(up):,} of {len(slots):,}"}
    )


def table(
    connection: Connection, limits: RunnerLimits, title: str, shown: Sequence[JobRow], *, brief: bool = False
) -> Table:
    """A `brief` one is for a page that names the commit already."""
    now_s, queue = now(connection), _Queue(connection, limits)
    is_mixed = len({job.repository for job in shown}) > 1
    rows = []
    for job in shown:
        links = [pull_link(job.pr), commit_link(job.head), run_link(job.run) if job.run else ""]
        pr, commit, run = (_from_anywhere(job, link) for link in links)
        rows.append(
            [
                in_repository(job.repository, f"Job {job.number}", "jobs", str(job.number)),
                *(_result(connection, job), job.card, job.driver, job.kind),
                in_repository(job.repository, job.repository) if is_mixed else "",
                *(("", "") if brief else (pr, commit)),
                *(_time(job, now_s), job.runner_name or "", run),
                queue.why_waiting(job) if job.state == "queued" else _note(job),
            ]
        )
    columns = [
        "Job",
        "State",
        "Card",
        "Driver",
        "Kind",
        "Repository",
        "PR",
        "Commit",
        "When",
        "Runner",
        "Run",
    ]
    return Table(title, [*columns, "Why"], rows).trimmed()


def _from_anywhere(job: JobRow, cell: str) -> str:
    return in_repository(job.repository, cell, *cell.target) if isinstance(cell, Link) else cell


def _result(connection: Connection, job: JobRow) -> str:
    if job.bisection or not job.run:
        return "running" if job.state == "leased" else job.state
    exit_code, target = job.exit_code, job.exit_code != ExitCode.GOOD and targets.find(connection, job.target)
    if exit_code is None or (target and accepted(connection, target)):  # an acceptance may have come since
        exit_code = _ending(connection, job)[0]
    return _RESULTS.get(exit_code) or Coloured.like("no_answer", "no answer")


def _ending(connection: Connection, job: JobRow) -> tuple[ExitCode, str]:
    """The verdict of a job that has a run."""
    run = load_in(connection, job.run or "", samples=False)
    assert run is not None
    if run.drift:
        return run.exit_code, drift.on_cards(run)
    decision = job_decision(connection, job, run)
    return decision.exit_code, title_of(decision)


def _note(job: JobRow) -> str:
    attempt = f"attempt {job.attempts}" if job.attempts > 1 else ""
    return "; ".join(part for part in (_gist(job.error), job.reason, attempt) if part)


def _gist(error: str) -> str:
    """An error's first and last lines, since a log has its cause at the end."""
    first, *rest = error.strip().splitlines() or [""]
    return " … ".join(shorten(line, MAX_LINE_CHARS) for line in (first, *rest[-1:]))


def _time(job: JobRow, now_s: float) -> str:
    if job.state not in OPEN:
        return timestamp(job.finished_s)
    since_s = job.started_s if job.state == "leased" and job.started_s else job.created_s
    return f"for {duration(now_s - since_s)}"


class _Queue:
    """What keeps jobs waiting. It tells nothing of other repositories, which may be private."""

    def __init__(self, connection: Connection, limits: RunnerLimits) -> None:
        self._connection, self._limits = connection, limits
        self._open: dict[str, list[JobRow]] = {}  # by repository

    @cached_property
    def _slots(self) -> list[OfferedSlot]:
        return runners.offered_slots(self._connection, within_s=self._limits.forget_s)

    def why_waiting(self, job: JobRow) -> str:
        if not (able := able_slots(job, self._slots)):
            return (
                f"no runner{' that takes forks' if job.fork else ''} offers {job.hardware.label or job.card}"
            )
        if not (up := [slot for slot in able if slot.silent_s < self._limits.lease_s]):
            last = min(able, key=lambda slot: slot.silent_s)
            return f"its runner {last.runner_name} has been offline for {duration(last.silent_s)}"
        if job.repository not in self._open:
            in_states = (jobs.in_state(self._connection, [job.repository], state, MAX_OPEN) for state in OPEN)
            self._open[job.repository] = [other for in_state in in_states for other in in_state]
        rivals = [other for other in self._open[job.repository] if other.rig == job.rig]
        ahead = sum(other.state == "leased" or other.number < job.number for other in rivals)
        names = listed(list(dict.fromkeys(slot.runner_name for slot in up)), most=3)
        return (
            f"it is behind {counted(ahead, 'job')} on {names}"
            if ahead
            else f"it is next when {names} is free"
        )


def job_page(dashboard: Dashboard, number: str) -> Page:
    connection = dashboard.connection
    job = jobs.find(connection, int(number)) if NUMBER.fullmatch(number) else None
    if not job or job.repository != dashboard.repository:
        raise PageNotFound("This repository has no such job.")
    return Page(
        f"Job {job.number}",
        list(bisection_sections(job)),
        [_answer(dashboard, job)],
        summary={
            "Kind": job.kind,
            "Card": job.card,
            "Driver": job.driver,
            "Pull request": pull_link(job.pr),
            "Commit": commit_link(job.head),
            "Run": run_link(job.run) if job.run else "",
            "Runner": job.runner_name or "",
            "Attempts": str(job.attempts or ""),
            "Queued": timestamp(job.created_s),
            "Because": job.reason,
            "Started": timestamp(job.started_s),
            "Ended": timestamp(job.finished_s),
        },
        listings={"The whole error": job.error if job.state == "error" else ""},
    )


def _answer(dashboard: Dashboard, job: JobRow) -> Answer:
    since = _time(job, now(dashboard.connection))
    if job.state == "queued":
        return (
            "yellow",
            f"Waiting {since}: {_Queue(dashboard.connection, dashboard.limits).why_waiting(job)}.",
        )
    if job.state == "leased":
        return "plain", f"Running {since} on {job.runner_name}."
    if job.run:
        exit_code, title = _ending(dashboard.connection, job)
        return TONES[exit_code], title
    if job.bisection:
        return "plain", next(bisection_sections(job)).title
    return "yellow", f"{'Cancelled' if job.state == 'cancelled' else 'No answer'}: {_gist(job.error)}"


def bisection_sections(job: JobRow) -> Iterator[Section]:
    try:
        yield from (
            bisect.commits_document(CommitBisection.model_validate(job.bisection)) if job.bisection else ()
        )
    except (ValidationError, IndexError):
        yield Section(f"The bisection of job {job.number} could not be read")


def slots_serving(
    connection: Connection, limits: RunnerLimits, repositories: Sequence[str]
) -> list[OfferedSlot]:
    """The slots that serve these repositories. The others may belong to a private one, so stay hidden."""
    offered = runners.offered_slots(connection, within_s=limits.forget_s)
    return [slot for slot in offered if set(repositories) & set(slot.repositories)]


def _runners_table(slots: Sequence[OfferedSlot], limits: RunnerLimits) -> Table:
    rows = []
    for slot in slots:
        hardware, forks = HardwareConfig.of(slot.stacks), "yes" if slot.takes_forks else "no"
        backends = ", ".join(dict.fromkeys(stack.backend for stack in hardware.stacks))
        state = "up" if slot.silent_s < limits.lease_s else f"offline for {duration(slot.silent_s)}"
        rows.append([slot.runner_name, hardware.card, hardware.driver, backends, state, forks])
    columns = ["Runner", "Card", "Driver", "Backends", "State", "Takes forks"]
    return Table("Runners", columns, rows, "None has connected yet.")
