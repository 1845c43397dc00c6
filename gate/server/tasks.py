"""The background tasks. Every replica runs this loop, and the leader does the tasks, one at a time."""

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
from gate.server.ancestry import read_history
from gate.server.context import LeaderLease, LeadershipLost, Service
from gate.server.publish import CheckPublisher
from gate.server.scheduler import Planner, publish_task
from gate.server.sync import GitHubSync

MAX_BACKOFF_POLLS = 15
STOP_WITHIN_S = 10
_LOCAL: tuple[TaskKind, ...] = ("plan", "retest")  # these need no GitHub, so they go on during a rate limit

log = logging.getLogger("gate.server")


class Background:
    def __init__(self, service: Service) -> None:
        self._service, self._settings, self._stop = service, service.settings, threading.Event()
        self.leader = LeaderLease(service, self._stop)
        self._next_poll_s = self._next_sweep_s = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [threading.Thread(target=loop, daemon=True) for loop in (self._work, self._renew_lease)]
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
                    self.leader.give_up()

    def _work(self) -> None:
        last_error = ""
        while not self._stop.is_set():
            try:
                busy, last_error = self.step(), ""
            except Exception as error:  # the thread must outlive anything
                if str(error) != last_error:
                    log.error("%s", error, exc_info=not isinstance(error, DatabaseError))
                busy, last_error = False, str(error)
                self.leader.unsettle()
            if not busy:
                self._stop.wait(self._settings.tick_s)

    def _renew_lease(self) -> None:
        """Runs in its own thread, since one task may take longer than the lease."""
        while not self._stop.wait(self._settings.lease_s / 4):
            with suppress(DatabaseError):
                self.leader.renew()

    def step(self) -> bool:
        """Do one task. Returns False if there was none for this replica."""
        with suppress(LeadershipLost):
            if self.leader.take():
                self._run_periodic_work()
                if batch := self._next():
                    self._attempt(batch)
                    return True
        return False

    def _run_periodic_work(self) -> None:
        if time.monotonic() >= self._next_sweep_s and self.leader.settled:
            self.sweep()
            self._next_sweep_s = time.monotonic() + self._settings.lease_s / 8
        if time.monotonic() >= self._next_poll_s:
            self.queue_polls()
            self._next_poll_s = time.monotonic() + self._settings.poll_s

    def sweep(self) -> None:
        with self.leader.transaction() as connection:
            settings = self._settings
            changed = jobs.expire(connection, attempts=settings.attempts, queue_s=settings.queue_s)
            tasks.add(connection, *map(publish_task, changed))

    def queue_polls(self) -> None:
        """Also plan again, which notices runners that have gone silent or lost their tokens."""
        kinds: tuple[TaskKind, ...] = ("poll", "plan")
        work = [Task(name, kind) for name in self._settings.repositories for kind in kinds]
        with self.leader.transaction() as connection:
            tasks.add_unless_waiting(connection, *work)
            tasks.forget_old_deliveries(connection)

    def _next(self) -> TaskBatch | None:
        with self._service.database.reading() as connection:
            online = self._service.github and not tasks.is_paused(connection)
            kinds = get_args(TaskKind) if online else _LOCAL
            return tasks.next_due(connection, kinds, self._settings.repositories)

    def _attempt(self, batch: TaskBatch) -> None:
        try:
            self._do(batch.task)
        except (LeadershipLost, DatabaseError):
            # If this write works, the database is up, and the task itself was at fault.
            with self._service.database.writing_concurrently() as connection:
                tasks.postpone(connection, batch, self._backoff_s(batch), "it was interrupted")
            raise
        except Exception as error:
            self._postpone(batch, error)
        else:
            with self._service.database.writing_concurrently() as connection:
                tasks.finish(connection, batch)

    def _backoff_s(self, batch: TaskBatch) -> float:
        longest_s = MAX_BACKOFF_POLLS * self._settings.poll_s
        return min(self._settings.tick_s * 2.0 ** min(batch.failures, 20), longest_s)

    def _postpone(self, batch: TaskBatch, error: Exception) -> None:
        wait_s = self._backoff_s(batch)
        with self._service.database.writing_concurrently() as connection:
            if isinstance(error, RateLimited):
                wait_s = error.retry_after_s
                if wait_s == SECONDARY_WAIT_S:  # GitHub named no time, and then asks for growing waits
                    wait_s *= 2 ** min(batch.failures, 5)
                tasks.pause(connection, wait_s)
            tasks.postpone(connection, batch, wait_s, str(error))
        task = " ".join(vars(batch.task).values()).strip()
        bug = None if isinstance(error, GitHubError) else error
        log.warning("%s: %s; trying again in %.1f s", task, error, wait_s, exc_info=bug)

    def _do(self, task: Task) -> None:
        if task.kind not in _LOCAL and self._service.github:
            self._with_github(task, self._service.github)
            return
        with self.leader.transaction() as connection:
            planner = Planner(self._service, connection, task.repository)
            if task.kind == "retest":
                runner, _, slot = task.subject.partition("/")
                planner.retest(int(runner), slot)
            else:
                planner.plan_all()

    def _with_github(self, task: Task, github: GitHub) -> None:
        sync = GitHubSync(self._service, github, self.leader, task.repository)
        match task.kind:
            case "poll":
                sync.poll()
            case "main":
                sync.main()
            case "history":
                read_history(self._service, github, self.leader, task.repository)
            case "queue":
                sync.queue()
            case "pull":
                sync.pull(int(task.subject))
            case "rerun":
                sync.rerun(task.subject)
            case "publish":
                CheckPublisher(self._service, github, self.leader, task.repository).publish(task.subject)
