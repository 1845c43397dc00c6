"""A workflow step's inputs and outputs, and the commit that its event is about.

Only GitHub's event names that commit. A run file never does.
"""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import sleep
from typing import Any, Literal, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from gate.checks import commands
from gate.checks.evaluate import CheckTarget, with_those_ahead
from gate.engine.errors import InfrastructureError, UsageError
from gate.github import models
from gate.github.client import GitHub
from gate.github.models import Comment, PullRequest, QueueEntry
from gate.github.transport import RateLimited, Transient, from_environment

T = TypeVar("T")
FIRST_PAUSE_S = 1.0
MAX_TRIES = 8


@dataclass(frozen=True)
class Workflow:
    environ: Mapping[str, str]

    def github(self) -> GitHub:
        if not (credentials := from_environment(self.environ)):
            ways = "GITHUB_TOKEN, GATE_GITHUB_TOKEN, or GATE_GITHUB_APP_ID and GATE_GITHUB_APP_KEY"
            raise UsageError(f"there is no GitHub credential; set {ways}")
        return GitHub(credentials, api_url=self.environ.get("GITHUB_API_URL") or models.API_URL)

    @property
    def run_id(self) -> str:
        run_id = self.environ.get("GITHUB_RUN_ID", "")
        return run_id if run_id.isdecimal() else ""

    def page(self, repository: str, run_id: str) -> str:
        server = self.environ.get("GITHUB_SERVER_URL", "")
        return f"{server}/{repository}/actions/runs/{run_id}" if server and run_id else ""

    def append(self, variable: str, text: str) -> None:
        """Append to the file that GITHUB_OUTPUT or GITHUB_STEP_SUMMARY names."""
        if path := self.environ.get(variable):
            try:
                with Path(path).open("a", encoding="utf-8") as file:
                    file.write(text)
            except OSError as error:
                raise InfrastructureError(f"cannot write to {variable}: {error.strerror}") from None


def runner_labels(lists: Sequence[str]) -> list[str]:
    """Read JSON lists, as a workflow's matrix takes them. A label must be fit for a file's name."""
    labels: list[str] = []
    for text in filter(str.strip, lists):
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, list) or not all(
            isinstance(label, str) and re.fullmatch(r"\w[\w .+-]*", label) for label in parsed
        ):
            example = '["rtx-3090", "v100"]'
            raise UsageError(f"the runners are {text[:200]!r}; give a JSON list of labels, such as {example}")
        labels += parsed
    return labels


class Retry:
    """Retries calls to GitHub, with one budget for all of the waits. A wait that exceeds it is not begun."""

    def __init__(self, budget_s: float) -> None:
        self._left_s = budget_s

    def __call__(self, action: Callable[[], T]) -> T:
        retrying = Retrying(
            retry=retry_if_exception_type((RateLimited, Transient)),
            stop=stop_after_attempt(MAX_TRIES),
            wait=_pause_s,
            before_sleep=self._spend,
            sleep=sleep,
            reraise=True,
        )
        return retrying(action)

    def _spend(self, state: RetryCallState) -> None:
        error, pause_s = state.outcome and state.outcome.exception(), _pause_s(state)
        if pause_s > self._left_s:
            raise InfrastructureError(f"{error}; waiting {pause_s:.0f} s more would exceed --wait") from None
        print(f"gate: {error}; trying again in {pause_s:.0f} s", file=sys.stderr)
        self._left_s -= pause_s


def _pause_s(state: RetryCallState) -> float:
    """The pause doubles with each try, and is at least GitHub's retry-after."""
    error = state.outcome and state.outcome.exception()
    retry_after_s = error.retry_after_s if isinstance(error, RateLimited) else 0
    return max(FIRST_PAUSE_S * 2.0 ** (state.attempt_number - 1), retry_after_s)


@dataclass(frozen=True)
class Trigger:
    """What an event asks for. `recheck` only judges the pull requests of the target's branch again."""

    target: CheckTarget
    pulls: tuple[PullRequest, ...] = ()  # as they are now; in a merge queue, all that the commit holds
    request: Literal["", "ok", "accept", "calibrate", "drift", "recheck"] = ""
    before: str = ""  # the branch's commit before a push, if it is known

    @property
    def only_measures(self) -> bool:
        """Whether it is about no commit's check."""
        return self.request in ("calibrate", "drift")

    @property
    def is_current(self) -> bool:
        """Whether the commit still needs testing. A draft does only if a maintainer asks."""
        if self.target.event != "pr":
            return True
        pull = self.pulls[0]
        is_ready = bool(self.request) or not pull.draft
        return pull.state == "open" and pull.head == self.target.commit and is_ready


@dataclass(frozen=True)
class NoWork:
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
            return cls(environ.get("GITHUB_EVENT_NAME", ""), json.loads(Path(path).read_bytes()))
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the event in GITHUB_EVENT_PATH: {error}") from None

    def trigger(self, github: GitHub) -> Trigger | NoWork:
        if self.name not in _READERS:
            raise UsageError(f"the event is {self.name!r}; gate works on {', '.join(_READERS)}")
        try:
            return _READERS[self.name](github, self.payload["repository"]["full_name"], self.payload)
        except (KeyError, TypeError) as error:
            raise UsageError(f"GITHUB_EVENT_PATH holds no {self.name} event: it lacks {error}") from None


