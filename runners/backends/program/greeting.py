"""Starting a program, and reading which device it runs on."""

import re
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import cast, get_args

import psutil

from gate.engine import cards
from gate.engine.devices import Device, DeviceKind
from gate.engine.errors import DeviceUnavailable, InfrastructureError, unknown
from gate.engine.programs import Program
from gate.runners.backends.cpu import cpu_model
from gate.runners.backends.program.child import Child, ProtocolError, quoted

VERSION = 1
MAX_DEVICES = 64
MAX_NAME_CHARS = 200
UNSTATED_GPU_BYTES = 1 << 30

_NAMES = ("device", "kind", "architecture", "driver", "driver_version", "compiler", "uuid")
_KEYS = (*_NAMES, "features", "memory_bytes", "max_array_bytes", "devices")
_PROCESSOR = re.compile(
    r"\b(?:CPU|Processor|Xeon|EPYC|Ryzen|Threadripper|Athlon|Celeron|Pentium|Neoverse|Cortex|pthread)\b"
    r"|\bCore(?:\(TM\))? (?:i\d|Ultra)",
    re.I,
)
# Integrated graphics may be named after the processor that they are part of.
_GRAPHICS = re.compile(r"\b(?:GPU|RADV|radeonsi)\b", re.I)


@dataclass(frozen=True)
class Handshake:
    device: Device
    count: int  # of the devices that the program can reach


def start(program: Program, index: int, *, echo: bool = False) -> tuple[Child, Handshake]:
    """Raises DeviceUnavailable only if the program says that it has no device, and otherwise Outage."""
    with ExitStack() as stack:
        child = stack.enter_context(closing(Child(program, index, echo=echo)))
        try:
            said = _read(child, program)
            greeting = Handshake(_device(said, program, index), _number(said, "devices", 1, MAX_DEVICES))
        except ProtocolError as error:
            raise InfrastructureError(
                f"{program.name} did not greet: it {error}{child.last_words()}"
            ) from None
        except TimeoutError:
            raise InfrastructureError(
                f"{program.name} did not greet within {program.greeting_timeout_s:g} s "
                f"(does it flush its standard output?){child.last_words()}"
            ) from None
        stack.pop_all()
    return child, greeting


def _read(child: Child, program: Program) -> dict[str, str]:
    deadline = time.monotonic() + program.greeting_timeout_s
    first = child.read_line(deadline)
    if version := re.fullmatch(r"gate (\d{1,9})", first):
        if int(version[1]) != VERSION:
            raise ProtocolError(
                f"speaks version {version[1]} of the protocol, and this gate speaks {VERSION}"
            )
    else:
        raise ProtocolError(f"began with {quoted(first)}, not 'gate {VERSION}'")
    said: dict[str, str] = {}
    while (line := child.read_line(deadline)) != "ready":
        key, _, value = line.partition(" ")
        if key == "no_device":
            raise DeviceUnavailable(f"{program.name} has no device" + (f": {value}" if value else ""))
        if key not in _KEYS:
            raise ProtocolError(f"sent an {unknown('key', key[:80], _KEYS)}")
        if key in said:
            raise ProtocolError(f"sent {key} twice")
        if not value.isprintable() or "\ufffd" in value or (key in _NAMES and len(value) > MAX_NAME_CHARS):
            raise ProtocolError(
                f"sent {quoted(line)}; {key} takes up to {MAX_NAME_CHARS} characters of plain UTF-8"
            )
        said[key] = value.strip()
    return said


def _device(said: dict[str, str], program: Program, index: int) -> Device:
    if said.get("kind") not in get_args(DeviceKind):
        raise ProtocolError("must send 'kind gpu', 'kind cpu' or 'kind software'")
    name = said.get("device") or (cpu_model() if said["kind"] == "cpu" else "")
    if not name:
        raise ProtocolError("must name its device, as in 'device AMD Radeon RX 7900 XTX'")
    kind = kind_of(name, cast(DeviceKind, said["kind"]))
    memory = _number(
        said, "memory_bytes", UNSTATED_GPU_BYTES if kind == "gpu" else psutil.virtual_memory().total
    )
    return Device(
        program.backend,
        index,
        name,
        kind,
        memory_bytes=memory,
        max_array_bytes=_number(said, "max_array_bytes", memory),
        uuid=said.get("uuid", ""),
        architecture=said.get("architecture", ""),
        driver_family=said.get("driver", ""),
        driver_version=said.get("driver_version", ""),
        compiler=said.get("compiler", ""),
        via=re.sub(r"[^\w.+-]", "_", program.name.lower(), flags=re.A)[:60] or "program",
        features=tuple(sorted(set(said.get("features", "").split()))),
    )


def kind_of(name: str, claimed: DeviceKind) -> DeviceKind:
    """Runtimes fall back on the CPU without a word, so a device's name outweighs the claim."""
    if cards.resolve(name).vendor == "software":
        return "software"
    return "cpu" if _PROCESSOR.search(name) and not _GRAPHICS.search(name) else claimed


def _number(said: dict[str, str], key: str, default: int, most: int = 1 << 62) -> int:
    if key not in said:
        return default
    if not re.fullmatch(r"[0-9]{1,19}", said[key]) or not 1 <= int(said[key]) <= most:
        raise ProtocolError(f"sent {key} {quoted(said[key])}, which is not a whole number from 1 to {most:,}")
    return int(said[key])
