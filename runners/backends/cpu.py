"""Python callables on the arrays of NumPy or PyTorch."""

import platform
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from gate.engine.api.declaration import Kernel
from gate.engine.hardware.devices import Device
from gate.runners.backends import callables
from gate.runners.backends.base import BackendSpec, Call, aligned_bytes, users_code
from gate.runners.backends.sampling import HostTimer, copies_for

SPEC = BackendSpec(arrays=("numpy", "torch"), canary="silu", control=lambda device: "matmul")


def _cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def cpu_model() -> str:
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    return _cpuinfo().get("model name") or platform.machine()


def devices(target: Sequence[str] = ()) -> list[Device]:
    info, memory = _cpuinfo(), psutil.virtual_memory().total
    device = Device(
        "cpu",
        0,
        cpu_model(),
        "cpu",
        memory_bytes=memory,
        max_array_bytes=memory,
        architecture=platform.machine(),
        driver_family="NumPy",
        driver_version=np.__version__,
        compiler=f"Python {platform.python_version()}",
        features=tuple(sorted(info.get("flags", info.get("Features", "")).split())),
    )
    return [device]


class CpuExecutor:
    def __init__(self) -> None:
        self.device = devices()[0]

    def missing_features(self, kernel: Kernel) -> list[str]:
        return [need for need in kernel.needs if need.lower() not in self.device.features]

    def run(self, call: Call) -> None:
        with users_code():
            callables.run(call, [buffer.view(call.data) for buffer in call.buffers], "cpu")

    @contextmanager
    def timer(self, call: Call, *, graphs: bool) -> Iterator[HostTimer]:
        nbytes = len(call.data)
        frames = aligned_bytes(copies_for(nbytes, self.device) * nbytes).reshape(-1, nbytes)
        frames[:] = call.data
        with users_code():
            views = ([buffer.view(frame) for buffer in call.buffers] for frame in frames)
            yield HostTimer([callables.timed(call, of_frame) for of_frame in views], on_cpu=True)


def open_device(target: Sequence[str], index: int, *, sanitized: bool) -> CpuExecutor:
    return CpuExecutor()
