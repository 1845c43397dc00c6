"""Timing one case in a worker: each sample is a batch of calls that rotate over copies of its frame."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Protocol

from gate.engine.hardware.devices import Device

SAMPLES = 5
MAX_CALLS = 512  # in one sample
MAX_COPIES = 128
UNDISTURBED = 0.01  # of a sample's time
RETRY_S = 0.02  # for taking a disturbed sample again
# Several times the largest L2 cache on a card. A CPU gets a few times its own L2.
ROTATED_BYTES = {"gpu": 256 << 20, "software": 16 << 20, "cpu": 16 << 20}


class BatchTimer(Protocol):
    """Times calls on copies of one frame, so that no call finds its arrays in the cache."""

    @property
    def method(self) -> str: ...

    @property
    def max_calls(self) -> int:
        """The most calls that one batch may have."""

    def seconds(self, batches: Sequence[range]) -> list[float]:
        """The time of each batch of calls. Call i uses copy i, modulo the number of copies."""


@dataclass(frozen=True)
class HostTimer:
    """Times by the wall clock, for calls that return only when their work is done."""

    calls: Sequence[Callable[[], object]]
    method: str = "wall clock"
    max_calls: int = MAX_CALLS
    repeats: int = 1  # how many times each of them runs the kernel
    on_cpu: bool = False  # the work itself needs this machine's cores

    def seconds(self, batches: Sequence[range]) -> list[float]:
        measure = _undisturbed_s if self.on_cpu else _wall_s
        listed = ([self.calls[index % len(self.calls)] for index in batch] for batch in batches)
        return [measure(calls) / self.repeats for calls in listed]


def _wall_s(calls: Sequence[Callable[[], object]]) -> float:
    began = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - began


def _undisturbed_s(calls: Sequence[Callable[[], object]]) -> float:
    """The time of the calls, without what other programs took from them, as far as that can be told."""
    tries: list[float] = []
    deadline = time.monotonic() + RETRY_S
    while not tries or time.monotonic() < deadline:
        waited_s, others_s = _waited_s(), _other_threads_s()
        seconds = _wall_s(calls)
        waited_s, others_s = _waited_s() - waited_s, _other_threads_s() - others_s
        if waited_s < UNDISTURBED * seconds:
            return seconds
        # With more threads or processes, a wait may be for the kernel's own.
        if others_s < UNDISTURBED * seconds and waited_s < seconds:
            return seconds - waited_s
        tries.append(seconds)
    return min(tries)


def _waited_s() -> float:
    """How long this thread has waited for a core, where Linux says. Sleeping is not waiting."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0


def _other_threads_s() -> float:
    children = os.times()
    return time.process_time() - time.thread_time() + children.children_user + children.children_system


def copies_for(frame_bytes: int, device: Device) -> int:
    """How many copies to rotate over. It ignores speed, so that base and head meet the same cache."""
    copies = min(1 << max(0, math.ceil(math.log2(ROTATED_BYTES[device.kind] / frame_bytes))), MAX_COPIES)
    while copies > 1 and copies * frame_bytes > device.memory_bytes / 4:
        copies //= 2
    return copies


def wrapped(batch: range, copies: int) -> range:
    """The same calls, starting within the first rotation, so that a recorded batch can be used again."""
    return range(batch.start % copies, batch.start % copies + len(batch))


def sample(timer: BatchTimer, *, warm_up_s: float, sample_s: float) -> list[float]:
    """Seconds for each call."""
    batches = list(islice(warm_batches(timer, warm_up_s=warm_up_s, sample_s=sample_s), SAMPLES))
    return [seconds / len(batches[0]) for seconds in timer.seconds(batches)]


def warm_batches(timer: BatchTimer, *, warm_up_s: float, sample_s: float) -> Iterator[range]:
    """Warm the device up. Meanwhile a batch grows until it lasts about `sample_s`."""
    deadline = time.monotonic() + warm_up_s
    size, batches = 1, _batches(1, after=0)
    while True:
        (seconds,) = timer.seconds([batch := next(batches)])
        growth = 1 << int(math.log2(max(sample_s / max(seconds, 1e-9), 1)))
        if (wanted := min(size * growth, timer.max_calls)) > size:
            size, batches = wanted, _batches(wanted, after=batch.stop)
        elif time.monotonic() > deadline and batch.start:  # the very first call says little
            return batches


def _batches(size: int, *, after: int) -> Iterator[range]:
    return (range(first, first + size) for first in count(-(-after // size) * size, size))
