"""A kernel's declaration. This is plain data: workers send it to the supervisor as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gate.engine.case import Case, Layout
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
    op: str
    backend: str
    types: tuple[str, ...]
    operands: tuple[str, ...] = ("f32",)
    accumulate: str = "f32"
    activation_block: int = SUPERBLOCK
    overrides: tuple[Override, ...] = ()
    layouts: tuple[Layout, ...] = ("contiguous",)
    needs: tuple[str, ...] = ()
    limits: dict[str, Limit] = field(default_factory=dict)
    params: dict[str, tuple[int | float | str, ...]] = field(default_factory=dict)  # the values that it takes
    matches: str | None = None  # the id of a kernel whose output must be the same, bit for bit
    route: Route
    source: str | None = None  # an absolute path
    options: tuple[str, ...] = ()  # for the compiler
    declared_at: str = ""  # file:line

    @property
    def id(self) -> str:
        return f"{self.backend}/{self.op}/{self.name}"

    def test_id(self, type: str) -> str:
        return f"{self.id}[{type}]"

    def match_id(self, type: str, other: "Kernel") -> str:
        return f"{self.test_id(type)}:matches:{other.backend}/{other.name}"

    def precision(self, case: Case) -> Precision:
        precision = Precision(self.operands, self.accumulate, self.activation_block)
        for override in self.overrides:
            if override.matches(case):
                operands = as_tuple(override.operands or precision.operands)
                accumulate = override.accumulate or precision.accumulate
                precision = replace(precision, operands=operands, accumulate=accumulate)
        return precision

    def fit(self, case: Case, steps: dict[str, int]) -> Case | None:
        """The nearest case that this kernel accepts. `steps` gives each dimension's granularity."""
        shape = {}
        for dim, size in case.shape.items():
            fitted = self.limits.get(dim, Limit()).nearest(size, steps[dim])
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
