"""--card only settles a device's ambiguous name. Whoever expects it to choose a card is told."""

from collections.abc import Sequence
from dataclasses import dataclass

from gate.engine import cards
from gate.engine.errors import UsageError
from gate.engine.records import Result, Stack, TestedDevice
from gate.runners import hardware, stacks
from gate.runners.jobs import Observer

_PURPOSE = "--card only settles an ambiguous name, and chooses no device"
_CHOOSING = "To choose one, use --backend with an id from `gate devices`, as in --backend vulkan:1"


def remark_on(card: str, devices: Sequence[TestedDevice]) -> str | None:
    """A warning, if other devices are tested too. Raises UsageError if no device here could be that card."""
    named = [device for device in devices if cards.matching(card, [device.stack.card])]
    if len(named) == len(devices) or any(_was_settled(device.stack) for device in named):
        return None
    if named:
        choice = " ".join(f"--backend {device.id}" for device in named)
        return f"{_PURPOSE}, so the others are tested too. To test only that card, use {choice}"
    tested = ", ".join(f"{device.id} is {device.stack.label}" for device in devices)
    installed = (stacks.identify(one).stack for one in hardware.installed())
    if any(_may_be(stack, card) for stack in (*(device.stack for device in devices), *installed)):
        return f"{_PURPOSE}, so nothing is recorded for {card!r}: {tested}. {_CHOOSING}"
    raise UsageError(f"no device here is {card!r}: {tested}. {_PURPOSE}. {_CHOOSING}")


def _was_settled(stack: Stack) -> bool:
    return stack.kind == "gpu" and not cards.resolve(stack.reported_name).resolved


def _may_be(stack: Stack, card: str) -> bool:
    vague = stack.kind != "cpu" and cards.may_be(cards.resolve(stack.reported_name), card)
    return vague or bool(cards.matching(card, [stack.card]))


@dataclass
class NamedCard:
    """Checks --card once, in a command that makes many runs."""

    card: str | None
    observer: Observer
    _checked: bool = False

    def check(self, devices: Sequence[TestedDevice]) -> None:
        """Raises UsageError if no device here could be that card."""
        if self.card and devices and not self._checked:
            if remark := remark_on(self.card, devices):
                self.observer.warn(remark)
            self._checked = True


@dataclass(frozen=True)
class CardCheck:
    """An Observer that checks the name as soon as the devices are known, before any test."""

    card: str
    inner: Observer

    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        if remark := remark_on(self.card, devices):
            self.warn(remark)
        self.inner.planned(devices, tests)

    def began(self, device: str, test: str) -> None:
        self.inner.began(device, test)

    def finished(self, result: Result) -> None:
        self.inner.finished(result)

    def note(self, message: str, *, transient: bool = False) -> None:
        self.inner.note(message, transient=transient)

    def warn(self, message: str) -> None:
        self.inner.warn(message)
