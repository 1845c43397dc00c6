"""What `gate site` needs in a workflow, where no server has kept runs and pull requests in a database."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gate.actions import run_store
from gate.actions.events import Event, Retry, Workflow
from gate.db.connection import Database, DatabaseError
from gate.db.runs import store
from gate.engine.errors import UsageError
from gate.github.checks import Check
from gate.github.models import PullRequest

MAX_CHECKS = 20  # each takes a request, from the allowance that posting verdicts needs too
WAIT_S = 120


@dataclass(frozen=True)
class Hosted:
    """What GitHub says of the repository."""

    url: str = ""
    is_private: bool = False
    pulls: dict[int, PullRequest] = field(default_factory=dict)  # those that changed last
    checks: dict[str, Check] = field(default_factory=dict)  # of the open ones, by commit


def may_be_private(environ: Mapping[str, str]) -> bool:
    """In a workflow, whether its event fails to show that the repository is public."""
    if not (event := Event.read(environ)):
        return False
    repository = event.payload.get("repository") if isinstance(event.payload, dict) else None
    return not isinstance(repository, dict) or repository.get("private") is not False


def read_hosted(environ: Mapping[str, str], repository: str) -> Hosted:
    github, retry = Workflow(environ).github(), Retry(WAIT_S)
    details = retry(lambda: github.repository(repository))
    pulls = retry(lambda: github.recent_pull_requests(repository))
    heads = [pull.head for pull in pulls if pull.state == "open"][:MAX_CHECKS]
    checks = {
        head: check for head in heads if (check := retry(partial(github.posted_check, repository, head)))
    }
    return Hosted(details.url, details.private, {pull.number: pull for pull in pulls}, checks)


def store_kept_runs(clone: Path, database: Database) -> Iterator[str]:
    """Copy the runs of refs/gate/ into the database. Yields why any of them was refused."""
    for stored in run_store.for_pages(clone):
        try:
            store(database, stored.run)
        except DatabaseError:
            raise
        except UsageError as error:
            yield str(error)
