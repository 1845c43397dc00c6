"""Locks on cards: gate's jobs on one machine may test side by side, but one that is timing runs alone."""

import fcntl
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.runners.system import hardware
from gate.runners.system.environment import WorkerContext

FOLDER_VARIABLE = "GATE_LOCK_DIR"
# Not under TMPDIR, which schedulers give each job anew.
DEFAULT_FOLDER = "/tmp/gpu-kernel-gate-locks"
CPU = "cpu"
POLL_S = 0.2


def key_of(device: Device) -> str:
    """A device's lock. Only NVIDIA keeps one UUID across APIs, so another vendor's cards share one."""
    if device.kind != "gpu":
        return CPU
    vendor = cards.resolve(device.name).vendor
    key = device.uuid if vendor == "NVIDIA" and device.uuid else vendor or "gpu"
    return re.sub(r"[^\w-]", "_", key)[:100]


def keys_for(backends: Sequence[str]) -> list[str]:
    """The locks of all that a command may use. One that names no backend may use any card."""
    on_cards = [backend for backend in backends or [""] if not hardware.runs_on_cpu(backend)]
    return [CPU, *(key_of(card) for backend in on_cards for card in hardware.reachable(backend, []))]


@contextmanager
def holding(keys: Iterable[str], context: WorkerContext, *, alone: bool = False) -> Iterator[None]:
    """Take all of the locks or none, so that two jobs cannot wait for each other."""
    keys, announced = sorted(set(keys)), False
    folder = Path(context.env.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)
    while True:
        with ExitStack() as held:
            if all(_take(folder, key, held, alone=alone) for key in keys):
                yield
                return
        if not announced:
            print("gate: waiting for another gate job to leave the device", file=sys.stderr)
            announced = True
        if context.stop.wait(POLL_S):
            raise Interrupted


def _take(folder: Path, key: str, held: ExitStack, *, alone: bool) -> bool:
    try:
        descriptor = _open(folder, folder / f"{key}.lock")
    except OSError as error:
        if not alone:  # a read-only machine can still test
            return True
        message = f"cannot lock in {folder}: {error.strerror}; set {FOLDER_VARIABLE} to a writable folder"
        raise InfrastructureError(message) from None
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
    except BlockingIOError:
        return False
    return True


def make_folder(folder: Path) -> None:
    """Create the folder so that every user's jobs can lock in it."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)


def _open(folder: Path, path: Path) -> int:
    make_folder(folder)
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        path.chmod(0o444)
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
