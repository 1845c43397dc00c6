"""Running and timing one case on a CUDA device."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import cupy
import numpy as np

from gate.engine.api.declaration import Kernel
from gate.engine.api.launch import Buffer
from gate.engine.errors import DeviceUnavailable, InfrastructureError
from gate.engine.hardware.devices import Device
from gate.reference.floats import Array
from gate.runners.backends import callables
from gate.runners.backends.base import Call, KernelFault, users_code
from gate.runners.backends.cuda import nvrtc
from gate.runners.backends.cuda.timers import EventTimer, GraphTimer, QueuedEventTimer, TorchGraphTimer
from gate.runners.backends.sampling import BatchTimer, copies_for
from gate.runners.backends.staging import ResolvedLaunch, Staging, check_grid
from gate.runners.system import hardware

DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must opt in to more

Pointers = Callable[[Buffer], Any]

runtime = cupy.cuda.runtime


def device_count() -> int:
    if not (count := runtime.getDeviceCount()):
        raise DeviceUnavailable("the NVIDIA driver lists no device")
    return int(count)


def describe(index: int) -> Device:
    from cuda.bindings import driver

    properties = runtime.getDeviceProperties(index)
    driver.cuInit(0)
    # CuPy cuts its copy of the UUID short at a zero byte.
    identity = str(uuid.UUID(bytes=bytes(driver.cuDeviceGetUuid(driver.cuDeviceGet(index)[1])[1].bytes)))
    card = hardware.nvml_card(identity)
    architecture = f"sm_{properties['major']}{properties['minor']}"
    return Device(
        "cuda",
        index,
        properties["name"].decode(),
        "gpu",
        memory_bytes=properties["totalGlobalMem"],
        max_array_bytes=properties["totalGlobalMem"],
        uuid=identity,
        architecture=architecture,
        driver_family="NVIDIA",
        driver_version=card.driver_version,
        compiler=nvrtc.version(),
        power_profile=card.power_profile,
        features=(architecture,),
        properties={
            "subgroup_size": properties["warpSize"],
            "multiprocessors": properties["multiProcessorCount"],
            "max_grid": list(properties["maxGridSize"]),
            "max_block": list(properties["maxThreadsDim"]),
            "max_shared_bytes": properties["sharedMemPerBlockOptin"],
        },
    )


class CudaExecutor:
    def __init__(self, index: int, *, exact_allocations: bool) -> None:
        try:
            cupy.cuda.Device(index).use()
            runtime.deviceSynchronize()
        except RuntimeError as error:
            raise DeviceUnavailable(str(error)) from None
        self.device = describe(index)
        self._on_device = _separate_allocations if exact_allocations else _one_allocation
        self._functions: dict[object, Any] = {}

    def missing_features(self, kernel: Kernel) -> list[str]:
        return nvrtc.missing_features(kernel, self.device.architecture)

    def run(self, call: Call) -> None:
        if call.declared.kernel.source is None:
            self._run_callable(call)
            return
        staging = Staging(call)
        functions = [self._function(call, step) for step in staging.steps]
        buffers = [arg for step in staging.steps for arg in step.args if isinstance(arg, Buffer)]
        with staging.frame() as data, self._on_device(data, buffers) as pointer_of:
            for function, step in zip(functions, staging.steps, strict=True):
                self._launcher(function, step, pointer_of)()

    def _run_callable(self, call: Call) -> None:
        # Triton and CuPy compile when first called, and again for new shapes, and do not say when.
        with self._on_device(call.data, call.buffers) as pointer_of:
            arrays = _arrays(call, pointer_of)
            with call.compiling(), users_code(fatal=True):
                callables.run(call, arrays, "cuda")

    @contextmanager
    def timer(self, call: Call, *, graphs: bool) -> Iterator[BatchTimer]:
        staging = None if call.declared.kernel.source is None else Staging(call)
        data = staging.content() if staging else call.data
        frames = _upload(data, copies_for(len(data), self.device))
        copies = [partial(_pointer_in, frame) for frame in frames]
        with users_code(fatal=True), _synchronised():
            if staging:
                steps = [(self._function(call, step), step) for step in staging.steps]
                launches = ([self._launcher(*step, pointer_of) for step in steps] for pointer_of in copies)
                yield GraphTimer([partial(_in_order, of_copy) for of_copy in launches])
                return
            with call.compiling():
                calls = [callables.timed(call, _arrays(call, pointer_of)) for pointer_of in copies]
                calls[0]()
                uses_torch = call.declared.kernel.arrays == "torch"
                graph_timer = TorchGraphTimer(calls) if uses_torch else GraphTimer(calls)
                # A check's results are not in the frame, where a graph could be seen to write them.
                can_verify = uses_torch or call.declared.check is None
                out = next(buffer for buffer in reversed(call.buffers) if buffer.role != "in")
                timer: BatchTimer = EventTimer(calls)
                if graphs and can_verify and graph_timer.can_capture(frames[0], data, out):
                    timer = graph_timer
                elif graphs and (queued := QueuedEventTimer(calls)).can_queue():
                    timer = queued
            yield timer

    def _function(self, call: Call, step: ResolvedLaunch) -> Any:
        kernel = call.declared.kernel
        entry, target = step.entry or kernel.name, nvrtc.nvrtc_target(kernel, self.device.architecture)
        key = (step.source, entry, target, step.defines, kernel.options)
        if key not in self._functions:
            with call.compiling():
                compiled = nvrtc.compile_source(
                    step.source, entry, architecture=target, defines=step.defines, options=kernel.options
                )
                module = cupy.cuda.function.Module()
                module.load(compiled.cubin)
                self._functions[key] = module.get_function(compiled.symbol)
        return self._functions[key]

    def _launcher(self, function: Any, step: ResolvedLaunch, pointer_of: Pointers) -> Callable[[], None]:
        limits = self.device.properties
        if step.block is None:
            raise KernelFault("launch_error", "a CUDA launch needs block=")
        check_grid(step.grid, limits["max_grid"])
        check_grid(step.block, limits["max_block"], "block")
        max_shared_bytes = limits["max_shared_bytes"]
        if step.shared_bytes > max_shared_bytes:
            message = f"wants {step.shared_bytes} bytes of shared memory; the card has {max_shared_bytes}"
            raise KernelFault("launch_error", message)
        args = tuple(np.uint64(pointer_of(arg).ptr) if isinstance(arg, Buffer) else arg for arg in step.args)
        _check_arguments(function, args)
        return partial(_launch, function, step, args)


def _launch(function: Any, step: ResolvedLaunch, args: Sequence[np.generic]) -> None:
    driver = cupy.cuda.driver
    try:
        if step.shared_bytes > DEFAULT_SHARED_BYTES:
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function.ptr, attribute, step.shared_bytes)
        function(step.grid, step.block, args, shared_mem=step.shared_bytes)
    except driver.CUDADriverError as error:
        message = f"the launch of grid {step.grid}, block {step.block} failed: {error}"
        raise KernelFault("launch_error", message, fatal=True) from None


def _in_order(launches: Sequence[Callable[[], None]]) -> None:
    for launch in launches:
        launch()


def _arrays(call: Call, pointer_of: Pointers) -> list[Any]:
    return [cupy.ndarray(b.shape, b.storage, pointer_of(b), b.byte_strides) for b in call.buffers]


@cache
def _parameter_bytes(function: Any) -> list[int]:
    from cuda.bindings import driver

    sizes: list[int] = []
    try:
        while True:
            info = driver.cuFuncGetParamInfo(function.ptr, len(sizes))  # status, offset, size
            if info[0] != driver.CUresult.CUDA_SUCCESS:
                return sizes
            sizes.append(info[2])
    except RuntimeError:  # drivers before 550 cannot say
        return []


def _check_arguments(function: Any, args: Sequence[np.generic]) -> None:
    """Check sizes, since the driver does not: an int given for a size_t would be half garbage."""
    sizes = _parameter_bytes(function)
    given = [arg.nbytes for arg in args]
    if sizes and given != sizes:
        raise KernelFault("launch_error", f"the kernel's parameters have {sizes} bytes, but args has {given}")


@contextmanager
def _synchronised() -> Iterator[None]:
    """Wait for every stream before and after, so that neither the upload nor the download races."""
    runtime.deviceSynchronize()
    yield
    try:
        runtime.deviceSynchronize()
    except runtime.CUDARuntimeError as error:
        raise KernelFault("crash", str(error), fatal=True) from None


def _upload(data: Array, copies: int) -> list[Any]:
    pool = cupy.get_default_memory_pool()
    if pool.free_bytes() > 1 << 28:
        pool.free_all_blocks()
    try:
        first, *others = cupy.empty((copies, len(data)), np.uint8)
    except cupy.cuda.memory.OutOfMemoryError:
        wanted = copies * len(data) >> 20
        raise InfrastructureError(f"the card has under {wanted} MiB free; is it in use?") from None
    first.set(data)
    for frame in others:
        frame.data.copy_from_device(first.data, len(data))
    return [first, *others]


def _pointer_in(frame: Any, buffer: Buffer) -> Any:
    return frame.data + buffer.first_byte


@contextmanager
def _one_allocation(data: Array, buffers: Sequence[Buffer]) -> Iterator[Pointers]:
    (frame,) = _upload(data, 1)
    with _synchronised():
        yield partial(_pointer_in, frame)
    frame.get(out=data)


@contextmanager
def _separate_allocations(data: Array, buffers: Sequence[Buffer]) -> Iterator[Pointers]:
    """Allocate each array without guard bands, so that compute-sanitizer sees the first stray byte."""
    parts = {buffer: data[buffer.start : buffer.end_of_elements] for buffer in buffers}
    memory = {b: cupy.cuda.MemoryPointer(cupy.cuda.Memory(len(part)), 0) for b, part in parts.items()}
    for buffer, part in parts.items():
        memory[buffer].copy_from_host(part.ctypes.data, len(part))
    with _synchronised():
        yield lambda buffer: memory[buffer] + (buffer.first_byte - buffer.start)
    for buffer, part in parts.items():
        memory[buffer].copy_to_host(part.ctypes.data, len(part))
