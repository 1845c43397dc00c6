"""The required check of a commit, decided and worded as it is on GitHub.

The page of a commit: its check, its matrix, and its jobs and runs.

The list of repositories, and the front page of each.
"""

from collections.abc import Iterator, Sequence

from pydantic import ValidationError
from sqlalchemy import Connection, func, select

from gate.db.server import tables, targets
from gate.db.server.jobs import JobRow, where
from gate.db.server.repositories import RepositoryRow
from gate.db.server.tables import now
from gate.db.server.targets import Target
from gate.engine.bisect.records import CommitBisection
from gate.engine.gating.decide import CheckState, Decision, ObligationStatus
from gate.engine.gating.eligibility import WHY_EXCLUDED
from gate.engine.gating.policy import accepting
from gate.engine.history.summary import shortened
from gate.engine.records import FAILING, Run
from gate.reports import bisect
from gate.reports.document import Link, Section, Table, one_line
from gate.reports.pull_request import report
from gate.reports.pull_request_findings import blamed_tests
from gate.reports.text import place
from gate.server.context import ServerSettings, Service
from gate.server.pages import history, lookups, queue
from gate.server.pages.page import Badge, Page, PageNotFound, Tone, commit_link, filled, in_repository, minute
from gate.server.pages.runs import result_link, run_link
from gate.server.publish import commit_status
from gate.server.scheduler import accepted

_WORDS = {"passed": "pass", "failed": "fail", "given_up": "not tested", "missing": "not tested"}


MIN_HASH = 4
MAX_CHECKS = 10


_NOTHING_YET = "Nothing is recorded yet. The matrix fills as runners finish their jobs."


_TONES: dict[CheckState, Tone] = {"success": "green", "failure": "red"}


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
    for job in where(connection, tables.jobs.c.run == run.id):
        if target := targets.find(connection, job.target):
            run = accepting(run, accepted(connection, target))
    return run


def commit_page(service: Service, repository: str, spelling: str) -> Page:
    start = one_line(spelling).lower()
    with service.database.reading() as connection:
        found = lookups.commits_like(connection, repository, start) if start else []
    if not found or (len(start) < MIN_HASH and start not in found):
        raise PageNotFound(
            "Nothing is recorded for that commit. If it was pushed just now, try again shortly."
        )
    if all(map(found[-1].startswith, found)):
        return _page(service, repository, found[-1])
    if start in found:
        return _page(service, repository, start)
    choices = Table("", ["Commit"], [[commit_link(repository, one, digits=64)] for one in found])
    return Page("Several commits begin so", [Section("", tables=[choices])], repository)


def _page(service: Service, repository: str, commit: str) -> Page:
    with service.database.reading() as connection:
        own = (tables.jobs.c.repository == repository, tables.jobs.c.head == commit)
        work, now_s = where(connection, *own, most=queue.MAX_OPEN), now(connection)
        owed = targets.at(connection, repository, commit)[-MAX_CHECKS:]
        decided = [check(connection, service.settings, target) for target in owed]
        listed = lookups.runs_at(connection, repository, commit)
    lists = [queue.job_table("Jobs", work, now_s)] * bool(work) + [
        history.runs_table("Runs", repository, listed)
    ]
    sections = [
        *(section for _, section in decided),
        *history.matrix_sections(service.database, repository, commit),
        *_bisections(work),
        Section("", tables=list(map(_without_the_obvious, lists))),
    ]
    title, verdicts = f"Commit {commit_link(repository, commit)}", [verdict for verdict, _ in decided]
    return Page(title, sections, repository, verdicts, facts={"Full hash": commit * (len(commit) >= 40)})


def _without_the_obvious(table: Table) -> Table:
    return table.without([n for n, column in enumerate(table.columns) if column in ("Repository", "Commit")])


def _bisections(work: Sequence[JobRow]) -> Iterator[Section]:
    for job in (job for job in work if job.bisection):
        try:
            yield from bisect.commits_document(CommitBisection.model_validate(job.bisection))
        except (ValidationError, IndexError):
            yield Section(f"The bisection of job {job.number} could not be read")


def home_page(connection: Connection, shown: Sequence[RepositoryRow], *, logged_in: bool) -> Page:
    jobs = tables.jobs.c
    counted = select(jobs.repository, jobs.state, func.count()).where(jobs.state.in_(("leased", "queued")))
    counts = {
        (name, state): n
        for name, state, n in connection.execute(counted.group_by(jobs.repository, jobs.state))
    }
    rows = [
        [
            *(in_repository(one.name, one.name), "private" if one.private else "public"),
            *(f"{counts.get((one.name, state), 0):,}" for state in ("leased", "queued")),
            minute(one.polled_s) or "not yet",
        ]
        for one in shown
    ]
    columns = ["Repository", "Visibility", "Jobs running", "Jobs waiting", "Last read from GitHub"]
    table = Table("", columns, rows, "This token covers none." if logged_in else "None is public.")
    advice: list[str] = [] if logged_in else [Link.to("Log in to see private repositories.", "login")]
    return Page("Repositories", [Section("", tables=[table]), Section("", advice)])


def repository_page(service: Service, repository: str) -> Page:
    with service.database.reading() as connection:
        current = targets.current(connection, repository)
        listed = lookups.newest_runs(connection, repository)
    sections = history.matrix_sections(service.database, repository) or [Section("", [_NOTHING_YET])]
    lists = [_under_test(repository, current), history.runs_table("Runs", repository, listed)]
    return Page(repository, [*sections, Section("", tables=[t for t in lists if t.rows])], repository)


def _under_test(repository: str, current: Sequence[targets.Target]) -> Table:
    rows = [
        [
            subject(target),
            commit_link(repository, target.head),
            last_posted(target),
            minute(target.created_s),
        ]
        for target in sorted(current, key=lambda target: (target.event != "main", -target.number))
    ]
    return Table(
        "Branches and pull requests", ["Tip of", "Commit", "Check on GitHub", "Since"], rows
    ).trimmed()
