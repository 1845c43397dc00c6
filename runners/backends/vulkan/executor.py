"""Running and timing one case on a Vulkan device."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import vulkan as vk
from vulkan import ffi

from gate.engine.api.declaration import Kernel
from gate.engine.api.launch import Buffer
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError, unknown
from gate.reference.floats import Array
from gate.runners.backends.base import Call, KernelFault, Usage
from gate.runners.backends.sampling import MAX_CALLS, copies_for, wrapped
from gate.runners.backends.staging import ResolvedLaunch, Staging, check_grid
from gate.runners.backends.vulkan.physical import Physical, all_needs, is_need
from gate.runners.backends.vulkan.queue import MAX_DISPATCHES, STORAGE, Dispatch, Pipeline, Queue
from gate.runners.backends.vulkan.shaders import Shader, load_shader
from gate.runners.backends.vulkan.shared_memory import shared_bytes
from gate.runners.backends.vulkan.statistics import usage_of
from gate.runners.backends.vulkan.workgroups import check_size, check_whole_subgroups, constants_for

SHADERS = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
END = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT


class VulkanExecutor:
    def __init__(self, physical: Physical, *, statistics: bool = False) -> None:
        self.device, self._physical = physical.device, physical
        try:
            self._queue = Queue(physical, statistics=statistics)
        except vk.VkError as error:
            raise DeviceUnavailable(f"cannot open {self.device.name}: {type(error).__name__}") from None
        self._shaders: dict[object, Shader] = {}
        self._pipelines: dict[object, Pipeline] = {}

    def missing_features(self, kernel: Kernel) -> list[str]:
        missing = self._missing(kernel.needs)
        for need in missing:
            if not is_need(need):
                raise UsageError(unknown("Vulkan need", need, all_needs()))
        return missing

    def _missing(self, needs: Iterable[str]) -> list[str]:
        return [need for need in needs if need not in self.device.features]

    def run(self, call: Call) -> None:
        staging = Staging(call)
        dispatches = self._dispatches(call, staging)
        with staging.frame() as data, _device_errors(len(data)):
            self._queue.run(data, dispatches)

    @contextmanager
    def timer(self, call: Call, *, graphs: bool) -> Iterator["VulkanTimer"]:
        staging = Staging(call)
        dispatches, data = self._dispatches(call, staging), staging.content()
        copies = copies_for(len(data), self.device)
        with _device_errors(copies * len(data)), ExitStack() as cleanup:
            yield VulkanTimer(self._queue, data, dispatches, copies, cleanup)

    def usages(self, call: Call) -> list[Usage]:
        """Compile the case's pipelines, and run nothing. It must have been made with `statistics`."""
        dispatches = self._dispatches(call, Staging(call))
        return [usage_of(self._queue.device, dispatch.pipeline.handle) for dispatch in dispatches]

    def _dispatches(self, call: Call, staging: Staging) -> list[Dispatch]:
        if len(staging.steps) > MAX_DISPATCHES:
            raise KernelFault("launch_error", f"one case may have {MAX_DISPATCHES} launches at most")
        return [self._dispatch(call, step) for step in staging.steps]

    def _dispatch(self, call: Call, step: ResolvedLaunch) -> Dispatch:
        limits = self.device.properties
        buffers = [arg for arg in step.args if isinstance(arg, Buffer)]
        pushed, scalars = b"", {}
        for arg in step.args:
            if isinstance(arg, np.generic):
                pushed += bytes(-len(pushed) % arg.nbytes)
                scalars[len(pushed)] = arg
                pushed += arg.tobytes()
        pushed += bytes(-len(pushed) % 4)
        if len(pushed) > limits["max_push_constant_bytes"]:
            message = f"pushes {len(pushed)} bytes, and the device allows {limits['max_push_constant_bytes']}"
            raise KernelFault("launch_error", message)
        if step.shared_bytes:
            raise KernelFault("launch_error", "a shader declares its own shared memory; remove shared_bytes=")
        pipeline, shader = self._pipeline(call, step, len(buffers))
        _check_scalars(shader, scalars, step)
        check_grid(step.grid, limits["max_grid"])
        return Dispatch(pipeline, buffers, pushed, step.grid)

    def _pipeline(self, call: Call, step: ResolvedLaunch, bindings: int) -> tuple[Pipeline, Shader]:
        entry, built = step.entry or "main", (step.source, step.defines, call.declared.kernel.options)
        key = (built, entry, step.constants, step.block, bindings)
        if key in self._pipelines:
            return self._pipelines[key], self._shaders[built]
        name = step.source.name
        with call.compiling():
            shader = self._shaders[built] = self._shaders.get(built) or load_shader(*built)
            if missing := self._missing(shader.needs):
                raise KernelFault("unsupported", f"needs {', '.join(missing)}")
            if entry not in shader.entries:
                raise KernelFault("compile_error", f"{name} has no entry point {entry!r}")
            if max(shader.bindings, 1) > bindings:
                message = f"{name} uses {shader.bindings} bindings, and args has {bindings} buffers"
                raise KernelFault("launch_error", message)
            constants = constants_for(step, shader.entries[entry])
            _check_constants(name, shader, set(constants))
            check_size(
                name,
                shader.entries[entry],
                constants,
                max_sizes=self._physical.max_local_sizes,
                max_invocations=self._physical.max_invocations,
            )
            self._check_shared_memory(name, shared_bytes(shader, constants))
            if "cooperativeMatrix" in shader.needs:
                check_whole_subgroups(
                    name, shader.entries[entry], constants, self.device.properties["subgroup_size"]
                )
            try:
                self._pipelines[key] = self._queue.pipeline(
                    shader.code,
                    entry,
                    [*constants.items()],
                    bindings,
                    full_subgroups=shader.needs_full_subgroups,
                )
            except (vk.VkError, vk.VkException) as error:
                message = f"the driver rejected {name}: {type(error).__name__}"
                raise KernelFault("compile_error", message, fatal=True) from None
        return self._pipelines[key], self._shaders[built]

    def _check_shared_memory(self, name: str, nbytes: int) -> None:
        if nbytes > (limit := self.device.properties["max_shared_bytes"]):
            where = self.device.architecture or "the device"
            message = f"{name} needs {nbytes:,} bytes of shared memory, and {where} has {limit:,}"
            raise KernelFault("launch_error", message)


