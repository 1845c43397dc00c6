"""Running a case's graph on one ggml device."""

import ctypes
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from gate.engine.api.declaration import Kernel
from gate.engine.api.launch import Buffer, variant
from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import NAN_POISON, aligned
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError
from gate.reference.block_formats import GGUF_TYPES, gguf_format
from gate.reference.dtypes import SPELLINGS
from gate.reference.floats import Array
from gate.runners.backends.base import Call, KernelFault
from gate.runners.backends.ggml.devices import GgmlDevice
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import (
    GgmlTensor,
    Handle,
    InitParams,
    Library,
    MissingSymbol,
    text,
)
from gate.runners.backends.ggml.listings import mismatch
from gate.runners.backends.ggml.model import ModelRun
from gate.runners.backends.ggml.queue_timer import CardQueue, QueueTimer, open_queue, quiet_cores, running_on
from gate.runners.backends.sampling import ROTATED_BYTES, BatchTimer, HostTimer, copies_for

THREADS = 2  # enough to split the work, and the same everywhere, so that a saved case splits alike
KEPT_BYTES = 32 << 20
KEPT_TIMING_BYTES = 2 * ROTATED_BYTES["gpu"] + (1 << 20)  # the copies of a frame are a power of two
CONTEXT_BYTES = 1 << 20  # for the tensors' descriptions and the graph
ALLOCATION_FAILED = -2  # GGML_STATUS_ALLOC_FAILED
_CASE_TIME_LIMIT = nullcontext()


