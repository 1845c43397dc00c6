"""Starting a worker: as a new Python, or as a copy of a fork server, which saves 0.4 s of imports.

The server has its workers' environment. It never loads a suite or opens a device.
"""

import importlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from gate.runners.system.environment import WorkerContext

_NUMBER = struct.Struct("i")  # a status pipe carries the worker's pid, and then its exit status
_servers: dict[int, "_Server"] = {}  # by the id of their context
_lock = threading.Lock()


class WorkerProcess:
    """A new Python that runs the worker's module. It leads a session, so Ctrl-C does not reach it."""

    def __init__(
        self,
        root: Path,
        env: Mapping[str, str],
        output: int,
        ends: Sequence[int],
        wrapper: Sequence[str] = (),
    ) -> None:
        self._process = subprocess.Popen(
            [*wrapper, sys.executable, "-P", "-u", "-m", "gate.runners.worker", *map(str, ends)],
            cwd=root,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=ends,
            start_new_session=True,
        )

    def poll(self) -> int | None:
        return self._process.poll()

    def kill(self, *, wait_s: float) -> None:
        _kill_group(self._process.pid)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)


class ForkedWorker:
    """The same, as a copy of the context's server."""

    def __init__(
        self, context: WorkerContext, env: Mapping[str, str], output: int, ends: Sequence[int]
    ) -> None:
        self._numbers: list[int] = []
        self._exit_status: int | None = None
        self._status, reporting = os.pipe()
        with _lock:
            self._server = _server_of(context, env, output)
            with suppress(ConnectionError):  # `poll` then reports how the server ended
                socket.send_fds(self._server.requests, [b"w"], [reporting, output, *ends])
        os.close(reporting)

    def poll(self, wait_s: float = 0) -> int | None:
        while self._exit_status is None and wait([self._status], wait_s):
            if received := os.read(self._status, _NUMBER.size):
                self._numbers += _NUMBER.unpack(received)
            elif len(self._numbers) == 2:
                self._exit_status = self._numbers[1]
            else:
                self._exit_status = self._server.process.poll() or -signal.SIGKILL
        return self._exit_status

    def kill(self, *, wait_s: float) -> None:
        """One that has not yet started ends by itself, once its lifeline is closed."""
        self.poll()
        if self._numbers:
            _kill_group(self._numbers[0])
        self.poll(wait_s)
        os.close(self._status)


class _Server:
    def __init__(self, root: Path, env: Mapping[str, str], output: int) -> None:
        """What it prints as it starts goes to `output`, which is its first worker's."""
        self.env = env
        self.requests, its_end = socket.socketpair()
        with its_end:
            self.process = WorkerProcess(root, env, output, [its_end.fileno()])
        weakref.finalize(self, _stop, self.requests, self.process, os.getpid())


def _server_of(context: WorkerContext, env: Mapping[str, str], output: int) -> _Server:
    server = _servers.get(id(context))
    if server is None or server.env != env or wait([server.requests], 0):  # it never writes, but may close
        server = _servers[id(context)] = _Server(context.root, env, output)
        weakref.finalize(context, _servers.pop, id(context), None)
    return server


def _stop(requests: socket.socket, process: WorkerProcess, owner: int) -> None:
    requests.close()
    if os.getpid() == owner:  # the copies of a supervisor share its server
        process.kill(wait_s=1)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def serve(descriptor: int) -> list[int]:
    """Fork for each request, until the supervisor is gone. Only a new worker returns, with its ends."""
    root = Path.cwd()
    with Path(os.devnull).open("w") as nowhere:
        _print_to(nowhere.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none is left a zombie
    with socket.socket(fileno=descriptor) as requests:
        while (received := socket.recv_fds(requests, 1, 4)[1]) and os.fork():
            for each in received:
                os.close(each)
    if not received:
        os._exit(0)
    status, output, *ends = received
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if worker := os.fork():
        _report_exit(worker, status, [output, *ends])
    os.setpgid(0, 0)
    _print_to(output)
    os.close(status)
    os.close(output)
    os.chdir(root)  # a build may have replaced folders, or added modules
    importlib.invalidate_caches()
    if random := sys.modules.get("numpy.random"):
        random.seed()
    return ends


def _report_exit(worker: int, status: int, unused: Sequence[int]) -> None:
    """Only a parent can learn how a process ended, and the server is busy with other requests."""
    try:
        for each in unused:
            os.close(each)
        os.setpgid(worker, worker)  # it does so too, but its group must exist before anyone knows its pid
        os.write(status, _NUMBER.pack(worker))
        os.write(status, _NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))
    finally:
        os._exit(0)


def _print_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
