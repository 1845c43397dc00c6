"""The list of repositories, and the front page of each."""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from gate.db.service import tables, targets
from gate.db.service.repositories import RepositoryRow
from gate.reports.documents import Link, Section, Table
from gate.service.context import Service
from gate.service.pages import checks, history, lookups
from gate.service.pages.page import Page, commit_link, in_repository, minute

_NOTHING_YET = "Nothing is recorded yet. The matrix fills as runners finish their jobs."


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
            checks.subject(target),
            commit_link(repository, target.head),
            checks.last_posted(target),
            minute(target.created_s),
        ]
        for target in sorted(current, key=lambda target: (target.event != "main", -target.number))
    ]
    return Table(
        "Branches and pull requests", ["Tip of", "Commit", "Check on GitHub", "Since"], rows
    ).trimmed()
