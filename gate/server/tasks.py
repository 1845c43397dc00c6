"""The background work. Every replica runs it, and the one whose turn it is does the tasks, one at a time."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import get_args

from gate.db.connection import DatabaseError
from gate.db.server import jobs, tasks
from gate.db.server.tasks import Task, TaskBatch, TaskKind
from gate.github.client import GitHub
from gate.github.models import SECONDARY_WAIT_S
from gate.github.transport import GitHubError, RateLimited
from gate.server.context import LeaderLease, LeadershipLost, Service
from gate.server.publish import CheckPublisher
from gate.server.scheduler import Planner, publication
from gate.server.sync import GitHubSync

MAX_BACKOFF_POLLS = 15
STOP_WITHIN_S = 10
_LOCAL: tuple[TaskKind, ...] = ("plan", "retest")  # these go on while GitHub has told us to wait

log = logging.getLogger("gate.server")


class Background:
    def __init__(self, service: Service) -> None:
        self._service, self._settings, self._stop = service, service.settings, threading.Event()
        self.turn = LeaderLease(service, self._stop)
        self._next_poll_s = self._next_sweep_s = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [threading.Thread(target=loop, daemon=True) for loop in (self._work, self._keep_turn)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop.set()
            for thread in threads:
                thread.join(STOP_WITHIN_S)
            if not any(thread.is_alive() for thread in threads):
                with suppress(DatabaseError):
                    self.turn.give_up()

    def _work(self) -> None:
        outage = ""
        while not self._stop.is_set():
            try:
                busy, outage = self.step(), ""
            except Exception as error:  # the thread must outlive anything
                if str(error) != outage:
                    log.error("%s", error, exc_info=not isinstance(error, DatabaseError))
                busy, outage = False, str(error)
                self.turn.unsettle()
            if not busy:
                self._stop.wait(self._settings.tick_s)

    def _keep_turn(self) -> None:
        """GitHub may take long over one task."""
        while not self._stop.wait(self._settings.lease_s / 4):
            with suppress(DatabaseError):
                self.turn.keep()

    def step(self) -> bool:
        """Do one task. Returns False if there was none for this replica."""
        with suppress(LeadershipLost):
            if self.turn.take():
                self._keep_house()
                if batch := self._next():
                    self._attempt(batch)
                    return True
        return False

    def _keep_house(self) -> None:
        if time.monotonic() >= self._next_sweep_s and self.turn.settled:
            self.sweep()
            self._next_sweep_s = time.monotonic() + self._settings.lease_s / 8
        if time.monotonic() >= self._next_poll_s:
            self.ask_for_polls()
            self._next_poll_s = time.monotonic() + self._settings.poll_s

    def sweep(self) -> None:
        with self.turn.writing() as connection:
            changed = jobs.expire(
                connection, attempts=self._settings.attempts, queue_s=self._settings.queue_s
            )
            tasks.add(connection, *map(publication, changed))

    def ask_for_polls(self) -> None:
        """Planning again notices runners that have gone silent or lost their tokens."""
        kinds: tuple[TaskKind, ...] = ("poll", "plan")
        work = [Task(name, kind) for name in self._settings.repositories for kind in kinds]
        with self.turn.writing() as connection:
            tasks.add_unless_waiting(connection, *work)
            tasks.forget_old_deliveries(connection)

    def _next(self) -> TaskBatch | None:
        with self._service.database.reading() as connection:
            online = self._service.github and not tasks.is_paused(connection)
            return tasks.next_due(
                connection, get_args(TaskKind) if online else _LOCAL, self._settings.repositories
            )

    def _attempt(self, batch: TaskBatch) -> None:
        try:
            self._do(batch.task)
        except (LeadershipLost, DatabaseError):
            with self._service.database.changing() as connection:  # if this works, the task was at fault
                tasks.postpone(connection, batch, self._backoff_s(batch), "it was interrupted")
            raise
        except Exception as error:
            self._postpone(batch, error)
        else:
            with self._service.database.changing() as connection:
                tasks.finish(connection, batch)

    def _backoff_s(self, batch: TaskBatch) -> float:
        longest_s = MAX_BACKOFF_POLLS * self._settings.poll_s
        return min(self._settings.tick_s * 2.0 ** min(batch.failures, 20), longest_s)

    def _postpone(self, batch: TaskBatch, error: Exception) -> None:
        wait_s = self._backoff_s(batch)
        with self._service.database.changing() as connection:
            if isinstance(error, RateLimited):
                unnamed = error.retry_after_s == SECONDARY_WAIT_S  # GitHub then asks for growing waits
                wait_s = error.retry_after_s * (2 ** min(batch.failures, 5) if unnamed else 1)
                tasks.pause(connection, wait_s)
            tasks.postpone(connection, batch, wait_s, str(error))
        task, ours = " ".join(filter(None, vars(batch.task).values())), not isinstance(error, GitHubError)
        log.warning("%s: %s; trying again in %.1f s", task, error, wait_s, exc_info=error if ours else None)

    def _do(self, task: Task) -> None:
        if task.kind not in _LOCAL and self._service.github:
            self._with_github(task, self._service.github)
            return
        with self.turn.writing() as connection:
            planner = Planner(self._service, connection, task.repository)
            if task.kind == "retest":
                runner, _, slot = task.subject.partition("/")
                planner.retest(int(runner), slot)
            else:
                planner.plan_all()

    def _with_github(self, task: Task, github: GitHub) -> None:
        syncing = GitHubSync(self._service, github, self.turn, task.repository)
        match task.kind:
            case "poll":
                syncing.poll()
            case "main":
                syncing.main()
            case "queue":
                syncing.queue()
            case "pull":
                syncing.pull(int(task.subject))
            case "rerun":
                syncing.rerun(task.subject)
            case "publish":
                CheckPublisher(self._service, github, self.turn, task.repository).publish(task.subject)
