"""Reading the policy. It comes from the base branch, and never from the change under test."""

import posixpath
from functools import lru_cache

from gate.engine.errors import UsageError
from gate.engine.policy import CardRequirement, Policy
from gate.github.client import GitHub
from gate.runners.config import Config, parse_config
from gate.runners.text import decode


def policy_of(config: Config, folder: str) -> Policy:
    return Policy(
        folder=folder,
        required=[CardRequirement(**card.model_dump()) for card in config.cards.required],
        optional_backends=config.cards.optional_backends,
        wanted=config.cards.wanted,
        cards=config.compare.cards,
        settings_digest=config.policy_digest,
    )


@lru_cache(maxsize=256)
def policy_at(github: GitHub, repository: str, commit: str, path: str) -> Policy:
    """`path` is that of gate.toml, from the top of the repository. Without the file, the defaults apply."""
    folder = posixpath.dirname(path)
    try:
        return policy_of(parse_config(decode(github.file(repository, path, commit) or b"")), folder)
    except UsageError as error:
        return Policy(folder=folder, problems=[f"the policy at {commit[:7]} cannot be read: {error}"])
