"""The page of a commit: its check, its matrix, and its jobs and runs."""

from collections.abc import Iterator, Sequence

from pydantic import ValidationError

from gate.db.service import jobs, tables, targets
from gate.db.service.sql import now
from gate.engine.bisection.answers import CommitBisection
from gate.reports import bisection
from gate.reports.documents import Section, Table, one_line
from gate.service.context import Service
from gate.service.pages import checks, history, lookups, queue
from gate.service.pages.page import Page, PageNotFound, commit_link

MIN_HASH = 4
MAX_CHECKS = 10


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
        work, now_s = jobs.where(connection, *own, most=queue.MAX_OPEN), now(connection)
        owed = targets.at(connection, repository, commit)[-MAX_CHECKS:]
        decided = [checks.check(connection, service.settings, target) for target in owed]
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


def _bisections(work: Sequence[jobs.JobRow]) -> Iterator[Section]:
    for job in (job for job in work if job.bisection):
        try:
            yield from bisection.document(CommitBisection.model_validate(job.bisection))
        except (ValidationError, IndexError):
            yield Section(f"The bisection of job {job.number} could not be read")
