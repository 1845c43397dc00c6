"""The ops and formats that a suite can name."""

from dataclasses import dataclass, field
from functools import lru_cache

from gate.engine.case import op_label, split_op_key
from gate.engine.errors import UsageError, unknown
from gate.engine.ops import attention, elementwise, matmul, moe, norm_softmax, rope
from gate.engine.ops.base import Op
from gate.reference.block_formats import GGUF_TYPES, Format, float_format, gguf_format
from gate.reference.dtypes import FLOAT_DTYPES, dtype_named

_MATRIX_VECTOR = ("matvec", "gemv", "mul_mat_vec")

BUILT_IN_OPS = {
    op.name: op
    for op in (
        elementwise.CONVERT,
        matmul.DEQUANTIZE,
        matmul.MATMUL,
        norm_softmax.SOFTMAX,
        norm_softmax.RMS_NORM,
        elementwise.GELU,
        elementwise.SILU,
        elementwise.QUANTIZE,
        rope.ROPE,
        moe.MOE,
        attention.ATTENTION,
    )
}


_with_dtype = lru_cache(maxsize=256)(Op.with_dtype)  # other caches know an op by its identity


@dataclass
class Catalog:
    """The built-in ops and formats, and those that a suite adds."""

    own_ops: dict[str, Op] = field(default_factory=dict)
    own_formats: dict[str, Format] = field(default_factory=dict)

    def op(self, key: str) -> Op:
        ops, (name, dtype) = BUILT_IN_OPS | self.own_ops, split_op_key(str(key))
        if name not in ops or dtype not in ops[name].dtypes:
            if name.lower() in _MATRIX_VECTOR:
                raise UsageError(f'{name} is op="matmul" with limits={{"batch": gate.Limit(max=1)}}')
            raise UsageError(unknown("op", key, [name for name in ops if name == op_label(name)]))
        return ops[name] if dtype == "f32" else _with_dtype(ops[name], dtype)

    def type_name(self, op: Op, spelling: str) -> str:
        """The name of a type that the op takes, from a spelling in any letter case."""
        names = [*(op.types or GGUF_TYPES), *(self.own_formats if op.reads_packed else ())]
        dtype = dtype_named(spelling)
        for name in names:
            if name.upper() == (dtype.name if dtype else spelling).upper():
                return name
        raise UsageError(unknown(f"{op.name} type", spelling, names))

    def is_own(self, op: str, type: str) -> bool:
        return split_op_key(op)[0] in self.own_ops or type in self.own_formats

    def format(self, name: str) -> Format:
        if name in self.own_formats:
            return self.own_formats[name]
        if name.isupper() and name.lower() in FLOAT_DTYPES:
            return float_format(name)
        if name not in GGUF_TYPES:
            raise UsageError(unknown("type", name, [*GGUF_TYPES, *self.own_formats]))
        return gguf_format(name)
