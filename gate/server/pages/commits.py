"""The list of repositories, each repository's front page, and the page of a commit."""

from collections.abc import Iterator, Sequence

from pydantic import ValidationError
from sqlalchemy import Connection

from gate.db.server import jobs, targets
from gate.db.server.jobs import JobRow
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
from gate.server.pages.page import (
    Badge,
    Page,
    PageNotFound,
    Tone,
    commit_link,
    in_repository,
    nonempty,
    timestamp,
)
from gate.server.pages.runs import result_link, run_link
from gate.server.publish import commit_status
from gate.server.scheduler import accepted

MIN_HASH_DIGITS = 4
MAX_CHECKS = 10
_TONES: dict[CheckState, Tone] = {"success": "green", "failure": "red"}
_NOTHING_YET = "Nothing is recorded yet. The matrix fills as runners finish their jobs."


def home_page(connection: Connection, visible: Sequence[RepositoryRow], *, logged_in: bool) -> Page:
    rows = []
    for row in visible:
        counts = jobs.count_by_state(connection, [row.name], jobs.OPEN)
        link, visibility = in_repository(row.name, row.name), "private" if row.private else "public"
        polled = timestamp(row.polled_s) or "not yet"
        rows.append([link, visibility, f"{counts['leased']:,}", f"{counts['queued']:,}", polled])
    columns = ["Repository", "Visibility", "Jobs running", "Jobs waiting", "Last read from GitHub"]
    table = Table("", columns, rows, "Your token covers none." if logged_in else "None is public.")
    advice: list[str] = [] if logged_in else [Link.to("Log in to see private repositories.", "login")]
    return Page("Repositories", [Section("", tables=[table]), Section("", advice)])


def repository_page(service: Service, repository: str) -> Page:
    with service.database.reading() as connection:
        current = targets.current(connection, repository)
        runs = lookups.newest_runs(connection, repository)
    sections = history.matrix_sections(service.database, repository) or [Section("", [_NOTHING_YET])]
    tables = nonempty(_under_test(repository, current), history.runs_table(repository, runs))
    return Page(repository, [*sections, Section("", tables=tables)], repository)


def commit_page(service: Service, repository: str, spelling: str) -> Page:
    prefix = one_line(spelling).lower()
    with service.database.reading() as connection:
        commits = lookups.commits_like(connection, repository, prefix) if prefix else []
    if not commits or (len(prefix) < MIN_HASH_DIGITS and prefix not in commits):
        raise PageNotFound("Nothing is recorded for that commit. If it was just pushed, try again shortly.")
    if all(map(commits[-1].startswith, commits)):  # they are all abbreviations of the longest
        return _page(service, repository, commits[-1])
    if prefix in commits:
        return _page(service, repository, prefix)
    choices = Table("", ["Commit"], [[commit_link(repository, commit, digits=64)] for commit in commits])
    return Page("Several commits match", [Section("", tables=[choices])], repository)


def as_accepted(connection: Connection, run: Run) -> Run:
    """The run with today's acceptances, since a maintainer may have added one after it was stored."""
    job = jobs.of_run(connection, run.id)
    target = job and targets.find(connection, job.target)
    return accepting(run, accepted(connection, target)) if target else run


def _label(target: Target) -> str:
    if target.event == "pr":
        return f"PR #{target.pr} from a fork" if target.fork else f"PR #{target.pr}"
    return target.branch if target.event == "main" else f"The merge queue of {target.branch}"


def _last_posted(target: Target) -> str:
    state = target.check.get("state") or ""
    return {"approval": "needs approval", "unknown": "being posted"}.get(state, state.replace("_", " "))


