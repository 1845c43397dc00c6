"""Timing on a CUDA device, between events."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from typing import Any

import cupy
import numpy as np

from gate.engine.frames import OUTPUT_POISON
from gate.engine.launch import Buffer
from gate.reference.floats import Array
from gate.runners.backends.sampling import MAX_CALLS, in_ring

runtime = cupy.cuda.runtime
Calls = Sequence[Callable[[], object]]  # one for each copy of the frame


class GraphTimer:
    """A batch is one graph, so the gaps between launches are the device's and not Python's."""

    method, most_calls = "CUDA graph", MAX_CALLS

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        # A blocking stream: work that goes to the default stream instead then fails the capture.
        self._stream = cupy.cuda.Stream()
        self._graphs: dict[range, Any] = {}

    def seconds(self, batches: Sequence[range]) -> list[float]:
        first = batches[0]
        # One batch ahead keeps the device busy while the host records the first event.
        lead = [range(first.start - len(first), first.start)] * (len(batches) > 1)
        graphs = [self._graph(in_ring(batch, len(self._calls))) for batch in (*lead, *batches)]
        events = [cupy.cuda.Event() for _ in range(len(graphs) + 1)]
        events[0].record(self._stream)
        for graph, event in zip(graphs, events[1:], strict=True):
            graph.launch(self._stream)
            event.record(self._stream)
        runtime.deviceSynchronize()
        return [cupy.cuda.get_elapsed_time(*ends) / 1000 for ends in pairwise(events[len(lead) :])]

    def holds_the_work(self, frame: Any, before: Array, out: Buffer) -> bool:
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
            return unwritten_after(lambda: graph.launch(self._stream)) <= directly + out.size // 100
        except Exception:  # it synchronises, copies to the host or names its own stream
            return False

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
        """PyTorch, and Triton through it, keep a current stream of their own."""
        with ExitStack() as stack:
            stack.enter_context(self._stream)
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(self._stream.ptr)))
            yield


class EventTimer:
    """For a callable that no graph can hold. Its time includes any gaps that the host leaves."""

    method, most_calls = "CUDA events", MAX_CALLS

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def seconds(self, batches: Sequence[range]) -> list[float]:
        return [self._time(batch) for batch in batches]

    def _time(self, batch: range) -> float:
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        runtime.deviceSynchronize()
        start.record()
        for index in batch:
            self._calls[index % len(self._calls)]()
        runtime.deviceSynchronize()  # it may use streams of its own
        end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000
