"""Seeing a command's processes on a card, through NVML's process list and DRM's fdinfo."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from gate.engine.devices import Device, api_of
from gate.runners.commands.shell import in_session
from gate.runners.hardware import reachable, runs_on_cpu

PERIOD_S = 0.1
# Being on a card does not say through which API, so the process must have loaded this library too.
_LIBRARIES = {
    "cuda": "/libcuda.so",
    "vulkan": "/libvulkan.so",
    "rocm": "/libamdhip64.so",
    "sycl": "/libze_loader.so",
    "opencl": "/libOpenCL.so",
}
_BUSY = re.compile(r"^drm-(?:engine|cycles)-(?!capacity)[\w-]+:\s*[1-9]", re.M)


class Watcher:
    """Looks from a thread of its own, so that a wedged driver cannot hold up the command's time limit."""

    def __init__(self, backend: str, cards: Sequence[Device], *, proc: Path = Path("/proc")) -> None:
        self.seen: list[Device] = []
        self._library = _LIBRARIES.get(api_of(backend))
        self._cards, self._proc = cards, proc
        self._started, self._over = False, threading.Event()

    def follow(self, session: int) -> None:
        if self._library and self._cards and not self._started:
            self._started = True
            threading.Thread(target=self._keep_looking, args=[session], daemon=True).start()

    def close(self) -> None:
        self._over.set()

    def _keep_looking(self, session: int) -> None:
        while not self._over.is_set():
            self.look([pid for pid in psutil.pids() if in_session(pid, session)])
            self._over.wait(PERIOD_S)

    def look(self, pids: Sequence[int]) -> None:
        users = {pid for pid in pids if self._library and self._library in _read(self._proc / f"{pid}/maps")}
        buses = {bus for pid in users for bus in self._busy_cards(pid)}
        for card in self._cards:
            if (
                users
                and card not in self.seen
                and (card.properties.get("bus") in buses or users & _pids_on(card))
            ):
                self.seen.append(card)

    def _busy_cards(self, pid: int) -> Iterator[str]:
        """Listing devices opens each of them, so only time spent on an engine counts."""
        with suppress(OSError):
            for path in (self._proc / f"{pid}/fdinfo").iterdir():
                if _BUSY.search(info := _read(path)):
                    yield from re.findall(r"^drm-pdev:\s*(\S+)", info, re.M)


def _pids_on(card: Device) -> set[int]:
    pids: set[int] = set()
    if card.driver_family == "NVIDIA":
        for listing in (
            pynvml.nvmlDeviceGetComputeRunningProcesses,
            pynvml.nvmlDeviceGetGraphicsRunningProcesses,
        ):
            with suppress(pynvml.NVMLError):
                pids |= {one.pid for one in listing(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}"))}
    return pids


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def watcher_for(wanted: Sequence[str]) -> Watcher:
    """A process on a card may be there for any of its backends, so with several, seeing it proves nothing."""
    backends = [backend for backend in wanted if not runs_on_cpu(backend)]
    if len(backends) != 1:
        return Watcher("", [])
    return Watcher(backends[0], reachable(backends[0], []))
