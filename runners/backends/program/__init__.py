"""Kernels in a program of any language, on a backend of any name. docs/programs.md has the protocol."""

from collections.abc import Sequence
from contextlib import closing

from gate.engine.api.program import Program
from gate.engine.errors import DeviceUnavailable, InfrastructureError
from gate.engine.hardware.devices import Device
from gate.runners.backends import identify
from gate.runners.backends.program.executor import ProgramExecutor
from gate.runners.backends.program.process import start


def devices(target: Sequence[str]) -> list[Device]:
    """One process names one device, so the program is started once for each that it counts."""
    program = Program.of(target)
    child, first = start(program, 0)
    child.close()
    further = [_further_device(program, index) for index in range(1, first.count)]
    return [identify(device) for device in (first.device, *further)]


def _further_device(program: Program, index: int) -> Device:
    try:
        child, greeting = start(program, index)
    except DeviceUnavailable as error:  # not to be taken for a machine with no device at all
        raise InfrastructureError(f"it counts device {index}, but there {error}") from None
    with closing(child):
        return greeting.device


def open_device(target: Sequence[str], backend: str, index: int, *, sanitizer: str) -> ProgramExecutor:
    return ProgramExecutor(Program.of(target), index, echo=bool(sanitizer))
