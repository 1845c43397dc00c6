"""Each op's arrays, edge cases and value profiles, tied to its reference."""

from gate.engine.ops import elementwise, matmul, rows

BUILT_IN_OPS = {
    op.name: op
    for op in (
        elementwise.CONVERT,
        matmul.DEQUANTIZE,
        matmul.MATMUL,
        rows.SOFTMAX,
        rows.RMS_NORM,
        elementwise.GELU,
        elementwise.SILU,
    )
}