class GgmlExecutor:
    def __init__(self, library: Library, entry: GgmlDevice, *, sanitized: bool = False) -> None:
        self.device, self.entry = entry.device, entry
        self.library, self._api = library, library.api
        self._backend = self._api.backend_dev_init(entry.handle, None)
        if not self._backend:
            raise DeviceUnavailable(f"libggml could not open {self.device.name}")
        if set_threads := library.procedure(
            entry.registry, "set_n_threads", None, ctypes.c_void_p, ctypes.c_int
        ):
            set_threads(self._backend, THREADS)
        self._buffer_type = self._api.backend_dev_buffer_type(entry.handle)
        self._compiled: set[tuple[str, Case]] = set()
        # A sanitizer needs each allocation to end where its case does.
        self._keeps_buffer = self.device.kind == "gpu" and not sanitized
        self._launches = count()
        self._kept: dict[int, Handle] = {}  # by size

    def missing_features(self, kernel: Kernel) -> list[str]:
        return []  # ggml is asked about each case

    def run(self, call: Call) -> None:
        with self._graph(call) as graph:
            frame, extras = call.data, _extras(graph)
            for node in graph.nodes:  # from these, a run knows which ops it has judged
                variant(text(self._api.op_desc(node)))
            with self._buffer(graph.nbytes) as buffer:
                all_bytes, padding = self._upload(graph, extras, buffer)
                self._compute(self._nodes([graph]), self._time_limit(call))
                after = np.empty_like(extras)
                self._api.backend_tensor_get(all_bytes, frame.ctypes.data, 0, len(frame))
                self._api.backend_tensor_get(all_bytes, after.ctypes.data, len(frame), len(after))
            for at, poison in padding.items():
                if not (zeroed := frame[at : at + len(poison)]).any():
                    zeroed[:] = poison
            _take_extras(graph, extras, after)
            for out in graph.outputs:
                if out.role == "out":
                    _move_result(graph, out)
            graph.afterwards()

    def model_nodes(self, path: str) -> Iterator[list[tuple[dict[str, Any], dict[str, Array]]]]:
        if self.device.is_emulated:
            raise UsageError("--model needs a build for this machine; it does not run under emulation")
        for batch in ModelRun(self.library, self.entry, path, THREADS).batches():
            yield [(vars(node), arrays) for node, arrays in batch]

    @contextmanager
    def timer(self, call: Call, *, graphs: bool) -> Iterator[BatchTimer]:
        """ggml has no clock on the device, so one graph holds every copy, to spread the cost of waiting."""
        with ExitStack() as stack:
            count = copies_for(len(call.data), self.device)
            copies = [stack.enter_context(self._graph(call)) for _ in range(count)]
            stride = aligned(copies[0].nbytes)
            buffer = stack.enter_context(self._buffer(count * stride, KEPT_TIMING_BYTES))
            first, _ = self._upload(copies[0], _extras(copies[0]), buffer)
            for index, graph in enumerate(copies[1:], 1):
                self._api.backend_tensor_copy(first, self._all_bytes(graph, buffer, index * stride))
                self._bind(graph, buffer, index * stride)
            compute = partial(self._compute, nodes := self._nodes(copies))
            compute(self._time_limit(call))
            if graphs and self._queue:
                queued = QueueTimer(self._queue, partial(self._launch, nodes, copies[0].results[0]), count)
                if queued.can_queue():
                    with running_on(self._quiet_cores):
                        yield queued
                    return
            method, on_cpu = "wall clock around a ggml graph", self.device.kind != "gpu"
            yield HostTimer([compute], method, max_calls=1, repeats=count, on_cpu=on_cpu)

    @cached_property
    def _queue(self) -> CardQueue | None:
        if self.device.kind != "gpu":
            return None
        return open_queue(self.library, self.entry.handle, self._backend, self._allocate)

    @cached_property
    def _quiet_cores(self) -> set[int]:
        return quiet_cores(self._queue) if self._queue else set()

    def _launch(self, nodes: Handle, result: GgmlTensor) -> None:
        """A new name keeps ggml-cuda from capturing a CUDA graph, whose speed differs with each capture."""
        result.name = b"launch %d" % next(self._launches)
        self._check(self._api.backend_graph_compute_async(self._backend, nodes))

    @contextmanager
    def _graph(self, call: Call) -> Iterator[GgmlGraph]:
        type = call.case.type  # a suite's own was checked when it was declared
        if type in GGUF_TYPES and (reason := mismatch(gguf_format(type), self.library.types[type])):
            raise KernelFault("unsupported", reason)
        with ExitStack() as cleanup:
            context = self._api.init(InitParams(CONTEXT_BYTES, None, True))
            cleanup.callback(self._api.free, context)
            inputs = [buffer for buffer in call.buffers if buffer.role != "out"]
            outputs = [buffer for buffer in call.buffers if buffer.role != "in"]
            graph = GgmlGraph(self.library, context, self._buffer_type, call.data, outputs)
            try:
                results = call.declared.function(call.case, *inputs, graph)
            except MissingSymbol as missing:
                raise KernelFault("unsupported", str(missing)) from None
            graph.finish(results if isinstance(results, tuple) else [results])
            # ggml-cuda replays its last CUDA graph if the nodes look alike, whatever their sources' types.
            graph.results[0].name = b"%x" % zlib.crc32(call.declared.kernel.test_id(type).encode())
            for weights, packed in graph.repacked:
                self._repack(weights, packed, graph.results[0], cleanup)
            if not all(self._api.backend_dev_supports_op(self.entry.handle, node) for node in graph.nodes):
                raise KernelFault("unsupported", f"{self.device.backend} says that it does not support this")
            yield graph

    def _repack(self, weights: GgmlTensor, packed: Array, node: GgmlTensor, cleanup: ExitStack) -> None:
        api = self._api
        if not (buffer_type := repacking_buffer_type(self.library, self.entry, weights, node)):
            raise KernelFault("unsupported", f"{self.device.backend} does not repack these weights")
        buffer = self._allocate(buffer_type, api.backend_buft_get_alloc_size(buffer_type, weights))
        cleanup.callback(api.backend_buffer_free, buffer)
        api.backend_tensor_alloc(buffer, weights, api.backend_buffer_get_base(buffer))
        api.backend_tensor_set(weights, packed.ctypes.data, 0, packed.nbytes)

    def _buffer(self, nbytes: int, kept_bytes: int = KEPT_BYTES) -> AbstractContextManager[Handle]:
        """Cases that fit share a buffer. Allocating takes longer than they do, and locks the driver."""
        if not self._keeps_buffer or not nbytes <= kept_bytes <= self.device.memory_bytes / 8:
            return self._allocated(nbytes)
        if kept_bytes not in self._kept:
            self._kept[kept_bytes] = self._allocate(self._buffer_type, kept_bytes)
        self._api.backend_buffer_reset(self._kept[kept_bytes])
        return nullcontext(self._kept[kept_bytes])

    @contextmanager
    def _allocated(self, nbytes: int) -> Iterator[Handle]:
        buffer = self._allocate(self._buffer_type, nbytes)
        try:
            yield buffer
        finally:
            self._api.backend_buffer_free(buffer)

    def _allocate(self, buffer_type: Handle, nbytes: int) -> Handle:
        if not (buffer := self._api.backend_buft_alloc_buffer(buffer_type, nbytes)):
            raise InfrastructureError(f"{self.device.backend} could not allocate {nbytes:,} bytes")
        return int(buffer)

    def _upload(self, graph: GgmlGraph, extras: Array, buffer: Handle) -> tuple[Handle, dict[int, Array]]:
        """Return a tensor over all of the graph's bytes, and what `_bind` returns."""
        api, frame = self._api, graph.frame
        all_bytes = self._all_bytes(graph, buffer)
        api.backend_tensor_set(all_bytes, frame.ctypes.data, 0, len(frame))
        api.backend_tensor_set(all_bytes, extras.ctypes.data, len(frame), len(extras))
        return all_bytes, self._bind(graph, buffer)

    def _all_bytes(self, graph: GgmlGraph, buffer: Handle, start: int = 0) -> Handle:
        tensor = graph.new("F32", [graph.nbytes // 4])
        self._api.backend_tensor_alloc(buffer, tensor, self._api.backend_buffer_get_base(buffer) + start)
        return ctypes.addressof(tensor)

    def _bind(self, graph: GgmlGraph, buffer: Handle, start: int = 0) -> dict[int, Array]:
        """Point the tensors into the buffer, and return the poison that the backend may have zeroed.

        The CUDA backend's kernels read past the last quantised row, into padding that it zeroes here.
        """
        padding, base = {}, self._api.backend_buffer_get_base(buffer) + start
        for placed in graph.placed:
            padding[placed.at + placed.nbytes] = graph.frame[placed.at :][
                placed.nbytes : placed.reserved
            ].copy()
            self._api.backend_tensor_alloc(buffer, placed.tensor, base + placed.at)
        for node in graph.nodes:
            if node.view_src:
                self._api.backend_view_init(node)
        return padding

    def _nodes(self, graphs: list[GgmlGraph]) -> Handle:
        nodes: Handle = self._api.new_graph(graphs[0].context)
        for graph in graphs:
            for result in graph.results:
                self._api.build_forward_expand(nodes, result)
        return nodes

    def _compute(self, nodes: Handle, time_limit: AbstractContextManager[None] = _CASE_TIME_LIMIT) -> None:
        """Run a graph. ggml waits for the device before it returns, so `time_limit` covers that too."""
        with time_limit:
            status = self._api.backend_graph_compute(self._backend, nodes)
        self._check(status)

    def _check(self, status: int) -> None:
        if status == ALLOCATION_FAILED:
            raise InfrastructureError(f"{self.device.backend} ran out of memory")
        if status:
            raise KernelFault("launch_error", f"the graph failed with ggml status {status}", fatal=True)

    def _time_limit(self, call: Call) -> AbstractContextManager[None]:
        """The compile time limit for a new shape, since ggml compiles a pipeline when it first needs it."""
        key = (call.declared.kernel.id, replace(call.case, profile="", seed=0))
        if self.device.kind == "cpu" or key in self._compiled:
            return _CASE_TIME_LIMIT
        self._compiled.add(key)
        return call.compiling()


def repacking_buffer_type(
    library: Library, entry: GgmlDevice, weights: GgmlTensor, node: GgmlTensor
) -> Handle | None:
    """The first of the device's extra buffer types that takes this node's weights, as llama.cpp chooses."""
    api = library.api
    if not (
        extra := library.procedure(entry.registry, "dev_get_extra_bufts", ctypes.c_void_p, ctypes.c_void_p)
    ):
        return None
    for buffer_type in library.pointers_at(extra(entry.handle)):
        weights.buffer = api.backend_buft_alloc_buffer(buffer_type, 0)
        is_supported = api.backend_dev_supports_op(entry.handle, node)
        api.backend_buffer_free(weights.buffer)
        weights.buffer = None
        if is_supported:
            return int(buffer_type)
    return None


def _extras(graph: GgmlGraph) -> Array:
    """The bytes behind the frame: the graph's constants, inside poison."""
    start = len(graph.frame)
    extras = np.full((graph.nbytes - start) // 2, NAN_POISON, np.uint16).view(np.uint8)
    for at, values in graph.constants.items():
        extras[at - start :][: len(values)] = values
    for placed, out in graph.relocated:
        extras[placed.at - start :][: placed.nbytes] = graph.frame[out.start :][: placed.nbytes]
    return extras


def _take_extras(graph: GgmlGraph, before: Array, after: Array) -> None:
    """Check the bytes behind the frame, and copy any result from there into the frame."""
    changed, start = before != after, len(graph.frame)
    for placed in graph.placed:
        if placed.at >= start:
            first_free = placed.nbytes if placed.at in graph.constants else 0
            changed[placed.at - start :][first_free : placed.reserved] = False
    if changed.any():
        raise KernelFault(
            "stray_write", "wrote in or around an index, a mask, a view or a result with scratch"
        )
    for placed, out in graph.relocated:
        graph.frame[out.start :][: placed.nbytes] = after[placed.at - start :][: placed.nbytes]


def _move_result(graph: GgmlGraph, out: Buffer) -> None:
    """Move ggml's result, which has no padding, into the layout that the case gives `out`."""
    frame = graph.frame
    if graph.out_axes is None and (out.stride, out.offset) == (out.shape[-1], 0):
        return
    # Whatever `out` will cover beyond the result must be checked now, since it is about to be overwritten.
    span = frame[out.start : out.end_of_elements]
    poison = np.full(-(-len(span) // 2), SPELLINGS[out.dtype].poison, np.uint16).view(np.uint8)[: len(span)]
    nbytes = out.size * out.itemsize
    if (span[nbytes:] != poison[nbytes:]).any():
        raise KernelFault("stray_write", f"wrote beyond the end of {out.name}, whose shape is {out.shape}")
    target = out.view(frame).transpose(graph.out_axes or range(len(out.shape)))
    result = span[:nbytes].view(out.storage).reshape(target.shape).copy()
    span[:] = poison
    target[...] = result
