"""The suite that `gate run` uses when a project has none."""

from gate.kernels.cpu import declarations as cpu
from gate.kernels.cuda import declarations as cuda
from gate.kernels.vulkan import declarations as vulkan

__all__ = ["cpu", "cuda", "vulkan"]
