"""Declaring one of ggml's ops. The same declaration makes test cases, and judges a model's nodes."""

import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gate.engine.api.custom_ops import Axes, describe, tensor_of
from gate.engine.api.declaration import Limit
from gate.engine.api.launch import Buffer
from gate.engine.api.own_op import OwnOp
from gate.engine.case import Case, Param
from gate.engine.ops.base import Inputs
from gate.engine.ops.custom import Accepts, Fill, OpDescription
from gate.engine.ops.tensor import PACKED, Tensor, names_in
from gate.reference.block_formats import Format
from gate.reference.floats import Array, Interval
from gate.reference.precision import Precision
from gate.runners.backends.base import KernelFault
from gate.runners.backends.ggml.graph import GgmlGraph
from gate.runners.backends.ggml.library import GgmlTensor, MissingSymbol
from gate.runners.backends.ggml.precision import Arithmetic

Values: TypeAlias = Any  # what a reference returns: an array, which may be traced
Function = TypeVar("Function", bound=Callable[..., Any])

NE = ("n3", "n2", "n1", "n0")  # ggml's `ne`, in NumPy's order
ROWS = ("n3", "n2", "n1", 1)
EVERY_TYPE = ("*",)
FIRST_STABLE_VERSION = (0, 12)  # before it, many of these ops took fewer shapes

# The largest size that is drawn, for a dimension that an op does not list.
_SIZES = {"n0": 4100, "n1": 260, "n2": 9, "n3": 4}
_OTHER_SIZE = 9
_VIEWS = ("permuted", "transposed", "sliced", "in_place")


@dataclass(frozen=True, kw_only=True)
class NodeOp:
    """The reference and the graph get the inputs in order, and any size or parameter that they name."""

    inputs: Mapping[str, Axes]  # in the order of the node's sources
    out: Axes | Mapping[str, Axes] = NE  # one that has an input's name is that input, changed in place
    reference: Callable[..., Any] = lambda: None
    name: str = ""  # the default is the reference's
    ggml_op: str = ""  # as `ggml_op_desc` gives it; the default is the name. A fusion has "FUSED".
    dims: Mapping[str, int] = field(default_factory=dict)
    params: Mapping[str, Sequence[Param]] = field(default_factory=dict)
    multiple_of: Mapping[str, int] = field(default_factory=dict)
    # Further tests, by the end of their names, within sizes that have kernels of their own.
    regimes: Mapping[str, Mapping[str, Limit]] = field(default_factory=dict)
    fill: Fill | None = None
    # It gets the GgmlGraph first. The default calls ggml_OP with the inputs and the reference's parameters.
    graph: Callable[..., Any] | None = None
    arithmetic: Arithmetic = "float"  # with "exact", the reference's answer is the only right one
    bound: Accepts | None = None  # in place of a traced reference
    dtypes: Sequence[str] = ("f32",)
    types: Sequence[str] = ()  # of a packed input
    strided: bool = False  # its inputs may be views with padded rows
    permuted: Sequence[str] = ()  # the inputs that may have their two middle axes swapped in memory
    transposed: Sequence[str] = ()  # those that may have their last two swapped
    sliced: Sequence[str] = ()  # those that may be cut from a tensor with more rows
    in_place: bool = False  # the result may lie where the first input does
    # Given the inputs and ggml's result: the values to judge, where several results would be right.
    canonical: Callable[..., Array] | None = None
    op_params: Sequence[str | None] = ()  # the parameter in each word of a node's `op_params`
    closed: Sequence[str] = ()  # the parameters for which the reference knows only the listed values
    in_models: bool = True  # false if its shapes and `op_params` do not describe a node fully

    @property
    def key(self) -> str:
        return f"{self.ggml_op.lower()}:{self.name}"

    @cached_property
    def description(self) -> OpDescription:
        views = ["plain", *(view for view in _VIEWS if getattr(self, view))]
        params = {**self.params, **({"view": views} if len(views) > 1 else {})}
        outputs = self.out if isinstance(self.out, Mapping) else {"out": self.out}
        axes = (
            given.axes if isinstance(given, Tensor) else given
            for given in (*self.inputs.values(), *outputs.values())
        )
        named = dict.fromkeys(name for each in axes for axis in each for name in sorted(names_in(axis)))
        sizes = _SIZES | dict(self.dims)
        dims = {name: sizes.get(name, _OTHER_SIZE) for name in named if name not in params}
        draft = describe(dims, self.inputs, self.multiple_of, params, arrays="numpy", backward=False)
        results = {
            name: tensor_of(name, axes, draft) for name, axes in outputs.items() if name not in self.inputs
        }
        draft = draft.with_outputs(results, in_place=outputs.keys() & self.inputs.keys())
        return replace(draft, name=self.key, is_node=True)

    @cached_property
    def own_op(self) -> OwnOp:
        bound = self.bound or (self._exactly if self.arithmetic == "exact" else None)
        return OwnOp(self.description, partial(_call, self.reference), self.fill, is_probed=True, bound=bound)

    def _exactly(self, case: Case, fmt: Format, arrays: Inputs, precision: Precision) -> list[Interval]:
        answer = _call(self.reference, case, *self.own_op.arguments(case, fmt, arrays).values())
        (tensor,) = self.description.outputs.values()
        return [Interval.exactly(np.asarray(answer, np.float64).reshape(tensor.shape(case)))]

    def build(self, case: Case, *arguments: Any) -> Any:
        """The kernel. Its arguments are the inputs' buffers, and then the graph."""
        *buffers, graph = arguments
        build = partial(self._build, case, buffers, graph)
        is_stable = graph.library.version_numbers >= FIRST_STABLE_VERSION
        if not survives(graph, build, key=(self.key, case.type) if is_stable else None):
            raise KernelFault("unsupported", "this version of ggml rejects the graph")
        return build()

    def _build(self, case: Case, buffers: list[Buffer], graph: GgmlGraph) -> Any:
        tensors, view = list[GgmlTensor](), case.params.get("view")
        for buffer, tensor in zip(buffers, self.description.inputs.values(), strict=True):
            type = case.type if tensor.dtype == PACKED else None
            if view == "in_place" and not tensors:
                tensors.append(graph.in_place(buffer))
            elif view == "permuted" and buffer.name in self.permuted:
                tensors.append(graph.permuted(buffer, type))
            elif view == "transposed" and buffer.name in self.transposed:
                tensors.append(graph.transposed(buffer))
            elif view == "sliced" and buffer.name in self.sliced:
                tensors.append(graph.sliced(buffer))
            else:
                tensors.append(graph.input(buffer, type))
        if self.canonical:
            graph.afterwards = partial(self._canonicalise, buffers, graph)
        if self.graph:
            return _call(self.graph, case, graph, *tensors)
        return graph.op(self.ggml_op.lower(), *tensors, *_named(self.reference, case).values())

    def _canonicalise(self, buffers: list[Buffer], graph: GgmlGraph) -> None:
        assert self.canonical
        out = graph.outputs[0].view(graph.frame)
        out[...] = self.canonical(*(buffer.view(graph.frame) for buffer in buffers), out.view(np.int32))


