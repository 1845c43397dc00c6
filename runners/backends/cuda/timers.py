"""Timing calls as a CUDA device runs them. A small kernel takes less time than Python takes to launch it."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any

import cupy
import numpy as np

from gate.engine.api.launch import Buffer
from gate.engine.cases.guarded_buffers import OUTPUT_POISON
from gate.reference.floats import Array
from gate.runners.backends.sampling import MAX_CALLS, wrapped

QUEUED_CALLS = 32  # the driver blocks once about 1,000 launches are waiting
MIN_DELAY_S = 200e-6  # the card is held this much longer than two launches of a batch take
MAX_LAUNCH_S = 0.005  # a call that takes longer to return is waiting, or works on the host
COUNTED_SHARE = 0.8  # a queued time must reach this share of the time that the card ran on after the launches
TRIES = 3  # each with twice the delay
HOLD_THREADS = 512  # divides the number that a multiprocessor can hold, on every architecture
HOLD = r"""
extern "C" __global__ void hold(unsigned long long nanoseconds) {
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    while (threadIdx.x == 0) {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        if (now - began >= nanoseconds) break;
    }
    __syncthreads();
}
"""

Calls = Sequence[Callable[[], object]]  # one for each copy of the frame

runtime = cupy.cuda.runtime


class GraphTimer:
    """Times a batch as one graph, so that the gaps between launches are the device's and not Python's."""

    method, max_calls = "CUDA graph", MAX_CALLS

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        # A blocking stream: work that goes to the default stream instead then fails the capture.
        self._stream = cupy.cuda.Stream()
        self._graphs: dict[range, Any] = {}

    def seconds(self, batches: Sequence[range]) -> list[float]:
        first = batches[0]
        # One batch ahead keeps the device busy while the host records the first event.
        lead = [range(first.start - len(first), first.start)] if len(batches) > 1 else []
        graphs = [self._graph(wrapped(batch, len(self._calls))) for batch in (*lead, *batches)]
        events = [cupy.cuda.Event() for _ in range(len(graphs) + 1)]
        events[0].record(self._stream)
        for graph, event in zip(graphs, events[1:], strict=True):
            self._launch(graph)
            event.record(self._stream)
        runtime.deviceSynchronize()
        return [cupy.cuda.get_elapsed_time(*ends) / 1000 for ends in pairwise(events[len(lead) :])]

    def can_capture(self, frame: Any, before: Array, out: Buffer) -> bool:
        """Whether a callable can be captured: its graph must write `out` as the callable itself does."""

        def unwritten_after(work: Callable[[], object]) -> int:
            frame[out.start : out.end].set(before[out.start : out.end])
            runtime.deviceSynchronize()
            work()
            runtime.deviceSynchronize()
            return int(np.count_nonzero(frame[out.start : out.end].get().view(np.uint16) == OUTPUT_POISON))

        try:
            with self._current():
                directly = unwritten_after(self._calls[0])
            graph = self._graph(range(1))
            return unwritten_after(lambda: self._launch(graph)) <= directly + out.size // 100
        except Exception:  # it synchronises, copies to the host or names its own stream
            return False

    def _launch(self, graph: Any) -> None:
        graph.launch(self._stream)

    def _graph(self, batch: range) -> Any:
        if batch not in self._graphs:
            with self._current():
                self._stream.begin_capture()
                try:
                    for index in batch:
                        self._calls[index % len(self._calls)]()
                except BaseException:
                    with suppress(RuntimeError):
                        self._stream.end_capture()
                    raise
                self._graphs[batch] = self._stream.end_capture()
            self._graphs[batch].upload(self._stream)
        return self._graphs[batch]

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Make our stream current for CuPy, and for PyTorch and Triton, which keep their own."""
        with ExitStack() as stack:
            stack.enter_context(self._stream)
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(self._stream.ptr)))
            yield


