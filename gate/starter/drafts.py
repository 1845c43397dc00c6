"""Declarations for the user to finish, guessed from each source."""

import re
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from gate.engine.ops import BUILT_IN_OPS
from gate.engine.ops.base import Op
from gate.starter.glsl import Interface
from gate.starter.survey import KernelSource

MAX_DRAFTS = 8
MAX_WORKGROUPS = 65_535  # along one axis, on the least of Vulkan devices
USUAL_LOCAL_SIZE = 64
BLANK = "..."

_TYPE = re.compile(r"q[45]_[01]|q8_0|q[2-6]_k", re.I)
_ONE_VECTOR = re.compile(r"vec|gemv|mmv", re.I)
_ELEMENTWISE = ("convert", "gelu", "silu")
# an attribute of a case: the names that push constants give it
_PUSHED = {
    "cols": r"(n|num)?_?col(umn)?s|k|dim|hidden(_size|_dim)?|width|n_embd",
    "rows": r"(n|num)?_?rows|m",
    "batch": r"(n|num)?_?(batch(_size)?|tokens)",
    "eps": r"eps(ilon)?",
}
_COUNT = r"n|count|size|len(gth)?|total|(n|num)_?elem(ent)?s"


@dataclass(frozen=True, kw_only=True)
class Draft:
    source: KernelSource
    function: str
    op: str
    types: list[str]
    arrays: list[str]
    args: list[str]
    grid: str = f"-(-out.size // {USUAL_LOCAL_SIZE})"
    most: dict[str, int] = field(default_factory=dict)  # the limit on each dimension that has one
    constants: dict[int, int] = field(default_factory=dict)
    in_place: bool = False


def drafts(sources: list[KernelSource]) -> list[Draft]:
    """Each backend gets its turn, and sources whose op could be guessed go first."""
    likely = sorted(sources, key=lambda source: source.op is None)
    by_backend = [[s for s in likely if s.backend == b] for b in dict.fromkeys(s.backend for s in likely)]
    chosen = [source for turn in zip_longest(*by_backend) for source in turn if source][:MAX_DRAFTS]
    made: list[Draft] = []
    for number, draft in enumerate(map(_draft, chosen), 1):
        taken = any(draft.function == other.function for other in made)
        made.append(replace(draft, function=f"{draft.function}_{number}") if taken else draft)
    return made


def _draft(source: KernelSource) -> Draft:
    op = BUILT_IN_OPS[source.op or "silu"]
    arrays, named = [*op.inputs, "out"], _TYPE.search(source.name)
    draft = Draft(
        source=source,
        function=source.name,
        op=op.name,
        types=[] if op.types == ("F32",) else list(op.types[:1] or [named[0].upper() if named else "Q4_0"]),
        arrays=arrays,
        args=arrays + [f"case.{dim.name}" for dim in op.dims],
    )
    return _fitted(draft, op, source.shader) if source.shader and source.shader.buffers else draft


def _fitted(draft: Draft, op: Op, shader: Interface) -> Draft:
    scalars = [_scalar(op, name) for name in shader.push_constants]
    local_size = shader.local_size or USUAL_LOCAL_SIZE
    by_row = shader.by_workgroup and any(dim.name == "rows" for dim in op.dims)
    one_vector = op.name == "matmul" and _ONE_VECTOR.search(draft.function) and "case.batch" not in scalars
    buffers = _buffers(op, shader)
    return replace(
        draft,
        args=buffers + scalars,
        grid="case.rows" if by_row else f"-(-out.size // {local_size})",
        most=({"rows": MAX_WORKGROUPS} if by_row else {}) | ({"batch": 1} if one_vector else {}),
        constants={} if shader.local_size_id is None else {shader.local_size_id: local_size},
        in_place=len(buffers) == len(op.inputs) and "out" in buffers,
    )


def _buffers(op: Op, shader: Interface) -> list[str]:
    """`out` goes to the last that the shader may write, and the op's inputs to the others in order."""
    out = max((at for at, buffer in enumerate(shader.buffers) if buffer.written), default=None)
    inputs = iter(list(op.inputs)[len(shader.buffers) == len(op.inputs) :])
    return ["out" if at == out else next(inputs, BLANK) for at in range(len(shader.buffers))]


def _scalar(op: Op, name: str) -> str:
    for attribute in [*(dim.name for dim in op.dims), *op.params]:
        if re.fullmatch(_PUSHED.get(attribute, attribute), name, re.I):
            return f"case.{attribute}"
    if re.fullmatch(_COUNT, name, re.I):
        return "out.size" if op.name in _ELEMENTWISE else "case.cols" if len(op.dims) == 2 else BLANK
    return BLANK
