"""Every page and file of a repository, by its path. The server and `gate site` both ask here."""

from collections.abc import Mapping

from gate.pages import benchmarks, cards, commits, drift, jobs, overview, pulls, runs
from gate.pages.dashboard import Dashboard
from gate.pages.page import Download, Page, PageNotFound, PageTarget
from gate.reports.document import Link


def tabs(dashboard: Dashboard) -> list[Link]:
    names = {
        "cards": "Cards",
        "pulls": "Pull requests",
        "benchmarks": "Benchmarks",
        "drift": "Drift",
        "runs": "Runs",
    }
    return [
        Link.to(text, name)
        for name, text in (names | {"queue": "Queue"} if dashboard.served else names).items()
    ]


def content_at(dashboard: Dashboard, target: PageTarget, query: Mapping[str, str]) -> Page | Download:
    match target:
        case ():
            return overview.front_page(dashboard)
        case ("matrix.json",):
            return overview.matrix_file(dashboard)
        case ("badges", "status.svg"):
            return overview.status_badge(dashboard)
        case ("badges", "drift.svg"):
            return drift.drift_badge(dashboard)
        case ("badges", "cards", name):
            return cards.card_badge(dashboard, name)
        case ("cards",):
            return cards.list_page(dashboard, query.get("q", ""))
        case ("cards", name):
            return cards.card_page(dashboard, name)
        case ("pulls",):
            return pulls.list_page(dashboard)
        case ("pulls", number):
            return pulls.pull_page(dashboard, number)
        case ("commits", commit):
            return commits.commit_page(dashboard, commit)
        case ("benchmarks",):
            return benchmarks.list_page(dashboard)
        case ("benchmarks", name):
            return benchmarks.benchmark_page(dashboard, name)
        case ("drift",):
            return drift.drift_page(dashboard)
        case ("queue",) if dashboard.served:
            return jobs.queue_page(dashboard.connection, dashboard.limits, [dashboard.repository])
        case ("jobs", number):
            return jobs.job_page(dashboard, number)
        case ("runs",):
            return runs.list_page(dashboard)
        case ("runs", run):
            return runs.run_page(dashboard, run)
        case ("runs", run, "run.json"):
            return runs.run_file(dashboard, run)
        case ("runs", run, "failures", index):
            return runs.failure_page(dashboard, run, index)
        case ("runs", run, "cases", name):
            return runs.case_file(dashboard, name, run)
        case ("cases", name):
            return runs.case_file(dashboard, name)
    raise PageNotFound("There is no page at this address.")
