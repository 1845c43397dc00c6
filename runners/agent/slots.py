"""The cards that a runner offers: probed on this machine, or configured for Slurm."""

import logging
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from gate.engine.errors import InfrastructureError
from gate.engine.gating.jobs import Slot
from gate.engine.hardware import cards
from gate.engine.records import Run, Stack
from gate.engine.text import listed, masked
from gate.runners.agent import launch
from gate.runners.agent.config import RunnerConfig, SlotSettings
from gate.runners.agent.launch import job_environment
from gate.runners.agent.probe import FoundCard, ProbedCards
from gate.runners.agent.spool import write_durably

PROBE_TIMEOUT_S = 300.0
# The rest of a stack depends on the project too, and would seem to change with every other job.
_NODE_FIELDS = {
    *("card", "kind", "backend", "vendor", "architecture"),
    *("driver_family", "driver_version", "os", "os_kernel"),
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunnerSlot:
    """A slot as its runner knows it. The server hears only its name and stacks."""

    settings: SlotSettings
    stacks: list[Stack]
    pins: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what its probe found unusable

    @property
    def description(self) -> str:
        backends = (f"{s.backend} ({s.driver})" if s.driver_family else s.backend for s in self.stacks)
        return f"{self.settings.name}: {self.stacks[0].label} with {', '.join(backends)}"


class _SavedSlot(Slot):
    settings: SlotSettings  # if these are edited, the saved stacks may be another card's


def find_slots(config: RunnerConfig) -> dict[str, RunnerSlot]:
    """The slots by name. One whose card cannot be found is left out, with a warning."""
    if config.slurm:
        return {s.name: RunnerSlot(s, _remembered(config, s) or _configured(s)) for s in config.slot}
    slots: dict[str, RunnerSlot] = {}
    for settings in config.slot or [SlotSettings(name="any")]:
        try:
            slots |= {slot.settings.name: slot for slot in _slots_of(config, settings)}
        except InfrastructureError as error:
            log.warning("%s", f"{settings.name} is not offered: {error}" if config.slot else error)
    return slots


def _slots_of(config: RunnerConfig, slot: SlotSettings) -> list[RunnerSlot]:
    probed = _probe(config, slot)
    try:
        if config.slot:
            chosen = {slot.name: choose_card(slot, probed.cards)}
        else:
            chosen = {card.name: card for card in best_cards(probed.cards)}
    except InfrastructureError as error:
        raise InfrastructureError("; ".join([str(error), *probed.unusable])) from None
    notes = list(probed.unusable)
    if not slot.card and all(card.stacks[0].kind != "gpu" for card in probed.cards):
        notes.append("no GPU is usable here, so jobs will run on the CPU")
    return [
        RunnerSlot(slot.model_copy(update={"name": name}), card.stacks, card.pins, notes)
        for name, card in chosen.items()
    ]


def _probe(config: RunnerConfig, slot: SlotSettings) -> ProbedCards:
    script = launch.script_for(config, slot, "probe", launch.passed_names(config, slot), {})
    try:
        done = subprocess.run(
            [*launch.interpreter_of(script), "-c", script],
            cwd="/",
            env=job_environment([]),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_TIMEOUT_S,
        )
        last_line = done.stdout.strip().rpartition(b"\n")[2]  # a login shell may print a banner first
        return ProbedCards.model_validate_json(last_line)
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"looking for cards took more than {PROBE_TIMEOUT_S:g} s") from None
    except ValidationError:
        stderr = masked(done.stderr.decode(errors="replace")).strip()[-1000:]
        raise InfrastructureError(f"looking for cards failed: {stderr}") from None


def best_cards(probed: list[FoundCard]) -> list[FoundCard]:
    """The GPUs. Without any, the software devices, and without those, the CPU."""
    kinds = ([card for card in probed if card.stacks[0].kind == kind] for kind in ("gpu", "software", "cpu"))
    return next(filter(None, kinds))


def choose_card(slot: SlotSettings, probed: list[FoundCard]) -> FoundCard:
    fits = best_cards(probed)
    if wanted := (slot.card or "").lower():
        names = cards.matching(wanted, {card.stacks[0].card for card in probed})
        fits = [
            card
            for card in probed
            if wanted.removeprefix("gpu-") in (card.uuid, card.name.removeprefix("gpu-"), card.stacks[0].kind)
            or card.stacks[0].card in names
        ]
    if len(fits) != 1:
        choices = listed([f"{card.name} ({card.stacks[0].card})" for card in fits or probed])
        problem = "several cards fit" if fits else "its card is not here"
        raise InfrastructureError(f"{problem}; set `card` to one of {choices}")
    return fits[0]


def _configured(slot: SlotSettings) -> list[Stack]:
    """The stacks of a Slurm slot on which no job has run yet, from its settings."""
    card, (family, _, version) = cards.resolve(slot.card or ""), slot.driver.strip().rpartition(" ")
    return [
        Stack(
            card=card.name,
            kind="software" if card.vendor == "software" else "gpu",
            backend=backend,
            vendor=card.vendor,
            architecture=cards.architecture_of(card.name),
            driver_family=family or ("NVIDIA" if version and card.vendor == "NVIDIA" else ""),
            driver_version=version,
        )
        for backend in slot.backends or {"NVIDIA": ["cuda"], "AMD": ["rocm"]}.get(card.vendor, ["vulkan"])
    ]


def _state_file(config: RunnerConfig, slot: SlotSettings) -> Path:
    return Path(config.state) / "slots" / f"{slot.name}.json"


def _remembered(config: RunnerConfig, slot: SlotSettings) -> list[Stack]:
    with suppress(OSError, ValidationError):
        if (last := _SavedSlot.model_validate_json(_state_file(config, slot).read_bytes())).settings == slot:
            return last.stacks
    return []


def remember(config: RunnerConfig, slot: SlotSettings, run: Run) -> None:
    """Save the stacks that a Slurm job found on its node, for later offers."""
    stacks = (device.stack for device in run.devices)
    seen = [stack for stack in stacks if stack.kind != "cpu" and stack.driver_version]
    if len({stack.card for stack in seen}) > 1:
        names = cards.matching(slot.card or "", {stack.card for stack in seen})
        seen = [stack for stack in seen if stack.card in names]
    if seen:
        known = {stack.backend: stack for stack in _remembered(config, slot) or _configured(slot)}
        named = {"card": seen[0].card, "architecture": seen[0].architecture}
        known = {backend: stack.model_copy(update=named) for backend, stack in known.items()}
        known |= {stack.backend: Stack(**stack.model_dump(include=_NODE_FIELDS)) for stack in seen[::-1]}
        last = _SavedSlot(name=slot.name, stacks=list(known.values())[:32], settings=slot)
        write_durably(_state_file(config, slot), last.model_dump_json())
