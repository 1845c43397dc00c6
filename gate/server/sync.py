"""Carrying out the commands in a pull request's comments, each once.

Bringing the database in line with GitHub. A webhook or a poll only says where to look.
"""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial

from gate.checks import commands
from gate.checks.commands import SlashCommand
from gate.checks.evaluate import policy_at, with_those_ahead
from gate.db.connection import DatabaseError
from gate.db.server import repositories, tables, targets, tasks
from gate.db.server.repositories import CommandRow
from gate.db.server.targets import Target, TargetState
from gate.db.server.tasks import Task
from gate.engine.errors import UsageError
from gate.engine.gating.jobs import JobSpec
from gate.engine.gating.policy import Policy
from gate.engine.text import counted
from gate.github.client import GitHub
from gate.github.models import Comment, PullRequest, QueueEntry
from gate.github.transport import GitHubRefused, NotFound
from gate.runners.config.project import CONFIG_FILE
from gate.server import scheduler
from gate.server.context import LeaderLease, Service
from gate.server.scheduler import Planner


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
            done = {
                (one.comment, one.line): one
                for one in repositories.commands_of(connection, repository, self.pr)
            }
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
            repositories.withdraw(connection, self.target.repository, self.pr, given, reply)

    def _obey(self, comment: Comment, number: int, line: str, *, allowed: bool) -> None:
        """A command's effect is stored together with the note that it was obeyed."""
        repository, given = self.target.repository, partial(CommandRow, comment.id, number, comment.author)
        try:
            if not allowed:
                raise UsageError("it needs write access to the repository")
            command = commands.given_in(comment, line)
            order = None
            if asked := command.bisection:
                order = scheduler.order_for(self.service, self.github, repository, asked, self.target)
            with self.turn.writing() as connection:
                planner = Planner(self.service, connection, repository)
                reply = f"{comment.author} {self._carry_out(planner, command, order, comment.author)}."
                head = command.commit or self.target.head
                if head != self.target.head:  # its own note is shown only if that commit comes back
                    stale = f"{reply} That is not the newest commit, which is {self.target.head}."
                    note = CommandRow(
                        comment.id, -1 - number, comment.author, "", self.target.head, "", stale
                    )
                    repositories.record_command(connection, repository, self.pr, note)
                repositories.record_command(
                    connection, repository, self.pr, given(command.verb, head, command.text, reply)
                )
        except DatabaseError:
            raise
        except UsageError as error:
            reply = f"A command from {comment.author or 'a deleted account'} was not carried out: {error}."
            with self.turn.writing() as connection:
                repositories.record_command(
                    connection, repository, self.pr, given("", self.target.head, "", reply)
                )

    def _carry_out(self, planner: Planner, command: SlashCommand, order: JobSpec | None, author: str) -> str:
        reason = f"{author} asked for it"
        if order and command.bisection:
            scheduler.queue(planner, order, command.bisection.card, reason=reason)
            return "asked for a bisection"
        if command.verb == "rerun":
            queued = planner.rerun(self.target, command.text, reason=reason)
            return f"asked for a rerun on {command.text or counted(len(queued), 'card')}"
        if command.verb == "ok":
            return f"approved {command.commit[:7]}"
        return f"accepted {command.text or 'all slowdowns and lost coverage'} for {command.commit[:7]}"


