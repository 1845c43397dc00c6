"""The file through which a frame reaches a program and comes back.

A running program: lines in, lines out, and no more than a few kilobytes kept of whatever it prints.

Starting a program, and reading which device it runs on.
"""

import os
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import cast, get_args

import psutil

from gate.engine.api.program import Program
from gate.engine.errors import DeviceUnavailable, InfrastructureError, unknown
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device, DeviceKind
from gate.reference.floats import Array
from gate.runners.backends.base import signal_name
from gate.runners.backends.cpu import cpu_model

CHUNK_BYTES = 1 << 26  # macOS refuses a transfer of 2 GiB


MAX_LINE_BYTES = 8192
READ_BYTES = 64 << 10
LAST_LINES = 5
POLL_S = 0.05
EXIT_WAIT_S = 2.0

# This leads the program's process group. Its input closes when the worker ends, even by SIGKILL.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")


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


class SharedFile:
    """It has no name, so nothing is left of it however its processes end.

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
            raise InfrastructureError(
                f"cannot share a frame of {len(frame):,} bytes: {error.strerror}"
            ) from None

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
    """The program left the protocol. The message continues "the program ..."."""

    def __init__(self, message: str, *, killed: bool = False) -> None:
        super().__init__(message)
        self.killed = killed  # from outside, as when the machine runs out of memory


def quoted(text: str | bytes) -> str:
    return ascii(text[:80]).removeprefix("b") + ("..." if len(text) > 80 else "")


class Child:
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
        told = {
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
                env=os.environ | told,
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

    def last_words(self) -> str:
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
            raise self._death()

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

    def _death(self) -> ProtocolError:
        cut = f" in the middle of the line {quoted(self._unread)}" if self._unread else ""
        deadline = time.monotonic() + EXIT_WAIT_S
        while (status := self._process.poll()) is None:
            if time.monotonic() > deadline:
                return ProtocolError(f"closed its standard output{cut}")
            self._drain_log()
            time.sleep(0.002)
        if status >= 0:
            return ProtocolError(f"exited with status {status}{cut}")
        return ProtocolError(f"died of {signal_name(-status)}{cut}", killed=status == -signal.SIGKILL)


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
    """Raises DeviceUnavailable only if the program says that it has no device, and otherwise Outage."""
    with ExitStack() as stack:
        child = stack.enter_context(closing(Child(program, index, echo=echo)))
        try:
            said = _read_handshake(child, program)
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


def _read_handshake(child: Child, program: Program) -> dict[str, str]:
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
