"""Running one case on a Vulkan device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import vulkan as vk

from gate.engine.declaration import Kernel
from gate.engine.errors import DeviceUnavailable, InfrastructureError, UsageError, unknown
from gate.engine.launch import Buffer
from gate.runners.backends.base import Call, KernelFault
from gate.runners.backends.sampling import copies_for
from gate.runners.backends.staging import ResolvedLaunch, Staging, check_grid
from gate.runners.backends.vulkan.physical import Physical, all_needs, is_need
from gate.runners.backends.vulkan.queue import MAX_DISPATCHES, Dispatch, Pipeline, Queue
from gate.runners.backends.vulkan.ring import VulkanTimer, timer_on
from gate.runners.backends.vulkan.shaders import load_shader
from gate.runners.backends.vulkan.spirv import Shader


class VulkanExecutor:
    def __init__(self, physical: Physical) -> None:
        self.device = physical.device
        try:
            self._queue = Queue(physical)
        except vk.VkError as error:
            raise DeviceUnavailable(f"cannot open {self.device.name}: {type(error).__name__}") from None
        self._shaders: dict[object, Shader] = {}
        self._pipelines: dict[object, Pipeline] = {}

    def missing_features(self, kernel: Kernel) -> list[str]:
        missing = self._lacking(kernel.needs)
        for need in missing:
            if not is_need(need):
                raise UsageError(unknown("Vulkan need", need, all_needs()))
        return missing

    def _lacking(self, needs: Iterable[str]) -> list[str]:
        return [need for need in needs if need not in self.device.features]

    def run(self, call: Call) -> None:
        staging = Staging(call)
        dispatches = self._dispatches(call, staging)
        with staging.frame() as data, _device_errors(len(data)):
            self._queue.run(data, dispatches)

    @contextmanager
    def ring(self, call: Call, *, graphs: bool) -> Iterator[VulkanTimer]:
        staging = Staging(call)
        dispatches, data = self._dispatches(call, staging), staging.content()
        copies = copies_for(len(data), self.device)
        with _device_errors(copies * len(data)), timer_on(self._queue, data, dispatches, copies) as ring:
            yield ring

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
        if step.block is not None or step.shared_bytes:
            raise KernelFault("launch_error", "a shader sets its own workgroup size and shared memory")
        pipeline, shader = self._pipeline(call, step, len(buffers))
        _check_scalars(shader, scalars, step)
        check_grid(step.grid, limits["max_grid"])
        return Dispatch(pipeline, buffers, pushed, step.grid)

    def _pipeline(self, call: Call, step: ResolvedLaunch, bindings: int) -> tuple[Pipeline, Shader]:
        entry, built = step.entry or "main", (step.source, step.defines, call.declared.kernel.options)
        key = (built, entry, step.constants, bindings)
        if key in self._pipelines:
            return self._pipelines[key], self._shaders[built]
        with call.compiling():
            shader = self._shaders[built] = self._shaders.get(built) or load_shader(*built)
            if missing := self._lacking(shader.needs):
                raise KernelFault("unsupported", f"needs {', '.join(missing)}")
            if entry not in shader.entries:
                raise KernelFault("compile_error", f"{step.source.name} has no entry point {entry!r}")
            if max(shader.bindings, 1) > bindings:
                message = (
                    f"{step.source.name} uses {shader.bindings} bindings, and args has {bindings} buffers"
                )
                raise KernelFault("launch_error", message)
            _check_constants(shader, step)
            try:
                self._pipelines[key] = self._queue.pipeline(shader.code, entry, step.constants, bindings)
            except (vk.VkError, vk.VkException) as error:
                message = f"the driver rejected {step.source.name}: {type(error).__name__}"
                raise KernelFault("compile_error", message, fatal=True) from None
        return self._pipelines[key], self._shaders[built]


def _check_constants(shader: Shader, step: ResolvedLaunch) -> None:
    """Vulkan ignores an id that a shader lacks, so a mistyped one would test the shader's defaults.

    An optimiser drops unused constants, so that alone is no mistake.
    """
    given = {index for index, _ in step.constants}
    if (unknown := given - shader.constants) and (unset := shader.constants - given):
        message = (
            f"{step.source.name} has no specialisation constant {min(unknown)}, "
            f"and constants= leaves out its constant {min(unset)}"
        )
        raise KernelFault("launch_error", message)


def _check_scalars(shader: Shader, scalars: dict[int, np.generic], step: ResolvedLaunch) -> None:
    """Push constants are copied blindly, so swapped ones would show as some other fault."""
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
        raise InfrastructureError(
            f"the device has no {nbytes >> 20} MiB free; is something else using it?"
        ) from None
    except vk.VkError as error:
        raise KernelFault("crash", f"the device failed with {type(error).__name__}", fatal=True) from None