def _check_constants(name: str, shader: Shader, given: set[int]) -> None:
    """Vulkan ignores an id that a shader lacks, so a mistyped one would test the shader's defaults.

    An optimiser drops unused constants, so that alone is no mistake.
    """
    absent, unset = given - shader.constants, shader.constants - given
    if absent and unset:
        message = f"{name} has no specialisation constant {min(absent)}"
        message += f", and constants= leaves out its constant {min(unset)}"
        raise KernelFault("launch_error", message)


def _check_scalars(shader: Shader, scalars: dict[int, np.generic], step: ResolvedLaunch) -> None:
    """Catch an integer given for a float or the reverse, since Vulkan copies push constants unchecked."""
    for number, (at, value) in enumerate(scalars.items(), 1):
        is_float = isinstance(value, np.floating)
        if value.nbytes == 4 and value and shader.pushed_floats.get(at, is_float) != is_float:
            wanted = "an integer" if is_float else "a float"
            message = f"scalar {number} in args is {value!s}, and {step.source.name} reads {wanted} there"
            raise KernelFault("launch_error", message)


@contextmanager
def _device_errors(nbytes: int) -> Iterator[None]:
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
        raise InfrastructureError(f"the device has under {nbytes >> 20} MiB free; is it in use?") from None
    except vk.VkError as error:
        raise KernelFault("crash", f"the device failed with {type(error).__name__}", fatal=True) from None


