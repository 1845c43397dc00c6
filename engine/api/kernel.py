"""The `gate.kernel` decorator, and the suite that it adds to while a worker imports a file."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gate.engine.api.declaration import Kernel, Limit, Override, Route, as_tuple
from gate.engine.api.own_op import OwnOp
from gate.engine.api.probing import probed
from gate.engine.case import LAYOUTS, Layout, Param, op_key, op_label, split_op_key
from gate.engine.errors import UsageError, unknown
from gate.engine.ops.base import Op
from gate.engine.ops.custom import FormatDescription, OpDescription
from gate.engine.ops.registry import Catalog
from gate.reference.block_formats import SUPERBLOCK
from gate.reference.dtypes import DTYPES, dtype_named
from gate.reference.precision import ACCUMULATORS, INT8_RUN

F = TypeVar("F", bound=Callable[..., Any])
Names = str | Sequence[str]
Params = Mapping[str, Sequence[Param] | Param]

ARRAYS = ("numpy", "cupy", "torch")

_NAME = re.compile(r"[\w.+-]{1,100}")


@dataclass(frozen=True)
class DeclaredKernel:
    """A kernel with its code. With a source, `function` describes the launch."""

    kernel: Kernel
    function: Callable[..., Any]
    prepare: Callable[..., Any] | None = None
    check: OpDescription | None = None  # for `gate.check`, whose function returns its results


@dataclass
class Suite:
    """All that one suite declares."""

    catalog: Catalog = field(default_factory=Catalog)
    kernels: dict[str, DeclaredKernel] = field(default_factory=dict)  # by test id
    ops: dict[str, OwnOp] = field(default_factory=dict)
    formats: list[FormatDescription] = field(default_factory=list)

    def add_op(self, op: OwnOp) -> None:
        self.ops[op.description.name] = op
        self.catalog.own_ops[op.description.name] = op.build()

    def probe(self, key: str) -> None:
        """Complete an op by running its reference. A process that runs kernels never does this."""
        op = self.ops.get(split_op_key(key)[0])
        if op and not op.is_probed:
            self.add_op(probed(op))

    def add(self, declared: DeclaredKernel) -> None:
        for type in declared.kernel.types:
            test = declared.kernel.test_id(type)
            if test in self.kernels:
                first = self.kernels[test].kernel.declared_at
                raise UsageError(f"{test} is already declared at {first}; give one of them another name=")
            self.kernels[test] = declared


# Outside a worker, declarations are checked and then dropped, so that a suite can be imported anywhere.
_collecting: list[Suite] = []
_default_catalog = Catalog()


@contextmanager
def collecting() -> Iterator[Suite]:
    _collecting.append(Suite())
    try:
        yield _collecting[-1]
    finally:
        _collecting.pop()


def current_suite() -> Suite:
    return _collecting[-1] if _collecting else Suite(_default_catalog)


def kernel(
    *,
    op: str,
    backend: Names,
    types: Names | None = None,
    name: str | None = None,
    dtypes: Names | None = None,
    arrays: str | None = None,
    compute: str | None = None,
    fast_math: bool = False,
    declines: Names = (),
    operands: Names = "f32",
    accumulate: str = "f32",
    activation_block: int = SUPERBLOCK,
    overrides: Sequence[Override] = (),
    layouts: Names = "contiguous",
    needs: Names = (),
    limits: Mapping[str, Limit] | None = None,
    params: Params | None = None,
    matches: str | None = None,
    prepare: Callable[..., Any] | None = None,
    source: str | Path | None = None,
    options: Names = (),
    route: Route | None = None,
) -> Callable[[F], F]:
    """Declare the decorated function as a kernel or, with `source`, as the launch of one.

    The function gets `(case, *inputs, *outputs)`, and fills the outputs. With `source`, it gets a
    `gate.Buffer` for each array and returns a `gate.Launch`, or a list of them that runs in order.
    Each test's id is `backend/op/name[type]`.

    - `op`: what the kernel computes: a built-in op such as `"matmul"`, or one from `gate.op`.
    - `backend`: `"cpu"`, `"cuda"` or `"vulkan"`, or with `arrays="torch"` also `"rocm"`, `"xpu"` or `"mps"`.
      A list declares the kernel on each. For any other, use `gate.program`.
    - `types`: for an op with packed weights, the formats to test, such as `["Q4_0", "F16"]`.
    - `name`: the kernel's name. The default is the function's.
    - `dtypes`: the dtypes to test, such as `["bf16", "f16"]`, for each array that names none. The default is
      f32. Each type and dtype is one test, as in `[BF16]` or `[Q4_0,BF16]`.
    - `arrays`: whose arrays a function gets: `"numpy"` (the default on `cpu`, with ml_dtypes), `"cupy"` (the
      default on `cuda`, where FP8 arrives as uint8) or `"torch"`.
    - `compute`: the dtype to which operands and intermediate values may be rounded. The default is the test's
      dtype, or bf16 for FP8. With `"f32"`, only the stored results are rounded.
    - `fast_math`: the kernel uses approximate functions, such as `tanh.approx`.
    - `declines`: conventions of the op that the kernel does not follow. Softmax and attention have
      `"masked_rows"`: a row that is masked throughout gives zeros.
    - `operands`: the precision in which the kernel holds its operands: `"f32"`, `"tf32"`, `"f16"`, `"bf16"`,
      `"int8"`, `"q8_1"`, or a list whose errors add up. A kernel that is more accurate passes too. Beside
      one of the last two, `"rescaled"` lets a block's integer sum be truncated, or scaled in float16.
      `"fp8"` lets a product round its activations to e4m3, under one scale.
    - `accumulate`: the precision of its sums and other arithmetic, `"f32"` or `"f16"`.
    - `activation_block`: the most activations that share one int8 scale, a multiple of 32.
    - `overrides`: a list of `gate.Override`, for a precision that depends on the type or batch size.
    - `layouts`: any of `"contiguous"`, `"strided"` (padded rows), `"offset"` (a base pointer that is
      not aligned for vector loads), and three views of the inputs: `"transposed"` (the last two axes
      swapped), `"reversed"` (a negative stride) and `"broadcast"` (a stride of zero).
    - `needs`: features that the device must have, such as `"sm_75"`, `"shaderFloat16"` or `"avx2"`. Without
      one of them the test is `unsupported`, and nothing is compiled. `gate devices --json` lists them.
    - `limits`: the sizes that the kernel accepts, as `{"cols": gate.Limit(multiple_of=64)}`.
    - `params`: the values of the op's parameters that the kernel accepts, as `{"pairs": "halves"}`.
    - `matches`: another kernel, as `"name"` or `"backend/name"`. Adds a test that both give the same bits.
    - `prepare`: `prepare(case, w)` returns what the kernel gets in place of its first input. With more
      parameters, it takes and returns that many inputs.
    - `source`: a `.cu`, `.hip`, `.comp`, `.glsl` or `.spv` file, as a path from the declaring file.
    - `options`: flags for that file's compiler.
    - `route`: for gate's own use. `gate.program` and `--ggml` set it.
    """
    file, line = caller_location()
    suite = current_suite()
    definition = suite.catalog.op(op)
    if definition.types == ("F32",) and types is not None and dtypes is None:  # its type is its dtype
        types, dtypes = None, types
    draft = Kernel(
        name="",
        op=definition.name,
        backend="",
        types=_types(suite.catalog, definition, types),
        arrays="" if arrays is None else _choices("arrays", [arrays], ARRAYS)[0],
        fast_math=bool(fast_math),
        declines=_choices("convention", declines, list(definition.conventions)) if declines else (),
        operands=_choices("operands", operands, definition.operands),
        accumulate=_choices("accumulate", [accumulate], ACCUMULATORS)[0],
        activation_block=activation_block,
        overrides=tuple(_override(suite.catalog, definition, override) for override in overrides),
        layouts=_layouts(layouts, arrays),
        needs=tuple(checked_name("need", need) for need in _names("needs", needs)),
        limits={dim: _limit(definition, dim, limit) for dim, limit in (limits or {}).items()},
        params=_params(definition, params or {}),
        route=Route(""),
        source=None if source is None else _source(Path(file).parent / source),
        options=_names("options", options),
        declared_at=f"{file}:{line}",
    )
    chosen = _choices("dtype", "f32" if dtypes is None else dtypes, definition.dtypes)
    compute = compute and _choices("compute", [compute], definition.dtypes)[0]
    placed = [
        replace(draft, backend=each, route=route or Route(each), matches=_match(matches, each, definition))
        for each in backend_names(backend)
    ]
    drafts = [_with_dtype(each, definition, dtype, compute) for each in placed for dtype in chosen]
    if not isinstance(activation_block, int) or activation_block < 1 or activation_block % INT8_RUN:
        raise UsageError(f"activation_block is {activation_block!r}; it must be a multiple of {INT8_RUN}")
    if prepare is not None and not callable(prepare):
        raise UsageError(f"prepare must be a function, not {prepare!r}")

    def declare(function: F) -> F:
        own = suite.ops.get(definition.name)
        check = own.description if own and own.description.is_check else None
        if check is None:
            _check_signature(function, definition)
        kernel_name = name or getattr(function, "__name__", "")
        if not name and not _NAME.fullmatch(kernel_name):
            raise UsageError("this callable has no name of its own: pass name=")
        for each in drafts:
            named = replace(
                each, name=checked_name("name", kernel_name), overwrites=own.overwrites if own else ()
            )
            suite.add(DeclaredKernel(named, function, prepare, check))
        return function

    return declare


def _with_dtype(draft: Kernel, op: Op, dtype: str, compute: str | None) -> Kernel:
    # No card computes in FP8: values are widened first.
    compute = compute or ("bf16" if DTYPES[dtype].storage == "uint8" else dtype)
    draft = replace(draft, op=op_key(op.name, dtype), compute=compute)
    if op.types == ("F32",):
        return replace(draft, types=(dtype.upper(),))
    return replace(draft, activations="" if dtype == "f32" else dtype.upper())


def _layouts(given: Names, arrays: str | None) -> tuple[Layout, ...]:
    chosen = _choices("layout", given, LAYOUTS)
    if "reversed" in chosen and str(arrays).lower() == "torch":
        raise UsageError('PyTorch has no negative strides, so it cannot take the "reversed" layout')
    return tuple(layout for layout in LAYOUTS if layout in chosen)


def caller_location() -> tuple[str, int]:
    """The file and line in the suite that called into the engine."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(f"{what} is {name!r}; use up to 100 letters, digits, '_', '.', '+' or '-'")
    return name


