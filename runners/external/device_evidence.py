"""Where a command's tests ran. A test that skips itself often prints "ok", so that takes evidence.

Seeing a command's processes on a card, through NVML's process list and DRM's fdinfo.
"""

import platform
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml

from gate.engine.hardware import devices
from gate.engine.hardware.cards import MAX_SPELLING_CHARS, resolve
from gate.engine.hardware.devices import UNIDENTIFIED, Device, api_of
from gate.runners.backends import cpu
from gate.runners.config.schema import TestCommand
from gate.runners.external.shell import in_session
from gate.runners.system import hardware
from gate.runners.system.hardware import reachable, runs_on_cpu

MAX_NAMES = 100
ELSEWHERE = "If the command runs on another machine, run gate there, or give its output to `gate import`."
_DENIAL = re.compile(r"\b(?:no|not|none|unavailable|missing|skip\w*|failed)\b", re.I)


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


@dataclass(frozen=True)
class DeviceAttribution:
    device: Device
    doubt: str = ""  # why nothing that passed can be credited to it
    claimed: str = ""  # the name in the output, where gate does not believe it


@dataclass(frozen=True, kw_only=True)
class DeviceEvidence:
    test: TestCommand
    printed: str
    seen: Sequence[Device]  # the cards on which gate saw the command's processes
    reachable: Callable[[str], list[Device]]  # by backend
    card: str | None = None  # from --card

    def place(self, backend: str, *, index: int | None = None, name: str = "") -> DeviceAttribution:
        """`index` and `name` are what the format itself says of the device, if it does."""
        unknown = Device(backend, index or 0, UNIDENTIFIED, "gpu", 0, 0, via=device_suffix(self.test))
        if hardware.runs_on_cpu(backend):
            return DeviceAttribution(replace(this_cpu(unknown.via), backend=backend))
        if name:
            return self._named(unknown, name)
        if pattern := self.test.pattern(backend):
            return self._by_pattern(unknown, pattern)
        if len(self.seen) == 1 and backend in self.test.backends:
            return self._by_sighting(unknown, self.seen[0])
        if index is not None:
            return self._only_card(unknown, "the output does not name the device")
        return doubted(unknown, self._advice(backend))

    def absence(self, place: DeviceAttribution) -> str:
        """Why this machine cannot test the place's backend, if it has no device for it at all."""
        backend = place.device.backend
        if not place.doubt or place.device.name != UNIDENTIFIED or backend not in self.test.owed:
            return ""
        wrong_system = devices.api_of(backend) == "metal" and platform.system() != "Darwin"
        if self.reachable(backend) and not wrong_system:
            return ""
        reason = f"gate finds no {backend} device here"
        if not place.claimed:
            return reason
        if resolve(place.claimed).vendor:
            return f"{reason}, though the output of {self.test.name} names {place.claimed!r}"
        return f"{reason}; if {place.claimed!r} is one, give the same name with --card"

    def _named(self, unknown: Device, name: str) -> DeviceAttribution:
        name = name[:MAX_SPELLING_CHARS]
        if hardware.lacks(name, self.reachable(unknown.backend)):
            why = f"the output names {name!r}, and this machine has no such card.\n{ELSEWHERE}"
            return replace(doubted(unknown, why), claimed=name)
        return DeviceAttribution(
            hardware.complete(replace(unknown, name=name), self.reachable(unknown.backend))
        )

    def _by_sighting(self, unknown: Device, card: Device) -> DeviceAttribution:
        seen = replace(unknown, name=card.name, uuid=card.uuid, properties=card.properties)
        return DeviceAttribution(hardware.complete(seen, self.reachable(unknown.backend)))

    def _by_pattern(self, unknown: Device, pattern: str) -> DeviceAttribution:
        key, names = f"evidence.{unknown.backend}", self._captured(pattern)
        if not names:
            return doubted(
                unknown,
                f"nothing in the output matches {key}, so the tests may have skipped {unknown.backend}."
                + self._capture_hint(),
            )
        if names == [""] and not re.compile(pattern).groups:
            return self._only_card(unknown, f"{key} matches, but does not capture the device's name")
        named = {resolve(name).name: name for name in names if self._is_device(name, unknown)}
        if len(named) == 1:
            return self._named(unknown, *named.values())
        if named:
            several = ", ".join(named)
            return doubted(unknown, f"{key} matches several devices ({several}); match only the one in use.")
        why = f"{key} captures {names[0]!r}, which gate does not know as a device."
        place = doubted(unknown, f"{why}\nIf it is one, give the same name with --card.")
        return place if _DENIAL.search(names[0]) else replace(place, claimed=names[0])

    def _captured(self, pattern: str) -> list[str]:
        """What each match calls the device. A line that names a software device is taken at its word."""
        names: dict[str, None] = {}
        for match in re.finditer(pattern, self.printed, re.M):
            group = (
                match["device"] if "device" in match.re.groupindex else next(filter(None, match.groups()), "")
            )
            name = (group or "").strip()[:MAX_SPELLING_CHARS]
            line = self.printed[match.start() : match.start() + MAX_SPELLING_CHARS].partition("\n")[0]
            software = resolve(line)
            if software.vendor == "software" and resolve(name) != software:
                name = software.name
            names[name] = None
            if len(names) == MAX_NAMES:
                break
        return list(names)

    def _is_device(self, name: str, unknown: Device) -> bool:
        """A pattern such as 'device: (.+)' also matches "device: none"."""
        if _DENIAL.search(name):
            return False
        here = [one.name for one in self.reachable(unknown.backend)]
        return bool(resolve(name).vendor) or name in (self.card, *here)

    def _only_card(self, unknown: Device, problem: str) -> DeviceAttribution:
        here = self.reachable(unknown.backend)
        if len({one.name for one in here}) == 1:
            return self._named(unknown, here[0].name)
        return doubted(
            unknown,
            f"{problem}, and this machine has {'several' if here else 'no'} {unknown.backend} devices.\n"
            f"Capture the name, as in {_example(unknown.backend)}",
        )

    def _advice(self, backend: str) -> str:
        if self.test.format == "test-backend-ops":
            return f"test-backend-ops ran nothing on a {backend} device."
        return (
            f'nothing shows that it ran on {backend}, and a test that skips itself often prints "ok".\n'
            f"Have the tests print the device that they use, and add to this [[test]]: {_example(backend)}"
            + self._capture_hint()
        )

    def _capture_hint(self) -> str:
        if self.test.format == "cargo" and not re.search("--show-output|--no-?capture", self.test.command):
            return "\ncargo hides what passing tests print, unless the command ends in `-- --show-output`."
        return ""


def doubted(unknown: Device, why: str) -> DeviceAttribution:
    return DeviceAttribution(unknown, f"No evidence of the device: {why}")


def _example(backend: str) -> str:
    return f"evidence.{backend} = '{backend} device: (.+)'"


def device_suffix(test: TestCommand) -> str:
    """It keeps a command's devices apart from a suite's, and from another command's."""
    return f"test:{test.name.lower()}"


def this_cpu(via: str) -> Device:
    """gate's own NumPy and Python play no part in a project's commands."""
    return replace(cpu.devices()[0], via=via, driver_family="", driver_version="", compiler="")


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
