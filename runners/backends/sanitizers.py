"""Running a device's worker under compute-sanitizer or the Vulkan validation layer."""

import re
import shutil
from dataclasses import dataclass

from gate.engine.errors import DeviceUnavailable

TOOLS = ("memcheck", "racecheck", "synccheck", "validation")
VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
SLOWDOWN = 20  # time limits are multiplied by this

_CUDA_REPORT = re.compile(
    r"^========= (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )(\S.*(?:\n=========  +\S.*){0,3})", re.M
)
_VULKAN_REPORT = re.compile(r"Validation Error: .*(?:\n[^\n]+)?")


@dataclass(frozen=True)
class Sanitizer:
    tool: str
    wrapper: tuple[str, ...]
    pattern: re.Pattern[str]

    def report_in(self, log: str) -> str | None:
        found = self.pattern.search(log)
        return f"{self.tool}: {found[0].replace('=========', '').strip()}" if found else None


def tool_in(report: str) -> str:
    return report.partition(":")[0]


def sanitizer_for(backend: str, tool: str) -> Sanitizer | None:
    """Any tool means the validation layer on Vulkan, and "validation" means memcheck on CUDA."""
    backend = backend.removeprefix("ggml-")
    if not tool or backend not in ("cuda", "vulkan"):
        return None
    if backend == "vulkan":
        return Sanitizer("validation", ("env", f"VK_INSTANCE_LAYERS={VALIDATION_LAYER}"), _VULKAN_REPORT)
    if not (program := shutil.which("compute-sanitizer")):
        raise DeviceUnavailable("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    tool = "memcheck" if tool == "validation" else tool
    # Libraries probe the driver with calls that are meant to fail, and our own backend checks its calls.
    api_errors = ("--report-api-errors", "no")
    return Sanitizer(
        tool,
        (program, "--target-processes", "all", "--tool", tool, "--show-backtrace", "no", *api_errors),
        _CUDA_REPORT,
    )