class VulkanTimer:
    """Times a batch of dispatches between two timestamps. `cleanup` frees what it allocates."""

    max_calls = MAX_CALLS

    def __init__(
        self, queue: Queue, data: Array, dispatches: Sequence[Dispatch], copies: int, cleanup: ExitStack
    ) -> None:
        self._queue, self._dispatches, device = queue, dispatches, queue.device
        self.method = "Vulkan timestamps" if queue.timestamp_bits else "wall clock"

        def create(kind: str, info: Any) -> Any:
            handle = getattr(vk, f"vkCreate{kind}")(device, info, None)
            cleanup.callback(getattr(vk, f"vkDestroy{kind}"), device, handle, None)
            return handle

        frames = queue.allocate(copies * len(data), vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)
        cleanup.callback(queue.free, frames)
        bindings = copies * sum(len(dispatch.buffers) for dispatch in dispatches)
        sizes = [vk.VkDescriptorPoolSize(type=STORAGE, descriptorCount=bindings)]
        pool_info = vk.VkDescriptorPoolCreateInfo(maxSets=copies * len(dispatches), pPoolSizes=sizes)
        pool = create("DescriptorPool", pool_info)
        self._commands = create("CommandPool", vk.VkCommandPoolCreateInfo(queueFamilyIndex=queue.family))
        query_info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        self._timestamps = create("QueryPool", query_info)
        self._sets = [
            [queue.bind(pool, frames.buffer, dispatch, offset=copy * len(data)) for dispatch in dispatches]
            for copy in range(copies)
        ]
        self._recorded: dict[range, Any] = {}

        regions = [vk.VkBufferCopy(dstOffset=copy * len(data), size=len(data)) for copy in range(copies)]
        with self._recording() as upload:
            vk.vkCmdCopyBuffer(upload, queue.stage(data), frames.buffer, copies, regions)
            queue.barrier(upload)
        queue.submit(upload)

    def seconds(self, batches: Sequence[range]) -> list[float]:
        recordings = [self._batch(wrapped(batch, len(self._sets))) for batch in batches]
        return [self._time(recording) for recording in recordings]

    def _time(self, recording: Any) -> float:
        queue, began = self._queue, time.perf_counter()
        queue.submit(recording)
        if not queue.timestamp_bits:
            return time.perf_counter() - began
        ticks, flags = ffi.new("uint64_t[2]"), vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        vk.vkGetQueryPoolResults(queue.device, self._timestamps, 0, 2, 16, ticks, 8, flags)
        return float((ticks[1] - ticks[0]) % (1 << queue.timestamp_bits) * queue.tick_s)

    def _batch(self, batch: range) -> Any:
        if batch not in self._recorded:
            access = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
            # As in a model's graph, each dispatch waits for the one before.
            in_order = [vk.VkMemoryBarrier(srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=access)]
            with self._recording() as recording:
                vk.vkCmdResetQueryPool(recording, self._timestamps, 0, 2)
                self._timestamp(recording, 0)
                for index in batch:
                    sets_of_copy = self._sets[index % len(self._sets)]
                    for dispatch, sets in zip(self._dispatches, sets_of_copy, strict=True):
                        vk.vkCmdPipelineBarrier(recording, SHADERS, SHADERS, 0, 1, in_order, 0, None, 0, None)
                        dispatch.record(recording, sets)
                self._timestamp(recording, 1)
            self._recorded[batch] = recording
        return self._recorded[batch]

    def _timestamp(self, recording: Any, query: int) -> None:
        if self._queue.timestamp_bits:
            vk.vkCmdWriteTimestamp(recording, END, self._timestamps, query)

    @contextmanager
    def _recording(self) -> Iterator[Any]:
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self._commands, commandBufferCount=1)
        recording = vk.vkAllocateCommandBuffers(self._queue.device, wanted)[0]
        vk.vkBeginCommandBuffer(recording, vk.VkCommandBufferBeginInfo())
        yield recording
        vk.vkEndCommandBuffer(recording)
