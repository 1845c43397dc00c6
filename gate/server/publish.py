"""Posting a commit's check, and its pull request's comment.

The publisher always posts the current status, so a late or repeated task cannot post anything stale.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection

from gate.checks.commit_status import CommitStatus, commit_status
from gate.checks.evaluate import note_on_sharing, worst_target
from gate.db.server import repositories, targets, tasks
from gate.db.server.targets import Target
from gate.db.server.tasks import Task
from gate.engine.gating.decide import Decision
from gate.engine.records import Run
from gate.github.checks import Check
from gate.github.client import GitHub
from gate.reports.pull_request import CheckReport, report
from gate.reports.pull_request_findings import Links
from gate.server.context import LeaderLease, ServerSettings, Service

_UNFINISHED = ("pending", "approval", "unknown")


def _report(
    connection: Connection,
    status: CommitStatus,
    decision: Decision,
    settings: ServerSettings,
    notes: Sequence[str] = (),
) -> CheckReport:
    target = status.target
    page = partial(settings.page, target.repository)
    details = page("pulls", str(target.pr)) if target.pr else page("commits", target.commit)

    def case_url(run: Run, name: str) -> str | None:
        is_stored = repositories.has_case(connection, target.repository, name, run.id)
        return page("runs", run.id, "cases", name) if is_stored and settings.public_url else None

    links = Links(
        case=case_url,
        run=lambda run: page("runs", run.id) or None,
        pages={"Details": details, "Queue": f"{settings.public_url}/queue"} if settings.public_url else {},
    )
    return report(decision, links, bisections=status.bisections, notes=[*notes, *status.notes])


@dataclass(frozen=True)
class _Post:
    """What to post to GitHub."""

    digest: str  # of everything that it depends on
    check: Check | None
    comment: str


@dataclass
class CheckPublisher:
    service: Service
    github: GitHub
    leader: LeaderLease
    repository: str

    def publish(self, subject: str) -> None:
        kind, _, name = subject.partition("/")
        with self.service.database.reading() as connection:
            if kind == "pr":
                affected = targets.of_pull(connection, self.repository, int(name))
            else:
                affected = [row for row in targets.at(connection, self.repository, name) if not row.pr]
        for target in sorted(affected, key=lambda target: target.state == "superseded"):
            if target.state != "superseded" or target.check.get("state") in _UNFINISHED:
                self._publish(target)

    def _publish(self, target: Target) -> None:
        with self.service.database.reading() as connection:
            if not (post := self._prepare(connection, target)):
                return
        posted: dict[str, str | None] = (
            {"state": post.check.state, "title": post.check.title} if post.check else {"state": None}
        )
        if post.check:
            self._record_check(target, state="unknown")  # a write may succeed though its reply is lost
            with self.leader.posting():
                self.github.set_check(self.repository, target.head, post.check)
        self._record_check(target, **posted)
        if not target.pr or target.state == "superseded" or self._comment(target, target.pr, post.comment):
            self._record_check(target, **posted, said=post.digest)

    def _prepare(self, connection: Connection, target: Target) -> _Post | None:
        """None if nothing has changed. A draft that was never tested gets no check."""
        same_commit = targets.at(connection, self.repository, target.head)
        sharing = [other for other in same_commit if other.state == "current"]
        involved = {other.number: other for other in (*sharing, target)}
        status_of = partial(
            commit_status, connection, self.service.settings.runner_limits, settled=self.leader.settled
        )
        statuses = {number: status_of(other) for number, other in involved.items()}
        status, settings = statuses[target.number], self.service.settings
        has_check = target.state == "current" or target.check.get("state")
        digest = hashlib.sha256(repr((statuses, target.state, settings.public_url)).encode()).hexdigest()
        if digest == target.check.get("said") or not (has_check or status.notes or status.bisections):
            return None
        # A commit has one check, even if it heads several pull requests. Each has its own comment.
        decisions = {other.target: other.decision(connection) for other in statuses.values()}
        candidates = [statuses[other.number] for other in sharing] or [status]
        decider = worst_target({other.target: decisions[other.target].state for other in candidates})
        deciding_status = next(other for other in candidates if other.target == decider)
        texts = _report(connection, deciding_status, decisions[decider], settings)
        details = settings.page(self.repository, "commits", target.head)
        check = Check(decisions[decider].state, texts.title, texts.summary, details)
        if deciding_status is not status:
            differs = decisions[decider].state != decisions[status.target].state
            notes = note_on_sharing(status.target, decider) if differs else []
            texts = _report(connection, status, decisions[status.target], settings, notes)
        return _Post(digest, check if has_check else None, texts.comment)

    def _comment(self, target: Target, pr: int, body: str) -> bool:
        with self.service.database.reading() as connection:
            known = repositories.comment_id(connection, self.repository, pr)
        with self.leader.posting():
            comment = self.github.set_comment(self.repository, pr, body, commit=target.head, known_id=known)
        with self.leader.transaction() as connection:
            if comment:
                repositories.store_comment_id(connection, self.repository, pr, comment)
            else:  # the pull request has a newer commit that we have not seen yet
                tasks.add(connection, Task(self.repository, "pull", str(pr)))
        return comment is not None

    def _record_check(self, target: Target, **check: str | None) -> None:
        with self.leader.transaction() as connection:
            targets.change(connection, target, check=check)
