"""Timing a ggml graph as a card runs it, without the time that the host takes to launch it.

A small op takes less time than its launch. The clock would then show the host, and hide a slower kernel.
So the card is kept busy with copies until the whole graph is queued. Before and after the graph, the card
sets a flag in host memory, and the host spins on those: waking from a wait can take longer than the graph.
"""

import ctypes
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median, median_low

from gate.runners.backends.ggml.library import Api, Handle, InitParams, Library

COPY_BYTES = 64 << 20  # a card takes several times longer to copy this than the host takes to queue it
MIN_DELAY_S = 200e-6  # the copies last this much longer than two launches
MAX_LAUNCH_S = 0.02  # a launch that takes longer is waiting for the card
MAX_SPIN_S = 1.0  # a card that has faulted sets no flag
TRIES = 3  # each with twice the copies
BEGAN, ENDED = 0, 1
MAX_CORES = 16  # that are tried for the spinning thread
QUIET = 2  # a quiet core times an empty graph at no more than this multiple of the usual time


@dataclass(frozen=True)
class CardQueue:
    """A backend's queue of work. Only `wait` and `spin` wait for the card."""

    api: Api
    backend: Handle
    event: Handle
    source: Handle  # a tensor whose first word is not zero
    target: Handle
    flags: "ctypes.Array[ctypes.c_uint32]"  # in pinned memory

    def copy(self, count: int) -> None:
        for _ in range(count):
            self.api.backend_tensor_copy_async(self.backend, self.backend, self.source, self.target)

    def set_flag(self, flag: int) -> None:
        self.flags[flag] = 0
        address = ctypes.addressof(self.flags) + 4 * flag
        self.api.backend_tensor_get_async(self.backend, self.source, address, 0, 4)
        self.api.backend_event_record(self.event, self.backend)  # Vulkan submits its commands here

    def has_set(self, flag: int) -> bool:
        return bool(self.flags[flag])

    def spin(self, flag: int) -> float:
        """The time at which the card sets the flag."""
        flags, deadline = self.flags, time.perf_counter() + MAX_SPIN_S
        while not flags[flag]:
            if time.perf_counter() > deadline:
                return self.wait()
        return time.perf_counter()

    def wait(self) -> float:
        """The time at which the card is done."""
        self.api.backend_synchronize(self.backend)
        done = time.perf_counter()
        self.api.backend_event_synchronize(self.event)  # which frees what recording it took
        return done


def open_queue(
    library: Library, device: Handle, backend: Handle, allocate: Callable[[Handle, int], Handle]
) -> CardQueue | None:
    """None if the backend has no events or no pinned memory. Its buffers last as long as the process."""
    api = library.api
    event, pinned_type = api.backend_event_new(device), api.backend_dev_host_buffer_type(device)
    if not (event and pinned_type):
        return None
    pinned, scratch = allocate(pinned_type, 8), allocate(api.backend_dev_buffer_type(device), 2 * COPY_BYTES)
    context, words = api.init(InitParams(1 << 12, None, True)), library.types["I32"].number
    source, target = (api.new_tensor_4d(context, words, COPY_BYTES // 4, 1, 1, 1) for _ in range(2))
    for tensor, start in ((source, 0), (target, COPY_BYTES)):
        api.backend_tensor_alloc(scratch, tensor, api.backend_buffer_get_base(scratch) + start)
    api.backend_tensor_set(source, ctypes.byref(ctypes.c_uint32(1)), 0, 4)
    flags = (ctypes.c_uint32 * 2).from_address(api.backend_buffer_get_base(pinned))
    return CardQueue(api, backend, event, source, target, flags)


@dataclass
class QueueTimer:
    queue: CardQueue
    launch: Callable[[], None]  # queues the graph
    repeats: int  # how many times the graph runs the kernel
    method: str = "wall clock around a queued ggml graph"
    max_calls: int = 4
    _copies: int = 0

    def can_queue(self) -> bool:
        """Find how many copies outlast a launch. None do if the op or the backend waits for the card."""
        launch_s = min(self._directly(self.launch)[0] for _ in range(2))
        if launch_s > MAX_LAUNCH_S:
            return False
        copy_s = min(self._directly(lambda: self.queue.copy(8))[1] for _ in range(2)) / 8
        self._copies = math.ceil((2 * launch_s + MIN_DELAY_S) / copy_s)
        return self._queued_s() is not None

    def seconds(self, batches: Sequence[range]) -> list[float]:
        return [sum(self._graph_s() for _ in batch) / self.repeats for batch in batches]

    def _graph_s(self) -> float:
        return self._queued_s() or self._directly(self.launch)[1]

    def _queued_s(self) -> float | None:
        """None if the card ran out of copies before the graph was queued."""
        queue = self.queue
        for attempt in range(TRIES):
            queue.copy(self._copies << attempt)
            queue.set_flag(BEGAN)
            self.launch()
            queue.set_flag(ENDED)
            is_late = queue.has_set(BEGAN)
            began = queue.spin(BEGAN)
            is_late |= queue.has_set(ENDED)  # the host was held up, and missed the start
            ended = queue.spin(ENDED)
            queue.wait()
            if not is_late:
                return ended - began
        return None

    def _directly(self, work: Callable[[], None]) -> tuple[float, float]:
        """How long the host takes to queue this on an idle card, and how long until it is done."""
        began = time.perf_counter()
        work()
        return time.perf_counter() - began, self.queue.wait() - began


def quiet_cores(queue: CardQueue) -> set[int]:
    """The cores that see a flag on time. Empty if the system cannot keep a thread on them.

    The core that serves the card's interrupts sees flags late, and the scheduler tends to leave a thread
    there. On an H200 under Vulkan, that added 60 µs to every graph in one process of five.
    """
    empty = QueueTimer(queue, lambda: None, repeats=1)
    if not (hasattr(os, "sched_getaffinity") and empty.can_queue()):
        return set()
    times_s = {}
    for core in sorted(os.sched_getaffinity(0))[:MAX_CORES]:
        with running_on({core}):
            times_s[core] = median(empty._queued_s() or math.inf for _ in range(3))
    return {core for core, seconds in times_s.items() if seconds <= QUIET * median_low(times_s.values())}


@contextmanager
def running_on(cores: Collection[int]) -> Iterator[None]:
    """Keep this thread on these cores, if there are any."""
    if not cores:
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
