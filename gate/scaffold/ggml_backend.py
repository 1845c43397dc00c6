"""The ggml backend that `gate init` turns on: the best that this machine's cards and compilers allow."""

import shutil
from dataclasses import dataclass

from gate.engine.hardware import cards
from gate.runners.system import hardware


@dataclass(frozen=True)
class GgmlBackend:
    option: str  # CMake's
    compiler: str
    vendors: tuple[str, ...]


# Metal is on by default where it exists.
BACKENDS = (
    GgmlBackend("-DGGML_CUDA=ON", "nvcc", ("NVIDIA",)),
    GgmlBackend("-DGGML_HIP=ON", "hipcc", ("AMD",)),
    GgmlBackend("-DGGML_VULKAN=ON", "glslc", ("NVIDIA", "AMD", "Intel")),
)


def for_this_machine() -> tuple[GgmlBackend | None, list[GgmlBackend]]:
    """The backend to turn on, and all that the cards could run if their compilers were on PATH."""
    vendors = {cards.resolve(card.name).vendor for card in hardware.installed()}
    possible = [backend for backend in BACKENDS if vendors.intersection(backend.vendors)]
    return next((backend for backend in possible if shutil.which(backend.compiler)), None), possible
