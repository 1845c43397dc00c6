"""A logical Vulkan device with one queue: its memory, its pipelines, and running a list of dispatches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi

from gate.engine.api.launch import Buffer
from gate.reference.floats import Array
from gate.runners.backends.vulkan.physical import Physical

COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
HOST_MEMORY = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
FULL_SUBGROUPS = 0x2  # VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
MIN_ALLOCATION = 16 << 20
MAX_DISPATCHES, MAX_BINDINGS = 256, 4096  # in one case

# The `vulkan` package frees a nested struct that is built inline too early, so each has a variable.
# It is also slow to build structs, so those that every case needs are built once.
_ACCESS = vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT
_ORDERING = [vk.VkMemoryBarrier(srcAccessMask=_ACCESS, dstAccessMask=_ACCESS | vk.VK_ACCESS_HOST_READ_BIT)]
_BEGINNING = vk.VkCommandBufferBeginInfo()


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Any
    set_layout: Any


@dataclass(frozen=True)
class Dispatch:
    pipeline: Pipeline
    buffers: Sequence[Buffer]
    push_constants: bytes
    grid: tuple[int, int, int]

    def record(self, recording: Any, sets: Any) -> None:
        layout, pushed = self.pipeline.layout, self.push_constants
        vk.vkCmdBindPipeline(recording, BIND_POINT, self.pipeline.handle)
        vk.vkCmdBindDescriptorSets(recording, BIND_POINT, layout, 0, 1, sets, 0, None)
        if pushed:
            vk.vkCmdPushConstants(recording, layout, COMPUTE, 0, len(pushed), ffi.from_buffer(pushed))
        vk.vkCmdDispatch(recording, *self.grid)


@dataclass(frozen=True)
class Allocation:
    buffer: Any
    memory: Any


class Queue:
    def __init__(self, physical: Physical, *, statistics: bool = False) -> None:
        self._physical = physical
        self._pipeline_flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR if statistics else 0
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical.handle)
        family = next(i for i, entry in enumerate(families) if entry.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self.family, self.timestamp_bits = family, families[family].timestampValidBits
        self.tick_s = physical.device.properties["timestamp_ns"] * 1e-9
        queue_info = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, queueCount=1, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=physical.feature_chain[0],
            pQueueCreateInfos=[queue_info],
            ppEnabledExtensionNames=physical.extensions or None,
        )
        self.device = device = vk.vkCreateDevice(physical.handle, info, None)
        self._queue = vk.vkGetDeviceQueue(device, family, 0)

        commands_info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=family)
        self._commands = vk.vkCreateCommandPool(device, commands_info, None)
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self._commands, commandBufferCount=1)
        self._recordings = vk.vkAllocateCommandBuffers(device, wanted)
        sizes = [vk.VkDescriptorPoolSize(type=STORAGE, descriptorCount=MAX_BINDINGS)]
        pool = vk.VkDescriptorPoolCreateInfo(maxSets=MAX_DISPATCHES, pPoolSizes=sizes)
        self._descriptors = vk.vkCreateDescriptorPool(device, pool, None)
        self._allocations: list[Allocation] = []  # on the host, and on the device
        self._mapped: Array = np.empty(0, np.uint8)

    def pipeline(
        self,
        code: bytes,
        entry: str,
        constants: Sequence[tuple[int, bytes]],
        bindings: int,
        *,
        full_subgroups: bool,
    ) -> Pipeline:
        storage = {"descriptorType": STORAGE, "descriptorCount": 1, "stageFlags": COMPUTE}
        slots = [vk.VkDescriptorSetLayoutBinding(binding=index, **storage) for index in range(bindings)]
        set_info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=slots)
        set_layout = vk.vkCreateDescriptorSetLayout(self.device, set_info, None)
        push_bytes = self._physical.device.properties["max_push_constant_bytes"]
        pushed = [vk.VkPushConstantRange(stageFlags=COMPUTE, offset=0, size=push_bytes)]
        layout_info = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[set_layout], pPushConstantRanges=pushed)
        layout = vk.vkCreatePipelineLayout(self.device, layout_info, None)

        values = ffi.from_buffer(b"".join(value.ljust(8, b"\0") for _, value in constants))
        places = [
            vk.VkSpecializationMapEntry(constantID=index, offset=8 * i, size=len(value))
            for i, (index, value) in enumerate(constants)
        ]
        special = None
        if places:
            special = vk.VkSpecializationInfo(pMapEntries=places, dataSize=len(values), pData=values)
        module_info = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        module = vk.vkCreateShaderModule(self.device, module_info, None)
        stage = vk.VkPipelineShaderStageCreateInfo(
            flags=FULL_SUBGROUPS if full_subgroups else 0,
            stage=COMPUTE,
            module=module,
            pName=entry,
            pSpecializationInfo=special,
        )
        info = vk.VkComputePipelineCreateInfo(flags=self._pipeline_flags, stage=stage, layout=layout)
        handles = vk.vkCreateComputePipelines(self.device, vk.VK_NULL_HANDLE, 1, [info], None)
        vk.vkDestroyShaderModule(self.device, module, None)
        return Pipeline(handles[0], layout, set_layout)

    def run(self, data: Array, dispatches: Sequence[Dispatch]) -> None:
        """Upload `data`, dispatch in order, and download it again."""
        host, local = self.stage(data), self._allocations[1].buffer
        vk.vkResetCommandPool(self.device, self._commands, 0)
        vk.vkResetDescriptorPool(self.device, self._descriptors, 0)
        recording, region = self._recordings[0], _struct("VkBufferCopy", size=len(data))
        vk.vkBeginCommandBuffer(recording, _BEGINNING)
        vk.vkCmdCopyBuffer(recording, host, local, 1, region)
        for dispatch in dispatches:
            self.barrier(recording)
            dispatch.record(recording, self.bind(self._descriptors, local, dispatch))
        self.barrier(recording)
        vk.vkCmdCopyBuffer(recording, local, host, 1, region)
        self.barrier(recording)
        vk.vkEndCommandBuffer(recording)
        self.submit(recording)
        data[:] = self._mapped[: len(data)]

    def stage(self, data: Array) -> Any:
        """Copy `data` into the host's buffer, and return that buffer."""
        self._reserve(len(data))
        self._mapped[: len(data)] = data
        return self._allocations[0].buffer

    def barrier(self, recording: Any) -> None:
        """Make all that came before visible to all that follows, the host included."""
        before = vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT
        after = before | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(recording, before, after, 0, 1, _ORDERING, 0, None, 0, None)

    def submit(self, recording: Any) -> None:
        """Returns when the whole device has finished."""
        recordings = ffi.new("VkCommandBuffer[]", [recording])
        submission = _struct(
            "VkSubmitInfo",
            sType=vk.VK_STRUCTURE_TYPE_SUBMIT_INFO,
            commandBufferCount=1,
            pCommandBuffers=recordings,
        )
        vk.vkQueueSubmit(self._queue, 1, submission, vk.VK_NULL_HANDLE)
        vk.vkDeviceWaitIdle(self.device)

    def bind(self, pool: Any, frame: Any, dispatch: Dispatch, *, offset: int = 0) -> Any:
        """A dispatch's descriptor sets, for the frame that starts at `offset` in a buffer."""
        layouts = ffi.new("VkDescriptorSetLayout[]", [dispatch.pipeline.set_layout])
        wanted = _struct(
            "VkDescriptorSetAllocateInfo",
            sType=vk.VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
            descriptorPool=pool,
            descriptorSetCount=1,
            pSetLayouts=layouts,
        )
        sets = vk.vkAllocateDescriptorSets(self.device, wanted)
        # Each range takes in the poison behind its array, so that a stray access lands where it shows.
        spans = [(frame, offset + buffer.start, buffer.end - buffer.start) for buffer in dispatch.buffers]
        ranges = ffi.new("VkDescriptorBufferInfo[]", spans)
        write = _struct(
            "VkWriteDescriptorSet",
            sType=vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
            dstSet=sets[0],
            descriptorCount=len(ranges),
            descriptorType=STORAGE,
            pBufferInfo=ranges,
        )
        vk.vkUpdateDescriptorSets(self.device, 1, write, 0, None)
        return sets

    def free(self, allocation: Allocation) -> None:
        vk.vkDestroyBuffer(self.device, allocation.buffer, None)
        vk.vkFreeMemory(self.device, allocation.memory, None)

    def _reserve(self, nbytes: int) -> None:
        nbytes = max(nbytes, MIN_ALLOCATION)
        if nbytes <= len(self._mapped) <= 4 * nbytes:
            return
        self._mapped = np.empty(0, np.uint8)
        while self._allocations:
            self.free(self._allocations.pop())
        host = self.allocate(nbytes, HOST_MEMORY | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, HOST_MEMORY)
        self._allocations.append(host)
        self._allocations.append(self.allocate(nbytes, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0))
        self._mapped = np.frombuffer(vk.vkMapMemory(self.device, host.memory, 0, nbytes, 0), np.uint8)

    def allocate(self, nbytes: int, *preferences: int) -> Allocation:
        transfer = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        info = vk.VkBufferCreateInfo(size=nbytes, usage=transfer | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
        buffer = vk.vkCreateBuffer(self.device, info, None)
        needed = vk.vkGetBufferMemoryRequirements(self.device, buffer)
        offered = vk.vkGetPhysicalDeviceMemoryProperties(self._physical.handle)
        index = next(
            index
            for flags in preferences
            for index in range(offered.memoryTypeCount)
            if needed.memoryTypeBits >> index & 1
            and offered.memoryTypes[index].propertyFlags & flags == flags
        )
        wanted = vk.VkMemoryAllocateInfo(allocationSize=needed.size, memoryTypeIndex=index)
        memory = vk.vkAllocateMemory(self.device, wanted, None)
        vk.vkBindBufferMemory(self.device, buffer, memory, 0)
        return Allocation(buffer, memory)


def _struct(name: str, **fields: object) -> Any:
    """A struct, built far faster than the package does. The caller keeps alive what it points to."""
    return ffi.new(f"{name} *", fields)
