"""The GitHub client. Any method may raise a GitHubError. The `set_` methods are safe to repeat."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal
from urllib.parse import quote

from gate.engine.history.timeline import Commit
from gate.github import checks
from gate.github.models import (
    API_URL,
    COMMENT_MARKER,
    PAGE_SIZE,
    Comment,
    PullRequest,
    QueueEntry,
    Repository,
    commit_of,
)
from gate.github.transport import (
    ActionsToken,
    App,
    Credentials,
    GitHubRefused,
    NotFound,
    PersonalToken,
    Transport,
)

# GitHub's squash and rebase make new commits. Any other push may bring ones that a pull request has too.
Growth = Literal["new_commits", "any_commits", "rewritten"]


class GitHub:
    """Threads may share one. A `repository` is always "owner/name"."""

    def __init__(self, credentials: Credentials, *, api_url: str = API_URL, timeout_s: float = 30) -> None:
        self._transport = Transport(credentials, api_url, timeout_s)
        self._login = "github-actions[bot]" if isinstance(credentials, ActionsToken) else ""

    def repository(self, repository: str) -> Repository:
        return Repository.of(self._transport.call("GET", repository))

    def branch_tip(self, repository: str, branch: str) -> str:
        ref = self._transport.call("GET", repository, f"/git/ref/heads/{quote(branch)}")
        return str(ref["object"]["sha"])

    def merge_base(self, repository: str, first: str, second: str) -> str:
        """The merge base of two revisions. That of a revision with itself is its full hash."""
        return str(self._compare(repository, first, second, max_commits=1)["merge_base_commit"]["sha"])

    def _compare(self, repository: str, first: str, second: str, *, max_commits: int) -> Any:
        path = f"/compare/{quote(first)}...{quote(second)}"
        return self._transport.call("GET", repository, path, per_page=max_commits)

    def history(self, repository: str, tip: str) -> Iterator[tuple[str, Commit]]:
        """A commit and its ancestors, newest first. Each page is asked for when it is reached."""
        return map(commit_of, self._transport.pages(repository, "/commits", sha=tip))

    def commits_beyond(self, repository: str, tip: str, commit: str) -> dict[str, Commit]:
        """What a commit has and the tip lacks. Empty if it is unknown, or has more than one page of those."""
        try:
            compared = self._compare(repository, tip, commit, max_commits=PAGE_SIZE)
        except GitHubRefused as error:
            if error.status not in (404, 422):
                raise
            return {}
        return dict(map(commit_of, compared["commits"])) if compared["total_commits"] <= PAGE_SIZE else {}

    def same_change(self, repository: str, head: str, old_base: str, new_base: str) -> bool:
        """Whether the head brings the same commits to both bases, so that one comparison serves for both.

        Once the new base has some of them, the rest may undo those, which the old comparison cannot show.
        """
        if old_base == new_base:
            return True
        try:
            then, now = (self.merge_base(repository, base, head) for base in (old_base, new_base))
            if then == now or now == head:  # or it has been merged
                return True
            # A history that merges both ways has several merge bases, and none descends from another.
            has_moved = self.merge_base(repository, then, now) == then
            return not has_moved and self.merge_base(repository, then, new_base) == then
        except NotFound:  # it was collected, or they share no history
            return False

    def covers_change(self, repository: str, head: str, old_base: str, new_base: str) -> bool:
        """Whether a comparison with the old base covers at least what the head brings to the new one."""
        if old_base == new_base:
            return True
        try:
            shared = self.merge_base(repository, old_base, head)
            return self.merge_base(repository, shared, new_base) == shared
        except NotFound:
            return False

    def growth(self, repository: str, old_tip: str, new_tip: str) -> Growth:
        """How a branch has moved. After most pushes, this saves a request for each pull request."""
        if old_tip == new_tip:
            return "new_commits"
        try:
            compared = self._compare(repository, old_tip, new_tip, max_commits=100)
        except NotFound:
            return "rewritten"
        if compared["merge_base_commit"]["sha"] != old_tip:
            return "rewritten"
        made_by_github = [
            commit
            for commit in compared["commits"]
            if (commit["committer"] or {}).get("login") == "web-flow" and len(commit["parents"]) == 1
        ]
        return "new_commits" if len(made_by_github) == compared["total_commits"] else "any_commits"

    def keeps_change(self, repository: str, head: str, old_tip: str, new_tip: str, growth: Growth) -> bool:
        """As `same_change`, for a branch whose growth is known. That often settles it with no request."""
        if growth == "any_commits":
            return self.same_change(repository, head, old_tip, new_tip)
        return growth == "new_commits"

    def merge_queue(self, repository: str) -> list[QueueEntry]:
        """The entries that GitHub has made a commit of, which are those that wait for checks."""
        refs = self._transport.call("GET", repository, "/git/matching-refs/heads/gh-readonly-queue")
        return [entry for entry in map(QueueEntry.of, refs) if entry]

    def open_pull_requests(self, repository: str, *, head: str = "", base: str = "") -> list[PullRequest]:
        """Oldest first, so that one that opens meanwhile shifts no page. `head` is "owner:branch"."""
        only = {name: value for name, value in (("head", head), ("base", base)) if value}
        order = {"sort": "created", "direction": "asc"}
        listed = self._transport.pages(repository, "/pulls", state="open", **order, **only)
        return list(map(PullRequest.of, listed))

    def recent_pull_requests(self, repository: str) -> list[PullRequest]:
        """Those that changed last, open or closed. It takes one request."""
        listed = self._transport.pages(repository, "/pulls", state="all", sort="updated", direction="desc")
        return list(map(PullRequest.of, islice(listed, PAGE_SIZE)))

    def pull_request(self, repository: str, number: int) -> PullRequest:
        return PullRequest.of(self._transport.call("GET", repository, f"/pulls/{number}"))

    def comments(self, repository: str, number: int) -> list[Comment]:
        """What people wrote, oldest first. gate's own reports are left out."""
        return [comment for comment in self._every_comment(repository, number) if not comment.is_report]

    def can_write(self, repository: str, login: str) -> bool:
        """GitHub counts maintain as write, and triage as read."""
        with suppress(NotFound):
            if login:
                path = f"/collaborators/{quote(login, safe='')}/permission"
                return self._transport.call("GET", repository, path)["permission"] in ("admin", "write")
        return False

    def file(self, repository: str, path: str, commit: str) -> bytes | None:
        """None if the commit has no such file."""
        try:
            entry = self._transport.call("GET", repository, f"/contents/{quote(path)}", ref=commit)
        except NotFound:
            # An unknown commit is a 404 too, and must not read as a project with no policy.
            self._transport.call("GET", repository, f"/git/commits/{commit}")
            return None
        if not isinstance(entry, dict) or entry.get("encoding") != "base64":
            raise GitHubRefused(f"{path} at {commit[:7]} is not a file of at most 1 MB", 0)
        return base64.b64decode(entry["content"])

    def login(self) -> str:
        """The name under which our comments appear."""
        if not self._login and isinstance(self._transport.credentials, App):
            self._login = f"{self._transport.as_self('GET', '/app')['slug']}[bot]"
        elif not self._login:
            self._login = self._transport.as_self("GET", "/user")["login"]
        return self._login

    def _app_slug(self) -> str:
        return self.login().removesuffix("[bot]")

    def set_check(self, repository: str, commit: str, check: checks.Check) -> None:
        """Set the commit's check run, or its status. Nothing is written if it is up to date."""
        credentials = self._transport.credentials
        if isinstance(credentials, PersonalToken):
            checks.set_status(self._transport, repository, commit, check)
        elif isinstance(credentials, ActionsToken):
            checks.set_workflow_status(self._transport, repository, commit, check)
        else:
            checks.set_check_run(self._transport, repository, commit, check, app=self._app_slug())

    def has_passed(self, repository: str, commit: str) -> bool | None:
        """Whether the commit's check, or its status, says success. None if it has none."""
        if isinstance(self._transport.credentials, App):
            return checks.check_run_passed(self._transport, repository, commit, app=self._app_slug())
        return checks.status_passed(self._transport, repository, commit)

    def posted_check(self, repository: str, commit: str) -> checks.Check | None:
        """The commit's check run or its status, without a summary."""
        if isinstance(self._transport.credentials, App):
            return checks.posted_check_run(self._transport, repository, commit, app=self._app_slug())
        return checks.posted_status(self._transport, repository, commit)

    def set_comment(
        self,
        repository: str,
        number: int,
        body: str,
        *,
        commit: str | None = None,
        known_id: int | None = None,
    ) -> int | None:
        """Create or update our one comment, and return its id. A `known_id` saves searching for it.

        If `commit` is given and is no longer the pull request's head, nothing is written and None returned.
        """
        marked = f"{COMMENT_MARKER}\n{body}"
        existing = None if known_id else self._own_comment(repository, number)
        if commit and self.pull_request(repository, number).head != commit:
            return None
        if comment_id := existing.id if existing else known_id:
            with suppress(NotFound):
                if not existing or existing.body.strip() != marked.strip():
                    path = f"/issues/comments/{comment_id}"
                    self._transport.call("PATCH", repository, path, {"body": marked})
                return comment_id
        if known_id:  # it was deleted, and the reply to an earlier replacement may have been lost
            return self.set_comment(repository, number, body, commit=commit)
        created = self.add_comment(repository, number, marked)
        if created.author and created.author.lower() != self.login().lower():
            self._login = created.author  # GITHUB_TOKEN holds another App's token
            return self.set_comment(repository, number, body, commit=commit)
        return created.id

    def add_comment(self, repository: str, number: int, body: str) -> Comment:
        """Post a new comment. This is the only write that is not safe to repeat."""
        created = self._transport.call("POST", repository, f"/issues/{number}/comments", {"body": body})
        return Comment.of(created)

    def _own_comment(self, repository: str, number: int) -> Comment | None:
        """Find our comment, and delete a race's duplicates. Anyone can paste the marker, so check authors."""
        login, comments = self.login().lower(), self._every_comment(repository, number)
        ours = [comment for comment in comments if comment.is_report and comment.author.lower() == login]
        for duplicate in ours[1:]:
            with suppress(NotFound):
                self._transport.call("DELETE", repository, f"/issues/comments/{duplicate.id}")
        return ours[0] if ours else None

    def _every_comment(self, repository: str, number: int) -> list[Comment]:
        return list(map(Comment.of, self._transport.pages(repository, f"/issues/{number}/comments")))
