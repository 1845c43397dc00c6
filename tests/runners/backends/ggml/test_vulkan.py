"""ggml's Vulkan backend on lavapipe. Of its two versions, only one gets a matmul wrong."""

import subprocess
import sys

import pytest

from tests.support import toolchains
from tests.support.suites import small_ggml_matmul

MATMUL = "ggml-vulkan/matmul/mul_mat[F32]"


@pytest.mark.vulkan
@pytest.mark.ggml
def test_a_failure_of_one_driver_is_found_shrunk_and_replayed(project):
    small_ggml_matmul(project, min_batch=7)
    project.write("gate.toml", 'env = ["GALLIVM_PERF"]')
    project.env["GALLIVM_PERF"] = "nopt"  # optimising ggml's shaders takes lavapipe minutes

    ran = project.run(env=toolchains.new_mesa())

    assert (ran.code, ran.outcomes) == (1, {MATMUL: "fail"}), ran
    stack = ran.run["devices"][0]["stack"]
    assert (stack["kind"], stack["driver_version"]) == ("software", "26.2.3")
    shape = ran.results[MATMUL]["failure"]["case"]["shape"]
    assert shape["batch"] == 9  # the fewest tokens that reach the tiled kernel
    assert shape["rows"] <= 2

    (saved,) = (project.root / ".gate/cases").glob("*.npz")
    assert project.gate("replay", saved, env=toolchains.new_mesa()).code == 1
    assert project.gate("replay", saved, env=toolchains.old_mesa()).code == 0
    whole_build = ("--ggml", toolchains.llama_cpp(), "--backend", "ggml-vulkan")
    assert project.gate("replay", saved, *whole_build[:2], env=toolchains.new_mesa()).code == 1
    assert project.gate("replay", saved, *whole_build, env=toolchains.old_mesa()).code == 0


QUEUED = """
    import sys
    from contextlib import nullcontext
    from dataclasses import replace

    from gate.engine.case import Case
    from gate.engine.cases.vectors import VectorFactory
    from gate.runners.backends import ggml
    from gate.runners.backends.base import Call
    from gate.runners.config.project import GGML
    from gate.runners.worker.handlers import load_suite

    executor = ggml.open_device([sys.argv[1], "ggml-vulkan"], 0, sanitized=False)
    suite = load_suite(f"{GGML}:{sys.argv[1]}")
    executor.device = replace(executor.device, kind="gpu")  # lavapipe has a queue, as a card does
    case = Case("silu", "F32", {"rows": 64, "cols": 256})
    frame = VectorFactory(suite.catalog, "silu", "F32").of(case).frame()
    call = Call(suite.kernels["ggml-vulkan/silu/silu[F32]"], case, frame.buffers, frame.data, nullcontext)
    for graphs in (True, False):
        with executor.timer(call, graphs=graphs) as timer:
            print(type(timer).__name__, timer.seconds([range(1)])[0] > 0)
    queue = executor._queue
    queue.set_flag(0)
    queue.wait()
    print(queue.has_set(0))
"""


@pytest.mark.vulkan
@pytest.mark.ggml
def test_libggml_sets_its_flags_and_is_timed_behind_a_queue_unless_that_is_ruled_out(project):
    command = [sys.executable, project.write("queued.py", QUEUED), toolchains.llama_cpp()]
    env = project.env | toolchains.old_mesa() | {"GALLIVM_PERF": "nopt"}

    printed = subprocess.check_output(command, env=env, text=True)

    assert printed.splitlines() == ["QueueTimer True", "HostTimer True", "True"]
