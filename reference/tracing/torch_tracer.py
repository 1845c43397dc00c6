"""Running a PyTorch reference in float64, with each operation passed through the noise.

A dispatch mode sees every ATen operation, those of the backward pass too. Only suites that use PyTorch
import this module.
"""

import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from gate.reference.dtypes import Array, dtype_named
from gate.reference.floats import rounded
from gate.reference.tracing.noise import RULES, Noise, Rule, Untraceable, refusing_float64, words

aten = torch.ops.aten

# These move, choose or compare values, and round none. Views are exact too.
_EXACT = words(
    """abs neg sign sgn copysign maximum minimum fmax fmin amax amin clamp clamp_min clamp_max relu hardtanh
    threshold_backward floor ceil round trunc where masked_fill masked_select masked_scatter nan_to_num
    index index_select gather take embedding scatter index_put _index_put_impl index_copy index_fill
    cat stack repeat repeat_interleave flip roll tril triu constant_pad_nd diag_embed clone copy fill
    zero _unsafe_view _unsafe_index _unsafe_index_put lift_fresh lift_fresh_copy slice_backward
    select_backward diagonal_backward slice_scatter select_scatter diagonal_scatter as_strided_scatter
    unsafe_split unsafe_split_with_sizes zeros ones full empty zeros_like ones_like full_like
    empty_like new_zeros new_ones new_full new_empty empty_strided new_empty_strided empty_permuted
    scalar_tensor arange eye resize max_pool2d_with_indices max_pool2d_with_indices_backward"""
)
_CASTS = ("_to_copy", "convert_element_type")
_ESCAPES = ("numpy", "tolist", "__array__")


def run(
    function: Callable[..., Any],
    inputs: Sequence[Array],
    noise: Noise,
    *,
    differentiate: Sequence[int] = (),
    upstream: Callable[[list[Array]], Sequence[Array | None]] | None = None,
) -> list[Array]:
    """Call `function(*inputs)`, and return its outputs. It may change an input that is writeable.

    The gradients of the inputs at `differentiate` follow. `upstream` gives each output's own gradient.
    """
    with _tracing(noise):
        leaves = [torch.from_numpy(array) if array.flags.writeable else _shared(array) for array in inputs]
        tensors = list(leaves)
        for index in differentiate:  # autograd forbids changing a leaf in place
            leaves[index].requires_grad_()
            tensors[index] = leaves[index].clone() if inputs[index].flags.writeable else leaves[index]
        returned = function(*tensors)
        outputs = [
            o for o in (returned if isinstance(returned, tuple | list) else [returned]) if o is not None
        ]
        if stranger := next((type(o) for o in outputs if not isinstance(o, torch.Tensor)), None):
            raise Untraceable(f"it returns a {stranger.__name__}, and not a tensor or a tuple of them")
        if any(
            leaf._version and not array.flags.writeable for leaf, array in zip(leaves, inputs, strict=True)
        ):
            raise ValueError("it changes an input that is not one of its outputs")
        results = [_array(output.clone()) for output in outputs]
        gradients = (
            _gradients(outputs, upstream(results), [leaves[i] for i in differentiate]) if upstream else []
        )
        for index in differentiate:
            if inputs[index].flags.writeable:
                inputs[index][...] = _array(tensors[index])
    return [*results, *gradients]


def _gradients(outputs: list[Any], upstream: Sequence[Array | None], leaves: list[Any]) -> list[Array]:
    pairs = zip(outputs, upstream, strict=True)
    roots = [
        (output, _shared(given)) for output, given in pairs if given is not None and output.requires_grad
    ]
    if not roots:
        raise Untraceable("no output depends on its inputs through autograd")
    gradients = torch.autograd.grad([o for o, _ in roots], leaves, [g for _, g in roots], allow_unused=True)
    return [
        np.zeros(leaf.shape) if g is None else _array(g) for g, leaf in zip(gradients, leaves, strict=True)
    ]


def _shared(array: Array) -> Any:
    """PyTorch has no read-only tensor, and warns if it is given such an array."""
    view = array.view()
    view.flags.writeable = True
    return torch.from_numpy(view)


_to_numpy = torch.Tensor.numpy


def _array(tensor: Any) -> Array:
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        tensor = tensor.double()
    with torch._C._DisableTorchDispatch():
        array: Array = _to_numpy(tensor, force=True)
    return array


