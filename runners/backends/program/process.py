"""A program's process: starting it, its handshake, its pipes, and the file that holds the frame."""

import os
import re
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import cast, get_args

import psutil

from gate.engine.api.program import Program
from gate.engine.errors import DeviceUnavailable, InfrastructureError, unknown
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device, DeviceKind
from gate.reference.floats import Array
from gate.runners.backends import emulation
from gate.runners.backends.cpu import cpu_model
from gate.runners.backends.tracebacks import ending

VERSION = 1  # of the protocol
MAX_DEVICES = 64
MAX_NAME_CHARS = 200
MAX_LINE_BYTES = 8192
DEFAULT_GPU_BYTES = 1 << 30  # for a program that does not state its card's memory
CHUNK_BYTES = 1 << 26  # macOS refuses a transfer of 2 GiB
READ_BYTES = 64 << 10
LAST_LINES = 5
POLL_S = 0.05
EXIT_WAIT_S = 2.0

# This leads the program's process group. Its input closes when the worker ends, even by SIGKILL.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")
_NAMES = ("device", "kind", "architecture", "driver", "driver_version", "compiler", "uuid")
_KEYS = (*_NAMES, "features", "memory_bytes", "max_array_bytes", "devices")
_CPU_NAME = re.compile(
    r"\b(?:CPU|Processor|Xeon|EPYC|Ryzen|Threadripper|Athlon|Celeron|Pentium|Neoverse|Cortex|pthread)\b"
    r"|\bCore(?:\(TM\))? (?:i\d|Ultra)",
    re.I,
)
# Integrated graphics may be named after the CPU that they are part of.
_GPU_NAME = re.compile(r"\b(?:GPU|RADV|radeonsi)\b", re.I)


class SharedFile:
    """The file that holds the frame. It has no name, so nothing is left however its processes end.

    gate never maps it: a program that cut it short would then kill the worker with SIGBUS.
    """

    def __init__(self) -> None:
        try:
            self.descriptor = os.memfd_create("gate-frame")
        except (AttributeError, OSError):  # only Linux and FreeBSD have it
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())

    @property
    def nbytes(self) -> int:
        return os.fstat(self.descriptor).st_size

    def write(self, frame: Array) -> None:
        done = 0
        try:
            os.ftruncate(self.descriptor, len(frame))
            while done < len(frame):
                done += os.pwrite(self.descriptor, frame.data[done : done + CHUNK_BYTES], done)
        except OSError as error:
            raise InfrastructureError(f"cannot share {len(frame):,} bytes: {error.strerror}") from None

    def read_into(self, frame: Array) -> bool:
        """False if the file no longer has the frame's size."""
        done = 0
        while done < len(frame):
            if not (count := os.preadv(self.descriptor, [frame.data[done : done + CHUNK_BYTES]], done)):
                return False
            done += count
        return self.nbytes == len(frame)

    def close(self) -> None:
        os.close(self.descriptor)


class ProtocolError(Exception):
    """The program broke the protocol. The message continues "the program ..."."""

    def __init__(self, message: str, *, killed: bool = False) -> None:
        super().__init__(message)
        self.killed = killed  # from outside, as when the machine runs out of memory


def quoted(text: str | bytes) -> str:
    return ascii(text[:80]).removeprefix("b") + ("..." if len(text) > 80 else "")


