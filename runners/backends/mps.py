"""Apple's GPUs through PyTorch's Metal backend."""

from typing import Any

from gate.engine.hardware.devices import Device
from gate.runners.backends.base import BackendSpec
from gate.runners.backends.pytorch import TorchBackend
from gate.runners.system import hardware


def describe(torch: Any, index: int) -> Device:
    memory = torch.mps.recommended_max_memory()
    name = next((card.name for card in hardware.installed()), "Apple GPU")
    return Device("mps", index, name, "gpu", memory_bytes=memory, max_array_bytes=memory // 2)


BACKEND = TorchBackend("mps", "Apple", "mps", lambda torch: torch.backends.mps.is_built(), describe)
SPEC = BackendSpec(arrays=("torch",), vendor="Apple")
devices, open_device = BACKEND.devices, BACKEND.open_device
