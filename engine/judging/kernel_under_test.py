"""One kernel on one device: the protocol through which a backend runs it, and the batching of its cases."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import psutil

from gate.engine.api.declaration import Kernel
from gate.engine.case import NAN_VALUES, Case, CaseError
from gate.engine.cases.guarded_buffers import Frame, lay_out
from gate.engine.cases.vectors import TestVector, VectorFactory, VectorSeries
from gate.engine.errors import FaultKind, InfrastructureError
from gate.engine.hardware.devices import Device
from gate.engine.judging.accuracy import error_of
from gate.engine.judging.judge import Finding, judge
from gate.reference.floats import Array, Interval

# The supervisor holds a guarded buffer twice and the worker once, and a backend may stage one more copy.
HOST_COPIES = 4
SURELY_FREE_BYTES = 80 << 20
DEVICE_SHARE = 0.8  # of its memory that one case may use
SLOWEST_WORK_PER_S = 1e6  # a large case gets extra time at this rate
EMULATION_SLOWDOWN = 20
MAX_EXTRA_ON_GPU_S = 600
MAX_BATCH = 24  # cases sent at once


@dataclass(frozen=True)
class Output:
    data: Array  # the whole guarded buffer, as the kernel left it
    variants: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fault:
    """The kernel gave no output. "unsupported" means that it declined this one case."""

    kind: FaultKind
    message: str
    fatal: bool = False  # the kernel's process has ended, and the next case needs a new one


class SlowCompile(InfrastructureError):
    """The time limit for compiling has passed. That depends on the driver and the machine's load."""


class Backend(Protocol):
    device: Device

    def missing_features(self, kernel: Kernel) -> list[str]:
        """Name what the kernel needs and this device lacks."""

    def run(self, kernel: Kernel, case: Case, frame: Frame, *, timeout_s: float) -> Output | Fault:
        """Return the guarded buffer once the whole device has finished.

        Leaves `frame` unchanged. A kernel's crash or hang is a Fault;
        an unreachable device raises DeviceUnavailable, and a slow compiler SlowCompile.
        """

    def expect(self, kernel: Kernel, runs: Sequence[tuple[Case, Frame]]) -> None:
        """These will be run next, so the device may start on them while earlier ones are judged.

        This changes no result. If `run` or `expect` is then given other cases, these outputs are dropped.
        """

    def restart(self) -> None:
        """Discard any state that earlier cases left behind."""


class Memory:
    """The memory for cases, where nothing else is being tested."""

    def available_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def reserved(self, *, host_bytes: int, card_share: float) -> AbstractContextManager[bool]:
        """Wait until there is room for a case. Gives True if others need the card's memory back after it."""
        return nullcontext(False)


def time_limit_s(timeout_s: float, case: Case, device: Device) -> float:
    extra_s = math.prod(case.shape.values()) // SLOWEST_WORK_PER_S
    if device.is_emulated:
        return EMULATION_SLOWDOWN * (timeout_s + extra_s)
    return timeout_s + (min(extra_s, MAX_EXTRA_ON_GPU_S) if device.kind == "gpu" else extra_s)


