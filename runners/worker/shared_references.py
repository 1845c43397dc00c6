"""The bounds that were slow to compute for the base, kept until the head has the same cases.

They lie in a file with no name, which the supervisor's forked copies share and no worker inherits.
"""

import hashlib
import json
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gate.engine.case import Case
from gate.engine.cases.vectors import ReferenceProvider
from gate.engine.ops.base import Inputs
from gate.reference.floats import Interval
from gate.reference.precision import Precision
from gate.runners.worker import wire

MAX_BYTES = 4 << 30
DISK_SHARE = 1 / 4  # of the free space
# Keeping a bound pays only if computing it takes longer than this.
MIN_S, BYTES_PER_S = 0.001, 50e6

_HEADER = struct.Struct("<32sQQ")  # the key, and the lengths of the arrays' description and of their bytes


class SharedReferences:
    """Records until `seal` is called, and answers from then on."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0, dir=folder)  # noqa: SIM115
        self._room = min(MAX_BYTES, DISK_SHARE * shutil.disk_usage(folder).free)
        self._places: dict[bytes, tuple[int, int, int]] | None = None

    def close(self) -> None:
        self._file.close()

    def around(self, provider: ReferenceProvider, *, is_own: bool) -> ReferenceProvider:
        """The provider must have gate's reference, or with `is_own` the base's."""
        if self._places == {}:  # sealed and empty, as when the base's results were reused
            return provider

        def solve(
            case: Case, precisions: Sequence[Precision], inputs: Inputs | None = None
        ) -> tuple[Inputs, list[Interval]]:
            if not inputs:
                return provider(case, precisions, inputs)
            digest = hashlib.sha256(repr((is_own, case, precisions)).encode())
            for array in inputs.values():  # a suite's `fill` may give others each time
                digest.update(array.tobytes())
            if self._places and (place := self._places.get(digest.digest())):
                return inputs, self._read(*place, count=len(precisions))
            began = time.monotonic()
            _, intervals = provider(case, precisions, inputs)
            nbytes = sum(3 * interval.answer.nbytes for interval in intervals)
            if self._places is None and time.monotonic() - began > MIN_S + nbytes / BYTES_PER_S:
                self._append(digest.digest(), intervals)
            return inputs, intervals

        return solve

    def seal(self) -> None:
        """Find the records. One that a full disk cut short lacks the copy of its header, and ends them."""
        self._places, at, file = {}, 0, self._file.fileno()
        while len(header := os.pread(file, _HEADER.size, at)) == _HEADER.size:
            key, text_bytes, array_bytes = _HEADER.unpack(header)
            end = at + _HEADER.size + text_bytes + array_bytes
            if end > self._size or os.pread(file, _HEADER.size, end) != header:
                return
            self._places[key], at = (at + _HEADER.size, text_bytes, array_bytes), end + _HEADER.size

    @property
    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _append(self, key: bytes, intervals: list[Interval]) -> None:
        described, payload = wire.pack(wire.as_arrays({}, intervals))
        text = json.dumps(described).encode()
        header = _HEADER.pack(key, len(text), len(payload))
        if self._size + len(payload) < self._room:
            with suppress(OSError):  # in one call, so that the copies' records do not mix
                os.writev(self._file.fileno(), [header, text, payload.data, header])

    def _read(self, at: int, text_bytes: int, array_bytes: int, *, count: int) -> list[Interval]:
        text, payload = bytearray(text_bytes), np.empty(array_bytes, np.uint8)
        os.preadv(self._file.fileno(), [text, payload.data], at)
        return wire.from_arrays(wire.unpack(json.loads(text), payload), count)[1]
