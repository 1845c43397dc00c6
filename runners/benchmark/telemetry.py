"""Clocks, throttling and other users of a device while it is timed. gate only reads these settings."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import pynvml

from gate.engine.hardware import cards
from gate.engine.hardware.devices import Device
from gate.engine.records.benchmark import STEADY_CLOCK, Conditions
from gate.engine.text import counted
from gate.runners.system import hardware

PERIOD_S = 0.1
STUCK_CLOCK = 0.6  # a clock that never reaches this share of the rated one is flagged
BUSY_CORES = 0.5
SYSFS = Path("/sys")
_THROTTLING = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "temperature", 0x80: "power brake"}


@dataclass(frozen=True)
class CardTelemetry:
    """A card at one moment. A value that it does not report is zero."""

    clock_mhz: int = 0
    rated_clock_mhz: int = 0
    memory_clock_mhz: int = 0
    temperature_c: int = 0
    throttling: tuple[str, ...] = ()
    processes: int | None = None
    pids: frozenset[int] = frozenset()  # of those processes


def state_of(card: Device) -> CardTelemetry:
    if card.driver_family == "NVIDIA":
        return _nvidia(card.uuid)
    if "bus" in card.properties:
        return _sysfs(SYSFS / "bus/pci/devices" / card.properties["bus"])
    return CardTelemetry()


def _nvidia(uuid: str) -> CardTelemetry:
    def query(name: str, *arguments: int) -> Any:
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            return getattr(pynvml, f"nvmlDeviceGet{name}")(handle, *arguments)
        return None

    reasons = query("CurrentClocksThrottleReasons") or 0
    listings = [query(f"{kind}RunningProcesses") for kind in ("Compute", "Graphics")]
    pids = {process.pid for listing in listings for process in listing or ()}
    return CardTelemetry(
        clock_mhz=query("ClockInfo", pynvml.NVML_CLOCK_SM) or 0,
        rated_clock_mhz=query("MaxClockInfo", pynvml.NVML_CLOCK_SM) or 0,
        memory_clock_mhz=query("ClockInfo", pynvml.NVML_CLOCK_MEM) or 0,
        temperature_c=query("Temperature", pynvml.NVML_TEMPERATURE_GPU) or 0,
        throttling=tuple(name for bits, name in _THROTTLING.items() if reasons & bits),
        processes=None if listings[0] is None else len(pids),
        pids=frozenset(pids),
    )


def _sysfs(folder: Path) -> CardTelemetry:
    """amdgpu lists its clock levels and stars the current one. i915 has a file for each value."""

    def highest(pattern: str, regex: str = r"(\d+)") -> int:
        with suppress(OSError):
            matches = (re.findall(regex, path.read_text(), re.I) for path in folder.glob(pattern))
            return max((int(number) for numbers in matches for number in numbers), default=0)
        return 0

    return CardTelemetry(
        clock_mhz=highest("pp_dpm_sclk", r"(\d+)MHz \*") or highest("drm/card*/gt_act_freq_mhz"),
        rated_clock_mhz=highest("pp_dpm_sclk", r"(\d+)MHz") or highest("drm/card*/gt_RP0_freq_mhz"),
        memory_clock_mhz=highest("pp_dpm_mclk", r"(\d+)MHz \*"),
        temperature_c=highest("hwmon/hwmon*/temp1_input") // 1000,
    )


@dataclass
class _TelemetryLog:
    card: Device
    between: list[CardTelemetry] = field(default_factory=list)  # while none of our processes ran
    during: list[list[CardTelemetry]] = field(default_factory=list)  # for each of them

    @property
    def clock_mhz(self) -> tuple[int, int] | None:
        """The lowest and the highest of each process's peak."""
        peaks = {max(state.clock_mhz for state in states) for states in self.during if states} - {0}
        return (min(peaks), max(peaks)) if peaks else None


