"""A running program: lines in, lines out, and no more than a few kilobytes kept of whatever it prints."""

import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

from gate.engine.errors import InfrastructureError
from gate.engine.programs import Program
from gate.runners.backends.program.shared import SharedFile
from gate.runners.tracebacks import signal_name

MAX_LINE_BYTES = 8192
READ_BYTES = 64 << 10
LAST_LINES = 5
POLL_S = 0.05
EXIT_WAIT_S = 2.0

# This leads the program's process group. Its input closes when the worker ends, even by SIGKILL.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0")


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
