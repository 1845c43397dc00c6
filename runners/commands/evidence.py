"""Where a command's tests ran. A test that skips itself often prints "ok", so that takes evidence."""

import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gate.engine import cards, devices
from gate.engine.devices import UNIDENTIFIED, Device
from gate.runners import hardware
from gate.runners.backends import cpu
from gate.runners.commands.settings import TestCommand

MAX_NAMES = 100
ELSEWHERE = "If the command runs on another machine, run gate there, or give its output to `gate import`."
_DENIAL = re.compile(r"\b(?:no|not|none|unavailable|missing|skip\w*|failed)\b", re.I)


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
        if cards.resolve(place.claimed).vendor:
            return f"{reason}, though the output of {self.test.name} names {place.claimed!r}"
        return f"{reason}; if {place.claimed!r} is one, give the same name with --card"

    def _named(self, unknown: Device, name: str) -> DeviceAttribution:
        name = name[: cards.MAX_SPELLING_CHARS]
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
        named = {cards.resolve(name).name: name for name in names if self._is_device(name, unknown)}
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
            name = (group or "").strip()[: cards.MAX_SPELLING_CHARS]
            line = self.printed[match.start() : match.start() + cards.MAX_SPELLING_CHARS].partition("\n")[0]
            software = cards.resolve(line)
            if software.vendor == "software" and cards.resolve(name) != software:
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
        return bool(cards.resolve(name).vendor) or name in (self.card, *here)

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
