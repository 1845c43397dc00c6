"""Running one case in a program: a request, the shared frame, and a reply."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass

from gate.engine.api.declaration import Kernel
from gate.engine.api.launch import variant
from gate.engine.api.program import Program
from gate.engine.case import op_label
from gate.engine.errors import DeviceUnavailable, FaultKind, InfrastructureError
from gate.engine.hardware.devices import CUDA_ARCHITECTURE, Device
from gate.runners.backends import identify
from gate.runners.backends.base import Call, KernelFault
from gate.runners.backends.cuda import nvrtc
from gate.runners.backends.program.process import Child, ProtocolError, quoted, start

MAX_PHASE_LINES = 1000  # in one reply

_FAULTS: dict[str, FaultKind] = {"failed": "launch_error", "compile_error": "compile_error"}
_REPLIES = ("done", "unsupported", "error", *_FAULTS)


class ProgramExecutor:
    def __init__(self, program: Program, index: int, *, echo: bool) -> None:
        self._program, self._echo = program, echo
        child, handshake = start(program, index, echo=echo)
        self._child: Child | None = child
        self._first_device = handshake.device
        self.device = identify(handshake.device)
        self._requests = 0
        self.seconds, self.timed_itself = 0.0, False  # of the last case

    def missing_features(self, kernel: Kernel) -> list[str]:
        features = {name.lower() for name in (*self.device.features, self.device.architecture)}
        unlisted = [need for need in kernel.needs if need.lower() not in features]
        return [need for need in unlisted if not _meets_as_cuda(self.device.architecture, need.lower())]

    def run(self, call: Call) -> None:
        child = self._child or self._restart(call)
        try:
            word, text = self._exchange(child, call)
        except ProtocolError as error:
            message = f"the program {error}{child.log_tail()}"
            self.close()
            if error.killed:
                raise InfrastructureError(f"{message}; the machine may be out of memory") from None
            raise KernelFault("crash", message) from None
        if word == "done":
            for name in text.split():
                variant(name)
            return
        message = text or f"the program replied '{word}' and gave no reason"
        if word == "unsupported":
            raise KernelFault("unsupported", message)
        message += child.log_tail()
        self.close()  # a device error can outlast its case
        raise InfrastructureError(message) if word == "error" else KernelFault(_FAULTS[word], message)

    def timer(self, call: Call, *, graphs: bool) -> AbstractContextManager["_ProgramTimer"]:
        return nullcontext(_ProgramTimer(self, call))

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None

    def _restart(self, call: Call) -> Child:
        """Start the program again. The worker stays, since it has run none of the program's code."""
        with call.compiling():  # starting is no part of the case's time
            child, handshake = start(self._program, self.device.index, echo=self._echo)
        if _identity(handshake.device) != _identity(self._first_device):
            child.close()
            raise DeviceUnavailable(f"{handshake.device.name} has taken the place of {self.device.name}")
        self._child = child
        return child

    def _exchange(self, child: Child, call: Call) -> tuple[str, str]:
        self._requests += 1
        child.shared.write(call.data)
        began = time.perf_counter()
        child.send(request(self._requests, call))
        line = _reply(child, call)
        self.seconds, self.timed_itself = time.perf_counter() - began, line.startswith("seconds ")
        if self.timed_itself:
            self.seconds, line = _seconds(line), _reply(child, call)
        word, number, text = [*line.split(" ", 2), "", ""][:3]
        if word not in _REPLIES:
            raise ProtocolError(f"sent {quoted(line)}, which is no reply; logs belong on standard error")
        if number != str(self._requests):
            raise ProtocolError(f"sent {quoted(line)}, which does not repeat the number of the request")
        if word == "done" and not child.shared.read_into(call.data):
            sizes = f"from {len(call.data):,} to {child.shared.nbytes:,} bytes"
            raise ProtocolError(f"changed the size of the shared file {sizes}")
        return word, text.strip()


@dataclass(frozen=True)
class _ProgramTimer:
    """Times one request for each sample. A program holds its own buffers, so gate cannot rotate them."""

    executor: ProgramExecutor
    call: Call
    max_calls = 1  # a round trip may cost far more than the time that the program reports

    @property
    def method(self) -> str:
        return "the program's own clock" if self.executor.timed_itself else "wall clock around the request"

    def seconds(self, batches: Sequence[range]) -> list[float]:
        return [sum(self._once() for _ in batch) for batch in batches]

    def _once(self) -> float:
        self.executor.run(self.call)
        return self.executor.seconds


def _seconds(line: str) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(line.removeprefix("seconds "))) < math.inf:
            return seconds
    raise ProtocolError(f"sent {quoted(line)}, which is not a time above zero")


def _identity(device: Device) -> tuple[str, ...]:
    return device.name, device.kind, device.uuid, device.driver_version


def request(number: int, call: Call) -> str:
    case = call.case
    lines = [
        f"run {number}",
        f"kernel {call.declared.kernel.name}",
        f"op {op_label(case.op)}",
        f"type {case.type}",
        f"frame {len(call.data)}",
        *(f"dim {name} {size}" for name, size in case.shape.items()),
        *(f"param {name} {' '.join(str(value).split())}" for name, value in case.params.items()),
    ]
    for buffer in call.buffers:
        shape = " ".join(map(str, buffer.shape))
        lines.append(
            f"array {buffer.name} {buffer.dtype} {buffer.first_byte} {buffer.stride} {shape}".rstrip()
        )
        if buffer.view_strides:
            lines.append(f"strides {buffer.name} {' '.join(map(str, buffer.strides))}")
    return "\n".join(lines) + "\nend\n"


def _reply(child: Child, call: Call) -> str:
    """The first line that does not just say which time limit applies."""
    with ExitStack() as phase:
        for _ in range(MAX_PHASE_LINES):
            line = child.read_line()
            if line not in ("compiling", "running"):
                return line
            phase.close()
            if line == "compiling":
                phase.enter_context(call.compiling())
    raise ProtocolError(f"sent 'compiling' or 'running' {MAX_PHASE_LINES} times, and no reply")


def _meets_as_cuda(architecture: str, need: str) -> bool:
    """A need such as sm_75 is met by every later architecture too."""
    return all(map(CUDA_ARCHITECTURE.fullmatch, (architecture, need))) and nvrtc.meets(architecture, need)
