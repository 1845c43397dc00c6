"""Serve the supervisor's requests on the socket whose descriptor is the first argument."""

import faulthandler
import os
import resource
import signal
import socket
import sys
import threading
from collections import deque

from gate.reference.floats import Array
from gate.runners.backends import base
from gate.runners.worker import wire
from gate.runners.worker.handlers import Requests


def _die_with_supervisor(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns only when the supervisor has closed its end, or has been killed
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    connection, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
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

    def send(message: wire.Message, payload: Array = base.NO_BYTES) -> None:
        for piece in filter(None, wire.encode([(message, payload)])):
            connection.sendall(piece)

    def answered(request: wire.Message, payload: Array) -> bool:
        reply, data = requests.answer(request, payload)
        send(reply, data)
        return not wire.went_wrong(reply)

    requests = Requests(send)
    try:
        while True:
            batch = deque([wire.receive(fill, largest_payload=sys.maxsize)])
            while batch[-1][0].pop("more", False):
                batch.append(wire.receive(fill, largest_payload=sys.maxsize))
            while batch and answered(*batch.popleft()):
                pass
    except (EOFError, ConnectionError):
        return


main()
