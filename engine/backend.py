"""What the engine asks of a backend. A backend runs; the engine judges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gate.engine.cases import Case
from gate.engine.declaration import Kernel
from gate.engine.devices import Device
from gate.engine.errors import InfrastructureError
from gate.engine.faults import FaultKind
from gate.engine.frames import Frame
from gate.reference.floats import Array


@dataclass(frozen=True)
class Output:
    data: Array  # the whole frame, as the kernel left it
    variants: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fault:
    """The kernel gave no output. "unsupported" means that it declined this one case."""

    kind: FaultKind
    message: str
    fatal: bool = False  # the kernel's process has ended, and the next case needs a new one


class SlowCompile(InfrastructureError):
    """The time limit for compiling has passed. That depends on the driver and the machine's load."""


class Backend(Protocol):
    device: Device

    def missing_features(self, kernel: Kernel) -> list[str]:
        """Name what the kernel needs and this device lacks."""

    def run(self, kernel: Kernel, case: Case, frame: Frame, *, timeout_s: float) -> Output | Fault:
        """Return the frame once the whole device has finished.

        Leaves `frame` unchanged. A kernel's crash or hang is a Fault;
        an unreachable device raises DeviceUnavailable, and a slow compiler SlowCompile.
        """

    def expect(self, kernel: Kernel, runs: Sequence[tuple[Case, Frame]]) -> None:
        """These will be run next, so the device may start on them while earlier ones are judged.

        It changes no answer. If `run` or `expect` is asked anything else, their outputs are dropped.
        """

    def restart(self) -> None:
        """Forget all that earlier cases left behind."""
