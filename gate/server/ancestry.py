"""Reading a repository's history from GitHub, by which reports and pages tell main from the rest."""

from itertools import islice

from gate.db.server import commits, repositories, targets
from gate.engine.history.timeline import Commit
from gate.github.client import GitHub
from gate.server.context import LeaderLease, Service

MAX_NEW_COMMITS = 2000  # of main, at one reading
MAX_QUESTIONS = 20  # about other commits, at one poll


def read_history(service: Service, github: GitHub, leader: LeaderLease, repository: str) -> None:
    with service.database.reading() as connection:
        stored_tip = repositories.find(connection, repository).tip
        tip = next((row.head for row in targets.current(connection, repository, event="main")), stored_tip)
        known = commits.placed(connection, repository) if tip != stored_tip else set()
    if tip != stored_tip:
        new = _new_on_main(github, repository, tip, known)
        with leader.transaction() as connection:
            if len(new) == MAX_NEW_COMMITS and known.isdisjoint(p for c in new.values() for p in c.parents):
                commits.forget(connection, repository)  # across a gap, they would look like another branch
            commits.add(connection, repository, new)
            commits.move_tip(connection, repository, tip)
    with service.database.reading() as connection:
        unasked = commits.unasked(connection, repository)[:MAX_QUESTIONS] if tip else []
    for commit in unasked:
        beyond = github.commits_beyond(repository, tip, commit)
        with leader.transaction() as connection:
            commits.add(connection, repository, beyond, asked=[commit])


def _new_on_main(github: GitHub, repository: str, tip: str, known: set[str]) -> dict[str, Commit]:
    """Walk back from the tip until every parent is known."""
    new: dict[str, Commit] = {}
    listed: dict[str, Commit] = {}
    missing = {tip} - known
    for name, commit in islice(github.history(repository, tip), MAX_NEW_COMMITS) if missing else ():
        listed[name] = commit
        while reached := [
            wanted for wanted in missing if wanted in listed
        ]:  # a wrong clock lists a parent early
            new |= {wanted: listed[wanted] for wanted in reached}
            missing = missing.union(*(listed[wanted].parents for wanted in reached))
            missing = {wanted for wanted in missing if wanted not in known and wanted not in new}
        if not missing:
            break
    return new