def _check(connection: Connection, settings: ServerSettings, target: Target) -> tuple[Badge, Section]:
    """The target's required check, decided and worded as it is on GitHub."""
    status = commit_status(connection, settings, target)
    decision = status.decision(connection)
    name = _label(target) if target.state == "current" else f"{_label(target)} ({target.state})"
    notes = [*status.notes, *(f"A run does not count: {WHY_EXCLUDED[why]}." for _, why in decision.excluded)]
    notes += [f"Problem: {problem.message}." for problem in decision.problems]
    if decision.state == "approval":
        notes.append(f"To test it, someone with write access reads it and comments: /gate ok {target.head}")
    tables = nonempty(*_tables(decision))
    verdict = (_TONES.get(decision.state, "yellow"), f"{name} · {report(decision).title}")
    return verdict, Section(f"Check of {name}" if notes or tables else "", notes, tables)


def _tables(decision: Decision) -> Iterator[Table]:
    rows = [
        [result_link(run, index), result.outcome, place(run.stack_of(result)), shortened(result.reason or "")]
        for run, blamed in ((run, blamed_tests(run)) for run in decision.runs)
        for index, result in enumerate(run.results)
        if result.outcome in FAILING and (result.test, result.device) in blamed
    ]
    yield Table("Failures that block it", ["Test", "Outcome", "Where", "Reason"], rows)
    rows = [[row.label, *_cells(row.progress)] for row in decision.obligations if row.kind == "card"]
    yield Table("Required cards", ["Card", "Status", "Run", "Why"], rows)
    rows = [[row.label, *_cells(row.progress)] for row in decision.unmet if row.kind in ("runner", "part")]
    yield Table("Also required", ["What", "Status", "Run", "Why"], rows)
    rows = [[place(stack), stack.backend, *_cells(status)] for stack, status in decision.stacks]
    for job in decision.pending_jobs:
        status = ObligationStatus(job.state, job.reason)
        rows += [[place(stack), stack.backend, *_cells(status)] for stack in job.stacks]
    yield Table("The verdict of each card", ["Card", "Backend", "Status", "Run", "Why"], rows)


def _cells(status: ObligationStatus) -> list[str]:
    state = "not tested" if status.status in ("given_up", "missing") else status.status.replace("_", " ")
    return [state, run_link(status.run.id) if status.run else "", status.reason]


def _page(service: Service, repository: str, commit: str) -> Page:
    with service.database.reading() as connection:
        commit_jobs = jobs.of_commit(connection, repository, commit, limit=queue.MAX_OPEN)
        tables = [queue.job_table("Jobs", commit_jobs, now(connection))] if commit_jobs else []
        tables.append(history.runs_table(repository, lookups.runs_at(connection, repository, commit)))
        newest = targets.at(connection, repository, commit)[-MAX_CHECKS:]
        checks = [_check(connection, service.settings, target) for target in newest]
    sections = [
        *(section for _, section in checks),
        *history.matrix_sections(service.database, repository, commit),
        *_bisections(commit_jobs),
        Section("", tables=list(map(_without_commit_columns, tables))),
    ]
    title, verdicts = f"Commit {commit_link(repository, commit)}", [verdict for verdict, _ in checks]
    return Page(title, sections, repository, verdicts, {"Full hash": commit} if len(commit) >= 40 else {})


def _without_commit_columns(table: Table) -> Table:
    return table.without([n for n, column in enumerate(table.columns) if column in ("Repository", "Commit")])


def _bisections(commit_jobs: Sequence[JobRow]) -> Iterator[Section]:
    for job in (job for job in commit_jobs if job.bisection):
        try:
            yield from bisect.commits_document(CommitBisection.model_validate(job.bisection))
        except (ValidationError, IndexError):
            yield Section(f"The bisection of job {job.number} could not be read")


def _under_test(repository: str, current: Sequence[Target]) -> Table:
    main_then_newest = sorted(current, key=lambda target: (target.event != "main", -target.number))
    rows = [
        [_label(row), commit_link(repository, row.head), _last_posted(row), timestamp(row.created_s)]
        for row in main_then_newest
    ]
    return Table("Branches and pull requests", ["Tip of", "Commit", "Check on GitHub", "Since"], rows)
