"""The page of a pull request, and the list of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from gate.db.server import jobs as stored_jobs
from gate.db.server import repositories, targets
from gate.db.server.targets import Target
from gate.pages import checks, jobs
from gate.pages.dashboard import Dashboard
from gate.pages.page import GITHUB, NUMBER, Page, PageNotFound, commit_link, nonempty, timestamp
from gate.reports.document import Coloured, Link, Section, Table

MAX_LISTED, MAX_PUSHES = 100, 20
_STATES = {"current": "open", "draft": "draft", "closed": "closed"}


@dataclass(frozen=True)
class Push:
    commit: str
    time_s: float
    target: Target | None = None  # on a server


@dataclass(frozen=True)
class ShownPull:
    pr: int
    title: str  # these three are empty unless GitHub was asked
    author: str
    state: str
    pushes: list[Push]  # newest first


def _pulls(dashboard: Dashboard, only: int | None = None) -> Iterator[ShownPull]:
    """Open ones first, and then the newest."""
    pulls = list(_served(dashboard, only)) if dashboard.served else []
    if not pulls and (only or not dashboard.served):  # an imported run may name one that a server never saw
        pulls = list(_recorded(dashboard))
    ordered = sorted(pulls, key=lambda pull: (pull.state == "closed", -pull.pr))
    return (pull for pull in ordered if only in (None, pull.pr))


def _served(dashboard: Dashboard, only: int | None) -> Iterator[ShownPull]:
    connection, repository = dashboard.connection, dashboard.repository
    if only:
        known = targets.of_pull(connection, repository, only)
    else:
        known = targets.newest_of_pulls(connection, repository, limit=MAX_LISTED)
    by_number: dict[int, list[Target]] = {}
    for target in sorted(known, key=lambda target: (target.state == "superseded", -target.number)):
        by_number.setdefault(target.pr or 0, []).append(target)
    rows = repositories.pulls_of(connection, repository, by_number)
    for pr, own in by_number.items():
        title, author = (rows[pr].title, rows[pr].author) if pr in rows else ("", "")
        pushes = [Push(target.head, target.created_s, target) for target in own]
        yield ShownPull(pr, title, author, _STATES.get(own[0].state, ""), pushes)


def _recorded(dashboard: Dashboard) -> Iterator[ShownPull]:
    times: dict[int, dict[str, float]] = {}
    for seen, _ in sorted(dashboard.history.codes, key=lambda pair: pair[0].last_run_s):
        code = seen.code
        if code.pr and code.commit and code.repository.lower() == dashboard.repository.lower():
            times.setdefault(code.pr, {})[code.commit] = seen.last_run_s
    for pr in times.keys() | {pull.number for pull in dashboard.pulls.values() if pull.state == "open"}:
        pushes = [Push(*pair) for pair in sorted(times.get(pr, {}).items(), key=lambda pair: -pair[1])]
        if not (pull := dashboard.pulls.get(pr)):
            yield ShownPull(pr, "", "", "closed" if dashboard.pulls else "", pushes)
            continue
        head = Push(pull.head, times.get(pr, {}).get(pull.head, pull.updated_at.timestamp()))
        state = "draft" if pull.draft and pull.state == "open" else pull.state
        yield ShownPull(
            pr, pull.title, pull.author, state, [head, *(p for p in pushes if p.commit != pull.head)]
        )


def _check_of(dashboard: Dashboard, push: Push) -> checks.ShownCheck | None:
    return checks.of_target(dashboard, push.target) if push.target else checks.of_runs(dashboard, push.commit)


def _verdict(dashboard: Dashboard, push: Push) -> str:
    """On a server, what was last posted is much quicker to read than the runs."""
    if push.target and (title := push.target.check.get("title")):
        state = push.target.check["state"]
    elif check := _check_of(dashboard, push):
        state, title = check.state, check.title
    else:
        return "Not tested"
    return Coloured.like(state if state in ("success", "failure") else "no_answer", title)


def table(dashboard: Dashboard, title: str, most: int, *, only_open: bool = False) -> Table:
    pulls = (pull for pull in _pulls(dashboard) if not (only_open and pull.state == "closed"))
    rows = [
        [
            Link.to(f"#{pull.pr} {pull.title}".strip(), "pulls", str(pull.pr)),
            *(_verdict(dashboard, pull.pushes[0]), pull.author, "" if only_open else pull.state),
            *(commit_link(pull.pushes[0].commit), timestamp(pull.pushes[0].time_s)),
        ]
        for pull in islice(pulls, most)
    ]
    if only_open and not (dashboard.served or dashboard.pulls):
        title = "Newest pull requests"  # nothing says which are open
    return Table(title, ["Pull request", "Check", "Author", "State", "Commit", "Pushed"], rows, "None yet.")


def list_page(dashboard: Dashboard) -> Page:
    return Page("Pull requests", [Section("", tables=[table(dashboard, "", MAX_LISTED).trimmed()])])


def pull_page(dashboard: Dashboard, number: str) -> Page:
    if not NUMBER.fullmatch(number) or not (pull := next(_pulls(dashboard, int(number)), None)):
        raise PageNotFound("Nothing is recorded for that pull request. If it is new, try again shortly.")
    head, *earlier = pull.pushes
    check = _check_of(dashboard, head)
    bases = [run.comparison.base_commit for run in check.decision.runs if run.comparison] if check else []
    pushes = [
        [commit_link(p.commit), _verdict(dashboard, p), timestamp(p.time_s)] for p in earlier[:MAX_PUSHES]
    ]
    tables = [Table("Earlier pushes", ["Commit", "Check", "Pushed"], pushes)]
    own_jobs = stored_jobs.of_commit(
        dashboard.connection, dashboard.repository, head.commit, limit=jobs.MAX_OPEN
    )
    tables.insert(0, jobs.table(dashboard.connection, dashboard.limits, "Jobs", own_jobs, brief=True))
    sections = checks.sections(check) if check else []
    sections += [section for job in own_jobs for section in jobs.bisection_sections(job)]
    return Page(
        f"#{pull.pr} {pull.title}".strip(),
        [*sections, Section("", tables=nonempty(*tables))],
        verdicts=[check.answer() if check else ("yellow", "Its newest commit has not been tested.")],
        summary={
            "Author": pull.author,
            "State": pull.state + (", from a fork" if head.target and head.target.fork else ""),
            "Commit": commit_link(head.commit),
            "Compared with": commit_link(bases[-1]) if bases else "",
        },
        buttons=[
            Link.to("Open on GitHub", GITHUB, "pull", number),
            Link.to("See the diff", GITHUB, "pull", number, "files"),
        ],
    )
