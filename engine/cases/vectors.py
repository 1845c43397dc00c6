"""A test vector: a case with its input arrays, and the answers that each precision accepts."""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from gate.engine.api.declaration import Kernel
from gate.engine.case import Case
from gate.engine.cases.guarded_buffers import Frame, build_frame, lay_out
from gate.engine.ops.base import Inputs, Op
from gate.engine.ops.registry import Catalog
from gate.reference.block_formats import Format
from gate.reference.floats import Interval
from gate.reference.precision import Precision

CACHE_BYTES = 160 << 20
MAX_KEPT_FRAME_BYTES = 128 << 10
SHARP_ENOUGH = 0.5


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
        sample = op.sample(case)
        if inputs is None:
            inputs = op.fill(sample, fmt, np.random.default_rng(case.seed))
        return inputs, [op.accepts(sample, fmt, inputs, precision) for precision in precisions]


@dataclass(frozen=True)
class TestVector:
    """`inputs` and the intervals cover the op's sample of the case, which a long case repeats."""

    case: Case
    op: Op
    fmt: Format
    inputs: Inputs
    solve: ReferenceProvider = field(repr=False)
    intervals: dict[Precision, Interval] = field(default_factory=dict, repr=False)
    _frames: dict[Case, Frame] = field(default_factory=dict, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def accepts(self, precision: Precision) -> Interval:
        with self._lock:  # devices run side by side, and should not each compute the same reference
            if precision not in self.intervals:
                self.intervals[precision] = self.solve(self.case, [precision], self.inputs)[1][0]
            return self.intervals[precision]

    @property
    def is_small(self) -> bool:
        """Whether its frame is built only once."""
        return lay_out(self.op, self.fmt, self.case)[-1].end <= MAX_KEPT_FRAME_BYTES

    def frame(self) -> Frame:
        if frame := self._frames.get(self.case):
            return frame
        frame = build_frame(lay_out(self.op, self.fmt, self.case), self.inputs, seed=self.case.seed)
        return self._frames.setdefault(self.case, frame) if self.is_small else frame


@dataclass(frozen=True)
class VectorSeries:
    """Problems that run in order, so many times over."""

    vectors: list[TestVector]
    repeats: int = 1


class VectorFactory:
    """Makes the test vectors of one op and type. Recent ones are cached, for other kernels."""

    def __init__(self, catalog: Catalog, op: str, type: str, solver: ReferenceProvider | None = None) -> None:
        self.op = catalog.op(op)
        self.fmt = catalog.format(type)
        self.steps = self.op.steps(self.fmt)
        self._solve = solver or LocalReferences(catalog)
        self._recent: OrderedDict[Case, TestVector] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def fit(self, kernel: Kernel, case: Case) -> Case | None:
        """The nearest case that is valid for the op and that the kernel accepts."""
        fitted = kernel.fit(case, self.steps)
        mended = fitted and self.op.mend(fitted)
        return mended if mended is fitted or (mended and kernel.fit(mended, self.steps) == mended) else None

    def of(self, case: Case) -> TestVector:
        key = _same_values(case)
        with self._lock:
            if key not in self._recent:
                self._keep(self.given(key, self._solve(key, [])[0]))
            vector = self._recent[key]
            self._recent.move_to_end(key)
            while self._nbytes > CACHE_BYTES:
                self._nbytes -= self.nbytes(self._recent.popitem(last=False)[0])
        return vector if key is case else replace(vector, case=case)

    def given(self, case: Case, inputs: Inputs) -> TestVector:
        return TestVector(case, self.op, self.fmt, inputs, self._solve)

    def judging(self, kernel: Kernel, case: Case) -> Iterator[TestVector]:
        """The case if its bounds can reject anything, and with sharper values if they reject too little."""
        vector = self.of(case)
        allowed, sharp = vector.accepts(kernel.precision(case)), self.op.sharp_profile
        if allowed.is_bounded:
            yield vector
        if sharp and case.profile != sharp and allowed.sharpness < SHARP_ENOUGH:
            yield self.of(replace(case, profile=sharp))

    def solve_for(self, kernels: Sequence[Kernel], cases: Iterable[Case]) -> list[TestVector]:
        """Compute all that these kernels' trials will ask for, and return what is kept."""
        for case in cases:
            for kernel in kernels:
                if fitted := self.fit(kernel, case):
                    for vector in self.judging(kernel, fitted):
                        vector.accepts(kernel.precision(vector.case))
        return list(self._recent.values())

    def keep_only(self, solved: Iterable[TestVector]) -> None:
        with self._lock:
            self._recent.clear()
            self._nbytes = 0
            for vector in solved:
                self._keep(vector)

    def nbytes(self, case: Case) -> int:
        """A test vector's rough size with a frame, and three float64 arrays of bounds for two precisions."""
        sample = self.op.sample(case)
        arrays = (tensor.layout(sample, self.fmt) for tensor in self.op.inputs.values())
        inputs = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)
        answers = math.prod(getattr(sample, axis) for axis in self.op.out.axes)
        return inputs + 48 * int(answers) + MAX_KEPT_FRAME_BYTES

    def _keep(self, vector: TestVector) -> None:
        self._recent[vector.case] = vector
        self._nbytes += self.nbytes(vector.case)


def _same_values(case: Case) -> Case:
    return case if case.layout == "contiguous" else replace(case, layout="contiguous")
