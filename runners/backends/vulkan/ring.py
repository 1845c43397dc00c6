"""Timing on a Vulkan device: many dispatches between two timestamps."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import vulkan as vk
from vulkan import ffi

from gate.reference.floats import Array
from gate.runners.backends.sampling import MAX_CALLS, in_ring
from gate.runners.backends.vulkan.queue import STORAGE, Dispatch, Queue, barrier, record

SHADERS = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
END = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT


@contextmanager
def timer_on(
    queue: Queue, data: Array, dispatches: Sequence[Dispatch], copies: int
) -> Iterator["VulkanTimer"]:
    with ExitStack() as owned:
        yield VulkanTimer(queue, data, dispatches, copies, owned)


class VulkanTimer:
    most_calls = MAX_CALLS

    def __init__(
        self, queue: Queue, data: Array, dispatches: Sequence[Dispatch], copies: int, owned: ExitStack
    ) -> None:
        self._queue, self._dispatches, device = queue, dispatches, queue.device
        self.method = "Vulkan timestamps" if queue.timestamp_bits else "wall clock"

        def own(kind: str, info: Any) -> Any:
            handle = getattr(vk, f"vkCreate{kind}")(device, info, None)
            owned.callback(getattr(vk, f"vkDestroy{kind}"), device, handle, None)
            return handle

        frames = queue.allocate(copies * len(data), vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)
        owned.callback(queue.free, frames)
        bindings = copies * sum(len(dispatch.buffers) for dispatch in dispatches)
        sizes = [vk.VkDescriptorPoolSize(type=STORAGE, descriptorCount=bindings)]
        pool = own(
            "DescriptorPool",
            vk.VkDescriptorPoolCreateInfo(maxSets=copies * len(dispatches), pPoolSizes=sizes),
        )
        self._commands = own("CommandPool", vk.VkCommandPoolCreateInfo(queueFamilyIndex=queue.family))
        self._stamps = own(
            "QueryPool", vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        )
        self._sets = [
            [queue.bind(pool, frames.buffer, dispatch, offset=copy * len(data)) for dispatch in dispatches]
            for copy in range(copies)
        ]
        self._recorded: dict[range, Any] = {}

        regions = [vk.VkBufferCopy(dstOffset=copy * len(data), size=len(data)) for copy in range(copies)]
        with self._recording() as upload:
            vk.vkCmdCopyBuffer(upload, queue.stage(data), frames.buffer, copies, regions)
            barrier(upload)
        queue.submit(upload)

    def seconds(self, batches: Sequence[range]) -> list[float]:
        recordings = [self._batch(in_ring(batch, len(self._sets))) for batch in batches]
        return [self._time(recording) for recording in recordings]

    def _time(self, recording: Any) -> float:
        queue, began = self._queue, time.perf_counter()
        queue.submit(recording)
        if not queue.timestamp_bits:
            return time.perf_counter() - began
        ticks, flags = ffi.new("uint64_t[2]"), vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        vk.vkGetQueryPoolResults(queue.device, self._stamps, 0, 2, 16, ticks, 8, flags)
        return float((ticks[1] - ticks[0]) % (1 << queue.timestamp_bits) * queue.tick_s)

    def _batch(self, batch: range) -> Any:
        if batch not in self._recorded:
            access = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
            # As in a model's graph, each dispatch waits for the one before.
            in_order = [vk.VkMemoryBarrier(srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=access)]
            with self._recording() as recording:
                vk.vkCmdResetQueryPool(recording, self._stamps, 0, 2)
                self._stamp(recording, 0)
                for index in batch:
                    for dispatch, sets in zip(
                        self._dispatches, self._sets[index % len(self._sets)], strict=True
                    ):
                        vk.vkCmdPipelineBarrier(recording, SHADERS, SHADERS, 0, 1, in_order, 0, None, 0, None)
                        record(recording, dispatch, sets)
                self._stamp(recording, 1)
            self._recorded[batch] = recording
        return self._recorded[batch]

    def _stamp(self, recording: Any, query: int) -> None:
        if self._queue.timestamp_bits:
            vk.vkCmdWriteTimestamp(recording, END, self._stamps, query)

    @contextmanager
    def _recording(self) -> Iterator[Any]:
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self._commands, commandBufferCount=1)
        recording = vk.vkAllocateCommandBuffers(self._queue.device, wanted)[0]
        vk.vkBeginCommandBuffer(recording, vk.VkCommandBufferBeginInfo())
        yield recording
        vk.vkEndCommandBuffer(recording)