class Child:
    """A running program. Only the last few kilobytes of its standard error are kept."""

    def __init__(self, program: Program, index: int, *, echo: bool = False) -> None:
        """With `echo`, its standard error also reaches the worker's, where sanitizers' reports are read."""
        self._echo = echo
        self._unread, self._log = b"", b""
        with ExitStack() as stack:
            self.shared = stack.enter_context(closing(SharedFile()))
            self._watchdog = stack.enter_context(
                subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
            )
            self._process = process = self._spawn(program, index)
            assert process.stdin and process.stdout and process.stderr
            self._in, self._out, self._err = (
                stack.enter_context(pipe).fileno() for pipe in (process.stdin, process.stdout, process.stderr)
            )
            self._selector = stack.enter_context(selectors.DefaultSelector())
            for descriptor in (self._out, self._err):
                os.set_blocking(descriptor, False)
                self._selector.register(descriptor, selectors.EVENT_READ)
            self._resources = stack.pop_all()

    def _spawn(self, program: Program, index: int) -> "subprocess.Popen[bytes]":
        variables = {
            "GATE_BACKEND": program.backend,
            "GATE_DEVICE": str(index),
            "GATE_FRAME": f"/dev/fd/{self.shared.descriptor}",
            "GATE_FRAME_FD": str(self.shared.descriptor),
        }
        try:
            return subprocess.Popen(
                program.command,
                bufsize=0,
                cwd=program.folder,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[self.shared.descriptor],
                process_group=self._watchdog.pid,
            )
        except OSError as error:
            first = program.command[0]
            where = "a path is relative to the suite" if "/" in first else "a bare name is looked up on PATH"
            advice = f" (is it built? {where})" if isinstance(error, FileNotFoundError) else ""
            raise InfrastructureError(f"cannot start {first}: {error.strerror}{advice}") from None

    def send(self, text: str) -> None:
        self._log = b""
        data = text.encode()
        with suppress(BrokenPipeError):  # reading the reply tells how it ended
            while data:
                data = data[os.write(self._in, data) :]

    def read_line(self, deadline: float = float("inf")) -> str:
        """Raises TimeoutError at the deadline. During a case, it is the supervisor that keeps time."""
        while (end := self._unread.find(b"\n", 0, MAX_LINE_BYTES)) < 0:
            if len(self._unread) >= MAX_LINE_BYTES:
                raise ProtocolError(f"sent a line of over {MAX_LINE_BYTES} bytes: {quoted(self._unread)}")
            if time.monotonic() > deadline:
                raise TimeoutError
            self._receive()
        line, self._unread = self._unread[:end], self._unread[end + 1 :]
        return line.decode(errors="replace").strip()

    def log_tail(self) -> str:
        """The end of its standard error since the last request, to follow a message."""
        self._drain_log()
        lines = self._log.decode(errors="replace").strip().splitlines()
        return "".join(f"\n{line[:300]}" for line in lines[-LAST_LINES:])

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._process.kill()  # it may have left the group
        with suppress(subprocess.TimeoutExpired):  # a wedged driver can keep a process from dying
            self._process.wait(EXIT_WAIT_S)
        self._resources.close()

    def _receive(self) -> None:
        ended = self._process.poll() is not None  # asked first, so that all that it wrote is still read
        self._selector.select(0 if ended else POLL_S)
        chunk = _read(self._out)
        self._drain_log()
        if chunk:
            self._unread += chunk
        elif ended or chunk is not None:  # a child of the program may hold the pipe open
            raise self._exit_error()

    def _drain_log(self) -> None:
        chunk = _read(self._err)
        if chunk:
            self._log = (self._log + chunk)[-MAX_LINE_BYTES:]
            if self._echo:
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
        elif chunk is not None:
            with suppress(KeyError):
                self._selector.unregister(self._err)

    def _exit_error(self) -> ProtocolError:
        cut = f" in the middle of the line {quoted(self._unread)}" if self._unread else ""
        deadline = time.monotonic() + EXIT_WAIT_S
        while (status := self._process.poll()) is None:
            if time.monotonic() > deadline:
                return ProtocolError(f"closed its standard output{cut}")
            self._drain_log()
            time.sleep(0.002)
        return ProtocolError(f"{ending(status)}{cut}", killed=status == -signal.SIGKILL)


def _read(descriptor: int) -> bytes | None:
    """None if nothing is waiting, and no bytes once the pipe is closed."""
    try:
        return os.read(descriptor, READ_BYTES)
    except BlockingIOError:
        return None


@dataclass(frozen=True)
class Handshake:
    device: Device
    count: int  # of the devices that the program can reach


