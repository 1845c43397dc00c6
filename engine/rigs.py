"""A kind of card with its drivers. A commit is owed one job on each, whichever runner has it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from gate.engine import cards
from gate.engine.errors import UsageError
from gate.engine.policy import CardRequirement
from gate.engine.records import Stack
from gate.engine.words import listed


@dataclass(frozen=True)
class HardwareConfig:
    stacks: tuple[Stack, ...] = ()  # one for each backend
    wanted: str = ""  # with no stacks: the required card that no runner offers

    @classmethod
    def of(cls, stacks: Iterable[Mapping[str, Any]]) -> Self:
        return cls(tuple(map(Stack.model_validate, stacks)))

    @cached_property
    def _own(self) -> list[Stack]:
        """The processor beside a card makes no other kind of it."""
        return [stack for stack in self.stacks if stack.kind != "cpu"] or list(self.stacks)

    @cached_property
    def key(self) -> str:
        parts = sorted({(stack.card, stack.kind, stack.backend, stack.driver) for stack in self._own})
        return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else ""

    @property
    def identity(self) -> str:
        """Unlike the key, this also tells apart the cards that no runner offers."""
        return self.key or self.card

    @property
    def card(self) -> str:
        return self._own[0].label if self.stacks else self.wanted

    @property
    def driver(self) -> str:
        return ", ".join(dict.fromkeys(stack.driver for stack in self._own if stack.kind != "cpu"))

    @property
    def label(self) -> str:
        return self.card + f" with {self.driver}" * bool(self.driver)

    def meets(self, required: CardRequirement) -> bool:
        return any(map(required.met_by, self.stacks))


def named(spelling: str, rigs: list[HardwareConfig]) -> list[HardwareConfig]:
    """Those that "CARD" or "CARD with DRIVER" names. With no name, all."""
    card, _, driver = " ".join(spelling.split()).lower().partition(" with ")
    names = cards.matching(card, [rig._own[0].card for rig in rigs])
    chosen = [rig for rig in rigs if not card or rig._own[0].card in names or rig.card.lower() == card]
    if chosen := [rig for rig in chosen if driver in rig.driver.lower()]:
        return chosen
    offered = f"; they offer {listed([rig.label for rig in rigs])}" * bool(rigs)
    raise UsageError(f"no runner that may take this job offers {spelling or 'a card'}{offered}")
