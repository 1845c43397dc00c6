"""Which device a `[[test]]` command ran on. That takes evidence, since a test that skips often prints "ok".

The evidence is a device name in the output, or seeing the command's processes on a card through NVML's
process list or DRM's fdinfo.
"""

import platform
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pynvml

from gate.engine.hardware.cards import MAX_SPELLING_CHARS, resolve
from gate.engine.hardware.devices import UNIDENTIFIED, Device, api_of
from gate.runners.backends import cpu, emulation
from gate.runners.config.schema import TestCommand
from gate.runners.external.processes import pids_in
from gate.runners.parsers.logs import Row
from gate.runners.system import hardware
from gate.runners.system.hardware import reachable, runs_on_cpu

MAX_NAMES = 100  # of devices that one pattern captures
POLL_S = 0.1
OTHER_MACHINE_ADVICE = (
    "If the command runs on another machine, run gate there, or give its output to `gate import`."
)
_NEGATION = re.compile(r"\b(?:no|not|none|unavailable|missing|skip\w*|failed)\b", re.I)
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
    """The device under which a backend's results are filed."""

    device: Device
    missing_evidence: str = ""  # why nothing that passed can be credited to it
    claimed: str = ""  # the name in the output, where gate does not believe it


@dataclass(frozen=True, kw_only=True)
class DeviceEvidence:
    """All that shows where one command ran."""

    test: TestCommand
    printed: str
    seen: Sequence[Device]  # the cards on which gate saw the command's processes
    reachable: Callable[[str], list[Device]]  # by backend
    card: str | None = None  # from --card
    qemu: str = ""  # the emulator that ran some of the command's programs

    def attribute(self, backend: str, *, index: int | None = None, name: str = "") -> DeviceAttribution:
        """Find the backend's device. `index` and `name` come from the log, if its format names devices."""
        unknown = Device(backend, index or 0, UNIDENTIFIED, "gpu", 0, 0, via=device_suffix(self.test))
        if runs_on_cpu(backend):
            if self.qemu:  # nothing of the host's CPU describes it
                return DeviceAttribution(emulation.under(self.qemu, unknown))
            return DeviceAttribution(replace(this_cpu(unknown.via), backend=backend))
        if name:
            return self._named(unknown, name)
        if pattern := self.test.pattern(backend):
            return self._by_pattern(unknown, pattern)
        if len(self.seen) == 1 and backend in self.test.backends:
            return self._by_sighting(unknown, self.seen[0])
        if index is not None:
            return self._only_card(unknown, "the output does not name the device")
        return without_evidence(unknown, self._advice(backend))

    def absence(self, attribution: DeviceAttribution) -> str:
        """Why this machine cannot test that backend, if it has no device for it at all."""
        backend = attribution.device.backend
        if (
            not attribution.missing_evidence
            or attribution.device.name != UNIDENTIFIED
            or backend not in self.test.required_backends
        ):
            return ""
        wrong_system = api_of(backend) == "metal" and platform.system() != "Darwin"
        if self.reachable(backend) and not wrong_system:
            return ""
        reason = f"gate finds no {backend} device here"
        if not attribution.claimed:
            return reason
        if resolve(attribution.claimed).vendor:
            return f"{reason}, though the output of {self.test.name} names {attribution.claimed!r}"
        return f"{reason}; if {attribution.claimed!r} is one, give the same name with --card"

    def is_only_from_skipped(self, backend: str, rows: list[Row]) -> bool:
        """Whether each test that names the device then skipped itself, so that what passed never used it.

        One such test proves nothing: a suite that opens its device once names it in its first test.
        """
        pattern = self.test.pattern(backend)
        naming = [row for row in rows if pattern and re.search(pattern, row.printed, re.M)]
        return len(naming) > 1 and all(row.outcome == "skipped" for row in naming)

    def _named(self, unknown: Device, name: str) -> DeviceAttribution:
        name = name[:MAX_SPELLING_CHARS]
        here = self.reachable(unknown.backend)
        if hardware.lacks(name, here):
            why = f"the output names {name!r}, and this machine has no such card.\n{OTHER_MACHINE_ADVICE}"
            return replace(without_evidence(unknown, why), claimed=name)
        return DeviceAttribution(hardware.complete(replace(unknown, name=name), here))

    def _by_sighting(self, unknown: Device, card: Device) -> DeviceAttribution:
        seen = replace(unknown, name=card.name, uuid=card.uuid, properties=card.properties)
        return DeviceAttribution(hardware.complete(seen, self.reachable(unknown.backend)))

    def _by_pattern(self, unknown: Device, pattern: str) -> DeviceAttribution:
        key, names = f"evidence.{unknown.backend}", self._captured(pattern)
        if not names:
            why = f"nothing in the output matches {key}, so the tests may have skipped {unknown.backend}."
            return without_evidence(unknown, why + self._capture_hint())
        if names == [""] and not re.compile(pattern).groups:
            return self._only_card(unknown, f"{key} matches, but does not capture the device's name")
        named = {resolve(name).name: name for name in names if self._is_device(name, unknown)}
        if len(named) == 1:
            return self._named(unknown, *named.values())
        if named:
            why = f"{key} matches several devices ({', '.join(named)}); match only the one in use."
            return without_evidence(unknown, why)
        why = f"{key} captures {names[0]!r}, which gate does not know as a device."
        attribution = without_evidence(unknown, f"{why}\nIf it is one, give the same name with --card.")
        return attribution if _NEGATION.search(names[0]) else replace(attribution, claimed=names[0])

    def _captured(self, pattern: str) -> list[str]:
        """The device name in each match. If the matched line names a software device, that name is used."""
        names: dict[str, None] = {}
        for match in re.finditer(pattern, self.printed, re.M):
            group = next(filter(None, match.groups()), "")
            if "device" in match.re.groupindex:
                group = match["device"]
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
        """Whether the name is a device's. A pattern such as 'device: (.+)' also matches "device: none"."""
        if _NEGATION.search(name):
            return False
        here = [card.name for card in self.reachable(unknown.backend)]
        return bool(resolve(name).vendor) or name in (self.card, *here)

    def _only_card(self, unknown: Device, problem: str) -> DeviceAttribution:
        here = self.reachable(unknown.backend)
        if len({card.name for card in here}) == 1:
            return self._named(unknown, here[0].name)
        return without_evidence(
            unknown,
            f"{problem}, and this machine has {'several' if here else 'no'} {unknown.backend} devices.\n"
            f"Capture the name, as in {_example(unknown.backend)}",
        )

    def _advice(self, backend: str) -> str:
        if self.test.log_format.names_devices:
            return f"{self.test.format} ran nothing on a {backend} device."
        return (
            f'nothing shows that it ran on {backend}, and a test that skips itself often prints "ok".\n'
            f"Have the tests print the device that they use, and add to this [[test]]: {_example(backend)}"
            + self._capture_hint()
        )

    def _capture_hint(self) -> str:
        hint = self.test.log_format.hidden_output_hint(self.test.command)
        return f"\n{hint}" if hint else ""


