"""An exception or a crash in few words: the user's file and line, and the cause.

What a backend provides inside a worker.
"""

import inspect
import re
import signal
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import gate.engine
import gate.runners
from gate.engine.api.declaration import Kernel
from gate.engine.api.kernel import DeclaredKernel
from gate.engine.api.launch import Buffer, Unsupported
from gate.engine.case import Case
from gate.engine.errors import FaultKind, InfrastructureError, UsageError
from gate.engine.hardware.devices import Device
from gate.reference.floats import Array
from gate.runners.backends.sampling import RotatingBuffers
from gate.runners.system.startup.sitecustomize import was_refused

_NOT_THE_USERS = (
    "<",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(package.__file__ or "").parent) for package in (gate.engine, gate.runners)),
    gate.__file__,
)


NO_BYTES = np.empty(0, np.uint8)


def describe(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    if isinstance(error, UsageError):  # gate's own line would not help the user
        return f"{_place(theirs)}{error}"
    return f"{_place(theirs or frames)}{type(error).__name__}: {error}".removesuffix(": ")


def _place(frames: list[traceback.FrameSummary]) -> str:
    return f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def last_words(log: str) -> str:
    """The user's line from Python's crash dump, and the last that the process printed before it."""
    printed, _, dump = log.partition("Fatal Python error")
    frames = re.findall(r'File "(.*)", line (\d+)', dump)
    places = [f" at {file}:{line}" for file, line in frames if not file.startswith(_NOT_THE_USERS)]
    return "".join(places[:1] + [f"\n{line[:300]}" for line in printed.strip().splitlines()[-3:]])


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


def aligned_bytes(count: int, alignment: int = 256) -> Array:
    """CPU kernels run on the received bytes in place, so those are aligned as a device's would be."""
    if not count:
        return NO_BYTES
    spare = np.empty(count + alignment, np.uint8)
    start = -spare.ctypes.data % alignment
    return spare[start : start + count]
