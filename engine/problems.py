"""A problem: a case with its input arrays, and the answers that each precision accepts."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field, replace

import numpy as np

from gate.engine.cases import Case
from gate.engine.catalog import Catalog
from gate.engine.frames import Frame, build_frame, lay_out
from gate.engine.ops.base import Inputs, Op
from gate.reference.floats import Interval
from gate.reference.formats import Format
from gate.reference.precision import Precision

CACHE_BYTES = 192 << 20


@dataclass(frozen=True)
class Problem:
    """`inputs` and the intervals cover the op's sample of the case, which a long case repeats."""

    case: Case
    op: Op
    fmt: Format
    inputs: Inputs
    _intervals: dict[Precision, Interval] = field(default_factory=dict, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def accepts(self, precision: Precision) -> Interval:
        with self._lock:  # devices run side by side, and should not each compute the same reference
            if precision not in self._intervals:
                sample = self.op.sample(self.case)
                self._intervals[precision] = self.op.accepts(sample, self.fmt, self.inputs, precision)
            return self._intervals[precision]

    def frame(self) -> Frame:
        return build_frame(lay_out(self.op, self.fmt, self.case), self.inputs, seed=self.case.seed)

    @property
    def nbytes(self) -> int:
        """Its rough size once it has three float64 arrays of bounds for two precisions."""
        sample = self.op.sample(self.case)
        answers = int(np.prod([getattr(sample, axis) for axis in self.op.out.axes]))
        return sum(array.nbytes for array in self.inputs.values()) + 48 * answers


class Problems:
    """Makes the problems of one op and type. Recent ones are kept, since kernels and devices share them."""

    def __init__(self, catalog: Catalog, op: str, type: str) -> None:
        self.op = catalog.op(op)
        self.fmt = catalog.format(type)
        self.steps = self.op.steps(self.fmt)
        self._recent: OrderedDict[Case, Problem] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def of(self, case: Case) -> Problem:
        key = replace(case, layout="contiguous")  # the values do not depend on the layout
        with self._lock:
            if key not in self._recent:
                inputs = self.op.fill(self.op.sample(key), self.fmt, np.random.default_rng(case.seed))
                self._recent[key] = Problem(key, self.op, self.fmt, inputs)
                self._nbytes += self._recent[key].nbytes
            problem = self._recent[key]
            self._recent.move_to_end(key)
            while self._nbytes > CACHE_BYTES:
                self._nbytes -= self._recent.popitem(last=False)[1].nbytes
        return replace(problem, case=case)
