"""One repository's record, as its pages read it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property

from sqlalchemy import ColumnElement, Connection, bindparam, select

from gate.checks.commit_status import RunnerLimits
from gate.db import queries
from gate.db.server import commits, targets
from gate.db.server.repositories import RepositoryRow
from gate.db.tables import runs
from gate.engine.gating.policy import Policy
from gate.engine.history.entries import History
from gate.engine.history.support import Staleness
from gate.engine.history.timeline import Ancestry
from gate.engine.records import Run
from gate.github.checks import Check
from gate.github.models import PullRequest
from gate.pages.page import PageTarget


@dataclass(frozen=True, kw_only=True)
class Dashboard:
    connection: Connection
    repository: str
    github_url: str = ""
    served: RepositoryRow | None = None  # if a server works for it, and so has its jobs and pull requests
    limits: RunnerLimits = field(default_factory=RunnerLimits)
    url_of: Callable[[PageTarget], str] = lambda target: ""  # a whole URL, where pages have one
    today: date = field(default_factory=lambda: datetime.now(UTC).date())
    # Without a server, these come from a clone and from GitHub.
    git: queries.Git = lambda _: Ancestry()
    local_policy: Policy = field(default_factory=Policy)
    pulls: Mapping[int, PullRequest] = field(default_factory=dict)
    checks: Mapping[str, Check] = field(default_factory=dict)  # by commit

    @cached_property
    def history(self) -> History:
        return self._read(None)

    def history_of(self, cards: Collection[str]) -> History:
        """That of the cards which have had these names. It is quicker to read than the whole."""
        if self.served and "history" not in vars(self):
            return self._read(cards)
        whole = self.history
        wanted = {key.card for key, entries in whole.configs.items() if entries[0].setup.stack.card in cards}
        return replace(whole, configs={k: v for k, v in whole.configs.items() if k.card in {*wanted, *cards}})

    def _read(self, cards: Collection[str] | None) -> History:
        if self.served:
            own = Ancestry(self.repository)
            return queries.history_in(self.connection, lambda _: own, cards=cards, repository=self.repository)
        whole = queries.history_in(self.connection, self.git)
        projects = {revision.project for _, revision in whole.codes}
        project = next(
            (name for name in projects if name.lower() == self.repository.lower()), self.repository
        )
        return replace(
            whole,
            project=project,
            configs={
                key: entries
                for key, entries in whole.configs.items()
                if key.bundled or key.project == project
            },
            codes=[(seen, revision) for seen, revision in whole.codes if revision.project == project],
        )

    @cached_property
    def runs(self) -> ColumnElement[bool]:
        """Selects its runs. As in `gate report`, a clone also counts those of its commits from elsewhere."""
        named = queries.of_repository(self.repository)
        if self.served:
            return named
        counted = {entry.run for entries in self.history.configs.values() for entry in entries}
        rest = self.connection.execute(select(runs.c.number, runs.c.id).where(~named))
        numbers = [number for number, run_id in rest if run_id in counted]
        return named | runs.c.number.in_(bindparam(None, numbers, expanding=True, literal_execute=True))

    def knows(self, commit: str) -> bool:
        """Whether the commit is the repository's, though it may have no run."""
        if self.served:
            return commits.knows(self.connection, self.repository, commit)
        has_runs = any(commit in revision.aliases for _, revision in self.history.codes)
        return has_runs or any(pull.head == commit for pull in self.pulls.values())

    @cached_property
    def policy(self) -> Policy:
        """The main branch's."""
        main = targets.current(self.connection, self.repository, event="main") if self.served else []
        return Policy.model_validate(main[0].policy) if main else self.local_policy

    @property
    def staleness(self) -> Staleness:
        return Staleness(self.policy.reporting.stale_after_days, self.policy.reporting.stale_after_commits)

    @cached_property
    def drifts(self) -> list[Run]:
        return queries.latest_drifts(self.connection, self.runs)