_finfo, _plain_rms_norm = refusing_float64(torch.finfo, torch.float64), torch.rms_norm


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if eps is None:
        raise Untraceable("it leaves rms_norm's eps to the dtype, which is float64 here; pass eps")
    return _plain_rms_norm(input, normalized_shape, weight, eps)


_plain_einsum = torch.einsum


def _einsum(equation: Any, *operands: Any) -> Any:
    """PyTorch turns a product over one term into a plain multiplication. A kernel's is a matmul."""
    terms, _, result = str(equation).replace(" ", "").partition("->")
    if len(operands) != 2 or "->" not in str(equation):
        return _plain_einsum(equation, *operands)
    first, second = terms.split(",")
    sizes = zip(reversed(first.rpartition("...")[2]), reversed(operands[0].shape), strict=False)
    if {size for label, size in sizes if label not in result} != {1}:
        return _plain_einsum(equation, *operands)
    extra = next(letter for letter in string.ascii_letters if letter not in equation)
    padded = (torch.stack([operand, torch.zeros_like(operand)], -1) for operand in operands)
    return _plain_einsum(f"{first}{extra},{second}{extra}->{result}", *padded)


@contextmanager
def _tracing(noise: Noise) -> Iterator[None]:
    def refusing(name: str) -> Callable[..., Any]:
        def method(tensor: Any, *args: Any, **keywords: Any) -> Any:
            if tensor.is_floating_point():
                raise Untraceable(f"it leaves PyTorch through .{name}(); keep the value in a tensor")
            return original(tensor, *args, **keywords)

        original = getattr(torch.Tensor, name)
        return method

    torch.set_num_threads(1)  # most operations are tiny, and a sum's order must not depend on the machine
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        replacements = [(torch.Tensor, name, refusing(name)) for name in _ESCAPES]
        replacements += [(torch, "finfo", _finfo), (torch, "rms_norm", _rms_norm), (torch, "einsum", _einsum)]
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_Tracer(noise))
        yield


class QuickDispatchMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """By default the first operation imports the compiler, which takes seconds."""
        return False


