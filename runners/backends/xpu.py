"""Intel cards through PyTorch's XPU build."""

import os
from collections.abc import Sequence
from typing import Any

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device
from gate.runners.backends.base import BackendSpec
from gate.runners.backends.pytorch import TorchBackend
from gate.runners.system.environment import CARD_VARIABLE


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
open_device = BACKEND.open_device


def devices(target: Sequence[str] = ()) -> list[Device]:
    # A runner sets the mask for an Intel card. Without it, the job has another vendor's.
    if CARD_VARIABLE in os.environ and "ZE_AFFINITY_MASK" not in os.environ:
        raise DeviceUnavailable("it does not reach the card that this job is pinned to")
    return BACKEND.devices(target)
