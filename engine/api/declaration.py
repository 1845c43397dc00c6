"""A kernel's declaration. This is plain data: workers send it to the supervisor as JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gate.engine.case import VIEWS, Case, Layout, Param, op_label
from gate.reference.block_formats import SUPERBLOCK
from gate.reference.precision import Precision


@dataclass(frozen=True, kw_only=True)
class Limit:
    """The sizes that a kernel accepts in one dimension. Each case moves to the nearest accepted size.

    - `min`: the smallest size.
    - `max`: the largest size, or `None` for no limit.
    - `multiple_of`: a number that every size must be a multiple of.
    """

    min: int = 1
    max: int | None = None
    multiple_of: int = 1

    def nearest(self, size: int, step: int) -> int | None:
        """The accepted size next to this one that is a multiple of `step`, if there is any."""
        step = math.lcm(step, self.multiple_of)
        size = -(-max(size, self.min) // step) * step
        if self.max is not None:
            size = min(size, self.max // step * step)
        return size if size >= max(self.min, 1) else None


@dataclass(frozen=True, kw_only=True)
class Override:
    """Another precision for some types or batch sizes. The last override that matches a case wins.

    - `operands`: replaces the kernel's `operands`, if given.
    - `accumulate`: replaces the kernel's `accumulate`, if given.
    - `types`: the types that it applies to. The default is all of them.
    - `min_batch`: the smallest `batch` that it applies to. An op with no such dimension counts as 1.
    - `max_batch`: the largest, or `None` for no limit.
    """

    operands: str | tuple[str, ...] | None = None
    accumulate: str | None = None
    types: tuple[str, ...] = ()
    min_batch: int = 1
    max_batch: int | None = None

    def matches(self, case: Case) -> bool:
        batch = case.shape.get("batch", 1)
        in_range = self.min_batch <= batch <= (self.max_batch or batch)
        return in_range and (not self.types or case.type in self.types)


def as_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True)
class Route:
    """How a worker reaches a kernel's device: a module of gate.runners.backends, and what that needs."""

    module: str
    target: tuple[str, ...] = ()  # such as a program's command, or the folder of a libggml build


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """The checked keywords of `gate.kernel`, which describes them."""

    name: str
    op: str  # its key in the catalog
    backend: str
    types: tuple[str, ...]
    activations: str = ""  # the dtype of the other arrays, where `types` are formats and that is not F32
    arrays: str = ""  # whose arrays a callable gets; by default, the backend's own
    compute: str = "f32"
    fast_math: bool = False
    declines: tuple[str, ...] = ()
    overwrites: tuple[str, ...] = ()  # the inputs that a check may leave changed
    operands: tuple[str, ...] = ("f32",)
    accumulate: str = "f32"
    activation_block: int = SUPERBLOCK
    overrides: tuple[Override, ...] = ()
    layouts: tuple[Layout, ...] = ("contiguous",)
    needs: tuple[str, ...] = ()
    limits: dict[str, Limit] = field(default_factory=dict)
    params: dict[str, tuple[Param, ...]] = field(default_factory=dict)  # the values that it takes
    matches: str | None = None  # the id of a kernel whose output must be the same, bit for bit
    route: Route
    source: str | None = None  # an absolute path
    options: tuple[str, ...] = ()  # for the compiler
    declared_at: str = ""  # file:line

    @property
    def id(self) -> str:
        return f"{self.backend}/{op_label(self.op)}/{self.name}"

    def type_label(self, type: str) -> str:
        return f"{type},{self.activations}" if self.activations else type

    def test_id(self, type: str) -> str:
        return f"{self.id}[{self.type_label(type)}]"

    def matched_test(self, type: str) -> str:
        return f"{self.matches}[{self.type_label(type)}]"

    def match_id(self, type: str, other: "Kernel") -> str:
        return f"{self.test_id(type)}:matches:{other.backend}/{other.name}"

    def precision(self, case: Case) -> Precision:
        operands, accumulate = self.operands, self.accumulate
        for override in self.overrides:
            if override.matches(case):
                operands, accumulate = (
                    as_tuple(override.operands or operands),
                    override.accumulate or accumulate,
                )
        if self.compute != "f32":  # an operand is an intermediate value too
            operands = (*(kind for kind in operands if kind not in ("f32", self.compute)), self.compute)
        return Precision(
            operands, accumulate, self.activation_block, self.compute, self.fast_math, self.declines
        )

    def fit(self, case: Case, steps: dict[str, int], largest: Mapping[str, int] | None = None) -> Case | None:
        """The nearest case that this kernel accepts. `steps` and `largest` are the op's own limits."""
        if case.layout in VIEWS and case.layout not in self.layouts:
            return None
        shape = {}
        for dim, size in case.shape.items():
            limit = self.limits.get(dim, Limit())
            if largest:
                limit = replace(limit, max=min(largest[dim], limit.max or largest[dim]))
            fitted = limit.nearest(size, steps[dim])
            if fitted is None:
                return None
            shape[dim] = fitted
        layout = case.layout if case.layout in self.layouts else self.layouts[0]
        params = {}
        for name, value in case.params.items():
            accepted = self.params.get(name, (value,))
            params[name] = value if value in accepted else accepted[case.seed % len(accepted)]
        if (shape, layout, params) == (case.shape, case.layout, case.params):
            return case
        return replace(case, shape=shape, layout=layout, params=params)
