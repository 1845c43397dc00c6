"""A pipeline's registers, spills and shared memory, from VK_KHR_pipeline_executable_properties."""

from typing import Any

import vulkan as vk
from vulkan import ffi

from gate.runners.backends.base import Usage

# Each driver has names of its own. These are RADV's, NVIDIA's, AMDVLK's and Intel's, in that order.
_REGISTERS = ("VGPRs", "Register Count", "numUsedVgprs")
_SPILLS = ("Local Memory Size", "scratchMemUsageInBytes", "Scratch Memory Size")
_SPILLS_OF_A_WAVE = "Scratch size"
_SHARED = ("LDS size", "Shared Memory Size", "ldsUsageSizeInBytes", "Workgroup Memory Size")
_OCCUPANCY = ("Subgroups per SIMD",)


def usage_of(device: Any, pipeline: Any) -> Usage:
    numbers, lanes = statistics_of(device, pipeline)

    def first(names: tuple[str, ...]) -> int | None:
        return next((numbers[name] for name in names if name in numbers), None)

    spills = numbers[_SPILLS_OF_A_WAVE] // lanes if _SPILLS_OF_A_WAVE in numbers else first(_SPILLS)
    return Usage(first(_REGISTERS), spills, first(_SHARED), first(_OCCUPANCY))


def statistics_of(device: Any, pipeline: Any) -> tuple[dict[str, int], int]:
    """Each whole number by its name, and the size of a subgroup."""
    info = vk.VkPipelineInfoKHR(pipeline=pipeline)
    properties = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_PROPERTIES_KHR
    if not len(executables := _listed(device, info, "Properties", "Properties", properties)):
        return {}, 1
    info = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline, executableIndex=0)
    listed = _listed(
        device, info, "Statistics", "Statistic", vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR
    )
    whole = (
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR,
        vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR,
    )
    # NVIDIA's driver leaves other bits in the upper half of its "Local Memory Size".
    numbers = {ffi.string(s.name).decode(): s.value.u64 & 0xFFFFFFFF for s in listed if s.format in whole}
    return numbers, executables[0].subgroupSize or 1


def _listed(device: Any, info: Any, plural: str, singular: str, structure_type: int) -> Any:
    """The package's own wrappers leave sType unset, which drivers may reject."""
    name = f"vkGetPipelineExecutable{plural}KHR"
    query = ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
    count = ffi.new("uint32_t *")
    query(device, ffi.addressof(info), count, ffi.NULL)
    listed = ffi.new(f"VkPipelineExecutable{singular}KHR[]", [{"sType": structure_type}] * count[0])
    query(device, ffi.addressof(info), count, listed)
    return listed
