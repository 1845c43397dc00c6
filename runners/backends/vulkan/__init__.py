"""Vulkan through the driver's own API, so that a shader's SPIR-V reaches it unchanged."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device

if TYPE_CHECKING:
    from gate.runners.backends.vulkan.executor import VulkanExecutor


def devices(target: Sequence[str] = ()) -> list[Device]:
    try:
        from gate.runners.backends.vulkan import physical
    except OSError:
        raise DeviceUnavailable(
            "the Vulkan loader is not installed (libvulkan1 on Debian and Ubuntu)"
        ) from None
    return [found.device for found in physical.find_all()]


def open_device(target: Sequence[str], backend: str, index: int, *, sanitizer: str) -> "VulkanExecutor":
    from gate.runners.backends.vulkan import executor, physical

    found = physical.find_all(validation=bool(sanitizer))
    if index >= len(found):
        raise DeviceUnavailable(f"Vulkan device {index} is gone")
    return executor.VulkanExecutor(found[index])
