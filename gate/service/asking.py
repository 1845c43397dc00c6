"""What a maintainer asks of the server, and what comes back. `gate remote` needs no web framework for it."""

from gate.checks.commands import PullNumber
from gate.engine.bisection.answers import CommitBisection
from gate.engine.records import ExitCode, Record


class Rerun(Record):
    pr: PullNumber | None = None  # else main
    card: str = ""  # else all


class JobStatus(Record):
    number: int
    card: str
    state: str
    exit_code: ExitCode | None = None  # once it is over
    summary: str = ""
    url: str = ""
    bisection: CommitBisection | None = None
