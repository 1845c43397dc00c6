"""What a backend declares (BackendSpec), and what it does inside a worker (BackendModule, Executor)."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from gate.engine.api.declaration import Kernel
from gate.engine.api.kernel import DeclaredKernel
from gate.engine.api.launch import Buffer, Unsupported
from gate.engine.case import Case
from gate.engine.errors import FaultKind, InfrastructureError
from gate.engine.hardware.devices import Device
from gate.reference.floats import Array
from gate.runners.backends.sampling import BatchTimer
from gate.runners.backends.tracebacks import describe
from gate.runners.system.startup.sitecustomize import was_refused

if TYPE_CHECKING:
    from gate.runners.backends.compiling import CompileCheck

NO_BYTES = np.empty(0, np.uint8)

Compiler = Callable[["CompileCheck"], dict[str, Any]]  # returns the fields of a Compilation


@dataclass(frozen=True)
class Usage:
    """What one compiled function takes, as far as its compiler says. Compilation describes the fields."""

    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    occupancy: int | None = None


@dataclass(frozen=True)
class Sanitizer:
    tool: str
    wrapper: tuple[str, ...]  # the command that the worker runs under
    report_pattern: re.Pattern[str]

    def report_in(self, log: str) -> str | None:
        match = self.report_pattern.search(log)
        return f"{self.tool}: {match[0].replace('=========', '').strip()}" if match else None


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """What a backend can do. The code that runs kernels asks this, and does not test a backend's name."""

    arrays: tuple[str, ...] = ()  # whose arrays a Python callable can get; with none, it takes no callable
    suffixes: tuple[str, ...] = ()  # of the source files that it takes
    canary: str | None = None  # a bundled silu kernel, run after a crash to show that the device still works
    control: Callable[[Device], str] | None = None  # names a bundled Q8_0 matmul kernel to time as a control
    gemm_suite: str = ""  # a module whose kernel "gemm" shows the arithmetic peak of the card
    sanitizer_tools: tuple[str, ...] = ()  # for --sanitizer
    sanitizer: Callable[[str], Sanitizer] | None = None  # given one of those tools
    # What compiles a kernel for an architecture without a device, if anything does.
    offline_compiler: Callable[[Kernel, str], Compiler | None] = lambda kernel, architecture: None
    # What asks a card's own driver for the same figures, if that card gives them.
    card_compiler: Callable[[Device], Compiler | None] = lambda device: None
    pin: Callable[[Device], dict[str, str]] | None = None  # the variables that keep a job to one card
    hide_cards: Mapping[str, str] = field(default_factory=dict)  # the variables that keep it off every card
    vendor: str = ""  # if it is set, `gate devices` leaves the backend out on a machine with no such card
    any_vendor: bool = False  # it reaches every vendor's cards
    # Given the devices that it found: why they are only software, on a machine that has a card.
    software_fallback: Callable[[Sequence[Device]], str | None] | None = None
    restarts_after_fault: bool = False  # every fault ends the kernel's process, though the worker lives on


class BackendModule(Protocol):
    """The supervisor imports it to read SPEC, so it may import a driver only inside its functions.

    `target` is that of the kernel's Route, and is empty except for an adapter.
    """

    SPEC: BackendSpec

    def devices(self, target: Sequence[str]) -> list[Device]:
        """Raises DeviceUnavailable if there is none, and InfrastructureError if looking failed."""

    def open_device(self, target: Sequence[str], index: int, *, sanitized: bool) -> "Executor": ...


class Executor(Protocol):
    """One open device. Its methods raise KernelFault where the kernel is to blame."""

    device: Device

    def missing_features(self, kernel: Kernel) -> list[str]:
        """Name the needs that the device lacks. Raises UsageError for a need that no device has."""

    def run(self, call: "Call") -> None:
        """Run the kernel, wait for the whole device, and leave the resulting frame in `call.data`."""

    def timer(self, call: "Call", *, graphs: bool) -> AbstractContextManager[BatchTimer]:
        """Compile, prepare and upload, so that only the kernel remains to be timed.

        Without `graphs`, a callable is timed as one that no graph can capture, and libggml with its launches.
        """


@runtime_checkable
class ModelExecutor(Protocol):
    """An Executor that can also run a whole model."""

    def model_nodes(self, path: str) -> Iterator[list[tuple[dict[str, Any], dict[str, Array]]]]:
        """Batches of the nodes that it has computed: a description of each, and its arrays."""


class KernelFault(Exception):
    """The kernel's own failure. After a fatal one, the process can no longer be trusted."""

    def __init__(self, kind: FaultKind, message: str, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.kind, self.fatal = kind, fatal


@dataclass(frozen=True)
class Call:
    """One case of one kernel, as an Executor gets it."""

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


def aligned_bytes(count: int, alignment: int = 256) -> Array:
    """Uninitialised bytes, aligned as a device's would be, since CPU kernels run on them in place."""
    if not count:
        return NO_BYTES
    spare = np.empty(count + alignment, np.uint8)
    start = -spare.ctypes.data % alignment
    return spare[start : start + count]
