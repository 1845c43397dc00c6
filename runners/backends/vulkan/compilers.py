"""Compile checks of shaders: by the driver of a card that is here, or by RADV for an AMD card that is not.

With RADV_FORCE_FAMILY, Mesa's RADV offers a null device of that family, which compiles and runs nothing.
"""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gate.engine.errors import InfrastructureError
from gate.runners.backends.compiling import CompileCheck
from gate.runners.system.hardware import VULKAN_DRIVER_VARIABLES

if TYPE_CHECKING:
    from gate.runners.backends.vulkan.executor import VulkanExecutor

# Mesa renames a family once its cards are on sale, so the architecture's own name is tried too.
FAMILIES = {
    "gfx600": "tahiti",
    "gfx701": "hawaii",
    "gfx802": "tonga",
    "gfx803": "polaris10",
    "gfx900": "vega10",
    "gfx902": "raven",
    "gfx906": "vega20",
    "gfx90c": "renoir",
    "gfx1010": "navi10",
    "gfx1011": "navi12",
    "gfx1012": "navi14",
    "gfx1030": "navi21",
    "gfx1031": "navi22",
    "gfx1032": "navi23",
    "gfx1033": "vangogh",
    "gfx1034": "navi24",
    "gfx1035": "rembrandt",
    "gfx1100": "navi31",
    "gfx1101": "navi32",
    "gfx1102": "navi33",
    "gfx1103": "phoenix",
}
_DRIVER_FOLDERS = ("/usr/local/share", "/usr/share", "/etc")
_NULL_DEVICE = "Null hardware"  # begins its name. A Mesa that ignores the variable offers a real card instead
_NAME_DEVICE = f"from {__package__}.physical import find_all; print(find_all()[0].device.name)"


def compile_on(index: int, check: CompileCheck) -> dict[str, Any]:
    executor = _executor(index)
    card, missing = executor.device, executor.missing_features(check.declared.kernel)
    return check.result(f"{card.driver_family} {card.driver_version}", card, missing, executor.usages)


def compile_with_radv(check: CompileCheck) -> dict[str, Any]:
    os.environ.update(_radv_variables(check.architecture))  # this worker opens no other Vulkan device
    executor = _executor(0)
    executor.device = replace(executor.device, architecture=check.architecture)
    return compile_on(0, check)


@cache
def _executor(index: int) -> "VulkanExecutor":
    from gate.runners.backends.vulkan import executor, physical

    return executor.VulkanExecutor(physical.find_all()[index], statistics=True)


@cache
def _radv_variables(architecture: str) -> dict[str, str]:
    """RADV aborts on a family that it does not know, so each name is tried in a process of its own."""
    chosen = [
        Path(file) for name in VULKAN_DRIVER_VARIABLES for file in os.environ.get(name, "").split(os.pathsep)
    ]
    installed = [file for folder in _DRIVER_FOLDERS for file in sorted(Path(folder).glob("vulkan/icd.d/*"))]
    files = [file for file in chosen if file.name.startswith("radeon_icd")]
    if not (files := files or [file for file in installed if file.name.startswith("radeon_icd")]):
        raise InfrastructureError("Mesa's RADV is not installed (mesa-vulkan-drivers); it needs no AMD card")
    for family in filter(None, (FAMILIES.get(architecture), architecture)):
        variables = dict.fromkeys(VULKAN_DRIVER_VARIABLES, os.pathsep.join(map(str, files)))
        variables |= {"RADV_FORCE_FAMILY": family, "NODEVICE_SELECT": "1"}
        command = [sys.executable, "-P", "-c", _NAME_DEVICE]
        named = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        if named.stdout.startswith(_NULL_DEVICE):
            return variables
    advice = "to use another Mesa, set VK_DRIVER_FILES to its radeon_icd file"
    raise InfrastructureError(f"this Mesa's RADV offers no null device for {architecture}; {advice}")