class Monitor:
    """Samples the cards' telemetry in the background, and summarises it."""

    def __init__(self, cpu_name: str, read: Callable[[Device], CardTelemetry] = state_of) -> None:
        self._cpu_name, self._read = cpu_name, read
        self._logs: dict[str, _TelemetryLog] = {}
        self._began = time.monotonic(), _others_cpu_s()

    def begin(self) -> None:
        """Restart the clock, so that the wait for the locks is not counted."""
        self._began = time.monotonic(), _others_cpu_s()

    def look_for_others(self, used: Sequence[Device]) -> None:
        """Count the programs on these cards. An idle worker of ours is left out."""
        for log in self._logs_of(used):
            state = self._read(log.card)
            if state.processes:
                ours = {process.pid for process in psutil.Process().children(recursive=True)}
                state = replace(state, processes=state.processes - len(state.pids & ours))
            log.between.append(state)

    @contextmanager
    def watching(self, used: Sequence[Device]) -> Iterator[None]:
        """Sample these cards while one timed process runs."""
        logs = self._logs_of(used)
        done = threading.Event()

        def poll() -> None:
            while logs and not done.wait(PERIOD_S):
                for log in logs:
                    log.during[-1].append(self._read(log.card))

        for log in logs:
            log.during.append([])
        threading.Thread(target=poll, daemon=True).start()  # a wedged driver must not hold us up
        try:
            yield
        finally:
            done.set()

    def _logs_of(self, used: Sequence[Device]) -> list[_TelemetryLog]:
        return [
            self._logs.setdefault(card.uuid or repr(card.properties), _TelemetryLog(card)) for card in used
        ]

    def add_printed(self, device: Device, printed: CardTelemetry) -> None:
        """Log what a process printed about its card, for systems where gate cannot read it."""
        log = self._log_of(device) or self._logs.setdefault(device.uuid or device.name, _TelemetryLog(device))
        log.during.append([printed])

    def clock_mhz(self, device: Device) -> tuple[int, int] | None:
        return log.clock_mhz if (log := self._log_of(device)) else None

    def _log_of(self, device: Device) -> _TelemetryLog | None:
        if log := self._logs.get(device.uuid or device.name):
            return log
        # A card that the system lists has no backend.
        watched = [log.card for log in self._logs.values() if not log.card.backend]
        fits = hardware.fitting(device, watched) if device.kind == "gpu" else []
        return next((log for log in self._logs.values() if fits == [log.card]), None)

    def conditions(self, *, uses_cpu: bool) -> list[Conditions]:
        cores = max(0.0, (_others_cpu_s() - self._began[1]) / (time.monotonic() - self._began[0]))
        busy = uses_cpu and cores > BUSY_CORES
        flags = [f"other programs kept {cores:.1f} cores busy"] if busy else []
        host = Conditions(card=self._cpu_name, other_cores=round(cores, 2), flags=flags)
        return [*map(_summary, self._logs.values()), host]


def _others_cpu_s() -> float:
    system, ours = psutil.cpu_times(), psutil.Process()
    ours_s = 0.0
    for process in (ours, *ours.children(recursive=True)):
        with suppress(psutil.Error):
            ours_s += sum(process.cpu_times()[:4])
    return system.user + system.nice + system.system - ours_s


def _summary(log: _TelemetryLog) -> Conditions:
    states = [state for process in log.during for state in process]
    lowest, highest = log.clock_mhz or (0, 0)
    rated, memory, temperature = (
        max((getattr(state, name) for state in states), default=0) or None
        for name in ("rated_clock_mhz", "memory_clock_mhz", "temperature_c")
    )
    throttling = sorted({reason for state in states for reason in state.throttling})
    others = max((state.processes for state in log.between if state.processes is not None), default=None)
    flags = []
    if throttling:
        flags.append(f"it was throttled ({', '.join(throttling)})")
    if others:
        flags.append(f"{counted(others, 'other program')} used it")
    if lowest < STEADY_CLOCK * highest:
        flags.append(f"its clock moved between {lowest} and {highest} MHz")
    if rated and 0 < highest < STUCK_CLOCK * rated:
        flags.append(f"its clock never passed {highest} of {rated} MHz")
    return Conditions(
        card=cards.resolve(log.card.name).name,
        uuid=log.card.uuid,
        clock_mhz=log.clock_mhz,
        rated_clock_mhz=rated,
        memory_clock_mhz=memory,
        temperature_c=temperature,
        throttling=throttling,
        other_processes=others,
        flags=flags,
    )
