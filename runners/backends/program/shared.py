"""The file through which a frame reaches a program and comes back."""

import os
import tempfile

from gate.engine.errors import InfrastructureError
from gate.reference.floats import Array

CHUNK_BYTES = 1 << 26  # macOS refuses a transfer of 2 GiB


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
