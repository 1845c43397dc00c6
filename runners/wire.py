"""Messages between supervisor and worker: two lengths, a JSON object, then raw bytes."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gate.reference.floats import Array

Message = dict[str, Any]

MAX_JSON_BYTES = 16 << 20
NO_BYTES = np.empty(0, np.uint8)
_LENGTHS = struct.Struct("<4sIQ")
_MAGIC = b"gate"
_MAX_COPIED_BYTES = 128 << 10
_PADDING = np.zeros(8, np.uint8)


class Garbled(Exception):
    """What arrived is not a message."""


def encode(messages: Iterable[tuple[Message, Array]]) -> Iterator[memoryview]:
    """The pieces to send. Small payloads are joined, so that the reader wakes less often."""
    joined: list[bytes | memoryview] = []
    for message, payload in messages:
        text = json.dumps(message).encode()
        joined += [_LENGTHS.pack(_MAGIC, len(text), len(payload)), text]
        if len(payload) <= _MAX_COPIED_BYTES:
            joined.append(payload.data)
        else:
            yield from (memoryview(b"".join(joined)), payload.data)
            joined = []
    yield memoryview(b"".join(joined))


def went_wrong(reply: Message) -> bool:
    return "fault" in reply or "outage" in reply or "usage_error" in reply


def receive(fill: Callable[[memoryview], None], *, largest_payload: int) -> tuple[Message, Array]:
    """Read one message. `fill` blocks until its buffer is full."""
    lengths = bytearray(_LENGTHS.size)
    fill(memoryview(lengths))
    magic, text_bytes, payload_bytes = _LENGTHS.unpack(lengths)
    if magic != _MAGIC or text_bytes > MAX_JSON_BYTES or payload_bytes > largest_payload:
        raise Garbled
    text, payload = bytearray(text_bytes), aligned_bytes(payload_bytes)
    fill(memoryview(text))
    fill(payload.data)
    try:
        message = json.loads(text)
    except (ValueError, RecursionError):
        raise Garbled from None
    if not isinstance(message, dict):
        raise Garbled
    return message, payload


def with_tuples(fields: Message) -> Message:
    """A dataclass's fields, after JSON has made lists of its tuples."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def aligned_bytes(count: int, alignment: int = 256) -> Array:
    """CPU kernels run on the received bytes in place, so those are aligned as a device's would be."""
    if not count:
        return NO_BYTES
    spare = np.empty(count + alignment, np.uint8)
    start = -spare.ctypes.data % alignment
    return spare[start : start + count]


def pack(arrays: Mapping[str, Array]) -> tuple[list[Any], Array]:
    """Describe arrays for a message, and join their bytes, each on an 8-byte boundary."""
    parts = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
    padded = [piece for part in parts for piece in (part, _PADDING[: -len(part) % 8])]
    described = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    return described, np.concatenate([NO_BYTES, *padded])


def unpack(described: list[Any], data: Array) -> dict[str, Array]:
    arrays, start = {}, 0
    try:
        for name, dtype, shape in described:
            if np.dtype(dtype).kind not in "biuf":
                raise Garbled
            arrays[name] = np.ndarray(shape, dtype, data, start)
            start += -(-arrays[name].nbytes // 8) * 8
    except (TypeError, ValueError):
        raise Garbled from None
    return arrays
