"""Testing on many cores. Each forked copy of the supervisor has its own workers, and takes a group at a time.

A small case keeps a card busy for microseconds, and a core for milliseconds: with its reference, its guards
and its judging. So the copies share each device, and send back only results, as JSON.
"""

import fcntl
import gc
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from multiprocessing.connection import Connection, wait
from typing import IO, NamedTuple

import psutil
from pydantic import BaseModel

from gate.engine.errors import Interrupted
from gate.engine.hardware.devices import Device
from gate.engine.judging.kernel_under_test import Memory
from gate.engine.records import Result, TestedDevice
from gate.engine.records.comparison import Change
from gate.engine.records.whole import WholeResult
from gate.runners.job import Observer

MAX_WORKERS = 16
# For each copy, with room for PyTorch in a worker and in the process that computes references.
HOST_BYTES, CARD_BYTES = 4 << 30, 2 << 30
POLL_S = 0.1
LARGE_SHARE = 0.2
LARGE_AT_ONCE = 3  # some run their small cases while the others have the memory


def worker_count(
    groups: int, devices: Sequence[Device], wanted: int | None, *, full: bool = False, sides: int = 1
) -> int:
    """How many workers each device gets on each side: by default one for each core, as memory allows."""
    if sys.platform != "linux":  # macOS's libraries do not survive a fork
        return 1
    if wanted:
        return max(1, min(wanted, groups))
    cards = [device for device in devices if device.kind == "gpu"]
    # A worker starts in about the time of a CPU's smoke test. A card's may compile for a minute.
    worthwhile = groups if full or cards else groups // 2
    room = [card.total_bytes // (sides * CARD_BYTES) for card in cards]
    room.append(psutil.virtual_memory().available // (sides * HOST_BYTES))
    return max(1, min(MAX_WORKERS, len(os.sched_getaffinity(0)), worthwhile, *room))


@dataclass(frozen=True)
class SharedMemory(Memory):
    """Large cases take turns. Each locks a run of a file's bytes, which stand for shares of the memory."""

    file: IO[bytes]
    shares: int
    stop: threading.Event
    total_bytes: int = field(default_factory=lambda: psutil.virtual_memory().available)
    _lock: threading.Lock = field(default_factory=threading.Lock)  # a file's locks are the whole process's

    def available_bytes(self) -> int:
        return self.total_bytes

    @contextmanager
    def reserved(self, *, host_bytes: int, card_share: float) -> Iterator[bool]:
        # Up to half of the memory is left for the small cases, and for the processes themselves.
        room = self.total_bytes - min(self.total_bytes, self.shares * HOST_BYTES) / 2
        needed = self.shares * max(host_bytes / room, 2 * card_share)
        if needed < 0.5:
            yield False
            return
        count = min(self.shares, math.ceil(needed))
        with self._lock:
            while not any(self._take(count, start) for start in range(self.shares - count + 1)):
                if self.stop.wait(POLL_S):
                    raise Interrupted
            try:
                yield card_share * self.shares > 0.25
            finally:
                fcntl.lockf(self.file, fcntl.LOCK_UN)

    def _take(self, count: int, start: int) -> bool:
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB, count, start)
            return True
        return False


def may_be_from_sharing(result: Result) -> bool:
    """A neighbour can take the memory, the time or the whole device, but it cannot change an output."""
    if result.failure:
        return result.failure.kind in ("crash", "launch_error", "timeout")
    return result.outcome == "error" and not result.is_stall


class Finished(NamedTuple):
    """What a copy found for one group."""

    results: list[Result]
    changes: Sequence[Change] = ()


class _Message(BaseModel):
    """From a copy to the supervisor. Results end its group, and it then waits for the next."""

    results: list[WholeResult] | None = None
    changes: Sequence[Change] = ()
    began: tuple[str, str] | None = None
    warning: str = ""


@dataclass(frozen=True)
class _Relay:
    """A copy's Observer. The supervisor reports results itself, since it may not accept them as they are."""

    connection: Connection
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def send(self, message: _Message) -> None:
        with self._lock:
            self.connection.send_bytes(message.model_dump_json().encode())

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None: ...

    def began(self, device: str, test: str) -> None:
        self.send(_Message(began=(device, test)))

    def finished(self, result: Result) -> None: ...

    def note(self, message: str, *, transient: bool = False) -> None: ...

    def warn(self, message: str) -> None:
        self.send(_Message(warning=message))


# Runs in a copy. It gets the numbers of its groups one by one, and yields the results of each.
Work = Callable[[Iterator[int], Observer, Memory], Iterator[Finished]]


@dataclass(frozen=True)
class Group:
    number: int
    block_format: str = ""
    is_large: bool = False  # one of its cases needs over LARGE_SHARE of the host's memory


@dataclass
class Schedule:
    """Hands out the groups in order, with two exceptions.

    One copy takes all of a format's groups if it can, since it has then compiled that format's kernels.
    Large groups run beside the others from the start, or at the end every copy would wait for the memory.
    """

    pending: list[Group]
    _owners: dict[str, Hashable] = field(default_factory=dict)
    _running: dict[Hashable, Group] = field(default_factory=dict)

    def next_for(self, copy: Hashable) -> Group:
        large_running = sum(group.is_large for other, group in self._running.items() if other != copy)
        wants_large = large_running < LARGE_AT_ONCE
        large = (group for group in self.pending if group.is_large and wants_large)
        usual = [group for group in self.pending if not group.is_large]
        own = (
            g for g in usual if not g.block_format or self._owners.setdefault(g.block_format, copy) == copy
        )
        self._running[copy] = chosen = next(chain(large, own, usual, self.pending))
        self.pending.remove(chosen)
        return chosen


def in_copies(
    work: Work, schedule: Schedule, count: int, stop: threading.Event, observer: Observer
) -> Iterator[Finished]:
    """Yield each group's results as it ends. If a copy dies, its group is left out."""
    copies, busy = {}, set[Connection]()

    def give_work(connection: Connection) -> None:
        with suppress(ConnectionError):
            if schedule.pending and not stop.is_set():
                busy.add(connection)
                connection.send_bytes(b"%d" % schedule.next_for(connection).number)
            else:
                connection.send_bytes(b"")

    with tempfile.TemporaryFile() as file:
        memory = SharedMemory(file, count, stop)
        try:
            for _ in range(count):
                connection, copies[connection] = _fork(work, memory)
                give_work(connection)
            while busy:
                for connection, process in copies.items() if stop.is_set() else ():
                    if connection in busy:
                        process.terminate()  # it then sends the results that it has
                ready = wait(list(busy), POLL_S)
                for connection in [each for each in busy if each in ready]:
                    try:
                        message = _Message.model_validate_json(connection.recv_bytes())
                    except (EOFError, OSError):
                        busy.remove(connection)
                        continue
                    if message.began:
                        observer.began(*message.began)
                    elif message.results is None:
                        observer.warn(message.warning)
                    else:
                        busy.remove(connection)
                        give_work(connection)
                        yield Finished([whole.result() for whole in message.results], message.changes)
        finally:
            for connection, process in copies.items():
                process.terminate()
                connection.close()
            for process in copies.values():
                process.join(30)
                process.kill()


def _fork(work: Work, memory: SharedMemory) -> tuple[Connection, multiprocessing.context.ForkProcess]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(work, memory, theirs, ours))
    # The only other thread draws the progress bars, and a copy never prints through it.
    with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    return ours, process


def _serve(work: Work, memory: SharedMemory, connection: Connection, other_end: Connection) -> None:
    gc.freeze()  # collecting the supervisor's garbage here could close its files and connections
    other_end.close()
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: memory.stop.set())
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    relay = _Relay(connection)
    with suppress(EOFError, ConnectionError, Interrupted):
        for results, changes in work(map(int, iter(connection.recv_bytes, b"")), relay, memory):
            relay.send(_Message(results=list(map(WholeResult.of, results)), changes=changes))


def _die_with_supervisor() -> None:
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
    os._exit(1)