class TorchGraphTimer(GraphTimer):
    """PyTorch must capture a function that allocates, so that the graph keeps that memory."""

    def __init__(self, calls: Calls) -> None:
        super().__init__(calls)
        self._torch = sys.modules["torch"]
        self._pool = self._torch.cuda.graph_pool_handle()

    def can_capture(self, frame: Any, before: Array, out: Buffer) -> bool:
        cuda = self._torch.cuda
        try:
            with self._current(), ExitStack() as stack:
                self._calls[0]()  # what it sets up for a new stream may wait for the host
                stack.callback(cuda.set_sync_debug_mode, cuda.get_sync_debug_mode())
                cuda.set_sync_debug_mode("error")  # PyTorch does not always recover from a failed capture
                self._calls[0]()
            self._graph(range(1))
        except Exception:
            return False
        return True

    def _graph(self, batch: range) -> Any:
        if batch not in self._graphs:
            cuda, graph = self._torch.cuda, self._torch.cuda.CUDAGraph()
            with cuda.graph(graph, self._pool, cuda.ExternalStream(self._stream.ptr)), self._stream:
                for index in batch:
                    self._calls[index % len(self._calls)]()
            self._graphs[batch] = graph
        return self._graphs[batch]

    def _launch(self, graph: Any) -> None:
        with self._current():
            graph.replay()


class EventTimer:
    """Times a callable that no graph can capture. The time includes any gaps that the host leaves."""

    method, max_calls = "CUDA events", MAX_CALLS

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def seconds(self, batches: Sequence[range]) -> list[float]:
        return [self._time(batch)[0] for batch in batches]

    def _time(self, batch: range, *, delay_s: float = 0) -> tuple[float, float]:
        """The time until the card is done, and the time that the host took to launch the calls."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        runtime.deviceSynchronize()
        began = time.perf_counter()
        if delay_s:
            _hold_the_card(delay_s)
        start.record()
        for index in batch:
            self._calls[index % len(self._calls)]()
        launch_s = time.perf_counter() - began
        runtime.deviceSynchronize()  # it may use streams of its own
        end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000, launch_s


class QueuedEventTimer(EventTimer):
    """Leaves out the host's gaps: the card is held until a whole batch is queued."""

    method, max_calls = "queued CUDA events", QUEUED_CALLS
    _launch_s = 0.0  # of one call

    def can_queue(self) -> bool:
        """Find how long a launch takes. No delay outlasts one that waits for the card."""
        _hold_the_card(0)  # which compiles its kernel
        if not self._can_queue(range(1)):
            return False
        if self._time(range(1))[0] > MAX_LAUNCH_S:  # its batches hold one call
            self.max_calls = 1
        return self._can_queue(range(self.max_calls))

    def _can_queue(self, batch: range) -> bool:
        """One hiccup must not decide: if a process cannot queue, launches count in every later pair."""
        return any(self._queues_once(batch) for _ in range(TRIES))

    def _queues_once(self, batch: range) -> bool:
        direct_s, launch_s = min(self._time(batch) for _ in range(2))
        self._launch_s = launch_s / len(batch)
        if self._launch_s > MAX_LAUNCH_S:
            return False
        queued_s = self._queued_s(batch)
        # A copy on another stream may not be held. Then less is counted than the card must have done.
        return queued_s is not None and queued_s >= COUNTED_SHARE * (direct_s - launch_s)

    def seconds(self, batches: Sequence[range]) -> list[float]:
        return [self._queued_s(batch) or self._time(batch)[0] for batch in batches]

    def _queued_s(self, batch: range) -> float | None:
        """None if the card was let go before the batch was queued."""
        for attempt in range(TRIES):
            delay_s = (2 * self._launch_s * len(batch) + MIN_DELAY_S) * 2**attempt
            seconds, launch_s = self._time(batch, delay_s=delay_s)
            if launch_s < delay_s:
                return seconds
        return None


def _hold_the_card(seconds: float) -> None:
    """Fill every multiprocessor, so that no kernel starts on any stream."""
    _hold_launcher()((np.uint64(seconds * 1e9),))


@cache
def _hold_launcher() -> Callable[[tuple[np.uint64]], None]:
    attributes = cupy.cuda.Device().attributes
    blocks = attributes["MultiProcessorCount"] * attributes["MaxThreadsPerMultiProcessor"] // HOLD_THREADS
    return partial(cupy.RawKernel(HOLD, "hold"), (blocks,), (HOLD_THREADS,))
