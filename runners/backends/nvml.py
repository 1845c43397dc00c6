"""What NVIDIA's management library knows about a card. It ties CUDA and Vulkan to one identity."""

from contextlib import suppress
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class NvidiaCard:
    driver_version: str = ""
    architecture: str = ""
    power_profile: str = ""


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return None


def card(uuid: str) -> NvidiaCard:
    """Whatever is known; a MIG slice or a Jetson does not answer every question."""
    version = driver_version()
    architecture = power = ""
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        architecture = "sm_{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
        power = f"{pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) // 1000} W limit"
    return NvidiaCard(version or "", architecture, power)
