"""How a server is set up. `gate serve` fills this from its options and the environment.

What the parts of a running server share.

This replica's hold on the turn to talk to GitHub.
"""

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

from gate.db.connection import Database
from gate.db.server import repositories, tasks
from gate.github.client import GitHub


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    repositories: tuple[str, ...] = ()  # as owner/name
    folders: Mapping[str, str] = field(default_factory=dict)  # of projects not at the top, by repository
    public_url: str = ""  # where readers reach the pages, with no slash at the end
    webhook_secret: str = field(default="", repr=False)
    profile: Literal["smoke", "full"] = "smoke"
    poll_s: float = 60.0  # between two looks at a repository
    lease_s: float = 120.0  # that a runner, or the replica that talks to GitHub, may stay silent
    queue_s: float = 24 * 3600.0  # that a job may wait for its card
    job_s: float = 6 * 3600.0  # that one attempt may take
    attempts: int = 3
    write_gap_s: float = 1.0  # between two writes to GitHub
    forget_s: float = 7 * 24 * 3600.0  # after which a silent runner's cards get no more jobs

    @property
    def tick_s(self) -> float:
        """How long the background work rests when it has nothing to do."""
        return min(0.5, self.poll_s / 4, self.lease_s / 8)

    def folder_of(self, repository: str) -> str:
        return next((one for name, one in self.folders.items() if name.lower() == repository.lower()), "")

    def page(self, repository: str, kind: str, name: str) -> str:
        """The address of a commit's, a run's or a case's page, if readers can reach any."""
        return self.public_url and f"{self.public_url}/r/{repository}/{kind}/{quote(name, safe='')}"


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

    def served(self, spelling: str) -> str | None:
        """A repository's name as the database has it, if it is one of ours."""
        return next((name for name in self.settings.repositories if name.lower() == spelling.lower()), None)


class LeadershipLost(Exception):
    """Another replica has taken over, or this one is stopping. The task stays, for whoever comes next."""


class LeaderLease:
    def __init__(self, service: Service, stop: threading.Event) -> None:
        self._database, self._settings, self._stop = service.database, service.settings, stop
        self._holder = secrets.token_hex(16)
        self._since_s, self._wrote_s = inf, -inf

    @property
    def settled(self) -> bool:
        """After an outage of ours, runners get a lease's time to speak before their silence counts."""
        return time.monotonic() - self._since_s >= self._settings.lease_s

    def unsettle(self) -> None:
        self._since_s = inf

    def take(self) -> bool:
        with self._database.changing() as connection:
            ours = tasks.take_leadership(connection, self._holder, self._settings.lease_s)
        self._since_s = min(self._since_s, time.monotonic()) if ours else inf
        return ours

    def keep(self) -> bool:
        with self._database.changing() as connection:
            return tasks.keep_leadership(connection, self._holder, self._settings.lease_s)

    def give_up(self) -> None:
        with self._database.changing() as connection:
            tasks.give_up_leadership(connection, self._holder)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """What was read from GitHub is stored only if no other replica can have read something newer.

        The turn's row orders these transactions, so they need not queue behind results.
        """
        with self._database.changing() as connection:
            if not tasks.keep_leadership(connection, self._holder, self._settings.lease_s):
                raise LeadershipLost
            yield connection

    @contextmanager
    def posting(self) -> Iterator[None]:
        """Around each write to GitHub."""
        wait_s = self._wrote_s + self._settings.write_gap_s - time.monotonic()
        if self._stop.wait(max(0.0, wait_s)) or not self.keep():
            raise LeadershipLost
        try:
            yield
        finally:
            self._wrote_s = time.monotonic()
