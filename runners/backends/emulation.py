"""Running code that was built for 64-bit Arm under qemu-user, on CPUs with several widths of SVE."""

import os
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from gate.engine.errors import DeviceUnavailable
from gate.engine.hardware.devices import Device

QEMU = "qemu-aarch64"
DEBIAN_SYSROOT = Path("/usr/aarch64-linux-gnu")
EM_AARCH64 = 183
_QEMU_USER = re.compile(r"qemu-(?!(?:img|io|nbd|ga|edid)$)(\w+)(?:-static)?")


@dataclass(frozen=True)
class ArmCpu:
    sve_bits: int  # 0 for NEON alone

    @property
    def command(self) -> list[str]:
        """Raises DeviceUnavailable if qemu is not installed."""
        if not (qemu := shutil.which(QEMU)):
            raise DeviceUnavailable(f"it is built for Arm, and {QEMU} is not on PATH (qemu-user on Debian)")
        model = f"max,sve-max-vq={self.sve_bits // 128}" if self.sve_bits else "max,sve=off"
        has_own_sysroot = "QEMU_LD_PREFIX" in os.environ or not DEBIAN_SYSROOT.is_dir()
        return [qemu, "-cpu", model, *([] if has_own_sysroot else ["-L", str(DEBIAN_SYSROOT)])]

    def describe(self, device: Device) -> Device:
        vectors = f"SVE-{self.sve_bits}" if self.sve_bits else "NEON"
        features = ("asimd", "sve", f"sve{self.sve_bits}") if self.sve_bits else ("asimd",)
        device = _emulated(device, f"Arm {vectors}", self.command[0])
        return replace(device, architecture="aarch64", features=tuple(sorted({*device.features, *features})))


SVE_CPUS = (ArmCpu(128), ArmCpu(256), ArmCpu(512))  # as in Graviton 4, Graviton 3 and the A64FX
NEON_CPU = ArmCpu(0)


def needs_emulation(path: Path) -> bool:
    """Whether this is a program or a library for Arm, on a machine that is not."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(20)
        is_for_arm = header.startswith(b"\x7fELF") and int.from_bytes(header[18:], "little") == EM_AARCH64
        return is_for_arm and platform.machine() != "aarch64"
    return False


def guest_of(program: str) -> str:
    """The architecture that a program emulates, if it is qemu-user."""
    return match[1] if (match := _QEMU_USER.fullmatch(Path(program).name)) else ""


def under(qemu: str, device: Device, *, model: str = "") -> Device:
    """The device of code that the project itself starts under qemu. `model` is its `-cpu`."""
    guest = guest_of(qemu)
    return replace(_emulated(device, f"{guest} {model}".strip(), qemu), architecture=guest)


def _emulated(device: Device, name: str, qemu: str) -> Device:
    """Whatever the code says of its device, it must not pass for real hardware."""
    device = replace(device, name=f"Emulated {name}", kind="cpu", uuid="", is_emulated=True)
    return replace(device, driver_family="QEMU", driver_version=_version_of(qemu))


@cache
def _version_of(qemu: str) -> str:
    printed = subprocess.run([qemu, "--version"], capture_output=True, text=True, check=False).stdout
    return match[0] if (match := re.search(r"\d+\.\d+\.\d+", printed)) else ""
