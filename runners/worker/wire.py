"""Messages between supervisor and worker: two lengths, a JSON object, then the raw bytes of any arrays."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gate.engine.ops.base import Inputs
from gate.reference.floats import Array, Interval
from gate.runners.backends.base import NO_BYTES, aligned_bytes

Message = dict[str, Any]

MAX_JSON_BYTES = 16 << 20
_LENGTHS = struct.Struct("<4sIQ")
_MAGIC = b"gate"
_MAX_COPIED_BYTES = 128 << 10
_PADDING = np.zeros(8, np.uint8)
_INTERVAL_PARTS = ("answer", "low", "high")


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


def is_failure(reply: Message) -> bool:
    return "fault" in reply or "infrastructure_error" in reply or "usage_error" in reply


def receive(fill: Callable[[memoryview], None], *, max_payload_bytes: int) -> tuple[Message, Array]:
    """Read one message. `fill` blocks until its buffer is full."""
    lengths = bytearray(_LENGTHS.size)
    fill(memoryview(lengths))
    magic, text_bytes, payload_bytes = _LENGTHS.unpack(lengths)
    if magic != _MAGIC or text_bytes > MAX_JSON_BYTES or payload_bytes > max_payload_bytes:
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


def pack_groups(groups: Sequence[Mapping[str, Array]]) -> tuple[list[Any], Array]:
    return pack({f"{at}/{name}": array for at, group in enumerate(groups) for name, array in group.items()})


def unpack_groups(described: list[Any], data: Array, count: int) -> list[dict[str, Array]]:
    groups: list[dict[str, Array]] = [{} for _ in range(count)]
    for key, array in unpack(described, data).items():
        index, _, name = key.partition("/")
        groups[int(index)][name] = array
    return groups


def as_arrays(inputs: Inputs, intervals: Sequence[Interval]) -> dict[str, Array]:
    arrays = dict(inputs)
    for index, interval in enumerate(intervals):
        arrays |= {f"{index}.{part}": getattr(interval, part) for part in _INTERVAL_PARTS}
    return arrays


def from_arrays(arrays: dict[str, Array], intervals: int) -> tuple[Inputs, list[Interval]]:
    bounds = [Interval(*(arrays.pop(f"{i}.{part}") for part in _INTERVAL_PARTS)) for i in range(intervals)]
    return arrays, bounds
