"""What a maintainer asks of the server, and what comes back. `gate remote` needs no web framework for it."""

from typing import Annotated

from pydantic import Field, ValidationError

from gate.engine.bisection.answers import CommitBisection
from gate.engine.errors import UsageError
from gate.engine.records import ExitCode, Record

Revision = Annotated[str, Field(max_length=200, pattern=r"^(?:\w(?:\.?[\w/+-])*)?$")]
PullNumber = Annotated[int, Field(ge=1, lt=2**31)]


class Rerun(Record):
    pr: PullNumber | None = None  # else main
    card: str = ""  # else all


class Bisection(Record):
    """With a pull request, the ends default to its merge base and its head."""

    good: Revision = ""
    bad: Revision = ""
    card: str = ""
    selection: str = ""
    pr: PullNumber | None = None


class JobStatus(Record):
    number: int
    card: str
    state: str
    exit_code: ExitCode | None = None  # once it is over
    summary: str = ""
    url: str = ""
    bisection: CommitBisection | None = None


def bisection_of(**fields: str) -> Bisection:
    try:
        return Bisection.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(
            f"--{problem['loc'][0]} is {problem['input']!r}; give a hash, a branch or a tag"
        ) from None
