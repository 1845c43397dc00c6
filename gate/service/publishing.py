"""The outbox's work. It posts how things stand now, so a late or repeated task cannot say anything old."""

import hashlib
from dataclasses import dataclass

from sqlalchemy import Connection

from gate.checks.evaluate import deciding, note_on_sharing
from gate.db.service import pulls, targets, tasks
from gate.db.service.targets import Target
from gate.db.service.tasks import Task
from gate.github.checks import Check
from gate.github.client import GitHub
from gate.service.context import Service
from gate.service.situations import commit_status
from gate.service.turn import LeaderLease

_UNFINISHED = ("pending", "approval", "unknown")


@dataclass(frozen=True)
class _Post:
    said: str  # a hash of all that it depends on
    check: Check | None
    comment: str


@dataclass
class CheckPublisher:
    service: Service
    github: GitHub
    turn: LeaderLease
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
        found = {n: commit_status(connection, settings, one, settled=settled) for n, one in involved.items()}
        own, checked = found[target.number], target.state == "current" or target.check.get("state")
        said = hashlib.sha256(repr((found, target.state, settings.public_url)).encode()).hexdigest()
        if said == target.check.get("said") or not (checked or own.notes or own.bisections):
            return None
        decisions = {one.target: one.decision(connection) for one in found.values()}
        rivals = [found[one.number] for one in sharing] or [own]
        decider = deciding({one.target: decisions[one.target].state for one in rivals})
        speaker = next(one for one in rivals if one.target == decider)
        words = speaker.report(connection, decisions[decider], settings)
        details = settings.page(self.repository, "commits", target.head)
        check = Check(decisions[decider].state, words.title, words.summary, details)
        if speaker is not own:
            worse = decisions[decider].state != decisions[own.target].state
            notes = note_on_sharing(own.target, decider) if worse else []
            words = own.report(connection, decisions[own.target], settings, notes)
        return _Post(said, check if checked else None, words.comment)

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