@dataclass
class GitHubSync:
    service: Service
    github: GitHub
    turn: LeaderLease
    repository: str

    def poll(self) -> None:
        """Find what the webhooks missed. A comment moves its pull request's time of change."""
        self._describe()
        seen = {pull.number: _seen(pull) for pull in self.github.open_pull_requests(self.repository)}
        with self.turn.writing() as connection:
            known = repositories.open_pulls(connection, self.repository)
            changed = [pr for pr in seen | known if seen.get(pr) != known.get(pr)]
            work = [Task(self.repository, "pull", str(pr)) for pr in changed]
            work += [Task(self.repository, "main"), Task(self.repository, "queue")]
            tasks.add_unless_waiting(connection, *work)

    def _describe(self) -> str:
        """Returns the main branch. A repository that we can no longer see counts as private."""
        try:
            found = self.github.repository(self.repository)
        except GitHubRefused:
            with self.turn.writing() as connection:
                repositories.hide(connection, self.repository)
            raise
        with self.turn.writing() as connection:
            repositories.describe(
                connection, self.repository, private=found.private, default_branch=found.default_branch
            )
        return found.default_branch

    def main(self) -> None:
        with self.service.database.reading() as connection:
            branch = repositories.find(connection, self.repository).default_branch
        branch = branch or self._describe()
        tip = self.github.branch_tip(self.repository, branch)
        policy = self._policy_at(tip)
        with self._planner() as planner:
            old = targets.current(planner.connection, self.repository, event="main")
            known = [(one.head, one.branch, Policy.model_validate(one.policy).folder) for one in old]
            if known != [(tip, branch, policy.folder)]:
                planner.retire(old, "superseded")
                values = {"base": tip, "fork": False, "state": "current", "policy": policy.model_dump()}
                planner.plan(
                    targets.put(
                        planner.connection, self.repository, "main", tip, pr=None, branch=branch, **values
                    )
                )
        self._follow_bases()

    def _follow_bases(self) -> None:
        """Read a pull request again if its base branch has another policy now, or its merge base moved."""
        with self.service.database.reading() as connection:
            own = targets.current(connection, self.repository, event="pr")
        for branch, base in {(one.branch, one.base) for one in own}:
            with suppress(NotFound):  # GitHub closes or retargets those of a deleted branch
                tip = self.github.branch_tip(self.repository, branch)
                self._move([one for one in own if (one.branch, one.base) == (branch, base)], tip)

    def _move(self, moved: list[Target], tip: str) -> None:
        policy = self._policy_at(tip)
        growth = self.github.growth(self.repository, moved[0].base, tip)
        unaffected = [
            one for one in moved if self.github.keeps_change(self.repository, one.head, one.base, tip, growth)
        ]
        with self.turn.writing() as connection:
            for target in moved:
                if not (target in unaffected and Policy.model_validate(target.policy) == policy):
                    tasks.add(connection, Task(self.repository, "pull", str(target.pr)))
                elif target.base != tip:
                    targets.change(connection, target, base=tip)

    def pull(self, pr: int) -> None:
        with self.service.database.reading() as connection:
            read_s = tables.now(connection)
        try:
            pull = self.github.pull_request(self.repository, pr)
        except NotFound:  # GitHub hides those of accounts that it has banned
            with self._planner() as planner:
                planner.retire(targets.newest_of_pull(planner.connection, self.repository, pr), "closed")
                repositories.note_pull(
                    planner.connection, self.repository, pr, open=False, seen="", read_s=read_s
                )
            return
        target = self._target_of(pull)
        CommandHandler(self.service, self.github, self.turn, target, pr).run()
        with self._planner() as planner:
            is_open = pull.state == "open"
            repositories.note_pull(
                planner.connection, self.repository, pr, open=is_open, seen=_seen(pull), read_s=read_s
            )
            planner.plan(target)

    def _target_of(self, pull: PullRequest) -> Target:
        state: TargetState = "closed" if pull.state != "open" else "draft" if pull.draft else "current"
        # The base branch of a closed one may be gone.
        base = pull.base if state == "closed" else self.github.branch_tip(self.repository, pull.base_branch)
        policy = self._policy_at(base)
        outdated = self._outdated(pull, base) if state == "current" else []
        with self._planner() as planner:
            planner.start_afresh(outdated)
            for old in targets.newest_of_pull(planner.connection, self.repository, pull.number):
                if (old.head, old.branch) != (pull.head, pull.base_branch):
                    planner.retire([old], "superseded")
                elif state != "current":
                    planner.retire([old], state)
                    base, policy = old.base, Policy.model_validate(old.policy)
            values = {"base": base, "fork": pull.fork, "state": state, "policy": policy.model_dump()}
            target = targets.put(
                planner.connection,
                self.repository,
                "pr",
                pull.head,
                pr=pull.number,
                branch=pull.base_branch,
                **values,
            )
            planner.plan(target)  # even if its comments cannot be read just now
            return target

    def _outdated(self, pull: PullRequest, tip: str) -> list[Target]:
        """A base branch that drops or takes some of its commits makes it another change."""
        with self.service.database.reading() as connection:
            known = targets.of_pull(connection, self.repository, pull.number)
        same = (one for one in known if (one.head, one.branch) == (pull.head, pull.base_branch))
        return [one for one in same if not self.github.same_change(self.repository, one.head, one.base, tip)]

    def queue(self) -> None:
        entries = {entry.head: entry for entry in self.github.merge_queue(self.repository)}
        with self._planner() as planner:
            old = targets.current(planner.connection, self.repository, event="branch")
            planner.retire([one for one in old if one.head not in entries], "closed")
        for head in entries:
            if all(one.head != head for one in old):
                self._enter(with_those_ahead(entries[head], entries.values()))

    def _enter(self, entries: list[QueueEntry]) -> None:
        """The first is compared with the branch itself, so a fault in an entry ahead of it counts too."""
        head, branch = entries[0].head, entries[0].branch
        tip = self.github.branch_tip(self.repository, branch)
        policy = self._policy_at(tip)
        parts = [self.github.pull_request(self.repository, entry.pr) for entry in entries]
        with self._planner() as planner:
            connection = planner.connection
            accepted = [
                e
                for one in parts
                for e in repositories.accepted(connection, self.repository, one.number, one.head)
            ]
            values = {"base": tip, "fork": any(one.fork for one in parts), "state": "current"}
            values["policy"] = policy.model_dump() | {"accepted": accepted}
            planner.plan(
                targets.put(connection, self.repository, "branch", head, pr=None, branch=branch, **values)
            )

    def rerun(self, head: str) -> None:
        """For GitHub's re-run button. An old commit, or a fork's that is not approved, gets no job."""
        with self.service.database.reading() as connection:
            known = targets.at(connection, self.repository, head)
        for pr in {target.pr for target in known if target.pr}:
            self.pull(pr)
        with self._planner() as planner:
            for target in targets.at(planner.connection, self.repository, head):
                with suppress(UsageError):
                    planner.rerun(target, "", reason="someone asked for it on GitHub")

    def _policy_at(self, commit: str) -> Policy:
        path = posixpath.join(self.service.settings.folder_of(self.repository), CONFIG_FILE)
        return policy_at(self.github, self.repository, commit, path)

    @contextmanager
    def _planner(self) -> Iterator[Planner]:
        with self.turn.writing() as connection:
            yield Planner(self.service, connection, self.repository)


def _seen(pull: PullRequest) -> str:
    return f"{pull.head} {pull.base_branch} {pull.draft} {pull.updated_at.isoformat()}"
