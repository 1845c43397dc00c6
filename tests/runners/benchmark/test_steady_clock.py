"""Holding a CUDA context while Vulkan is timed. A small C library stands in for the driver's."""

import subprocess
from dataclasses import replace

import psutil
import pytest

from gate.runners.backends import cpu
from gate.runners.benchmark import steady_clock

CARD = replace(cpu.devices()[0], kind="gpu", backend="ggml-vulkan", driver_family="NVIDIA", uuid="ab")
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return strcmp(getenv("CUDA_VISIBLE_DEVICES"), "GPU-ab"); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
"""


@pytest.fixture
def env(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def test_one_context_is_held_for_as_long_as_the_timing_lasts(env):
    before = set(psutil.Process().children())

    with steady_clock.held([CARD, CARD], env) as is_steady:
        (holder,) = set(psutil.Process().children()) - before

    assert is_steady and not holder.is_running()


def test_a_card_that_gives_no_context_is_not_steady(env):
    with steady_clock.held([replace(CARD, uuid="other")], env) as is_steady:
        assert not is_steady


@pytest.mark.parametrize("other", [{"backend": "ggml-cuda"}, {"driver_family": "Mesa radv"}])
def test_other_backends_and_drivers_need_none(env, other):
    with steady_clock.held([replace(CARD, uuid="other", **other)], env) as is_steady:
        assert is_steady
