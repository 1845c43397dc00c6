"""`gate.check`: an op and a kernel in one call, from a function and its plain reference."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gate.engine.api.custom_ops import Axes, checked_dtype, describe, tensor_of
from gate.engine.api.declaration import as_tuple
from gate.engine.api.kernel import (
    Names,
    Params,
    backend_names,
    caller_location,
    checked_name,
    current_suite,
    kernel,
)
from gate.engine.api.own_op import OwnOp
from gate.engine.case import Case
from gate.engine.errors import UsageError, unknown
from gate.engine.ops.custom import Fill, OpDescription
from gate.engine.ops.tensor import Tensor, names_in

Function = Callable[..., Any]
_NOT_FOR_CHECKS = ("op", "source", "options", "route")


def check(
    function: Function,
    *,
    reference: Function,
    backend: Names,
    inputs: Mapping[str, Axes],
    dims: Mapping[str, int],
    params: Params | None = None,
    dtypes: Names = "f32",
    arrays: str | None = None,
    backward: bool | Names | None = None,
    out: Any = None,
    overwrites: Names = (),
    multiple_of: Mapping[str, int] | None = None,
    fill: Fill | None = None,
    name: str | None = None,
    **keywords: Any,
) -> None:
    """Test a function against a plain NumPy or PyTorch reference, from which gate derives the tolerance.

    Both get the inputs in order and the `params` by keyword, and return an array or a tuple, in which `None`
    is skipped. The reference gets float64 on the CPU, and integers as they are. An input that it changes
    in place is judged as an output. Each test's id is `backend/reference/name[DTYPE]`.

    - `function`: the kernel as its library offers it. It may be a `torch.autograd.Function`.
    - `reference`: it gets PyTorch tensors with `arrays="torch"`, and NumPy's otherwise.
    - `inputs`, `dims`, `multiple_of`, `fill`: as in `gate.op`.
    - `params`: each parameter's values. One that sizes an axis is passed only to a function that takes it.
    - `backward`: `True` also judges the gradient of each float input, against autograd through the
      reference. A list names the inputs. The backward pass may reuse its inputs' memory. The default is
      `True` for an autograd function that has a backward pass, and otherwise `False`.
    - `out`: the result's dtype, or for several a dict such as `{"codes": "e4m3", "scales": "f32"}`. It is
      needed for a result that is narrower than the test's dtype. `None` stands for the test's dtype. If gate
      cannot work out a result's axes, give a `gate.Tensor`.
    - `overwrites`: inputs whose memory the function may use for its own ends.
    - `name`: the kernel's name. The default is the function's.
    - `backend`, `dtypes`, `arrays`, `keywords`: as in `gate.kernel`, such as `compute` and `limits`.
    """
    known = [word for word in inspect.signature(kernel).parameters if word not in _NOT_FOR_CHECKS]
    for word in keywords.keys() - set(known):
        raise UsageError(
            unknown("keyword of gate.check", word, [*inspect.signature(check).parameters, *known])
        )
    for role, given in (("function", function), ("reference", reference)):
        if not callable(given):
            raise UsageError(f"the {role} of gate.check must be callable, not {given!r}")
    if backward is None:
        autograd = _autograd_class(function)
        backward = bool(autograd) and not autograd.backward.__module__.startswith("torch.autograd")
    draft = describe(dims, inputs, multiple_of, params, arrays=arrays or "numpy", backward=backward)
    for overwritten in set(as_tuple(overwrites)) - inputs.keys():
        raise UsageError(unknown("input in overwrites", overwritten, inputs))
    op_name = checked_name(
        "the reference's name", _name_of(reference) or name or _name_of(function) or "check"
    )
    name = checked_name("name", name or _name_of(function) or op_name)
    for each in backend_names(backend):
        description = replace(draft, name=f"{op_name}:{each}/{name}", is_check=True)
        if description.name in current_suite().ops:
            raise UsageError(f"{each}/{op_name}/{name} is already checked; give one of them another name=")
        own = OwnOp(
            description,
            _taking_a_case(reference, description, "reference"),
            fill,
            uses_torch=str(arrays).lower() == "torch",
            declared_results=_declared_results(out, description),
            limits=keywords.get("limits") or {},
            overwrites=as_tuple(overwrites),
            declared_at="{}:{}".format(*caller_location()),
        )
        current_suite().add_op(own)
        declare = kernel(
            op=description.name, backend=each, name=name, dtypes=dtypes, arrays=arrays, **keywords
        )
        declare(_taking_a_case(function, description, "function"))


def _name_of(function: Any) -> str | None:
    if isinstance(function, partial):
        return _name_of(function.func)
    name = getattr(_autograd_class(function) or function, "__name__", type(function).__name__)
    return None if name == "<lambda>" else name


def _autograd_class(function: Any) -> Any:
    """The `torch.autograd.Function` that this is, or whose `apply` it is."""
    owner = getattr(function, "__self__", None) if getattr(function, "__name__", "") == "apply" else function
    return owner if inspect.isclass(owner) and hasattr(owner, "_backward_cls") else None


def _taking_a_case(function: Function, description: OpDescription, role: str) -> Function:
    """The function as one of `(case, *inputs)`."""
    autograd, signature = _autograd_class(function), _signature(function)
    sizing = {
        name for tensor in description.inputs.values() for axis in tensor.axes for name in names_in(axis)
    }
    passed = [
        name
        for name in description.params
        if name not in sizing or (signature and name in signature.parameters)
    ]
    try:
        if signature:
            signature.bind(*description.inputs, **dict.fromkeys(passed))
    except TypeError as error:
        call = ", ".join([*description.inputs, *(f"{name}=" for name in passed)])
        raise UsageError(f"the {role} takes {signature}, and gate calls it with ({call}): {error}") from None

    def call_with(case: Case, *inputs: Any) -> Any:
        keywords = {name: case.params[name] for name in passed}
        if not (autograd and signature):
            return function(*inputs, **keywords)
        bound = signature.bind(*inputs, **keywords)  # `apply` takes no keywords
        bound.apply_defaults()
        return autograd.apply(*bound.args)

    return call_with


def _signature(function: Function) -> inspect.Signature | None:
    try:
        if not (autograd := _autograd_class(function)):
            return inspect.signature(function)
        signature = inspect.signature(autograd.forward)
    except (TypeError, ValueError):  # a builtin
        return None
    takes_context = "setup_context" not in vars(autograd)
    return signature.replace(parameters=list(signature.parameters.values())[1 if takes_context else 0 :])


def _declared_results(out: Any, description: OpDescription) -> dict[str, Tensor | str | None] | None:
    if out is None:
        return None
    results: dict[str, Tensor | str | None] = {}
    for name, given in (out if isinstance(out, Mapping) else {"out": out}).items():
        if isinstance(given, Tensor | Sequence) and not isinstance(given, str):
            results[name] = tensor_of(name, given, description)
        else:
            results[name] = given and checked_dtype(name, given)
    return results
