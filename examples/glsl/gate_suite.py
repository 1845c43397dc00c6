"""Shaders as a project has them: includes, a specialisation constant, a uniform block, and work in place.

Run `gate run` here, with glslc on PATH.
"""

import gate


@gate.kernel(
    op="matmul",
    backend="vulkan",
    types=["Q4_0"],
    source="shaders/matvec_q4_0.comp",
    options=["-O", "-Iinclude"],
    limits={"batch": gate.Limit(max=1), "rows": gate.Limit(max=65_535)},
)
def matvec(case, w, x, out):
    return gate.Launch(grid=case.rows, args=[w, x, out, case.cols], constants={0: 64})


@gate.kernel(op="silu", backend="vulkan", source="shaders/silu.comp", options=["-DGATE"])
def silu(case, x, out):
    grid = -(-x.size // 256)
    return [
        gate.Launch(source="copy.comp", grid=grid, args=[x, out, x.size]),
        gate.Launch(grid=grid, args=[out, x.size]),
    ]
