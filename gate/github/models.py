"""GitHub's names and limits, and the records that gate reads from it.

Each `of` takes the JSON of an API reply or of a webhook, which have the same shape. Sizes are in UTF-8 bytes,
which is how GitHub counts a check's summary.
"""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from gate.engine.errors import UsageError
from gate.engine.history.timeline import Commit

API_URL = "https://api.github.com"
API_VERSION = "2022-11-28"  # supported until 2028-03-10
CHECK_NAME = "gate"
COMMENT_MARKER = "<!-- gate: results -->"
ACTIONS_APP = "github-actions"  # the App to which a workflow's token belongs

MAX_BODY_BYTES = 65_000  # of a comment or a check's summary; GitHub refuses more than 65,535
MAX_TITLE_CHARS = 250
MAX_DESCRIPTION_CHARS = 140  # of a commit status, which also refuses characters beyond U+FFFF
PAGE_SIZE = 100
MAX_PAGES = 100
SECONDARY_WAIT_S = 60.0  # when a rate limit names no time


@dataclass(frozen=True)
class Repository:
    name: str  # owner/name
    default_branch: str
    private: bool
    url: str = ""  # of its page

    @classmethod
    def of(cls, json: Any) -> Self:
        return cls(json["full_name"], json["default_branch"], json["private"], json["html_url"])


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
    title: str = ""
    author: str = ""  # empty for a deleted account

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
            title=json["title"],
            author=(json.get("user") or {}).get("login", ""),
        )


def commit_of(json: Any) -> tuple[str, Commit]:
    """A commit in a list, with its hash."""
    details, parents = json["commit"], [parent["sha"] for parent in json["parents"]]
    made = (details["committer"] or {}).get("date")
    return json["sha"], Commit(
        details["tree"]["sha"], datetime.fromisoformat(made).timestamp() if made else 0, parents
    )


def _is_from_a_fork(pull: Any) -> bool:
    origin = pull["head"]["repo"]  # null once the fork is deleted
    return not origin or origin["id"] != pull["base"]["repo"]["id"]


def _is_from_dependabot(pull: Any) -> bool:
    """Dependabot brings in code that no maintainer has read, so GitHub too treats it as a fork."""
    author = (pull.get("user") or {}).get("login")
    return author == "dependabot[bot]" or pull["head"]["ref"].startswith("dependabot/")


@dataclass(frozen=True)
class QueueEntry:
    """A commit in a merge queue."""

    head: str
    branch: str  # the branch that it would be merged into
    pr: int
    base: str  # the branch's tip, or the entry ahead of it

    @classmethod
    def of(cls, json: Any) -> Self | None:
        """Read a git reference. None if it is not a merge queue's."""
        match = re.fullmatch(r"refs/heads/gh-readonly-queue/(.+)/pr-(\d{1,9})-([0-9a-f]+)", json["ref"])
        return cls(json["object"]["sha"], match[1], int(match[2]), match[3]) if match else None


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
        """Raise UsageError for an edited comment. Its editor need not be its author, so it is no command."""
        if self.updated_at != self.created_at:
            raise UsageError("the comment was edited; write a new one")

    @property
    def is_report(self) -> bool:
        """Whether it looks like gate's own. Those quote commands and test output, so hold no command."""
        return self.body.startswith(COMMENT_MARKER)
