"""What the parts of a running server share: its settings, its database and the leader lease."""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from typing import Literal, Self
from urllib.parse import quote

from sqlalchemy import Connection

from gate.checks.commit_status import RunnerLimits
from gate.db.connection import Database
from gate.db.server import repositories, tasks
from gate.db.server.runners import Token
from gate.github.client import GitHub


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """`gate serve` fills this from its options and the environment."""

    repositories: tuple[str, ...] = ()  # as owner/name
    folders: Mapping[str, str] = field(default_factory=dict)  # each repository's project subfolder
    public_url: str = ""  # where readers reach the pages, with no slash at the end
    webhook_secret: str = field(default="", repr=False)
    profile: Literal["smoke", "full"] = "smoke"
    poll_s: float = 60.0  # between two polls of a repository
    lease_s: float = RunnerLimits.lease_s  # how long a runner, or the leading replica, may stay silent
    queue_s: float = 24 * 3600.0  # how long a job may wait for its card
    job_s: float = 6 * 3600.0  # how long one attempt may take
    attempts: int = 3
    write_gap_s: float = 1.0  # between two writes to GitHub
    forget_s: float = RunnerLimits.forget_s  # a runner that is silent for this long gets no more jobs

    @property
    def tick_s(self) -> float:
        """How long the background work sleeps when it has nothing to do."""
        return min(0.5, self.poll_s / 4, self.lease_s / 8)

    def folder_of(self, repository: str) -> str:
        return {name.lower(): folder for name, folder in self.folders.items()}.get(repository.lower(), "")

    @property
    def runner_limits(self) -> RunnerLimits:
        return RunnerLimits(self.lease_s, self.forget_s)

    def page(self, repository: str, *target: str) -> str:
        """The URL of one of a repository's pages. Empty if the server has no public URL."""
        path = "/".join(quote(part, safe="") for part in target)
        return self.public_url and f"{self.public_url}/r/{repository}/{path}"


@dataclass(frozen=True)
class Service:
    settings: ServerSettings
    database: Database
    github: GitHub | None = None

    @classmethod
    def open(cls, settings: ServerSettings, database: Database, github: GitHub | None = None) -> Self:
        with database.writing() as connection:
            names = repositories.register(connection, settings.repositories)
        return cls(replace(settings, repositories=tuple(names)), database, github)

    def served(self, spelling: str, token: Token | None = None) -> str | None:
        """A repository's name as stored. None if it is not served, or a given token does not cover it."""
        if token and not token.covers(spelling):
            return None
        return next((name for name in self.settings.repositories if name.lower() == spelling.lower()), None)


class LeadershipLost(Exception):
    """Another replica has taken over, or this one is stopping. The task stays for the next leader."""


class LeaderLease:
    """This replica's hold on the leader lease. Only the leader talks to GitHub."""

    def __init__(self, service: Service, stop: threading.Event) -> None:
        self._database, self._settings, self._stop = service.database, service.settings, stop
        self._holder = secrets.token_hex(16)
        self._leading_since_s, self._last_post_s = inf, -inf

    @property
    def settled(self) -> bool:
        """Whether we have led for a whole lease. After our own outage, runners get that long to report."""
        return time.monotonic() - self._leading_since_s >= self._settings.lease_s

    def unsettle(self) -> None:
        self._leading_since_s = inf

    def take(self) -> bool:
        with self._database.writing_concurrently() as connection:
            ours = tasks.take_leadership(connection, self._holder, self._settings.lease_s)
        self._leading_since_s = min(self._leading_since_s, time.monotonic()) if ours else inf
        return ours

    def renew(self) -> bool:
        with self._database.writing_concurrently() as connection:
            return tasks.renew_leadership(connection, self._holder, self._settings.lease_s)

    def give_up(self) -> None:
        with self._database.writing_concurrently() as connection:
            tasks.give_up_leadership(connection, self._holder)

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """A transaction that fails unless we still lead, since a new leader may have newer data.

        The lease's row serializes these transactions, so they need not wait for the global lock.
        """
        with self._database.writing_concurrently() as connection:
            if not tasks.renew_leadership(connection, self._holder, self._settings.lease_s):
                raise LeadershipLost
            yield connection

    @contextmanager
    def posting(self) -> Iterator[None]:
        """Wrap each write to GitHub in this. It spaces the writes, and checks that we still lead."""
        wait_s = self._last_post_s + self._settings.write_gap_s - time.monotonic()
        if self._stop.wait(max(0.0, wait_s)) or not self.renew():
            raise LeadershipLost
        try:
            yield
        finally:
            self._last_post_s = time.monotonic()
