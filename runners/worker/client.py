"""The supervisor's end of a worker process. Whatever the worker does, each call ends in bounded time."""

import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.reference.floats import Array
from gate.runners.backends.base import NO_BYTES
from gate.runners.backends.tracebacks import crash_details, ending
from gate.runners.system.environment import WorkerContext
from gate.runners.worker import wire
from gate.runners.worker.processes import ForkedWorker, WorkerProcess

LOG_BYTES = 64 << 10
POLL_S = 0.1
_DEFAULTS = {
    # NumPy's idle BLAS threads otherwise spin for about 0.1 s, on the cores that other workers need.
    "OPENBLAS_THREAD_TIMEOUT": "20",
    # NVIDIA's driver keeps compiled pipelines by default, but not for root, as most containers run.
    "__GL_SHADER_DISK_CACHE": "1",
}


class WorkerDied(Exception):
    def __init__(self, message: str, *, killed: bool = False) -> None:
        super().__init__(message)
        self.killed = killed  # from outside, as when the machine runs out of memory


class WorkerTimedOut(Exception):
    def __init__(self, phase: str, limit_s: float) -> None:
        setting = " (the limit is compile_timeout_s in gate.toml)" if phase == "compiling" else ""
        super().__init__(f"still {phase} after {limit_s:g} s{setting}")
        self.phase = phase


class Worker:
    def __init__(
        self, context: WorkerContext, *, wrapper: Sequence[str] = (), is_timed: bool = False
    ) -> None:
        """A timed worker is not forked: copies share one layout of memory, which would bias timings."""
        self._context = context
        self._log = b""
        self._socket, worker_end = socket.socketpair()
        for end in (self._socket, worker_end):  # a large frame then crosses in fewer system calls
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        worker_lifeline, self._lifeline = os.pipe()
        self._output, worker_output = os.pipe()
        env, ends = _DEFAULTS | context.env, [worker_end.fileno(), worker_lifeline]
        self._process: WorkerProcess | ForkedWorker
        if wrapper or is_timed or sys.platform != "linux":  # macOS's libraries do not survive a fork
            self._process = WorkerProcess(context.root, env, worker_output, ends, wrapper)
        else:
            self._process = ForkedWorker(context, env, worker_output, ends)
        worker_end.close()
        os.close(worker_lifeline)
        os.close(worker_output)
        os.set_blocking(self._output, False)
        self._socket.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._output, selectors.EVENT_READ)
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._phase, self._limit_s, self._deadline = "", 0.0, 0.0

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, action: str, *, timeout_s: float, **arguments: object) -> wire.Message:
        """A request with no bytes. Raises UsageError or InfrastructureError as the worker reports them."""
        self.send([({"action": action, **arguments}, NO_BYTES)], timeout_s=timeout_s)
        return self.receive(timeout_s=timeout_s, compile_timeout_s=0, max_payload_bytes=0)[0]

    def send(self, requests: Sequence[tuple[wire.Message, Array]], *, timeout_s: float) -> None:
        """Send a batch. The worker reads it all, and then answers each request up to the first failure."""
        self._start_clock(timeout_s)
        marked = [(request | {"more": True}, payload) for request, payload in requests[:-1]]
        for piece in wire.encode([*marked, requests[-1]]):
            self._transfer(self._socket.send, piece, selectors.EVENT_WRITE)

    def receive(
        self, *, timeout_s: float, compile_timeout_s: float, max_payload_bytes: int
    ) -> tuple[wire.Message, Array]:
        limits = {"running": timeout_s, "compiling": compile_timeout_s}
        spent = dict.fromkeys(limits, 0.0)
        began = self._start_clock(timeout_s)
        while True:
            try:
                reply, data = wire.receive(self._fill, max_payload_bytes=max_payload_bytes)
            except wire.Garbled:
                raise WorkerDied("sent a garbled reply") from None
            if reply.get("phase") not in ("running", "compiling"):
                break
            spent[self._phase] += time.monotonic() - began
            self._phase, began = reply["phase"], time.monotonic()
            self._limit_s = limits[self._phase]
            self._deadline = began + self._limit_s - spent[self._phase]
            self._check_clock()
        for key, error in (("usage_error", UsageError), ("infrastructure_error", InfrastructureError)):
            if key in reply:
                raise error(self._context.clean(reply[key]))
        return reply, data

    def take_log(self) -> str:
        """The end of what the worker has printed since the last call."""
        self._drain()
        log, self._log = self._log, b""
        return log.decode(errors="replace")

    def finish(self, timeout_s: float) -> str:
        """Let the worker end by itself, as a sanitizer needs before it reports, and return its output."""
        self._socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + timeout_s
        while self._process.poll() is None and time.monotonic() < deadline:
            self._drain()
            time.sleep(0.01)
        return self.take_log()

    def close(self) -> None:
        os.close(self._lifeline)
        self._process.kill(wait_s=10)  # a wedged driver can keep a process from dying
        self._selector.close()
        self._socket.close()
        os.close(self._output)

    def _start_clock(self, timeout_s: float) -> float:
        if self._context.stop.is_set():
            raise Interrupted
        now = time.monotonic()
        self._phase, self._limit_s, self._deadline = "running", timeout_s, now + timeout_s
        return now

    def _fill(self, buffer: memoryview) -> None:
        self._transfer(self._socket.recv_into, buffer, selectors.EVENT_READ)

    def _transfer(self, move: Callable[[memoryview], int], buffer: memoryview, event: int) -> None:
        while buffer:
            try:
                count = move(buffer)
            except BlockingIOError:
                self._wait(event)
                continue
            except ConnectionError:
                count = 0
            if not count:
                raise self._exit_error()
            buffer = buffer[count:]

    def _wait(self, event: int) -> None:
        ended = self._process.poll() is not None  # asked first, so that its last answers are still read
        self._selector.modify(self._socket, event)
        ready = [key.fileobj for key, _ in self._selector.select(POLL_S)]
        if self._output in ready:
            self._drain()
        if self._socket not in ready:
            self._check_clock()
            if ended:  # a child of the worker may hold the socket open
                raise self._exit_error()

    def _check_clock(self) -> None:
        if self._context.stop.is_set():
            raise Interrupted
        if time.monotonic() > self._deadline:
            raise WorkerTimedOut(self._phase, self._limit_s)

    def _drain(self) -> None:
        with suppress(BlockingIOError):
            chunk = os.read(self._output, LOG_BYTES)
            self._log = (self._log + chunk)[-LOG_BYTES:]
            if not chunk:
                with suppress(KeyError):
                    self._selector.unregister(self._output)

    def _exit_error(self) -> Exception:
        if self._context.stop.is_set():
            return Interrupted()
        deadline = time.monotonic() + 5
        while (status := self._process.poll()) is None:
            if time.monotonic() > deadline:
                return WorkerDied("closed its connection to gate")
            self._drain()
            time.sleep(0.002)
        message = self._context.clean(ending(status) + crash_details(self.take_log()))
        return WorkerDied(message, killed=status == -signal.SIGKILL)
