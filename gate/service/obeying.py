"""Carrying out the commands in a pull request's comments, each once."""

from dataclasses import dataclass
from functools import cache, partial

from gate.checks import commands
from gate.checks.commands import SlashCommand
from gate.db.connection import DatabaseError
from gate.db.service import pulls
from gate.db.service.pulls import CommandRow
from gate.db.service.targets import Target
from gate.engine.errors import UsageError
from gate.engine.leases import JobSpec
from gate.engine.words import counted
from gate.github.client import GitHub
from gate.github.items import Comment
from gate.service import bisecting
from gate.service.context import Service
from gate.service.planning import Planner
from gate.service.turn import LeaderLease


@dataclass
class CommandHandler:
    service: Service
    github: GitHub
    turn: LeaderLease
    target: Target
    pr: int

    def run(self) -> None:
        repository = self.target.repository
        with self.service.database.reading() as connection:
            done = {(one.comment, one.line): one for one in pulls.given(connection, repository, self.pr)}
        can_write = cache(partial(self.github.can_write, repository))
        comments = self.github.comments(repository, self.pr)
        standing = {(grant.comment, grant.line) for grant in commands.grants(comments, can_write)}
        for key, given in done.items():
            if given.verb in ("ok", "accept") and key not in standing:
                self._withdraw(given)
        for comment in comments:
            for number, line in enumerate(commands.lines(comment.body)):
                if (comment.id, number) not in done:
                    self._obey(comment, number, line, allowed=can_write(comment.author))

    def _withdraw(self, given: CommandRow) -> None:
        why = "the comment was edited or deleted, or its author has lost write access"
        reply = f"{given.author}'s {given.verb} no longer holds: {why}."
        with self.turn.writing() as connection:
            pulls.withdraw(connection, self.target.repository, self.pr, given, reply)

    def _obey(self, comment: Comment, number: int, line: str, *, allowed: bool) -> None:
        """A command's effect is stored together with the note that it was obeyed."""
        repository, given = self.target.repository, partial(CommandRow, comment.id, number, comment.author)
        try:
            if not allowed:
                raise UsageError("it needs write access to the repository")
            command = commands.given_in(comment, line)
            order = None
            if asked := command.bisection:
                order = bisecting.order_for(self.service, self.github, repository, asked, self.target)
            with self.turn.writing() as connection:
                planner = Planner(self.service, connection, repository)
                reply = f"{comment.author} {self._carry_out(planner, command, order, comment.author)}."
                head = command.commit or self.target.head
                if head != self.target.head:  # its own note is shown only if that commit comes back
                    stale = f"{reply} That is not the newest commit, which is {self.target.head}."
                    note = CommandRow(
                        comment.id, -1 - number, comment.author, "", self.target.head, "", stale
                    )
                    pulls.record(connection, repository, self.pr, note)
                pulls.record(connection, repository, self.pr, given(command.verb, head, command.text, reply))
        except DatabaseError:
            raise
        except UsageError as error:
            reply = f"A command from {comment.author or 'a deleted account'} was not carried out: {error}."
            with self.turn.writing() as connection:
                pulls.record(connection, repository, self.pr, given("", self.target.head, "", reply))

    def _carry_out(self, planner: Planner, command: SlashCommand, order: JobSpec | None, author: str) -> str:
        reason = f"{author} asked for it"
        if order and command.bisection:
            bisecting.queue(planner, order, command.bisection.card, reason=reason)
            return "asked for a bisection"
        if command.verb == "rerun":
            queued = planner.rerun(self.target, command.text, reason=reason)
            return f"asked for a rerun on {command.text or counted(len(queued), 'card')}"
        if command.verb == "ok":
            return f"approved {command.commit[:7]}"
        return f"accepted {command.text or 'all slowdowns and lost coverage'} for {command.commit[:7]}"
