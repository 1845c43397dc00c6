"""Which commit a workflow is about. GitHub's event says so, and never a run file."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gate.engine.errors import UsageError
from gate.github.client import GitHub
from gate.github.items import Comment, PullRequest, QueueEntry
from gate.runners.text import read_source
from gate.service import commands


@dataclass(frozen=True)
class Subject:
    repository: str
    kind: Literal["pr", "queue", "main", "branch"]
    commit: str
    branch: str  # the one that was pushed, or that the change is for
    pull: PullRequest | None = None  # as it is now; in a merge queue, the one that the commit adds
    parent: str = ""  # what a merge queue's commit was put on
    asked: str = ""  # the command, if a comment started the workflow

    @property
    def is_change(self) -> bool:
        return self.kind in ("pr", "queue")


@dataclass(frozen=True)
class Nothing:
    """The event asks for no work."""

    reason: str
    reply_to: int | None = None  # the pull request on which a maintainer should be told why


@dataclass(frozen=True)
class Event:
    name: str
    payload: Any

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Event | None":
        if not (path := environ.get("GITHUB_EVENT_PATH")):
            return None
        try:
            return cls(environ.get("GITHUB_EVENT_NAME", ""), json.loads(read_source(Path(path))))
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the event in GITHUB_EVENT_PATH: {error}") from None

    def subject(self, github: GitHub) -> Subject | Nothing:
        if self.name not in _READERS:
            raise UsageError(f"the event is {self.name!r}; gate works on {', '.join(_READERS)}")
        try:
            return _READERS[self.name](github, self.payload["repository"]["full_name"], self.payload)
        except (KeyError, TypeError) as error:
            raise UsageError(f"GITHUB_EVENT_PATH holds no {self.name} event: it lacks {error}") from None


def named(github: GitHub, repository: str, commit: str, number: int | None) -> Subject:
    if number:
        return _of_pull(repository, github.pull_request(repository, number), commit)
    return Subject(repository, "branch", commit, "")


def _of_pull(repository: str, pull: PullRequest, commit: str, asked: str = "") -> Subject:
    return Subject(repository, "pr", commit, pull.base_branch, pull, asked=asked)


def _pull_request(github: GitHub, repository: str, payload: Any) -> Subject:
    return named(github, repository, payload["pull_request"]["head"]["sha"], payload["number"])


def _workflow_run(github: GitHub, repository: str, payload: Any) -> Subject | Nothing:
    """The event lists no pull request from a fork, so the commit is looked up."""
    commit, default = payload["workflow_run"]["head_sha"], payload["repository"]["default_branch"]
    pulls = [pull for pull in github.open_pull_requests(repository) if pull.head == commit]
    if not pulls:
        return Nothing(f"{commit[:7]} is not the head of an open pull request")
    return _of_pull(repository, min(pulls, key=lambda pull: (pull.base_branch != default, pull.fork)), commit)


def commands_in(comment: Comment) -> tuple[list[commands.Command], list[str]]:
    """Those that work with no server, and what is wrong with the others."""
    usable, flaws = [], []
    for line in () if comment.is_report else commands.lines(comment.body):
        try:
            comment.check_unedited()
            if (command := commands.parse(line)).verb not in ("ok", "accept"):
                raise UsageError(f"{command.verb} needs a server; ok runs the tests again")
            usable.append(command)
        except UsageError as error:
            flaws.append(str(error))
    return usable, flaws


def _issue_comment(github: GitHub, repository: str, payload: Any) -> Subject | Nothing:
    comment, number = Comment.of(payload["comment"]), payload["issue"]["number"]
    usable, flaws = commands_in(comment)
    if not (usable or flaws) or not payload["issue"].get("pull_request"):
        return Nothing("the comment is not a command on a pull request")
    if not github.can_write(repository, comment.author):
        return Nothing("the comment's author has no write access")
    pull = github.pull_request(repository, number)
    if verbs := {command.verb for command in usable if command.commit == pull.head}:
        return _of_pull(repository, pull, pull.head, "ok" if "ok" in verbs else "accept")
    flaw = flaws[0] if flaws else "it names another commit"
    return Nothing(f"that command did nothing: {flaw}. The newest commit here is {pull.head}", number)


def _merge_group(github: GitHub, repository: str, payload: Any) -> Subject:
    group = payload["merge_group"]
    entry = QueueEntry.of({"ref": group["head_ref"], "object": {"sha": group["head_sha"]}})
    pull = github.pull_request(repository, entry.pr) if entry else None
    branch = group["base_ref"].removeprefix("refs/heads/")
    return Subject(repository, "queue", group["head_sha"], branch, pull, group["base_sha"])


def _push(github: GitHub, repository: str, payload: Any) -> Subject | Nothing:
    if payload.get("deleted") or not payload["ref"].startswith("refs/heads/"):
        return Nothing("the push adds no commit to a branch")
    branch = payload["ref"].removeprefix("refs/heads/")
    is_main = branch == payload["repository"]["default_branch"]
    return Subject(repository, "main" if is_main else "branch", payload["after"], branch)


_READERS = {
    "workflow_run": _workflow_run,
    "pull_request": _pull_request,
    "pull_request_target": _pull_request,
    "issue_comment": _issue_comment,
    "merge_group": _merge_group,
    "push": _push,
}
