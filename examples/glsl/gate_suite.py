"""A project's shaders: includes, constants, a uniform block, work in place, and an op of its own.

Run `gate run` here, with glslc on PATH.
"""

import numpy as np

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
    grid = min(-(-x.size // 256), 65_535)
    return [
        gate.Launch(source="copy.comp", grid=grid, args=[x, out, x.size]),
        gate.Launch(grid=grid, args=[out, x.size]),
    ]


@gate.op(
    dims={"rows": 64, "cols": 4096},
    inputs={"g": ["rows", "cols"], "u": ["rows", "cols"]},
    out=["rows", "cols"],
)
def swiglu(case, g, u):
    # A tiny sigmoid has few correct digits, so the size takes it as 1. Vulkan lets exp and a division
    # cost 6 and 5 roundings, and the sum, the product and exp's error from its argument take the rest.
    return gate.Answer(u * g * np.exp(-np.logaddexp(0, -g)), size=abs(u * g), roundings=16)


@gate.kernel(op="swiglu", backend="vulkan", source="shaders/swiglu.comp")
def fused_swiglu(case, g, u, out):
    return gate.Launch(grid=-(-out.size // 256), args=[g, u, out, out.size])