class _Tracer(QuickDispatchMode):
    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise = noise

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, in_place, is_view = _describe(op)
        if is_view:
            if op is aten.view.dtype and args[0].is_floating_point() and args[0].dtype != args[1]:
                raise Untraceable("it views the bits of a float, which is float64 here")
            return op(*args, **(kwargs or {}))
        if name == "_local_scalar_dense" and args[0].is_floating_point():
            raise Untraceable("it takes a Python number from a tensor, as .item() does; keep it in a tensor")
        if name in _CASTS:
            return _cast(op, args, kwargs or {})
        target = args[0] if in_place else None
        args = [arg if arg is target else _widened(arg) for arg in args]
        kwargs = {key: _widened(value) for key, value in (kwargs or {}).items()}
        rule = _rule(name, op, args, kwargs)
        if rule == "exact":
            result = op(*args, **kwargs)
            self._noise.count(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result
        if in_place or "out" in kwargs:
            return self._through_a_new_result(name, target, args, kwargs)
        if rule:
            return self._with_noise(rule, op, args, kwargs)
        if op not in _WRITTEN_OUT and not _floats(result := op(*args, **kwargs)):
            return result
        with self:
            decompose = _WRITTEN_OUT.get(op) or decomposition_table.get(op, op.decompose)
            if (result := decompose(*args, **kwargs)) is not NotImplemented:
                return result
        raise Untraceable(f"it calls {op.overloadpacket}, whose rounding gate does not know")

    def _through_a_new_result(self, name: str, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        out = kwargs.pop("out", target)
        if not hasattr(aten, name) or not isinstance(out, torch.Tensor):
            raise Untraceable(f"it calls {name}_, whose rounding gate does not know")
        with self:
            result = getattr(aten, name)(*args, **kwargs)
        return (out if out is target else out.resize_(result.shape)).copy_(result)

    def _with_noise(self, rule: Rule, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        places = [
            i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.is_floating_point()
        ]
        self._noise.count(max((args[i].numel() for i in places), default=0))
        if not self._noise.is_on:
            result = op(*args, **kwargs)
            self._noise.count(max((part.numel() for part in _floats(result)), default=0))
            return result
        if not self._noise.reads_operands(rule):
            places = []
        given, results = [_array(args[i]) for i in places], []

        def operation(operands: Sequence[Array]) -> list[Array]:
            replaced = list(args)
            for index, old, new in zip(places, given, operands, strict=True):
                if new is not old:
                    replaced[index] = torch.from_numpy(new)
            results.append(op(*replaced, **kwargs))
            return [_array(part) for part in _floats(results[-1])]

        self._noise.apply(rule, operation, given)
        if rule == "order" and isinstance(results[-1], tuple):  # only the indices depend on ties
            return op(*args, **kwargs)[0], results[-1][1]
        return results[-1]


@cache
def _describe(op: Any) -> tuple[str, bool, bool]:
    """Its name, whether it works in place, and whether it only makes or reshapes a view."""
    name = op.overloadpacket.__name__
    in_place = name.endswith("_") and not name.endswith("__")
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or op.namespace in ("prim", "profiler")
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Untraceable(f"it draws random numbers with {op.overloadpacket}; pass them as an input")
    if op.namespace not in ("aten", "prims", "prim", "profiler"):
        raise Untraceable(f"it calls {op.overloadpacket}, a compiled extension")
    return name.removesuffix("_") if in_place else name, in_place, is_view


def _rule(name: str, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Rule | Literal["exact"] | None:
    if "index_put" in name and (args[3] if len(args) > 3 else kwargs.get("accumulate")):
        return "sum"
    if name in ("max", "min"):
        return "order" if op in (aten.max.dim, aten.min.dim) else "exact"
    if name in ("sort", "argsort") and kwargs.get("stable"):
        return "exact"
    if name == "pow" and isinstance(args[1], int | float) and args[1] in (2, 1, 0.5, -0.5, -1):
        return "rounded"
    if name == "scatter" and "reduce" in op._overloadname:
        return None
    return "exact" if name in _EXACT else RULES.get(name)


def _floats(result: Any) -> list[Any]:
    parts = result if isinstance(result, tuple | list) else [result]
    return [part for part in parts if isinstance(part, torch.Tensor) and part.is_floating_point()]


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.is_complex():
            raise Untraceable("it uses complex numbers; write out their real and imaginary parts")
        return value.double() if value.dtype != torch.float64 and value.is_floating_point() else value
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    return [_widened(item) for item in value] if isinstance(value, list | tuple) else value


def _cast(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A cast to float32 changes nothing. One to a narrower float is part of what the op computes."""
    wanted = kwargs.get("dtype") or (args[1] if len(args) > 1 else args[0].dtype)
    result = args[0].to(_widened(wanted), copy=True)
    if (known := dtype_named(wanted)) and known.is_narrow:
        return torch.from_numpy(np.asarray(rounded(_array(result), known.name)))
    return result


def _softmax(x: Any, dim: int, *_: Any) -> Any:
    """It subtracts twice. The error of exp(x - logsumexp(x)), which kernels use, does not cancel."""
    peak = x.amax(dim, keepdim=True)
    return (x - peak).exp() / (x - peak).exp().sum(dim, keepdim=True)


def _log_softmax(x: Any, dim: int, *_: Any) -> Any:
    peak = x.amax(dim, keepdim=True)
    return (x - peak) - (x - peak).exp().sum(dim, keepdim=True).log()


def _mean(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    total = x.sum(dim, keepdim=keepdim)
    return total / (x.numel() // max(total.numel(), 1))


def _variance(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    squares = (x - _mean(x, dim, True)).square().sum(dim, keepdim=keepdim)
    return squares / max(x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction), 0)


# PyTorch's own decompositions of these end in primitives, or use a product only once (see Noise._recomputed).
_WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: lambda g, y, dim, _: y * (g - (g * y).sum(dim, keepdim=True)),
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var.correction: _variance,
    torch.ops.prims.var.default: lambda x, dims, correction=1, **_: _variance(x, dims, correction=correction),
    aten.var_mean.correction: lambda x, dim=None, *, correction=None, keepdim=False: (
        _variance(x, dim, correction=correction, keepdim=keepdim),
        _mean(x, dim, keepdim),
    ),
    aten.silu.default: lambda x: x * x.sigmoid(),
}
