"""Small suites for tests to run."""

import re

from tests.support import toolchains

SUITE = """
import random
import numpy as np
import gate

SMALL = {{"rows": gate.Limit(max=4), "cols": gate.Limit(max=40)}}

def declare(name, wrong=lambda case: False, **keywords):
    def silu(case, x, out):
        out[:] = x / (1 + np.exp(np.minimum(-x, 80))) + wrong(case)
    gate.kernel(op="silu", backend="cpu", name=name, **{{"limits": SMALL}} | keywords)(silu)

declare("steady")
{}
"""


SILU = """
import ctypes, os, subprocess, sys, time
import numpy as np
import gate

@gate.kernel(op="silu", backend="cpu")
def good(case, x, out):
    out[:] = x / (1 + np.exp(np.minimum(-x, 80)))
"""


KERNEL = """@gate.kernel(op="silu", backend="cpu")
def {name}(case, x, out):
    {body}
    good(case, x, out)
"""


CONVERT = """
import gate

@gate.kernel(op="convert", backend="vulkan", types="F16", source="to_f16.comp", {keywords})
def to_f16(case, x, out):
    return gate.Launch(grid={grid}, args={args})

@gate.kernel(op="convert", backend="cpu", types="F16")
def with_numpy(case, x, out):
    out[:] = x
"""


GGML_MATMUL = """
    from dataclasses import replace

    from gate import Limit
    from gate.engine.api.kernel import collecting, current_suite
    from gate.runners.backends.ggml.suite import declare

    with collecting() as everything:
        declare({build!r})
    declared = everything.kernels["ggml-vulkan/matmul/mul_mat[F32]"]
    limits = dict(rows=Limit(max=9), cols=Limit(min=256, max=256), batch=Limit(min={min_batch}, max=17))
    current_suite().add(replace(declared, kernel=replace(declared.kernel, types=("F32",), limits=limits)))
"""


def small_ggml_matmul(project, *, min_batch):
    """ggml-vulkan's F32 matmul on few shapes, since lavapipe takes seconds to compile each pipeline."""
    project.write("gate_suite.py", GGML_MATMUL.format(build=str(toolchains.llama_cpp()), min_batch=min_batch))


def commit_suite(project, *lines):
    project.write("gate_suite.py", SUITE.format("\n".join(lines)))
    return project.commit()


def silu(name):
    return f"cpu/silu/{name}[F32]"


def suite_with(project, **bodies):
    kernels = [KERNEL.format(name=name, body=body) for name, body in bodies.items()]
    return project.write("gate_suite.py", "\n".join([SILU, *kernels]))


def shader_project(project, keywords="", grid="64", args="[x, out, case.cols]"):
    project.copy_example("shader")
    project.write("gate_suite.py", CONVERT.format(keywords=keywords, grid=grid, args=args))
    project.env |= toolchains.with_glslc()


def portable(project, text):
    """A message without the project's folder, for a snapshot."""
    return text.replace(str(project.root), "PROJECT")


def closing_notes(ran):
    """The last paragraph of `gate run`'s report, without durations, for a snapshot."""
    return re.sub(r"[\d.]+ s\b", "N s", ran.out.strip().rpartition("\n\n")[2])
