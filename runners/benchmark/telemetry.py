"""Clocks, throttling and other users of a device while it is timed. gate only looks, and changes nothing."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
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
STUCK_CLOCK = 0.6  # the highest peak, over the rated clock
BUSY_CORES = 0.5
SYSFS = Path("/sys")
_THROTTLING = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "temperature", 0x80: "power brake"}


@dataclass(frozen=True)
class CardTelemetry:
    """A card at one moment. What it does not say is zero."""

    clock_mhz: int = 0
    rated_clock_mhz: int = 0
    memory_clock_mhz: int = 0
    temperature_c: int = 0
    throttling: tuple[str, ...] = ()
    processes: int | None = None


def state_of(card: Device) -> CardTelemetry:
    if card.driver_family == "NVIDIA":
        return _nvidia(card.uuid)
    return (
        _sysfs(SYSFS / "bus/pci/devices" / card.properties["bus"])
        if "bus" in card.properties
        else CardTelemetry()
    )


def _nvidia(uuid: str) -> CardTelemetry:
    def asked(question: str, *arguments: int) -> Any:
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            return getattr(pynvml, f"nvmlDeviceGet{question}")(handle, *arguments)
        return None

    reasons = asked("CurrentClocksThrottleReasons") or 0
    listings = [asked(f"{kind}RunningProcesses") for kind in ("Compute", "Graphics")]
    return CardTelemetry(
        clock_mhz=asked("ClockInfo", pynvml.NVML_CLOCK_SM) or 0,
        rated_clock_mhz=asked("MaxClockInfo", pynvml.NVML_CLOCK_SM) or 0,
        memory_clock_mhz=asked("ClockInfo", pynvml.NVML_CLOCK_MEM) or 0,
        temperature_c=asked("Temperature", pynvml.NVML_TEMPERATURE_GPU) or 0,
        throttling=tuple(name for bits, name in _THROTTLING.items() if reasons & bits),
        processes=None if listings[0] is None else len({one.pid for own in listings for one in own or ()}),
    )


def _sysfs(folder: Path) -> CardTelemetry:
    """amdgpu lists its clock levels and stars the current one. i915 has a file for each figure."""

    def highest(pattern: str, regex: str = r"(\d+)") -> int:
        with suppress(OSError):
            found = (re.findall(regex, path.read_text(), re.I) for path in folder.glob(pattern))
            return max((int(number) for numbers in found for number in numbers), default=0)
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
        peaks = [peak for own in self.during if (peak := max((s.clock_mhz for s in own), default=0))]
        return (min(peaks), max(peaks)) if peaks else None


class Monitor:
    def __init__(self, processor: str, look: Callable[[Device], CardTelemetry] = state_of) -> None:
        self._processor, self._look = processor, look
        self._logs: dict[str, _TelemetryLog] = {}
        self._began = time.monotonic(), _others_cpu_s()

    def begin(self) -> None:
        """Any wait for the locks is no part of the record."""
        self._began = time.monotonic(), _others_cpu_s()

    @contextmanager
    def watching(self, used: Sequence[Device]) -> Iterator[None]:
        """Around one process, which may use these cards."""
        logs = [
            self._logs.setdefault(card.uuid or repr(card.properties), _TelemetryLog(card)) for card in used
        ]
        over = threading.Event()

        def keep_looking() -> None:
            while logs and not over.wait(PERIOD_S):
                for log in logs:
                    log.during[-1].append(self._look(log.card))

        for log in logs:
            log.between.append(self._look(log.card))
            log.during.append([])
        threading.Thread(target=keep_looking, daemon=True).start()  # a wedged driver must not hold us up
        try:
            yield
        finally:
            over.set()

    def take(self, device: Device, printed: CardTelemetry) -> None:
        """What one process said of its card, for systems on which gate cannot look."""
        log = self._log_of(device) or self._logs.setdefault(device.uuid or device.name, _TelemetryLog(device))
        log.during.append([printed])

    def clock_mhz(self, device: Device) -> tuple[int, int] | None:
        return log.clock_mhz if (log := self._log_of(device)) else None

    def _log_of(self, device: Device) -> _TelemetryLog | None:
        if own := self._logs.get(device.uuid or device.name):
            return own
        watched = [
            log.card for log in self._logs.values() if not log.card.backend
        ]  # as the system lists them
        fits = hardware.fitting(device, watched) if device.kind == "gpu" else []
        return next((log for log in self._logs.values() if fits == [log.card]), None)

    def conditions(self, *, on_the_processor: bool) -> list[Conditions]:
        cores = max(0.0, (_others_cpu_s() - self._began[1]) / (time.monotonic() - self._began[0]))
        busy = [f"other programs kept {cores:.1f} cores busy"] * (on_the_processor and cores > BUSY_CORES)
        host = Conditions(card=self._processor, other_cores=round(cores, 2), flags=busy)
        return [*map(_summary, self._logs.values()), host]


def _others_cpu_s() -> float:
    system, ours = psutil.cpu_times(), psutil.Process()
    own = 0.0
    for process in (ours, *ours.children(recursive=True)):
        with suppress(psutil.Error):
            own += sum(process.cpu_times()[:4])
    return system.user + system.nice + system.system - own


def _summary(log: _TelemetryLog) -> Conditions:
    states = [state for process in log.during for state in process]
    lowest, highest = log.clock_mhz or (0, 0)
    rated, memory, temperature = (
        max((getattr(state, name) for state in states), default=0) or None
        for name in ("rated_clock_mhz", "memory_clock_mhz", "temperature_c")
    )
    throttling = sorted({reason for state in states for reason in state.throttling})
    others = max((state.processes for state in log.between if state.processes is not None), default=None)
    flags = [f"it was throttled ({', '.join(throttling)})"] * bool(throttling)
    flags += [f"{counted(others or 0, 'other program')} used it"] * bool(others)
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
