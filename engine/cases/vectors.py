"""A test vector: a case with its input arrays, and the answers that each precision accepts."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from cachetools import LRUCache

from gate.engine.api.declaration import Kernel
from gate.engine.case import NAN_VALUES, Case
from gate.engine.cases.guarded_buffers import Frame, build_frame, lay_out
from gate.engine.ops.base import Inputs, Op, stored_shape
from gate.engine.ops.registry import Catalog
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.precision import Precision

CACHE_BYTES = 160 << 20
MAX_CACHED_BUFFER_BYTES = 128 << 10
MIN_TIGHTNESS = 0.5  # below this, the same shape is also tried with values that give a tighter bound


class ReferenceProvider(Protocol):
    def __call__(
        self, case: Case, precisions: Sequence[Precision], inputs: Inputs | None = None
    ) -> tuple[Inputs, list[Interval]]:
        """Generate the inputs of a case's sample unless they are given, and bound the answer."""


@dataclass(frozen=True)
class LocalReferences:
    catalog: Catalog

    def __call__(
        self, case: Case, precisions: Sequence[Precision], inputs: Inputs | None = None
    ) -> tuple[Inputs, list[Interval]]:
        op, fmt = self.catalog.op(case.op), self.catalog.format(case.type)
        if inputs is None:
            inputs = op.random_inputs(case, fmt)
        return inputs, [op.bound(case, fmt, inputs, precision) for precision in precisions]


@dataclass(frozen=True)
class TestVector:
    """`inputs` and the intervals cover the op's sample of the case, which a long case repeats."""

    case: Case
    op: Op
    fmt: Format
    inputs: Inputs
    references: ReferenceProvider = field(repr=False)
    intervals: dict[Precision, Interval] = field(default_factory=dict, repr=False)
    _frames: dict[Case, Frame] = field(default_factory=dict, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def accepts(self, precision: Precision) -> Interval:
        with self._lock:  # devices run side by side, and should not each compute the same reference
            if precision not in self.intervals:
                self.intervals[precision] = self.references(self.case, [precision], self.inputs)[1][0]
            return self.intervals[precision]

    @property
    def frame_bytes(self) -> int:
        return lay_out(self.op, self.fmt, self.case)[-1].end

    @property
    def is_small(self) -> bool:
        """Whether its guarded buffer is small enough to cache."""
        return self.frame_bytes <= MAX_CACHED_BUFFER_BYTES

    def output_values(self, stored: Sequence[Array]) -> Array:
        """The numbers in the outputs' arrays, joined."""
        parts = zip(self.op.outputs.values(), stored, strict=True)
        return self.op.output_shapes(self.case).join(
            [tensor.values(array, self.fmt) for tensor, array in parts]
        )

    def bounds_by_output(self, allowed: Interval) -> dict[str, Interval]:
        return self.op.output_shapes(self.op.sample(self.case)).split_bounds(allowed)

    def frame(self) -> Frame:
        if frame := self._frames.get(self.case):
            return frame
        frame = build_frame(lay_out(self.op, self.fmt, self.case), self.inputs, seed=self.case.seed)
        return self._frames.setdefault(self.case, frame) if self.is_small else frame


@dataclass(frozen=True)
class VectorSeries:
    """Test vectors that run in order. The whole series runs `repeats` times."""

    vectors: list[TestVector]
    repeats: int = 1


class VectorFactory:
    """Makes the test vectors of one op and type. Recent ones are cached, for other kernels."""

    def __init__(
        self, catalog: Catalog, op: str, type: str, references: ReferenceProvider | None = None
    ) -> None:
        self.op = catalog.op(op)
        self.fmt = catalog.format(type)
        self.steps = self.op.steps(self.fmt)
        self._largest = {dim.name: dim.high for dim in self.op.dims if self.op.is_own and not self.op.is_node}
        self._references = references or LocalReferences(catalog)
        self._cache = LRUCache[Case, TestVector](CACHE_BYTES, lambda v: _nbytes(v.op, v.fmt, v.case))
        self._lock = threading.Lock()

    def fit(self, kernel: Kernel, case: Case) -> Case | None:
        """The nearest case that is valid for the op and that the kernel accepts."""
        fitted = kernel.fit(case, self.steps, self._largest)
        if fitted is None or not self.op.admits(fitted):
            return None
        valid = self.op.constrain(fitted)
        return valid if valid is fitted or kernel.fit(valid, self.steps, self._largest) == valid else None

    def of(self, case: Case) -> TestVector:
        """A case's test vector. Cases that differ only in layout share values and bounds, if they can."""
        key = case if case.layout in ("contiguous", "broadcast") else replace(case, layout="contiguous")
        with self._lock:
            vector = self._cache.get(key)
            if vector is None:
                vector = self.given(key, self._references(key, [])[0])
                self._keep(vector)
        return vector if key is case else replace(vector, case=case)

    def given(self, case: Case, inputs: Inputs) -> TestVector:
        return TestVector(case, self.op, self.fmt, inputs, self._references)

    def judging(self, kernel: Kernel, case: Case) -> Iterator[TestVector]:
        """Yield the case unless it is unbounded, and a version with other values if its bound is loose."""
        vector = self.of(case)
        allowed, tight = vector.accepts(kernel.precision(case)), self.op.tight_distribution
        if allowed.is_bounded or case.profile == NAN_VALUES:
            yield vector
        if tight and case.profile not in (tight, NAN_VALUES) and allowed.tightness < MIN_TIGHTNESS:
            yield self.of(replace(case, profile=tight))

    def forget(self) -> None:
        with self._lock:
            self._cache.clear()

    def nbytes(self, case: Case) -> int:
        return _nbytes(self.op, self.fmt, case)

    def reference_bytes(self, case: Case) -> int:
        """The memory for giving a reference, in float64 and twice over, each input that is stored in part."""
        shapes = [tensor.shape(self.op.sample(case)) for tensor in self.op.inputs.values()]
        return sum(16 * math.prod(shape) for shape in shapes if stored_shape(shape, case) != shape)

    def _keep(self, vector: TestVector) -> None:
        with suppress(ValueError):  # it is larger than the whole cache
            self._cache[vector.case] = vector


def _nbytes(op: Op, fmt: Format, case: Case) -> int:
    """A test vector's rough size: inputs, guarded buffer, and three float64 arrays for two precisions."""
    sample = op.sample(case)
    arrays = (tensor.layout(sample, fmt) for tensor in op.inputs.values())
    inputs = sum(
        math.prod(stored_shape(shape, case)) * np.dtype(dtype.storage).itemsize for shape, dtype in arrays
    )
    return inputs + 48 * math.prod(op.output_shapes(sample).joined_shape) + MAX_CACHED_BUFFER_BYTES
