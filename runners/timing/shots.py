"""What one process gives, whichever way it is timed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from gate.engine.devices import Device
from gate.engine.records import Outcome
from gate.engine.records.timings import Direction
from gate.runners.timing.conditions import CardTelemetry


@dataclass(frozen=True)
class MeasurementError:
    outcome: Outcome
    reason: str


@dataclass(frozen=True, kw_only=True)
class Samples:
    """One cell in one process."""

    device: Device
    samples: tuple[float, ...] = ()  # empty only with trouble
    trouble: MeasurementError | None = None
    unit: str = "s"
    better: Direction = "lower"
    method: str = ""
    sweep: str = ""
    axes: dict[str, str] = field(default_factory=dict)
    cost_s: float = 0.0  # what leaving it out would have saved


@dataclass(frozen=True)
class Measurement:
    cells: dict[str, Samples]
    surroundings: dict[str, str] = field(default_factory=dict)  # what must be alike on both sides
    trouble: MeasurementError | None = None  # of the whole process, which then gives no figure
    printed: CardTelemetry | None = None  # what it said of its card


class Timer(Protocol):
    """Times some of one side's cells. The caller holds the locks."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> Device:
        """As far as it is known before anything has run."""

    @property
    def locks(self) -> list[str]: ...

    def measure(self, cells: Collection[str] | None, *, without_graphs: Collection[str] = ()) -> Measurement:
        """Time these cells, or all, in a fresh process. A command gives all of its cells in any case."""
