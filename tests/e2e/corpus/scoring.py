"""The corpus's scripts, run as their user runs them."""

import json
import os
import subprocess
import sys

from tests.support import toolchains

BENCHMARKS = toolchains.REPOSITORY / "benchmarks"


def detection(*args, env=None):
    command = [sys.executable, "-B", BENCHMARKS / "detection.py", *map(str, args)]
    env = os.environ | toolchains.NO_VULKAN | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=1200)


def scores(folder, *args, env=None):
    ran = detection(*args, "--json", folder / "scores.json", env=env)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads((folder / "scores.json").read_text())
