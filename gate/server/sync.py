"""Bringing the database in line with GitHub: main, pull requests, their commands and the merge queue."""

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
from gate.server.context import LeaderLease, Service
from gate.server.scheduler import Planner, bisection_spec


@dataclass
class GitHubSync:
    """Each public method is one kind of task. It reads the current state from GitHub, and stores it."""

    service: Service
    github: GitHub
    leader: LeaderLease
    repository: str

    def poll(self) -> None:
        """Find what the webhooks missed. A new comment changes its pull request's `updated_at`."""
        self._read_repository()
        seen = {pull.number: _fingerprint(pull) for pull in self.github.open_pull_requests(self.repository)}
        with self.leader.transaction() as connection:
            known = repositories.open_pulls(connection, self.repository)
            changed = [pr for pr in seen | known if seen.get(pr) != known.get(pr)]
            work = [Task(self.repository, "pull", str(pr)) for pr in changed]
            work += [Task(self.repository, "main"), Task(self.repository, "queue")]
            tasks.add_unless_waiting(connection, *work)

    def _read_repository(self) -> str:
        """Returns the default branch. A repository that we can no longer see counts as private."""
        try:
            details = self.github.repository(self.repository)
        except GitHubRefused:
            with self.leader.transaction() as connection:
                repositories.make_private(connection, self.repository)
            raise
        with self.leader.transaction() as connection:
            repositories.record_poll(
                connection,
                self.repository,
                private=details.private,
                default_branch=details.default_branch,
                url=details.url,
            )
        return details.default_branch

    def main(self) -> None:
        with self.service.database.reading() as connection:
            branch = repositories.find(connection, self.repository).default_branch
        branch = branch or self._read_repository()
        tip = self.github.branch_tip(self.repository, branch)
        policy = self._policy_at(tip)
        with self._planner() as planner:
            old = targets.current(planner.connection, self.repository, event="main")
            known = [(row.head, row.branch, Policy.model_validate(row.policy).folder) for row in old]
            if known != [(tip, branch, policy.folder)]:
                planner.retire(old, "superseded")
                planner.track("main", tip, branch=branch, base=tip, policy=policy)
            elif Policy.model_validate(old[0].policy) != policy:  # a newer gate reads more of it
                targets.change(planner.connection, old[0], policy=policy.model_dump())
            tasks.add_unless_waiting(planner.connection, Task(self.repository, "history"))
        self._follow_bases()

    def _follow_bases(self) -> None:
        """Read a pull request again if its base branch has another policy now, or its merge base moved."""
        with self.service.database.reading() as connection:
            pulls = targets.current(connection, self.repository, event="pr")
        for branch, base in {(pull.branch, pull.base) for pull in pulls}:
            with suppress(NotFound):  # GitHub closes or retargets those of a deleted branch
                tip = self.github.branch_tip(self.repository, branch)
                self._follow_base([pull for pull in pulls if (pull.branch, pull.base) == (branch, base)], tip)

    def _follow_base(self, moved: list[Target], tip: str) -> None:
        policy = self._policy_at(tip)
        growth = self.github.growth(self.repository, moved[0].base, tip)
        keeps_change = partial(self.github.keeps_change, self.repository)
        unaffected = [target for target in moved if keeps_change(target.head, target.base, tip, growth)]
        with self.leader.transaction() as connection:
            for target in moved:
                if not (target in unaffected and Policy.model_validate(target.policy) == policy):
                    tasks.add(connection, Task(self.repository, "pull", str(target.pr)))
                elif target.base != tip:
                    targets.change(connection, target, base=tip)

    def pull(self, pr: int) -> None:
        with self.service.database.reading() as connection:
            record = partial(repositories.record_pull, read_s=tables.now(connection))
        try:
            pull = self.github.pull_request(self.repository, pr)
        except NotFound:  # GitHub hides the pull requests of accounts that it has banned
            with self._planner() as planner:
                planner.retire(targets.newest_of_pull(planner.connection, self.repository, pr), "closed")
                record(planner.connection, self.repository, pr, open=False, seen="")
            return
        target = self._target_of(pull)
        CommandHandler(self.service, self.github, self.leader, target, pr).run()
        with self._planner() as planner:
            is_open, seen = pull.state == "open", _fingerprint(pull)
            record(
                planner.connection,
                self.repository,
                pr,
                open=is_open,
                seen=seen,
                title=pull.title,
                author=pull.author,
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
            # This plans its jobs now, in case its comments cannot be read.
            fields = {"pr": pull.number, "fork": pull.fork, "state": state}
            return planner.track("pr", pull.head, branch=pull.base_branch, base=base, policy=policy, **fields)

    def _outdated(self, pull: PullRequest, tip: str) -> list[Target]:
        """The targets that now bring a different change, since the base branch dropped or took commits."""
        with self.service.database.reading() as connection:
            known = targets.of_pull(connection, self.repository, pull.number)
        same = (row for row in known if (row.head, row.branch) == (pull.head, pull.base_branch))
        return [row for row in same if not self.github.same_change(self.repository, row.head, row.base, tip)]

    def queue(self) -> None:
        entries = {entry.head: entry for entry in self.github.merge_queue(self.repository)}
        with self._planner() as planner:
            old = targets.current(planner.connection, self.repository, event="branch")
            planner.retire([target for target in old if target.head not in entries], "closed")
        for head in entries:
            if all(target.head != head for target in old):
                self._add_queue_entry(with_those_ahead(entries[head], entries.values()))

    def _add_queue_entry(self, entries: list[QueueEntry]) -> None:
        """Test the first entry against the branch itself, so that a fault in those ahead of it counts too."""
        head, branch = entries[0].head, entries[0].branch
        tip = self.github.branch_tip(self.repository, branch)
        policy = self._policy_at(tip)
        pulls = [self.github.pull_request(self.repository, entry.pr) for entry in entries]
        with self._planner() as planner:
            accepted: list[str] = []
            for pull in pulls:
                accepted += repositories.accepted(planner.connection, self.repository, pull.number, pull.head)
            policy, fork = policy.model_copy(update={"accepted": accepted}), any(pull.fork for pull in pulls)
            planner.track("branch", head, branch=branch, base=tip, policy=policy, fork=fork)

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
        with self.leader.transaction() as connection:
            yield Planner(self.service, connection, self.repository)


@dataclass
class CommandHandler:
    """Runs the `/gate` commands in a pull request's comments, each once."""

    service: Service
    github: GitHub
    leader: LeaderLease
    target: Target
    pr: int

    def run(self) -> None:
        repository = self.target.repository
        with self.service.database.reading() as connection:
            rows = repositories.commands_of(connection, repository, self.pr)
        handled = {(row.comment, row.line): row for row in rows}
        can_write = cache(partial(self.github.can_write, repository))
        comments = self.github.comments(repository, self.pr)
        valid_grants = {(grant.comment, grant.line) for grant in commands.grants(comments, can_write)}
        for key, row in handled.items():
            if row.verb in ("ok", "accept") and key not in valid_grants:
                self._withdraw(row)
        for comment in comments:
            for number, line in enumerate(commands.lines(comment.body)):
                if (comment.id, number) not in handled:
                    self._handle(comment, number, line, allowed=can_write(comment.author))

    def _withdraw(self, row: CommandRow) -> None:
        why = "the comment was edited or deleted, or its author has lost write access"
        reply = f"{row.author}'s {row.verb} no longer holds: {why}."
        with self.leader.transaction() as connection:
            repositories.withdraw(connection, self.target.repository, self.pr, row, reply)

    def _handle(self, comment: Comment, number: int, line: str, *, allowed: bool) -> None:
        """Run one command. Its effect and the record that it ran are stored in one transaction."""
        repository, head, author = self.target.repository, self.target.head, comment.author
        try:
            if not allowed:
                raise UsageError("it needs write access to the repository")
            command, spec = commands.given_in(comment, line), None
            if command.bisection:
                spec = bisection_spec(self.service, self.github, repository, command.bisection, self.target)
            with self.leader.transaction() as connection:
                planner = Planner(self.service, connection, repository)
                reply = f"{author} {self._execute(planner, command, spec, author)}."
                commit = command.commit or head
                rows = [CommandRow(comment.id, number, author, command.verb, commit, command.text, reply)]
                if commit != head:  # that row's reply is shown only if its commit comes back
                    stale = f"{reply} That is not the newest commit, which is {head}."
                    rows.append(CommandRow(comment.id, -1 - number, author, "", head, "", stale))
                for row in rows:
                    repositories.record_command(connection, repository, self.pr, row)
        except DatabaseError:
            raise
        except UsageError as error:
            reply = f"A command from {author or 'a deleted account'} was not carried out: {error}."
            refused = CommandRow(comment.id, number, author, "", head, "", reply)
            with self.leader.transaction() as connection:
                repositories.record_command(connection, repository, self.pr, refused)

    def _execute(self, planner: Planner, command: SlashCommand, spec: JobSpec | None, author: str) -> str:
        reason = f"{author} asked for it"
        if spec and command.bisection:
            planner.queue_bisection(spec, command.bisection.card, reason=reason)
            return "asked for a bisection"
        if command.verb == "rerun":
            queued = planner.rerun(self.target, command.text, reason=reason)
            return f"asked for a rerun on {command.text or counted(len(queued), 'card')}"
        if command.verb == "ok":
            return f"approved {command.commit[:7]}"
        return f"accepted {command.text or 'all regressions and lost coverage'} for {command.commit[:7]}"


def _fingerprint(pull: PullRequest) -> str:
    return f"{pull.head} {pull.base_branch} {pull.draft} {pull.updated_at.isoformat()} {pull.title}"
