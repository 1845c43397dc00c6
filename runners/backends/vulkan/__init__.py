"""Vulkan through the driver's own API, so that a shader's SPIR-V reaches it unchanged."""

import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from gate.engine.api.declaration import Kernel
from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import AMD_ARCHITECTURE, Device
from gate.runners.backends.base import BackendSpec, Compiler, Sanitizer
from gate.runners.backends.vulkan import compilers
from gate.runners.system import hardware

if TYPE_CHECKING:
    from gate.runners.backends.vulkan.executor import VulkanExecutor

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
STATISTICS = "VK_KHR_pipeline_executable_properties"
_WITH_VALIDATION = ("env", f"VK_INSTANCE_LAYERS={VALIDATION_LAYER}")
_VALIDATION_ERROR = re.compile(r"Validation Error: .*(?:\n[^\n]+)?")


def _control(device: Device) -> str:
    """The tuned kernel, which loads a card as a project's kernels do, wherever it is sure to run."""
    limits = device.properties
    fits = limits.get("max_workgroup_size", 0) >= 256 and limits.get("max_shared_bytes", 0) >= 32 << 10
    tuned = device.kind == "gpu" and "subgroupArithmetic" in device.features and fits
    return "matvec" if tuned else "matvec_plain"


def _offline_compiler(kernel: Kernel, architecture: str) -> Compiler | None:
    """AMD's data-centre chips, from gfx908 on, have no Vulkan driver."""
    has_vulkan = AMD_ARCHITECTURE.fullmatch(architecture) and not re.match("gfx9(0[8a]|[45])", architecture)
    return compilers.compile_with_radv if has_vulkan else None


def _card_compiler(device: Device) -> Compiler | None:
    gives_statistics = device.kind == "gpu" and STATISTICS in device.features
    return partial(compilers.compile_on, device.index) if gives_statistics else None


SPEC = BackendSpec(
    suffixes=(".comp", ".glsl", ".spv"),
    canary="silu",
    control=_control,
    sanitizer_tools=("validation",),
    sanitizer=lambda tool: Sanitizer(tool, _WITH_VALIDATION, _VALIDATION_ERROR),
    offline_compiler=_offline_compiler,
    card_compiler=_card_compiler,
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
