"""What a kernel can ask and tell while a worker runs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from gate.engine.devices import Device

_calls: list[tuple[Device, list[str]]] = []


class Unsupported(Exception):
    """Raise this to decline a case, for a reason that `needs` and `limits` cannot express."""


def device() -> Device:
    """The device that the current case runs on."""
    if not _calls:
        raise RuntimeError("gate.device() works only inside a kernel or launch function")
    return _calls[-1][0]


def variant(name: str) -> None:
    """Record which of a kernel's code paths handles the current case. Outside gate it does nothing."""
    if _calls:
        _calls[-1][1].append(str(name))


@contextmanager
def calling(on: Device) -> Iterator[list[str]]:
    """Yield the list that collects the variants named during a call."""
    _calls.append((on, []))
    try:
        yield _calls[-1][1]
    finally:
        _calls.pop()
