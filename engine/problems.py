"""A problem: a case with its input arrays, and the answers that each precision accepts."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from gate.engine.cases import Case
from gate.engine.catalog import Catalog
from gate.engine.declaration import Kernel
from gate.engine.frames import Frame, build_frame, lay_out
from gate.engine.ops.base import Inputs, Op
from gate.reference.floats import Interval
from gate.reference.formats import Format
from gate.reference.precision import Precision

CACHE_BYTES = 160 << 20
LARGEST_KEPT_FRAME_BYTES = 128 << 10


class Solver(Protocol):
    def __call__(
        self, case: Case, precisions: Sequence[Precision], inputs: Inputs | None = None
    ) -> tuple[Inputs, list[Interval]]:
        """Generate the inputs of a case's sample unless they are given, and bound the answer."""


@dataclass(frozen=True)
class LocalSolver:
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
class Problem:
    """`inputs` and the intervals cover the op's sample of the case, which a long case repeats."""

    case: Case
    op: Op
    fmt: Format
    inputs: Inputs
    solve: Solver = field(repr=False)
    _intervals: dict[Precision, Interval] = field(default_factory=dict, repr=False)
    _frames: dict[Case, Frame] = field(default_factory=dict, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def accepts(self, precision: Precision) -> Interval:
        with self._lock:  # devices run side by side, and should not each compute the same reference
            if precision not in self._intervals:
                self._intervals[precision] = self.solve(self.case, [precision], self.inputs)[1][0]
            return self._intervals[precision]

    def frame(self) -> Frame:
        frame = self._frames.get(self.case)
        frame = frame or build_frame(lay_out(self.op, self.fmt, self.case), self.inputs, seed=self.case.seed)
        if len(frame.data) <= LARGEST_KEPT_FRAME_BYTES:
            self._frames[self.case] = frame
        return frame

    @property
    def nbytes(self) -> int:
        """Its rough size once it has a frame, and three float64 arrays of bounds for two precisions."""
        sample = self.op.sample(self.case)
        answers = math.prod(getattr(sample, axis) for axis in self.op.out.axes)
        return sum(array.nbytes for array in self.inputs.values()) + 48 * answers + LARGEST_KEPT_FRAME_BYTES


@dataclass(frozen=True)
class Series:
    """Problems that run in order, so many times over."""

    problems: list[Problem]
    repeats: int = 1


class Problems:
    """Makes the problems of one op and type. Recent ones are kept, since kernels and devices share them."""

    def __init__(self, catalog: Catalog, op: str, type: str, solver: Solver | None = None) -> None:
        self.op = catalog.op(op)
        self.fmt = catalog.format(type)
        self.steps = self.op.steps(self.fmt)
        self._solve = solver or LocalSolver(catalog)
        self._recent: OrderedDict[Case, Problem] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def fit(self, kernel: Kernel, case: Case) -> Case | None:
        """The nearest case that is valid for the op and that the kernel accepts."""
        fitted = kernel.fit(case, self.steps)
        mended = fitted and self.op.mend(fitted)
        return mended if mended is fitted or (mended and kernel.fit(mended, self.steps) == mended) else None

    def of(self, case: Case) -> Problem:
        key = _same_values(case)
        with self._lock:
            if key not in self._recent:
                self._keep(self.given(key, self._solve(key, [])[0]))
            problem = self._recent[key]
            self._recent.move_to_end(key)
            while self._nbytes > CACHE_BYTES:
                self._nbytes -= self._recent.popitem(last=False)[1].nbytes
        return problem if key is case else replace(problem, case=case)

    def given(self, case: Case, inputs: Inputs) -> Problem:
        return Problem(case, self.op, self.fmt, inputs, self._solve)

    def solve_ahead(self, wanted: dict[Case, list[Precision]], solver: Solver) -> None:
        """Before any test starts, let another solver do as much as the cache can hold."""
        for case, precisions in wanted.items():
            key = _same_values(case)
            if self._nbytes > CACHE_BYTES / 2:
                return
            if key not in self._recent:
                inputs, intervals = solver(key, precisions)
                solved = dict(zip(precisions, intervals, strict=True))
                self._keep(Problem(key, self.op, self.fmt, inputs, self._solve, solved))

    def _keep(self, problem: Problem) -> None:
        self._recent[problem.case] = problem
        self._nbytes += problem.nbytes


def _same_values(case: Case) -> Case:
    return case if case.layout == "contiguous" else replace(case, layout="contiguous")