NODE_OPS: dict[str, NodeOp] = {}  # by name. A model's node goes to the first that fits it.


def node(name: str = "", **keywords: Any) -> Callable[[Function], Function]:
    """Declare the decorated function as the reference of a NodeOp."""

    def declare(reference: Function) -> Function:
        named = name or reference.__name__
        keywords.setdefault("ggml_op", named.upper())
        NODE_OPS[named] = NodeOp(name=named, reference=reference, **keywords)
        return reference

    return declare


def _named(function: Callable[..., Any], case: Case) -> dict[str, Any]:
    known = {**case.shape, **case.params, "case": case}
    return {name: known[name] for name in _parameters(function) if name in known}


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return () if isinstance(function, np.ufunc) else tuple(inspect.signature(function).parameters)


def _call(function: Callable[..., Any], case: Case, *arguments: Any) -> Any:
    return function(*arguments, **_named(function, case))


_survived: dict[Hashable, bool] = {}


def survives(graph: GgmlGraph, build: Callable[[], object], *, key: Hashable | None) -> bool:
    """Whether ggml builds a graph without aborting, as it does on arguments meant for another version.

    A child process tries it. The answer for a `key` is kept.
    """
    if key is not None and key in _survived:
        return _survived[key]
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            os.environ["PATH"] = os.devnull  # an old ggml starts gdb as it aborts
            with graph.library.process.forked():
                build()
        except (KernelFault, MissingSymbol):
            os._exit(2)
        finally:
            os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code != 2:  # it declined this case before it had built all of it
        _survived[key] = code == 0
    return code >= 0


def aligned(**steps: int) -> dict[str, dict[str, Limit]]:
    """The regime of the padded sizes that models have, which some kernels need."""
    return {"aligned": {dim: Limit(multiple_of=step) for dim, step in steps.items()}}


def ranged(axes: Sequence[str | int], low: float | None, high: float | None = None) -> Tensor:
    return Tensor(axes, low=low, high=high)


def indices(axes: Sequence[str | int], below: str) -> Tensor:
    return Tensor(axes, "i32", below=below)


def sigmoid(x: Array) -> Values:
    from scipy.special import expit

    return expit(x)


def softmax(x: Array) -> Values:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def distinct_rows(rng: np.random.Generator, shape: Sequence[int], below: int) -> Values:
    """Indices that do not repeat along the last axis."""
    return np.argsort(rng.random((*shape[:-1], below)), axis=-1)[..., : shape[-1]]
