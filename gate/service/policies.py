"""What a commit is held to. It comes from the base branch, and never from the commit under test."""

from functools import lru_cache

from gate.engine.errors import UsageError
from gate.engine.records import Record
from gate.engine.required import Required
from gate.github.client import GitHub
from gate.runners.config import parse_config
from gate.runners.project import CONFIG_FILE
from gate.runners.text import decode


class Policy(Record):
    required: list[Required] = []
    wanted: list[str] = []
    problems: list[str] = []
    accepted: list[str] = []  # in the pull requests of which a merge queue made the commit


@lru_cache(maxsize=256)
def policy_at(github: GitHub, repository: str, commit: str) -> Policy:
    try:
        cards = parse_config(decode(github.file(repository, CONFIG_FILE, commit) or b"")).cards
    except UsageError as error:
        return Policy(problems=[f"the policy at {commit[:7]} cannot be read: {error}"])
    return Policy(required=[Required(**card.model_dump()) for card in cards.required], wanted=cards.wanted)
