"""A suite's own op together with its code: calling its reference, and turning the result into bounds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gate.engine.api.declaration import Limit
from gate.engine.case import Case, op_label
from gate.engine.errors import UsageError
from gate.engine.ops.base import Inputs, Op
from gate.engine.ops.custom import GRADIENT, Accepts, Fill, OpDescription
from gate.engine.ops.custom_cases import MAX_ELEMENTS
from gate.engine.ops.tensor import PACKED, Tensor
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.ops.custom import Answer, bound
from gate.reference.precision import Precision
from gate.reference.tracing.estimate import estimate
from gate.reference.tracing.noise import Noise, TooLarge, Untraceable


@dataclass(frozen=True)
class OwnOp:
    description: OpDescription
    reference: Callable[..., Any]  # takes (case, *inputs)
    fill: Fill | None = None
    uses_torch: bool = False
    is_probed: bool = False
    bound: Accepts | None = None  # takes the place of tracing the reference
    # What a check declares. Its outputs are known only once it is probed.
    declared_results: Mapping[str, Tensor | str | None] | None = None
    limits: Mapping[str, Limit] = field(default_factory=dict)
    overwrites: tuple[str, ...] = ()
    declared_at: str = ""
    _too_large: list[dict[str, int]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return op_label(self.description.name)

    def build(self) -> Op:
        return self.description.build(self.bound or self._accepts, self.fill)

    def arguments(self, case: Case, fmt: Format, arrays: Inputs) -> Inputs:
        """Each input as the reference gets it: floats as float64, and whole if only part of it is stored."""
        arguments = {}
        for name, tensor in (self.description.inputs | self.description.upstream).items():
            array = fmt.decode(arrays[name]) if tensor.dtype == PACKED else arrays[name]
            array = np.array(
                array, tensor.element.numpy if tensor.element and not tensor.is_float else np.float64
            )
            shape = tensor.shape(case)
            arguments[name] = array if array.shape == shape else np.resize(array, shape)
        return arguments

    def _accepts(self, case: Case, fmt: Format, arrays: Inputs, precision: Precision) -> list[Interval]:
        arguments = self.arguments(case, fmt, arrays)
        shapes = [tensor.shape(case) for tensor in self.description.outputs.values()]
        if (answers := self._answers(case, arguments)) is not None:
            self._check_shapes([answer.value for answer in answers], case)
            floats = [array for array in arguments.values() if array.dtype.kind == "f"]
            return [bound(answer, floats, precision) for answer in answers]
        if not any(_is_at_least(case.shape, shape) for shape in self._too_large):
            largest = max(*(array.size for array in arrays.values()), *map(math.prod, shapes))
            run = partial(self._traced_outputs, case, arguments)
            try:
                return estimate(run, precision, seed=case.seed, max_elements=max(MAX_ELEMENTS, 2 * largest))
            except TooLarge:
                self._too_large.append(case.shape)
        return [Interval.anything(shape) for shape in shapes]

    def _answers(self, case: Case, arguments: Inputs) -> Sequence[Answer] | None:
        """None if the reference returns plain arrays, and so must be traced."""
        if self.uses_torch or self.description.is_check:
            return None
        in_place = self.description.in_place
        returned = self.reference(case, *(a.copy() if n in in_place else a for n, a in arguments.items()))
        listed = returned if isinstance(returned, tuple | list) else [returned]
        return listed if listed and all(isinstance(answer, Answer) for answer in listed) else None

    def _traced_outputs(self, case: Case, arguments: Inputs, noise: Noise) -> list[Array]:
        description = self.description
        inputs = {}
        for name in description.inputs:
            values = noise.input(arguments[name]) if arguments[name].dtype.kind == "f" else arguments[name]
            inputs[name] = values.copy() if name in description.in_place else values.view()
            inputs[name].flags.writeable = name in description.in_place

        def upstream(results: list[Array]) -> list[Array | None]:
            self._check_shapes(results, case, description.results)
            return [arguments.get(GRADIENT + name) for name in description.results]

        returned = self.trace(case, inputs, noise, upstream if description.backward else None)
        outputs = [*(inputs[name] for name in inputs if name in description.in_place), *returned]
        if len(returned) == len(description.outputs):  # it also returns what it changed in place
            outputs = returned
        self._check_shapes(outputs, case)
        return outputs

    def trace(
        self,
        case: Case,
        inputs: Inputs,
        noise: Noise,
        upstream: Callable[[list[Array]], list[Array | None]] | None = None,
    ) -> list[Array]:
        """What the reference returns. With `upstream`, the gradients follow."""
        function, arrays = partial(self.reference, case), list(inputs.values())
        try:
            if not self.uses_torch:
                from gate.reference.tracing import numpy_tracer

                return numpy_tracer.run(function, arrays, noise)
            from gate.reference.tracing import torch_tracer

            chosen = [list(inputs).index(name) for name in self.description.backward if upstream]
            return torch_tracer.run(function, arrays, noise, differentiate=chosen, upstream=upstream)
        except Untraceable as error:
            raise UsageError(f"gate cannot derive a tolerance from {self.name}: {error}") from error

    def _check_shapes(
        self, arrays: Sequence[Any], case: Case, tensors: Mapping[str, Tensor] | None = None
    ) -> None:
        tensors = self.description.outputs if tensors is None else tensors
        expected, shapes = [tensor.shape(case) for tensor in tensors.values()], list(map(np.shape, arrays))
        if shapes != expected:
            listed = " and ".join(
                f"{name} of shape {shape}" for name, shape in zip(tensors, expected, strict=True)
            )
            given = " and ".join(map(str, shapes)) or "nothing"
            raise UsageError(f"the reference of {self.name} must give {listed}, not {given}; check out=")


def _is_at_least(shape: dict[str, int], other: dict[str, int]) -> bool:
    """Trying such a case would only allocate a still larger array."""
    longest = max(other, key=other.__getitem__)
    return shape[longest] >= other[longest] and math.prod(shape.values()) >= math.prod(other.values())
