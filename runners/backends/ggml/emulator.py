"""Where a libggml build is loaded: into this process, or if it is built for Arm, into one under qemu.

The two processes map one block of memory at the same address. It holds ggml's contexts, so gate reads and
writes a tensor's struct as it does in its own process. Whatever else a call needs is copied through it.
"""

import ctypes
import mmap
import os
import shutil
import signal
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from ctypes import c_char_p, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from gate.engine.errors import DeviceUnavailable, InfrastructureError
from gate.runners.backends.base import KernelFault
from gate.runners.backends.emulation import ArmCpu
from gate.runners.backends.tracebacks import ending

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
STAGING_BYTES, CONTEXT_BYTES, CONTEXTS = 8 << 20, 1 << 20, 8
MAX_FLOATS, MAX_INTEGERS = 8, 20  # as in guest.c
_SHARED_BYTES = STAGING_BYTES + CONTEXTS * CONTEXT_BYTES
_ADDRESSES = count(0x2000_0000_0000, _SHARED_BYTES)  # far from where Linux or qemu put anything
_COPY_ENDED = 0x6761_7465_656E_6421  # no pointer or size


class _CopyEnded(Exception):
    """The copy that `Emulator.forked` made has exited or crashed."""


class ThisProcess:
    pid: int | None = None

    def open(self, path: Path) -> Any:
        """Raises OSError."""
        return ctypes.CDLL(str(path))

    def function_at(self, address: int, restype: Any, *argtypes: Any) -> Any:
        return ctypes.CFUNCTYPE(restype, *argtypes)(address)

    def pointer_at(self, address: int) -> int | None:
        return c_void_p.from_address(address).value

    def text_at(self, address: int) -> bytes:
        return ctypes.string_at(address)

    def forked(self) -> AbstractContextManager[None]:
        """Enter this in a forked worker, so that its calls cannot touch the original's libggml."""
        return nullcontext()


class Emulator:
    """It has the methods of ThisProcess. If the process dies, each raises KernelFault."""

    def __init__(self, cpu: ArmCpu) -> None:
        qemu, (shared, self._staging) = cpu.command, _map_shared()
        self.free_contexts = [self._staging + STAGING_BYTES + n * CONTEXT_BYTES for n in range(CONTEXTS)]
        (requests, self._requests), (self._replies, replies) = os.pipe(), os.pipe()
        self._log = os.memfd_create("gate-log")
        with tempfile.TemporaryDirectory() as folder:
            passed = (requests, replies, shared)
            command = [*qemu, _build_guest(Path(folder)), *map(str, (*passed, self._staging, _SHARED_BYTES))]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stderr=self._log, pass_fds=passed
            )
            for descriptor in passed:
                os.close(descriptor)
            try:
                functions = struct.unpack("9Q", self._reply(72))
            except KernelFault as fault:
                advice = "if Arm's C library is not in /usr/aarch64-linux-gnu, set QEMU_LD_PREFIX"
                raise InfrastructureError(f"{fault}; {advice}") from None
        self.pid: int | None = self._process.pid
        self._dlopen, self._dlerror, self._dlsym, self._memcpy, self._strlen = functions[:5]
        self._malloc, self._free, self._lend, self._exit = functions[5:]

    def open(self, path: Path) -> Any:
        if not (handle := self.call(self._dlopen, os.fsencode(path), os.RTLD_NOW)):
            raise OSError(self.text_at(self.call(self._dlerror)).decode(errors="replace"))
        return _GuestLibrary(self, handle)

    def function_at(self, address: int, restype: Any, *argtypes: Any) -> Any:
        return _GuestFunction(self, address, restype, argtypes)

    def pointer_at(self, address: int) -> int | None:
        self.call(self._memcpy, self._staging, address, 8)
        return c_void_p.from_address(self._staging).value

    def text_at(self, address: int) -> bytes:
        size = min(self.call(self._strlen, address), STAGING_BYTES)
        self.call(self._memcpy, self._staging, address, size)
        return ctypes.string_at(self._staging, size)

    @contextmanager
    def forked(self) -> Iterator[None]:
        self.call(self._lend, _COPY_ENDED)
        try:
            yield
        except _CopyEnded:
            os.kill(os.getpid(), signal.SIGKILL)  # as it would have died with a libggml of its own
        finally:
            with suppress(_CopyEnded):
                self.call(self._exit, 0)

    def symbol(self, handle: int, name: str) -> int:
        return self.call(self._dlsym, handle, name.encode())

    def send(self, function: Any, tensor: Any, data: int, offset: int, nbytes: int) -> None:
        """Call ggml_backend_tensor_set with bytes of this process, in one piece, as repacking needs."""
        copy = self.call(self._malloc, nbytes)
        for start in range(0, nbytes, STAGING_BYTES):
            ctypes.memmove(self._staging, data + start, size := min(STAGING_BYTES, nbytes - start))
            self.call(self._memcpy, copy + start, self._staging, size)
        function(tensor, copy, offset, nbytes)
        self.call(self._free, copy)

    def receive(self, function: Any, tensor: Any, data: int, offset: int, nbytes: int) -> None:
        for start in range(0, nbytes, STAGING_BYTES):
            function(tensor, self._staging, offset + start, size := min(STAGING_BYTES, nbytes - start))
            ctypes.memmove(data + start, self._staging, size)

    def call(self, function: int, *arguments: int | float | bytes) -> int:
        """Bytes are passed by their address, which is how Arm passes a large struct too."""
        floats, integers, free = [], [], self._staging
        for argument in arguments:
            if isinstance(argument, float):
                floats.append(argument)
            elif isinstance(argument, bytes):
                ctypes.memmove(free, argument + b"\0", len(argument) + 1)
                integers.append(free)
                free += len(argument) // 8 * 8 + 8
            else:
                integers.append(argument % 2**64)
        padded = [
            *floats,
            *[0] * (MAX_FLOATS - len(floats)),
            *integers,
            *[0] * (MAX_INTEGERS - len(integers)),
        ]
        if self._process.returncode is None:
            os.write(self._requests, struct.pack(f"Q{MAX_FLOATS}f{MAX_INTEGERS}Q", function, *padded))
        if (result := int.from_bytes(self._reply(8), "little")) == _COPY_ENDED:
            raise _CopyEnded
        return result

    def _reply(self, nbytes: int) -> bytes:
        if reply := os.read(self._replies, nbytes):
            return reply
        status, end = self._process.wait(), os.fstat(self._log).st_size
        lines = os.pread(self._log, 2000, max(end - 2000, 0)).decode(errors="replace").splitlines()
        details = [line for line in lines[-4:] if not line.startswith("qemu: uncaught")]
        raise KernelFault(
            "crash", "\n".join([f"the emulated process {ending(status)}", *details]), fatal=True
        )


