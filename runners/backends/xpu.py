"""Intel cards through PyTorch's XPU build."""

from typing import Any

from gate.engine.hardware.devices import Device
from gate.runners.backends.base import BackendSpec
from gate.runners.backends.pytorch import TorchBackend


def describe(torch: Any, index: int) -> Device:
    properties = torch.xpu.get_device_properties(index)
    return Device(
        "xpu",
        index,
        properties.name,
        "gpu",
        memory_bytes=properties.total_memory,
        max_array_bytes=min(
            properties.total_memory, (1 << 32) - 1
        ),  # Arc cards allocate less than 4 GiB at once
        driver_family="Intel compute-runtime",
        driver_version=properties.driver_version,
    )


BACKEND = TorchBackend(
    "xpu", "Intel", "xpu", lambda torch: bool(getattr(torch.version, "xpu", None)), describe
)
SPEC = BackendSpec(arrays=("torch",), vendor="Intel")
devices, open_device = BACKEND.devices, BACKEND.open_device
