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
from gate.engine.ops.base import Op, Shape
from gate.engine.ops.registry import Catalog
from gate.engine.selection import matcher

FULL_BATCHES = (2, 4, 16, 64)  # what the full profile adds to an op's own
MAX_BATCH_ON_CPU = 32

ModelShapes = Mapping[str, Mapping[str, Sequence[Shape]]]  # the shapes of a model's weights, by op and type


class SweepSpec(Protocol):
    """A `[[sweep]]`. The op's `benchmarks` supply whatever it leaves empty."""

    @property
    def test(self) -> str: ...
    @property
    def shapes(self) -> Sequence[Shape]: ...
    @property
    def batch(self) -> Sequence[int]: ...


@dataclass(frozen=True)
class Sweeps:
    specs: Sequence[SweepSpec]  # if empty, every kernel is timed at its op's shapes
    full: bool = False
    on_base: Mapping[str, Kernel] = field(default_factory=dict)  # by test id
    model: ModelShapes = field(default_factory=dict)

    def cases(self, kernel: Kernel, vectors: VectorFactory, kind: DeviceKind) -> list[Case]:
        """Each size is moved to the nearest that the kernel accepts, on both the base and the head."""
        op, test = vectors.op, kernel.test_id(vectors.fmt.name)
        specs = [spec for spec in self.specs if matcher(spec.test)(test) and (spec.test or not op.is_node)]
        selected = [(spec.shapes, spec.batch) for spec in specs]
        if not (self.specs or op.is_node):
            selected = [((), ())]
        if op.name in self.model:  # a type that the model lacks is then timed only at shapes that are given
            in_model = self.model[op.name].get(vectors.fmt.name, ())
            selected = [(shapes or in_model, batches) for shapes, batches in selected if shapes or in_model]
        cases = (
            _fitted(_case(vectors, shape), kernel, self.on_base.get(test), vectors)
            for shapes, batches in selected
            for shape in self._shapes(op, kind, shapes, batches)
        )
        return list(dict.fromkeys(case for case in cases if case))

    def _shapes(
        self, op: Op, kind: DeviceKind, shapes: Sequence[Shape], batches: Sequence[int]
    ) -> list[Shape]:
        usual_shapes, usual_batches = op.benchmarks.gpu[:1], sorted(op.benchmarks.batches)
        if self.full:
            usual_shapes, usual_batches = op.benchmarks.gpu, sorted({*usual_batches, *FULL_BATCHES})
        if kind != "gpu":
            usual_shapes = [op.benchmarks.cpu]
            usual_batches = [min(batch, MAX_BATCH_ON_CPU) for batch in usual_batches]
        pairs = product(shapes or usual_shapes, batches or usual_batches)
        merged = ({**usual_shapes[0], "batch": batch, **shape} for shape, batch in pairs)
        return [{dim.name: shape[dim.name] for dim in op.dims} for shape in merged]


def flaws(specs: Sequence[SweepSpec], kernels: Sequence[Kernel], catalog: Catalog) -> Iterator[str]:
    """Describe each mistake in the sweeps, which would otherwise silently time nothing or the wrong thing."""
    for sweep in specs:
        selected = matcher(sweep.test)
        ops = {
            kernel.op for kernel in kernels if any(selected(kernel.test_id(type)) for type in kernel.types)
        }
        if not ops:
            yield f"the [[sweep]] of {sweep.test!r} selects no kernel"
        for op in sorted(ops):
            dims = [dim.name for dim in catalog.op(op).dims]
            for name in sorted({dim for shape in sweep.shapes for dim in shape} - set(dims)):
                yield f"the [[sweep]] of {sweep.test!r} has an {unknown(f'{op} dimension', name, dims)}"


def _fitted(case: Case, kernel: Kernel, on_base: Kernel | None, vectors: VectorFactory) -> Case | None:
    """Prefer a size that the base takes too, so that widening a limit does not lose the baseline."""
    on_head = vectors.fit(kernel, case)
    shared = on_head and on_base and vectors.fit(on_base, on_head)
    return shared if shared and vectors.fit(kernel, shared) == shared else on_head


def _case(vectors: VectorFactory, shape: Shape) -> Case:
    op = vectors.op
    params = {name: values[0] for name, values in op.params.items()}
    distribution = "ordinary" if "ordinary" in op.distributions else op.distributions[0]
    return Case(op.name, vectors.fmt.name, dict(shape), params, profile=distribution)


def with_axes(name: str, axes: Mapping[str, object]) -> str:
    """A benchmark's name, in a form that -k can select."""
    if not axes:
        return name
    return f"{name}[{','.join(f'{axis}={value}' for axis, value in axes.items())}]"
