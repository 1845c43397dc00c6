"""Correct but unusual GLSL shaders."""

from pieces import groups

import gate
from gate import Buffer, Case, Launch

# Lavapipe ends a shader's loops after 65,535 iterations in all.
MAX_ROW = {"cols": gate.Limit(max=1 << 19)}


@gate.kernel(op="softmax", backend="vulkan", source="glsl/softmax_online.comp", limits=MAX_ROW)
def online_exp2(case: Case, x: Buffer, out: Buffer) -> Launch:
    return Launch(grid=groups(case.rows), args=(x, out, case.rows, case.cols))


@gate.kernel(op="gelu", backend="vulkan", source="glsl/gelu_exponential.comp")
def tanh_from_clamped_exponential(case: Case, x: Buffer, out: Buffer) -> Launch:
    return Launch(grid=groups(x.size, 64), args=(x, out, x.size))
