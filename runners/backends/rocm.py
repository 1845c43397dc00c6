"""AMD cards through PyTorch's ROCm build, which calls them "cuda". HIP sources are only compiled."""

from typing import Any

from gate.engine.api.declaration import Kernel
from gate.engine.hardware.devices import AMD_ARCHITECTURE, Device
from gate.runners.backends import hiprtc, triton_compiler
from gate.runners.backends.base import BackendSpec, Compiler
from gate.runners.backends.pytorch import TorchBackend


def describe(torch: Any, index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    architecture = properties.gcnArchName.partition(":")[0]  # its options follow, as in gfx90a:xnack-
    return Device(
        "rocm",
        index,
        properties.name,
        "gpu",
        memory_bytes=properties.total_memory,
        max_array_bytes=properties.total_memory,
        architecture=architecture,
        features=(architecture,),
        properties={"multiprocessors": properties.multi_processor_count},
    )


def _offline_compiler(kernel: Kernel, architecture: str) -> Compiler | None:
    if not AMD_ARCHITECTURE.fullmatch(architecture):
        return None
    return hiprtc.compile_for if kernel.source else triton_compiler.compile_for


BACKEND = TorchBackend("rocm", "AMD", "cuda", lambda torch: bool(torch.version.hip), describe)
SPEC = BackendSpec(arrays=("torch",), suffixes=(".hip",), offline_compiler=_offline_compiler, vendor="AMD")
devices, open_device = BACKEND.devices, BACKEND.open_device
