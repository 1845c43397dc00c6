"""GitHub's limits and names. Sizes are in UTF-8 bytes, which is how it counts a check's summary.

What gate reads from GitHub. `of` takes the JSON of an API reply or of a webhook, which share a shape.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from gate.engine.errors import UsageError

API_URL = "https://api.github.com"
API_VERSION = "2022-11-28"  # supported until 2028-03-10
CHECK_NAME = "gate"
ACTIONS_APP = "github-actions"  # the App to which a workflow's token belongs

MAX_BODY_BYTES = 65_000  # of a comment or a check's summary; GitHub refuses more than 65,535
MAX_TITLE_CHARS = 250
MAX_DESCRIPTION_CHARS = 140  # of a commit status, which also refuses characters beyond U+FFFF
PAGE_SIZE = 100
MAX_PAGES = 100
SECONDARY_WAIT_S = 60.0  # when a rate limit names no time


COMMENT_MARKER = "<!-- gate: results -->"


@dataclass(frozen=True)
class Repository:
    name: str  # owner/name
    default_branch: str
    private: bool

    @classmethod
    def of(cls, json: Any) -> Self:
        return cls(json["full_name"], json["default_branch"], json["private"])


@dataclass(frozen=True)
class PullRequest:
    number: int
    head: str  # a commit
    base: str  # the base branch's commit when the pull request last changed, which may no longer be its tip
    base_branch: str
    fork: bool  # its code is not the project's own: it is from a fork, or from Dependabot
    draft: bool
    state: str  # open or closed
    updated_at: datetime

    @classmethod
    def of(cls, json: Any) -> Self:
        head, base = json["head"], json["base"]
        return cls(
            number=json["number"],
            head=head["sha"],
            base=base["sha"],
            base_branch=base["ref"],
            fork=_is_from_a_fork(json) or _is_from_dependabot(json),
            draft=bool(json.get("draft")),
            state=json["state"],
            updated_at=datetime.fromisoformat(json["updated_at"]),
        )


def _is_from_a_fork(pull: Any) -> bool:
    origin = pull["head"]["repo"]  # null once the fork is deleted
    return not origin or origin["id"] != pull["base"]["repo"]["id"]


def _is_from_dependabot(pull: Any) -> bool:
    """Its branches bring in code that nobody here has read, so GitHub too treats them as forks."""
    author = (pull.get("user") or {}).get("login")
    return author == "dependabot[bot]" or pull["head"]["ref"].startswith("dependabot/")


@dataclass(frozen=True)
class QueueEntry:
    head: str
    branch: str  # that it would be merged into
    pr: int
    base: str  # the branch's tip, or the entry ahead of it

    @classmethod
    def of(cls, json: Any) -> Self | None:
        """From a git reference."""
        found = re.fullmatch(r"refs/heads/gh-readonly-queue/(.+)/pr-(\d{1,9})-([0-9a-f]+)", json["ref"])
        return cls(json["object"]["sha"], found[1], int(found[2]), found[3]) if found else None


@dataclass(frozen=True)
class Comment:
    id: int
    author: str  # empty for a deleted account
    body: str
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, json: Any) -> Self:
        times = (datetime.fromisoformat(json[name]) for name in ("created_at", "updated_at"))
        author = (json.get("user") or {}).get("login", "")
        return cls(json["id"], author, json.get("body") or "", *times)

    def check_unedited(self) -> None:
        """An edited comment gives no command, since its editor need not be its author."""
        if self.updated_at != self.created_at:
            raise UsageError("the comment was edited; write a new one")

    @property
    def is_report(self) -> bool:
        """It looks like gate's own. It quotes commands and a change's output, so it gives no command."""
        return self.body.startswith(COMMENT_MARKER)
