"""What a backend provides inside a worker."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from gate.engine.cases import Case
from gate.engine.context import Unsupported
from gate.engine.declaration import Kernel
from gate.engine.devices import Device
from gate.engine.errors import InfrastructureError
from gate.engine.faults import FaultKind
from gate.engine.launch import Buffer
from gate.engine.suite import DeclaredKernel
from gate.reference.floats import Array
from gate.runners.backends.sampling import RotatingBuffers
from gate.runners.checkouts.startup.sitecustomize import was_refused
from gate.runners.tracebacks import describe


class KernelFault(Exception):
    """The kernel's own failure. After a fatal one, the process can no longer be trusted."""

    def __init__(self, kind: FaultKind, message: str, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.kind, self.fatal = kind, fatal


@dataclass(frozen=True)
class Call:
    declared: DeclaredKernel
    case: Case
    buffers: tuple[Buffer, ...]
    data: Array  # the frame, on the host
    compiling: Callable[[], AbstractContextManager[None]]  # inside this, the compile time limit applies

    def prepared(self, inputs: Sequence[Any]) -> list[Any]:
        """Pass as many inputs through `prepare` as it has parameters for."""
        prepare = self.declared.prepare
        if prepare is None:
            return list(inputs)
        count = len(inputs)
        while count > 1 and not _takes(prepare, 1 + count):
            count -= 1
        result = prepare(self.case, *inputs[:count])
        replaced = [result] if count == 1 else result
        if result is None or not isinstance(replaced, list | tuple) or len(replaced) != count:
            raise TypeError(f"prepare takes {count} array(s) and must return as many")
        return [*replaced, *inputs[count:]]

    def bound(self, arrays: Sequence[Any]) -> Callable[[], object]:
        """A kernel that is a Python callable, with its prepared inputs and `out`."""
        return partial(self.declared.function, self.case, *self.prepared(arrays[:-1]), arrays[-1])


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


@contextmanager
def users_code(kind: FaultKind = "crash", *, fatal: bool = False) -> Iterator[None]:
    """Blame the kernel for any exception."""
    try:
        yield
    except Unsupported as declined:
        raise KernelFault("unsupported", str(declined) or "the kernel declined the case") from None
    except (InfrastructureError, KernelFault):
        raise
    except BaseException as error:
        if was_refused(error):
            raise InfrastructureError(describe(error)) from None
        raise KernelFault(kind, describe(error), fatal=fatal) from None


class Executor(Protocol):
    device: Device

    def missing_features(self, kernel: Kernel) -> list[str]:
        """Name the needs that the device lacks. Raises UsageError for a need that no device has."""

    def run(self, call: Call) -> None:
        """Run the kernel, wait for the whole device, and leave the resulting frame in `call.data`."""

    def ring(self, call: Call, *, graphs: bool) -> AbstractContextManager[RotatingBuffers]:
        """Compile, prepare and upload, so that only the kernel remains to be timed.

        Without `graphs`, a callable is timed as one that no graph can capture.
        """


class BackendModule(Protocol):
    """`target` is that of the kernel's Route."""

    def devices(self, target: Sequence[str]) -> list[Device]:
        """At least one device. Raises DeviceUnavailable if there is none, and Outage if looking failed."""

    def open_device(self, target: Sequence[str], backend: str, index: int, *, sanitizer: str) -> Executor: ...
