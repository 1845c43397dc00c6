"""The page of a commit."""

import re
from dataclasses import replace

from gate.db.server import jobs as stored_jobs
from gate.db.server import targets
from gate.db.server.targets import Target
from gate.engine.gating.jobs import FULL_HASH
from gate.engine.text import listed
from gate.pages import checks, jobs, lookups, runs
from gate.pages.dashboard import Dashboard
from gate.pages.page import GITHUB, Answer, Page, PageNotFound, commit_link, nonempty, pull_link
from gate.reports import matrix
from gate.reports.document import Link, Section, Table, one_line

MIN_HASH_DIGITS = 4
MAX_CHECKS = 10


def commit_page(dashboard: Dashboard, spelling: str) -> Page:
    prefix = one_line(spelling).lower()
    commits = lookups.commits_like(dashboard, prefix) if prefix else []
    if not commits and re.fullmatch(FULL_HASH, prefix):
        commits = [prefix] if dashboard.knows(prefix) else []
    if not commits or (len(prefix) < MIN_HASH_DIGITS and prefix not in commits):
        raise PageNotFound("Nothing is recorded for that commit. If it was just pushed, try again shortly.")
    longest = max(prefix, commits[-1], key=len)
    if all(map(longest.startswith, commits)):  # they are all abbreviations of it
        return _page(dashboard, longest)
    if prefix in commits:
        return _page(dashboard, prefix)
    choices = Table("", ["Commit"], [[commit_link(commit, digits=64)] for commit in commits])
    return Page("Several commits match", [Section("", tables=[choices])])


def _label(target: Target) -> str:
    name = target.branch if target.event == "main" else f"The merge queue of {target.branch}"
    if target.event == "pr":
        name = f"PR #{target.pr} from a fork" if target.fork else f"PR #{target.pr}"
    return name if target.state == "current" else f"{name} ({target.state})"


def _page(dashboard: Dashboard, commit: str) -> Page:
    connection, repository = dashboard.connection, dashboard.repository
    own_jobs = stored_jobs.of_commit(connection, repository, commit, limit=jobs.MAX_OPEN)
    own_targets = targets.at(connection, repository, commit)[-MAX_CHECKS:]
    shown = [(f"{_label(target)} · ", checks.of_target(dashboard, target)) for target in own_targets]
    if not shown and (recorded := checks.of_runs(dashboard, commit)):
        shown = [("", recorded)]
    sections = []
    for label, check in shown:
        first, *others = checks.sections(check)
        sections += [replace(first, title=label.rstrip(" ·") if shown[1:] else ""), *others]
    tests = matrix.summarise(dashboard.history, commit)
    tables = nonempty(jobs.table(connection, dashboard.limits, "Jobs", own_jobs, brief=True))
    tables.append(runs.table("Runs", lookups.runs_at(dashboard, commit), commits=False))
    sections += [*matrix.document(tests, dashboard.today, name="Tests alone")]
    sections += [section for job in own_jobs for section in jobs.bisection_sections(job)]
    pr = next((target.pr for target in reversed(own_targets) if target.pr), None)
    pr = pr or next((run.pr for _, check in shown for run in check.decision.runs if run.pr), None)
    is_hash = re.fullmatch("[0-9a-f]{7,64}", commit)
    return Page(
        f"Commit {commit_link(commit)}",
        [*sections, Section("", tables=tables)],
        [check.answer(label) for label, check in shown] or [_from_tests(tests)],
        {"Full hash": commit if len(commit) >= 40 else "", "Pull request": pull_link(pr)},
        [Link.to("Open on GitHub", GITHUB, "commit", commit)] if is_hash else [],
    )


def _from_tests(tests: matrix.Matrix) -> Answer:
    """For a commit that has no check."""
    rows = [row for row in tests.rows if not row.bundled]
    if failing := list(dict.fromkeys(row.card for row in rows if row.status == "fail")):
        return "red", f"Tests fail on {listed(failing, most=4)}."
    if passing := list(dict.fromkeys(row.stack.label for row in rows if row.status == "pass")):
        is_sure = all((row.status, row.source) == ("pass", "measured") for row in rows)
        return ("green" if is_sure else "plain"), f"No test fails. It passes on {listed(passing, most=4)}."
    return "plain", "No complete run of its tests is recorded."
