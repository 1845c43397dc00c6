"""Kernels in a program of any language, on a backend of any name.

docs/reference/program-protocol.md has the protocol.
"""

from collections.abc import Sequence

from gate.engine.api.program import Program
from gate.engine.errors import DeviceUnavailable, InfrastructureError
from gate.engine.hardware.devices import Device
from gate.runners.backends import identify
from gate.runners.backends.base import BackendSpec
from gate.runners.backends.program.executor import ProgramExecutor
from gate.runners.backends.program.process import start

SPEC = BackendSpec(restarts_after_fault=True)


def devices(target: Sequence[str]) -> list[Device]:
    """Start the program once for each device that it announces, since a process describes only one."""
    program = Program.of(target)
    child, first = start(program, 0)
    child.close()
    further = [_further_device(program, index) for index in range(1, first.count)]
    return [identify(device) for device in (first.device, *further)]


def _further_device(program: Program, index: int) -> Device:
    try:
        child, handshake = start(program, index)
    except DeviceUnavailable as error:  # not to be taken for a machine with no device at all
        raise InfrastructureError(f"device {index} is announced, but cannot be opened: {error}") from None
    child.close()
    return handshake.device


def open_device(target: Sequence[str], index: int, *, sanitized: bool) -> ProgramExecutor:
    return ProgramExecutor(Program.of(target), index, echo=sanitized)
