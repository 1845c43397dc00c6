"""Vulkan through the driver's own API, so that a shader's SPIR-V reaches it unchanged."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device
from gate.runners.backends.base import BackendSpec, Sanitizer
from gate.runners.system import hardware

if TYPE_CHECKING:
    from gate.runners.backends.vulkan.executor import VulkanExecutor

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_WITH_VALIDATION = ("env", f"VK_INSTANCE_LAYERS={VALIDATION_LAYER}")
_VALIDATION_ERROR = re.compile(r"Validation Error: .*(?:\n[^\n]+)?")


def _control(device: Device) -> str:
    """The tuned kernel, which loads a card as a project's kernels do, wherever it is sure to run."""
    limits = device.properties
    fits = limits.get("max_workgroup_size", 0) >= 256 and limits.get("max_shared_bytes", 0) >= 32 << 10
    tuned = device.kind == "gpu" and "subgroupArithmetic" in device.features and fits
    return "matvec" if tuned else "matvec_plain"


SPEC = BackendSpec(
    suffixes=(".comp", ".glsl", ".spv"),
    canary="silu",
    control=_control,
    sanitizer_tools=("validation",),
    sanitizer=lambda tool: Sanitizer(tool, _WITH_VALIDATION, _VALIDATION_ERROR),
    pin=lambda device: {"GGML_VK_VISIBLE_DEVICES": str(device.index)},
    any_vendor=True,
    software_fallback=hardware.why_only_software,
)


def devices(target: Sequence[str] = ()) -> list[Device]:
    try:
        from gate.runners.backends.vulkan import physical
    except OSError:
        raise DeviceUnavailable(
            "the Vulkan loader is not installed (libvulkan1 on Debian and Ubuntu)"
        ) from None
    return [entry.device for entry in physical.find_all()]


def open_device(target: Sequence[str], index: int, *, sanitized: bool) -> "VulkanExecutor":
    from gate.runners.backends.vulkan import executor, physical

    entries = physical.find_all(validation=sanitized)
    if index >= len(entries):
        raise DeviceUnavailable(f"Vulkan device {index} is gone")
    return executor.VulkanExecutor(entries[index])