def backend_names(given: Names) -> list[str]:
    listed = given if isinstance(given, list | tuple) and given else [given]
    return list(dict.fromkeys(checked_name("backend", name).lower() for name in listed))


def _names(what: str, given: object) -> tuple[str, ...]:
    listed = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    names = tuple(name if isinstance(name, str) else dtype_name(name) for name in listed)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{what} must be a string or a list of strings, not {given!r}")
    return names


def dtype_name(spelling: Any) -> Any:
    """gate's name for a dtype, however it is spelt. Anything else is returned as it is."""
    dtype = dtype_named(spelling)
    return dtype.name if dtype else spelling


def _choices(what: str, given: object, known: Sequence[str]) -> tuple[str, ...]:
    lowered = (name.lower() for name in _names(what, given))
    names = tuple(dict.fromkeys(dtype_name(name) if dtype_name(name) in known else name for name in lowered))
    if not names:
        raise UsageError(f"{what} is empty; choose from {', '.join(known)}")
    for name in names:
        if name not in known:
            raise UsageError(unknown(what, name, known))
    return names


def _types(catalog: Catalog, op: Op, given: Names | None) -> tuple[str, ...]:
    if given is None and op.types == ("F32",):
        return op.types
    names = () if given is None else _names("types", given)
    if not names:
        example = op.types or ("Q4_0", "Q4_K")
        raise UsageError(f"a {op.name} kernel needs types, such as types={list(example)}")
    return tuple(dict.fromkeys(catalog.type_name(op, name) for name in names))


