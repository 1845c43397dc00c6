"""A search reports one line for each probe, and not the progress within it."""

from collections.abc import Sequence
from dataclasses import dataclass

from gate.engine.records import Result, TestedDevice
from gate.runners.jobs import Observer


@dataclass(frozen=True)
class Quiet:
    """Only warnings get through."""

    observer: Observer

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        pass

    def began(self, device: str, test: str) -> None:
        pass

    def finished(self, result: Result) -> None:
        pass

    def note(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        self.observer.warn(message)
