"""The outbox's work. It posts how things stand now, so a late or repeated task cannot say anything old."""

import hashlib
from dataclasses import dataclass

from sqlalchemy import Connection

from gate.db.service import pulls, targets, tasks
from gate.db.service.targets import Target
from gate.db.service.tasks import Task
from gate.engine.gating import State
from gate.github.checks import Check
from gate.github.client import GitHub
from gate.service.context import Service
from gate.service.situations import Situation, situation
from gate.service.turn import Turn

_UNFINISHED = ("pending", "approval", "unknown")
_BEST_FIRST: tuple[State, ...] = ("success", "pending", "no_answer", "failure", "approval")


@dataclass(frozen=True)
class _Post:
    said: str  # a hash of all that it depends on
    check: Check | None
    comment: str


@dataclass
class Publishing:
    service: Service
    github: GitHub
    turn: Turn
    repository: str

    def publish(self, subject: str) -> None:
        kind, _, name = subject.partition("/")
        with self.service.database.reading() as connection:
            if kind == "pr":
                own = targets.of_pull(connection, self.repository, int(name))
            else:
                own = [one for one in targets.at(connection, self.repository, name) if not one.pr]
        for target in sorted(own, key=lambda one: one.state == "superseded"):
            if target.state != "superseded" or target.check.get("state") in _UNFINISHED:
                self._publish(target)

    def _publish(self, target: Target) -> None:
        with self.service.database.reading() as connection:
            if not (post := self._post(connection, target)):
                return
        state = post.check.state if post.check else None
        if post.check:
            self._note(target, state="unknown")  # a write may succeed though its reply is lost
            with self.turn.posting():
                self.github.set_check(self.repository, target.head, post.check)
        self._note(target, state=state)
        if not target.pr or target.state == "superseded" or self._comment(target, target.pr, post.comment):
            self._note(target, state=state, said=post.said)

    def _post(self, connection: Connection, target: Target) -> _Post | None:
        """None if there is no news. A draft that was never tested gets no check."""
        sharing = [
            one for one in targets.at(connection, self.repository, target.head) if one.state == "current"
        ]
        involved = {one.number: one for one in (*sharing, target)}
        settings, settled = self.service.settings, self.turn.settled
        found = {n: situation(connection, settings, one, settled=settled) for n, one in involved.items()}
        own, checked = found[target.number], target.state == "current" or target.check.get("state")
        said = hashlib.sha256(repr((found, target.state, settings.public_url)).encode()).hexdigest()
        if said == target.check.get("said") or not (checked or own.notes or own.bisections):
            return None
        posts = {n: self._worded(connection, one) for n, one in found.items()}
        speaker = max(sharing or [target], key=lambda one: _rank(one, posts[one.number][0].state, sharing))
        return _Post(said, posts[speaker.number][0] if checked else None, posts[target.number][1])

    def _worded(self, connection: Connection, found: Situation) -> tuple[Check, str]:
        decision, settings = found.decision(connection), self.service.settings
        report, details = (
            found.report(connection, decision, settings),
            settings.page(self.repository, "commits", found.head),
        )
        return Check(decision.state, report.title, report.summary, details), report.comment

    def _comment(self, target: Target, pr: int, body: str) -> bool:
        with self.service.database.reading() as connection:
            known = pulls.comment_id(connection, self.repository, pr)
        with self.turn.posting():
            comment = self.github.set_comment(self.repository, pr, body, commit=target.head, known_id=known)
        with self.turn.writing() as connection:
            if comment:
                pulls.keep_comment_id(connection, self.repository, pr, comment)
            else:  # there is a newer commit, of which we have not heard yet
                tasks.add(connection, Task(self.repository, "pull", str(pr)))
        return comment is not None

    def _note(self, target: Target, **check: str | None) -> None:
        with self.turn.writing() as connection:
            targets.change(connection, target, check=check)


def _rank(target: Target, state: State, sharing: list[Target]) -> tuple[bool, bool, int]:
    """A commit has one check, even where it heads several pull requests or main too. The worst speaks.

    Anyone can open a pull request from a fork with another's commit, so one that is not approved comes last:
    unless the commit is a fork's and has been judged only for other branches.
    """
    covered = any(
        not one.fork or one.branch == target.branch for one in sharing if one.number != target.number
    )
    return not (state == "approval" and covered), target.event != "main", _BEST_FIRST.index(state)