def _map_shared() -> tuple[int, int]:
    """Its descriptor and its address. Python's mmap cannot be given an address."""
    os.ftruncate(descriptor := os.memfd_create("gate-ggml"), _SHARED_BYTES)
    map_at = ctypes.CDLL(None).mmap
    map_at.restype, map_at.argtypes = c_void_p, [c_void_p, c_size_t, c_int, c_int, c_int, ctypes.c_long]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    return descriptor, map_at(next(_ADDRESSES), _SHARED_BYTES, access, mmap.MAP_SHARED, descriptor, 0)


def _build_guest(folder: Path) -> str:
    if not shutil.which(CROSS_COMPILER):
        raise DeviceUnavailable(
            f"it is built for Arm, and {CROSS_COMPILER} is not on PATH to build gate's loader"
        )
    program, source = str(folder / "guest"), Path(__file__).with_name("guest.c")
    built = subprocess.run([CROSS_COMPILER, source, "-o", program, "-ldl"], capture_output=True, text=True)
    if built.returncode:
        raise InfrastructureError(f"{CROSS_COMPILER} could not build gate's loader: {built.stderr[-500:]}")
    return program


@dataclass
class _GuestFunction:
    """Like a function of ctypes."""

    emulator: Emulator
    address: int
    restype: Any = c_int
    argtypes: Sequence[Any] = ()

    def __call__(self, *arguments: Any) -> Any:
        result = self.emulator.call(self.address, *map(_plain, arguments))
        if self.restype is c_char_p:
            return self.emulator.text_at(result) if result else None
        if self.restype is ctypes.c_bool:
            return bool(result & 0xFF)
        return self.restype and self.restype(result).value


def _plain(argument: Any) -> int | float | bytes:
    argument = getattr(argument, "_obj", argument)  # what ctypes.byref was given
    argument = getattr(argument, "_as_parameter_", argument)
    if isinstance(argument, ctypes.Array | ctypes.Structure):
        return bytes(argument)
    if isinstance(argument, c_float):
        return argument.value
    plain: int | bytes | None = getattr(argument, "value", argument)
    return plain or 0


class _GuestLibrary:
    """Like ctypes.CDLL."""

    def __init__(self, emulator: Emulator, handle: int) -> None:
        self._emulator, self._handle = emulator, handle

    def __getitem__(self, name: str) -> _GuestFunction:
        if not (address := self._emulator.symbol(self._handle, name)):
            raise AttributeError(name)
        return _GuestFunction(self._emulator, address)

    def __getattr__(self, name: str) -> _GuestFunction:
        setattr(self, name, function := self[name])
        return function
