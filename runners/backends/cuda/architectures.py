"""CUDA's needs, which are architectures: `sm_75` means that one or any later."""

from gate.engine.declaration import Kernel
from gate.engine.devices import CUDA_ARCHITECTURE
from gate.engine.errors import UsageError


def meets(architecture: str, need: str) -> bool:
    have, wanted = CUDA_ARCHITECTURE.fullmatch(architecture), CUDA_ARCHITECTURE.fullmatch(need)
    if not wanted or not have:
        raise UsageError(
            f"unknown CUDA need {need if have else architecture!r}; name an architecture such as sm_75"
        )
    ours, theirs = int(have[1]), int(wanted[1])
    if wanted[2] == "a":  # features of exactly that architecture
        return ours == theirs
    return ours >= theirs and (wanted[2] != "f" or ours // 10 == theirs // 10)


def missing_features(kernel: Kernel, architecture: str) -> list[str]:
    return [need for need in kernel.needs if not meets(architecture, need)]


def target(kernel: Kernel, architecture: str) -> str:
    """What to compile for. Features of one architecture alone must be asked for by their suffix."""
    suffix = next((need[-1] for need in kernel.needs if need[-1] in "af"), "")
    return architecture.rstrip("af") + suffix
