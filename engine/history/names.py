"""One name and one architecture for a card, whatever its driver has reported over time."""

import re
from collections.abc import Iterable

from gate.engine import cards
from gate.engine.devices import UNIDENTIFIED
from gate.engine.history.facts import SetupSummary

# Mesa makes an AMD card's UUID from its PCI slot, so other cards in other machines share it.
_SLOT = re.compile(r"0{8}(?:[0-9a-f]{2}0{6}){0,3}0*")


class CardNames:
    def __init__(self, setups: Iterable[tuple[SetupSummary, float]]) -> None:
        """Each setup comes with the time of its first run.

        A card keeps its first unambiguous name, and the first architecture that each backend gave it.
        """
        setups = list(setups)
        sightings = sorted(
            (not cards.resolve(setup.stack.card).resolved, first_run_s, setup.stack.card, setup.uuid)
            for setup, first_run_s in setups
            if has_identity(setup)
        )
        self._by_uuid = {uuid: name for _, _, name, uuid in reversed(sightings)}
        architectures = sorted(
            (first_run_s, setup.stack.architecture, self.of(setup), setup.stack.backend)
            for setup, first_run_s in setups
            if setup.stack.architecture and (has_identity(setup) or cards.resolve(setup.stack.card).resolved)
        )
        self._architectures = {(name, backend): own for _, own, name, backend in reversed(architectures)}

    def of(self, setup: SetupSummary) -> str:
        return self._by_uuid[setup.uuid] if has_identity(setup) else setup.stack.card

    def architecture(self, setup: SetupSummary) -> str:
        return self._architectures.get((self.of(setup), setup.stack.backend), setup.stack.architecture)


def has_identity(setup: SetupSummary) -> bool:
    real = setup.stack.kind == "gpu" and setup.stack.card != UNIDENTIFIED
    return real and bool(setup.uuid) and not _SLOT.fullmatch(setup.uuid.replace("-", "").lower())
