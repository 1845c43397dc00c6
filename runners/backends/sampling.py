"""Timing one case in a worker: each sample is a batch of calls that rotate over copies of its frame."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from gate.engine.hardware.devices import Device

SAMPLES = 5
MAX_CALLS = 512  # in one sample
MAX_COPIES = 128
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

    def seconds(self, batches: Sequence[range]) -> list[float]:
        return [self._time([self.calls[index % len(self.calls)] for index in batch]) for batch in batches]

    def _time(self, calls: list[Callable[[], object]]) -> float:
        began = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - began) / self.repeats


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
    """Seconds for each call. While the device warms up, a batch grows until it lasts about `sample_s`."""
    deadline = time.monotonic() + warm_up_s
    size, batches = 1, _batches(1, after=0)
    while True:
        (seconds,) = timer.seconds([batch := next(batches)])
        growth = 1 << int(math.log2(max(sample_s / max(seconds, 1e-9), 1)))
        if (wanted := min(size * growth, timer.max_calls)) > size:
            size, batches = wanted, _batches(wanted, after=batch.stop)
        elif time.monotonic() > deadline and batch.start:  # the very first call says little
            return [seconds / size for seconds in timer.seconds([next(batches) for _ in range(SAMPLES)])]


def _batches(size: int, *, after: int) -> Iterator[range]:
    return (range(first, first + size) for first in count(-(-after // size) * size, size))
