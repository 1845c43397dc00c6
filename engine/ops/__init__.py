"""Each op's arrays, edge cases and value profiles, tied to its reference."""

from gate.engine.ops import attention, elementwise, experts, matmul, quantize, rope, rows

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
        quantize.QUANTIZE,
        rope.ROPE,
        experts.MOE,
        attention.ATTENTION,
    )
}
