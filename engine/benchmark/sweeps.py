"""The cases at which a declared kernel is timed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Protocol

from gate.engine.api.declaration import Kernel
from gate.engine.case import Case
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import unknown
from gate.engine.hardware.devices import DeviceKind
from gate.engine.ops.base import Op
from gate.engine.ops.matmul import MODEL_SHAPES
from gate.engine.ops.registry import Catalog
from gate.engine.selection import matcher

Shape = Mapping[str, int]


class SweepSpec(Protocol):
    """A `[[sweep]]`. What it leaves empty, the op's defaults fill."""

    @property
    def test(self) -> str: ...
    @property
    def shapes(self) -> Sequence[Shape]: ...
    @property
    def batch(self) -> Sequence[int]: ...


@dataclass(frozen=True)
class _Defaults:
    on_cards: Sequence[Shape]  # the smoke setting takes the first
    on_the_processor: Shape
    batches: Sequence[int] = field(default=(1, 8, 512))


_WEIGHTS = [{"rows": rows, "cols": cols} for rows, cols in MODEL_SHAPES]
_SMALL = {"rows": 256, "cols": 1024}
_ROWS = _Defaults([{"rows": 512, "cols": 4096}, {"rows": 4096, "cols": 14336}], _SMALL)
_DEFAULTS = {
    "matmul": _Defaults(_WEIGHTS, _SMALL),
    "dequantize": _Defaults(_WEIGHTS[:2], _SMALL),
    "convert": _Defaults([{"cols": 512 * 4096}], {"cols": 256 * 1024}),
    **dict.fromkeys(("softmax", "rms_norm", "gelu", "silu", "quantize"), _ROWS),
    "rope": _Defaults([{"heads": 32, "cols": 128}], {"heads": 8, "cols": 128}),
    "moe": _Defaults(
        [{"experts": 16, "used": 4, "rows": 1536, "cols": 2048}],
        {"experts": 4, "used": 2, "rows": 64, "cols": 512},
        (1, 8, 64),
    ),
    "attention": _Defaults(
        [{"kv_heads": 8, "group": 4, "keys": keys, "cols": 128} for keys in (2048, 8192)],
        {"kv_heads": 2, "group": 2, "keys": 256, "cols": 64},
        (1, 8),
    ),
}
FULL_BATCHES = (2, 4, 16, 64)
MAX_BATCH_ON_CPU = 32


@dataclass(frozen=True)
class Sweeps:
    wanted: Sequence[SweepSpec]  # every kernel at its op's defaults, if empty
    full: bool = False
    on_base: Mapping[str, Kernel] = field(default_factory=dict)  # by test id

    def cases(self, kernel: Kernel, vectors: VectorFactory, kind: DeviceKind) -> list[Case]:
        """Each size is moved to the nearest that the kernel accepts: on both sides, where there is one."""
        test = kernel.test_id(vectors.fmt.name)
        own = [(one.shapes, one.batch) for one in self.wanted if matcher(one.test)(test)]
        cases = (
            _fitted(_case(vectors, shape), kernel, self.on_base.get(test), vectors)
            for shapes, batches in (own if self.wanted else [((), ())])
            for shape in self._shapes(vectors.op, kind, shapes, batches)
        )
        return list(dict.fromkeys(filter(None, cases)))

    def _shapes(
        self, op: Op, kind: DeviceKind, shapes: Sequence[Shape], batches: Sequence[int]
    ) -> list[Shape]:
        largest = {dim.name: dim.high for dim in op.dims if dim.name != "batch"}
        defaults = _DEFAULTS.get(op.name, _Defaults([largest], largest, (1, 8)))
        usual = (
            defaults.on_cards[: None if self.full else 1] if kind == "gpu" else [defaults.on_the_processor]
        )
        dims = [dim.name for dim in op.dims]
        if not batches:
            batches = sorted({*defaults.batches, *FULL_BATCHES * self.full})
            batches = batches if kind == "gpu" else [min(one, MAX_BATCH_ON_CPU) for one in batches]
        full = ({**usual[0], "batch": batch, **shape} for shape, batch in product(shapes or usual, batches))
        return [{dim: shape[dim] for dim in dims} for shape in full]


def flaws(wanted: Sequence[SweepSpec], kernels: Sequence[Kernel], catalog: Catalog) -> Iterator[str]:
    """A sweep with a slip in it would otherwise time nothing, or something else, without a word."""
    for sweep in wanted:
        selected = matcher(sweep.test)
        ops = {
            kernel.op for kernel in kernels if any(selected(kernel.test_id(type)) for type in kernel.types)
        }
        if not ops:
            yield f"the [[sweep]] of {sweep.test!r} selects no kernel"
        for op in sorted(ops):
            dims = [dim.name for dim in catalog.op(op).dims]
            for stray in sorted({dim for shape in sweep.shapes for dim in shape} - set(dims)):
                yield f"the [[sweep]] of {sweep.test!r} has an {unknown(f'{op} dimension', stray, dims)}"


def _fitted(case: Case, kernel: Kernel, on_base: Kernel | None, vectors: VectorFactory) -> Case | None:
    """Wider limits must not move a cell to where the base cannot follow."""
    own = vectors.fit(kernel, case)
    theirs = own and on_base and vectors.fit(on_base, own)
    return theirs if theirs and vectors.fit(kernel, theirs) == theirs else own


def _case(vectors: VectorFactory, shape: Shape) -> Case:
    op = vectors.op
    params = {name: values[0] for name, values in op.params.items()}
    profile = "ordinary" if "ordinary" in op.profiles else op.profiles[0]
    return Case(op.name, vectors.fmt.name, dict(shape), params, profile=profile)


def with_axes(name: str, axes: Mapping[str, object]) -> str:
    """A cell's name, in a form that -k can select."""
    return name + f"[{','.join(f'{axis}={value}' for axis, value in axes.items())}]" * bool(axes)