def _override(catalog: Catalog, op: Op, override: object) -> Override:
    if not isinstance(override, Override):
        raise UsageError(f"overrides must hold gate.Override(...), not {override!r}")
    return replace(
        override,
        operands=override.operands and _choices("operands", override.operands, op.operands),
        accumulate=override.accumulate and _choices("accumulate", [override.accumulate], ACCUMULATORS)[0],
        types=tuple(catalog.type_name(op, name) for name in as_tuple(override.types)),
    )


def _limit(op: Op, dim: str, limit: object) -> Limit:
    dims = [known.name for known in op.dims]
    if dim not in dims:
        raise UsageError(unknown(f"{op.name} dimension", dim, dims))
    if not isinstance(limit, Limit):
        raise UsageError(f"the limit on {dim} must be gate.Limit(min=, max=, multiple_of=), not {limit!r}")
    bounds = (limit.min, limit.multiple_of, 1 if limit.max is None else limit.max)
    if not all(isinstance(bound, int) and bound >= 1 for bound in bounds) or limit.nearest(1, 1) is None:
        raise UsageError(f"no size of {dim} satisfies {limit}")
    return limit


def _params(op: Op, given: Mapping[str, Any]) -> dict[str, tuple[Param, ...]]:
    if op.is_node:
        return {}
    accepted = {name: tuple(v for v in values if v not in op.opt_in) for name, values in op.params.items()}
    for name, values in given.items():
        if name not in op.params:
            raise UsageError(unknown(f"{op.name} parameter", name, op.params))
        accepted[name] = param_values(name, values)
        known = op.params[name]
        words = [value for value in known if isinstance(value, str)]
        are_valid = (value in known if words else not isinstance(value, str) for value in accepted[name])
        if not all(are_valid):
            raise UsageError(f"{name} is {values!r}; it takes {' or '.join(words) or 'numbers'}")
    return accepted


def param_values(name: str, given: Any) -> tuple[Param, ...]:
    values = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    values = tuple(value.item() if isinstance(value, np.generic) else value for value in values)
    if not values or not all(value is None or isinstance(value, int | float | str) for value in values):
        raise UsageError(f"{name} is {given!r}; a parameter takes numbers, strings, booleans or None")
    return values


def _match(given: object, backend: str, op: Op) -> str | None:
    """A kernel's id from "name" on the same backend, or "backend/name"."""
    if given is None:
        return None
    if not isinstance(given, str):
        raise UsageError(f'matches names a kernel, as "name" or "backend/name", not {given!r}')
    other_backend, _, name = given.rpartition("/")
    return f"{(other_backend or backend).lower()}/{op_label(op.name)}/{name}"


def _source(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"the source {path} does not exist (a path is relative to the file that names it)")
    return str(path.resolve())


def _check_signature(function: Callable[..., Any], op: Op) -> None:
    expected = ["case", *op.arrays]
    try:
        signature = inspect.signature(function)
    except ValueError:  # a builtin with no signature
        return
    try:
        signature.bind(*expected)
    except TypeError:
        raise UsageError(f"a {op.name} kernel takes ({', '.join(expected)}), not {signature}") from None
