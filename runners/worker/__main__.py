"""A worker, given the descriptors of its socket and its lifeline. Given only one, a fork server."""

import faulthandler
import os
import resource
import signal
import socket
import sys
import threading
from collections import deque

from gate.reference.floats import Array
from gate.runners.backends.base import NO_BYTES
from gate.runners.worker import processes, wire
from gate.runners.worker.handlers import RequestHandler


def _die_with_supervisor(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns only when the supervisor has closed its end, or has been killed
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    ends = list(map(int, sys.argv[1:]))
    descriptor, lifeline = ends if len(ends) == 2 else processes.serve(*ends)
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    os.set_inheritable(lifeline, False)
    del sys.argv[1:]
    threading.Thread(target=_die_with_supervisor, args=[lifeline], daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)

    def fill(buffer: memoryview) -> None:
        while buffer:
            if not (count := connection.recv_into(buffer)):
                raise EOFError
            buffer = buffer[count:]

    def send(message: wire.Message, payload: Array = NO_BYTES) -> None:
        for piece in wire.encode([(message, payload)]):
            if piece:
                connection.sendall(piece)

    handler = RequestHandler(send)
    try:
        while True:
            batch = deque([wire.receive(fill, max_payload_bytes=sys.maxsize)])
            while batch[-1][0].pop("more", False):
                batch.append(wire.receive(fill, max_payload_bytes=sys.maxsize))
            while batch:
                reply, data = handler.answer(*batch.popleft())
                send(reply, data)
                del data  # it may be a frame of gigabytes
                if wire.is_failure(reply):
                    break
    except (EOFError, ConnectionError):
        return


main()