def without_evidence(unknown: Device, why: str) -> DeviceAttribution:
    return DeviceAttribution(unknown, f"No evidence of the device: {why}")


def _example(backend: str) -> str:
    return f"evidence.{backend} = '{backend} device: (.+)'"


def device_suffix(test: TestCommand) -> str:
    """The end of a device id, which keeps a command's devices apart from a suite's and another command's."""
    return f"test:{test.name.lower()}"


def this_cpu(via: str) -> Device:
    """The host CPU, without gate's own NumPy and Python, which play no part in a project's commands."""
    return replace(cpu.devices()[0], via=via, driver_family="", driver_version="", compiler="")


class CardWatcher:
    """Notes which cards a command uses. It polls in a thread, so a hung driver cannot delay the timeout."""

    def __init__(self, backend: str, cards: Sequence[Device], *, proc: Path = Path("/proc")) -> None:
        self.seen: list[Device] = []
        self._library = _LIBRARIES.get(api_of(backend))
        self._cards, self._proc = cards, proc
        self._started, self._over = False, threading.Event()

    def follow(self, session: int) -> None:
        if self._library and self._cards and not self._started:
            self._started = True
            threading.Thread(target=self._poll, args=[session], daemon=True).start()

    def close(self) -> None:
        self._over.set()

    def _poll(self, session: int) -> None:
        while not self._over.is_set():
            self.look(pids_in(session))
            self._over.wait(POLL_S)

    def look(self, pids: Sequence[int]) -> None:
        users = {pid for pid in pids if self._library and self._library in _read(self._proc / f"{pid}/maps")}
        buses = {bus for pid in users for bus in self._busy_cards(pid)}
        if not users:
            return
        for card in self._cards:
            if card not in self.seen and (card.properties.get("bus") in buses or users & _pids_on(card)):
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
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}")
                pids |= {process.pid for process in listing(handle)}
    return pids


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def watcher_for(wanted: Sequence[str]) -> CardWatcher:
    """With several GPU backends nothing is watched, since a process on a card could be using any of them."""
    backends = [backend for backend in wanted if not runs_on_cpu(backend)]
    if len(backends) != 1:
        return CardWatcher("", [])
    return CardWatcher(backends[0], reachable(backends[0], []))
