"""This replica's hold on the turn to talk to GitHub."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from sqlalchemy import Connection

from gate.db.service import turns
from gate.service.context import Service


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
            ours = turns.take(connection, self._holder, self._settings.lease_s)
        self._since_s = min(self._since_s, time.monotonic()) if ours else inf
        return ours

    def keep(self) -> bool:
        with self._database.changing() as connection:
            return turns.keep(connection, self._holder, self._settings.lease_s)

    def give_up(self) -> None:
        with self._database.changing() as connection:
            turns.give_up(connection, self._holder)

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """What was read from GitHub is stored only if no other replica can have read something newer.

        The turn's row orders these transactions, so they need not queue behind results.
        """
        with self._database.changing() as connection:
            if not turns.keep(connection, self._holder, self._settings.lease_s):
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