def of_commit(github: GitHub, repository: str, commit: str, number: int | None) -> Trigger:
    if number:
        return of_pull(repository, github.pull_request(repository, number), commit)
    return Trigger(CheckTarget(repository, "branch", commit, ""))


def of_pull(repository: str, pull: PullRequest, commit: str) -> Trigger:
    return Trigger(CheckTarget(repository, "pr", commit, pull.base_branch, pull.number, pull.fork), (pull,))


def _pull_request(github: GitHub, repository: str, payload: Any) -> Trigger:
    return of_commit(github, repository, payload["pull_request"]["head"]["sha"], payload["number"])


def _workflow_run(github: GitHub, repository: str, payload: Any) -> Trigger | NoWork:
    """The event lists no pull request from a fork, so it is looked up by its branch."""
    run, default = payload["workflow_run"], payload["repository"]["default_branch"]
    commit, branch = run["head_sha"], run["head_branch"]
    if run["event"] == "push":
        return Trigger(CheckTarget(repository, "branch", commit, branch), request="recheck")
    owner = ((run["head_repository"] or {}).get("owner") or {}).get("login")
    pulls = github.open_pull_requests(repository, head=f"{owner}:{branch}") if owner and branch else []
    pulls = [pull for pull in pulls or github.open_pull_requests(repository) if pull.head == commit]
    if not pulls:
        return NoWork(f"{commit[:7]} is not the head of an open pull request")
    return of_pull(repository, min(pulls, key=lambda pull: (pull.base_branch != default, pull.fork)), commit)


def _commands_in(comment: Comment) -> tuple[list[commands.SlashCommand], list[str]]:
    """The comment's commands that work without a server, and the error of each other one."""
    usable, errors = [], []
    for line in () if comment.is_report else commands.lines(comment.body):
        try:
            if (command := commands.given_in(comment, line)).verb not in ("ok", "accept"):
                raise UsageError(f"/gate {command.verb} needs a server; to test again, use /gate ok")
            usable.append(command)
        except UsageError as error:
            errors.append(str(error))
    return usable, errors


def _issue_comment(github: GitHub, repository: str, payload: Any) -> Trigger | NoWork:
    comment, number = Comment.of(payload["comment"]), payload["issue"]["number"]
    usable, errors = _commands_in(comment)
    if not (usable or errors) or not payload["issue"].get("pull_request"):
        return NoWork("the comment is not a command on a pull request")
    if not github.can_write(repository, comment.author):
        return NoWork("the comment's author has no write access")
    pull = github.pull_request(repository, number)
    if verbs := {command.verb for command in usable if command.commit == pull.head}:
        return replace(of_pull(repository, pull, pull.head), request="ok" if "ok" in verbs else "accept")
    error = errors[0] if errors else "it names another commit"
    return NoWork(f"that command did nothing: {error}. The newest commit here is {pull.head}", number)


def _merge_group(github: GitHub, repository: str, payload: Any) -> Trigger:
    group = payload["merge_group"]
    entry = QueueEntry.of({"ref": group["head_ref"], "object": {"sha": group["head_sha"]}})
    entries = with_those_ahead(entry, github.merge_queue(repository)) if entry else []
    pulls = tuple(github.pull_request(repository, queued.pr) for queued in entries)
    branch, fork = group["base_ref"].removeprefix("refs/heads/"), any(pull.fork for pull in pulls)
    return Trigger(CheckTarget(repository, "queue", group["head_sha"], branch, fork=fork), pulls)


def _push(github: GitHub, repository: str, payload: Any) -> Trigger | NoWork:
    if payload.get("deleted") or not payload["ref"].startswith("refs/heads/"):
        return NoWork("the push adds no commit to a branch")
    branch = payload["ref"].removeprefix("refs/heads/")
    is_main = branch == payload["repository"]["default_branch"]
    target = CheckTarget(repository, "main" if is_main else "branch", payload["after"], branch)
    return Trigger(target, before=payload["before"] if payload["before"].strip("0") else "")


def _workflow_dispatch(github: GitHub, repository: str, payload: Any) -> Trigger:
    """A calibration. Margins apply to every pull request, so they are measured on the default branch."""
    branch = payload["repository"]["default_branch"]
    target = CheckTarget(repository, "branch", github.branch_tip(repository, branch), branch)
    return Trigger(target, request="calibrate")


def _schedule(github: GitHub, repository: str, payload: Any) -> Trigger:
    return replace(_workflow_dispatch(github, repository, payload), request="drift")


_READERS = {
    "schedule": _schedule,
    "workflow_run": _workflow_run,
    "pull_request": _pull_request,
    "pull_request_target": _pull_request,
    "issue_comment": _issue_comment,
    "merge_group": _merge_group,
    "push": _push,
    "workflow_dispatch": _workflow_dispatch,
}