@dataclass
class KernelUnderTest:
    """One kernel and type on one device. `attempt` runs a test vector there and judges the result."""

    kernel: Kernel
    backend: Backend
    vectors: VectorFactory
    timeout_s: float
    memory: Memory = field(default_factory=Memory)
    variants: Counter[str] = field(default_factory=Counter)
    case_errors: dict[Case, CaseError] = field(default_factory=dict)  # of the cases that have passed

    @property
    def test_id(self) -> str:
        return self.kernel.test_id(self.vectors.fmt.name)

    def missing_features(self) -> list[str]:
        return self.backend.missing_features(self.kernel)

    def fit(self, case: Case) -> Case | None:
        return self.vectors.fit(self.kernel, case)

    def accepts(self, case: Case) -> bool:
        """Whether the case lies within the kernel's declared limits and layouts."""
        return self.fit(case) == case

    def has_room(self, case: Case) -> bool:
        buffers = lay_out(self.vectors.op, self.vectors.fmt, case)
        device, nbytes = self.backend.device, buffers[-1].end
        if any(buffer.end - buffer.start > device.max_array_bytes for buffer in buffers):
            return False
        if nbytes > DEVICE_SHARE * device.memory_bytes:
            return False
        needed = HOST_COPIES * nbytes + self.vectors.reference_bytes(case)
        return needed < SURELY_FREE_BYTES or needed < self.memory.available_bytes()

    def can_run(self, case: Case) -> bool:
        return self.accepts(case) and self.has_room(case)

    def allowed(self, vector: TestVector) -> Interval:
        precision = self.kernel.precision(vector.case)
        return vector.intervals.get(replace(precision, thorough=True)) or vector.accepts(precision)

    def is_bounded(self, vector: TestVector) -> bool:
        return self.allowed(vector).is_bounded

    def expect(self, vectors: list[TestVector]) -> None:
        """Tell the backend which vectors will be attempted next, in order."""
        self.backend.expect(self.kernel, [(vector.case, vector.frame()) for vector in vectors])

    def attempt(self, vector: TestVector) -> Finding | None:
        frame = vector.frame()
        allowed = self.allowed(vector)
        after = self.run(vector.case, frame)
        if vector.case.profile == NAN_VALUES:
            return None
        if isinstance(after, Finding):
            return after

        def measure(got: Array) -> None:
            if error := error_of(vector, allowed, got):
                self.case_errors[vector.case] = error

        thorough = partial(self._thorough_bound, vector)
        return judge(vector, allowed, frame, after, second_opinion=thorough, on_pass=measure)

    def _thorough_bound(self, vector: TestVector) -> Interval:
        """A suite's own op may have an estimated bound. That gets more reruns before a kernel is blamed."""
        return vector.accepts(replace(self.kernel.precision(vector.case), thorough=vector.op.is_own))

    def run(self, case: Case, frame: Frame) -> Array | Finding:
        """Return the guarded buffer as the kernel leaves it, or the fault that prevented that."""
        timeout_s = time_limit_s(self.timeout_s, case, self.backend.device)
        output = self.backend.run(self.kernel, case, frame, timeout_s=timeout_s)
        if isinstance(output, Fault):
            return Finding(output.kind, output.message, fatal=output.fatal)
        self.variants.update(set(output.variants))
        return output.data

    def attempt_in_order(self, vectors: list[TestVector]) -> Finding | None:
        """Run a failure's earlier cases and then the case itself; return the first finding."""
        with self.room_for(vectors):
            return self._first_finding(vectors)

    @contextmanager
    def room_for(self, vectors: list[TestVector]) -> Iterator[None]:
        """Hold the memory that these need, once other workers have left it free."""
        device = self.backend.device
        nbytes = max((vector.frame_bytes for vector in vectors), default=0)
        card_share = nbytes / device.total_bytes if device.kind == "gpu" else 0.0
        with self.memory.reserved(host_bytes=HOST_COPIES * nbytes, card_share=card_share) as must_free:
            yield
            if must_free:  # a library's allocator keeps what it has been given
                self.backend.restart()

    def _first_finding(self, vectors: list[TestVector]) -> Finding | None:
        for vector in vectors:
            if finding := self.attempt(vector):
                if vector is vectors[-1]:
                    return finding
                # Callers compare an output with the last case's bounds, so drop any other's.
                return replace(finding, got=None, wrong=None, unwritten=None, raced=None)
        return None


def sent_ahead(subject: KernelUnderTest, all_series: Iterable[VectorSeries]) -> Iterator[VectorSeries]:
    """Yield the same series, sending small ones to the device ahead of time, a batch at once.

    One by one, most of their time would go on waking the worker. The next batch is made meanwhile.
    """
    batches = _batches(all_series)
    batch = next(batches, [])
    while batch:
        if _is_small(batch[0]):
            subject.expect([vector for series in batch for vector in series.vectors * series.repeats])
        try:
            upcoming = next(batches, [])
        except InfrastructureError:
            yield from batch  # a failure among these outranks a later reference's error
            raise
        yield from batch
        batch = upcoming


def _batches(all_series: Iterable[VectorSeries]) -> Iterator[list[VectorSeries]]:
    """A large series goes alone. Batches start short, since a broken kernel usually fails at once."""
    batch: list[VectorSeries] = []
    length = 1
    try:
        for series in all_series:
            if batch and (len(batch) >= length or not (_is_small(series) and _is_small(batch[0]))):
                yield batch
                batch, length = [], min(2 * length, MAX_BATCH)
            batch.append(series)
    except InfrastructureError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def _is_small(series: VectorSeries) -> bool:
    return all(vector.is_small for vector in series.vectors)