def start(program: Program, index: int, *, echo: bool = False) -> tuple[Child, Handshake]:
    """Raises DeviceUnavailable only if the program says that it has no device, else InfrastructureError."""
    cpu = emulation.SVE_CPUS[index] if emulation.needs_emulation(_file_of(program)) else None
    started = (
        replace(program, command=(*cpu.command, str(_file_of(program)), *program.command[1:]))
        if cpu
        else program
    )
    child = Child(started, 0 if cpu else index, echo=echo)
    with ExitStack() as on_failure:
        on_failure.callback(child.close)
        try:
            fields = _read_handshake(child, program)
            handshake = Handshake(_device(fields, program, index), _number(fields, "devices", 1, MAX_DEVICES))
        except ProtocolError as error:
            message = f"{program.name} failed its handshake: it {error}{child.log_tail()}"
            raise InfrastructureError(message) from None
        except TimeoutError:
            message = f"{program.name} sent no complete handshake within {program.greeting_timeout_s:g} s"
            advice = "does it flush its standard output?"
            raise InfrastructureError(f"{message} ({advice}){child.log_tail()}") from None
        on_failure.pop_all()
    if cpu:
        return child, Handshake(cpu.describe(handshake.device), len(emulation.SVE_CPUS))
    if emulation.guest_of(program.command[0]):
        model = dict(pairwise(program.command)).get("-cpu", "")
        device = emulation.under(str(_file_of(program)), handshake.device, model=model)
        return child, replace(handshake, device=device)
    return child, handshake


def _file_of(program: Program) -> Path:
    first = program.command[0]
    return Path(program.folder, first) if "/" in first else Path(shutil.which(first) or first)


def _read_handshake(child: Child, program: Program) -> dict[str, str]:
    deadline = time.monotonic() + program.greeting_timeout_s
    first = child.read_line(deadline)
    version = re.fullmatch(r"gate (\d{1,9})", first)
    if not version:
        raise ProtocolError(f"began with {quoted(first)}, not 'gate {VERSION}'")
    if int(version[1]) != VERSION:
        raise ProtocolError(f"uses version {version[1]} of the protocol, and this gate uses {VERSION}")
    fields: dict[str, str] = {}
    while (line := child.read_line(deadline)) != "ready":
        key, _, value = line.partition(" ")
        if key == "no_device":
            raise DeviceUnavailable(f"{program.name} has no device" + (f": {value}" if value else ""))
        if key not in _KEYS:
            raise ProtocolError(f"sent an {unknown('key', key[:80], _KEYS)}")
        if key in fields:
            raise ProtocolError(f"sent {key} twice")
        if not value.isprintable() or "\ufffd" in value or (key in _NAMES and len(value) > MAX_NAME_CHARS):
            rule = f"{key} takes up to {MAX_NAME_CHARS} characters of plain UTF-8"
            raise ProtocolError(f"sent {quoted(line)}; {rule}")
        fields[key] = value.strip()
    return fields


def _device(fields: dict[str, str], program: Program, index: int) -> Device:
    if fields.get("kind") not in get_args(DeviceKind):
        raise ProtocolError("must send 'kind gpu', 'kind cpu' or 'kind software'")
    name = fields.get("device") or (cpu_model() if fields["kind"] == "cpu" else "")
    if not name:
        raise ProtocolError("must name its device, as in 'device AMD Radeon RX 7900 XTX'")
    kind = kind_of(name, cast(DeviceKind, fields["kind"]))
    default_bytes = DEFAULT_GPU_BYTES if kind == "gpu" else psutil.virtual_memory().total
    memory = _number(fields, "memory_bytes", default_bytes)
    return Device(
        program.backend,
        index,
        name,
        kind,
        memory_bytes=memory,
        max_array_bytes=_number(fields, "max_array_bytes", memory),
        uuid=fields.get("uuid", ""),
        architecture=fields.get("architecture", ""),
        driver_family=fields.get("driver", ""),
        driver_version=fields.get("driver_version", ""),
        compiler=fields.get("compiler", ""),
        via=re.sub(r"[^\w.+-]", "_", program.name.lower(), flags=re.A)[:60] or "program",
        features=tuple(sorted(set(fields.get("features", "").split()))),
    )


def kind_of(name: str, claimed: DeviceKind) -> DeviceKind:
    """A device's kind. Its name overrides the claim, since runtimes fall back on the CPU silently."""
    if cards.resolve(name).vendor == "software":
        return "software"
    return "cpu" if _CPU_NAME.search(name) and not _GPU_NAME.search(name) else claimed


def _number(fields: dict[str, str], key: str, default: int, maximum: int = 1 << 62) -> int:
    if key not in fields:
        return default
    text = fields[key]
    if not re.fullmatch(r"[0-9]{1,19}", text) or not 1 <= int(text) <= maximum:
        raise ProtocolError(f"sent {key} {quoted(text)}, which is not a whole number from 1 to {maximum:,}")
    return int(text)
