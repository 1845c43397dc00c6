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
_OF_THE_NODE = {
    *("card", "kind", "backend", "vendor", "architecture"),
    *("driver_family", "driver_version", "os", "os_kernel"),
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OwnSlot:
    """A slot as its runner knows it. The server hears only its name and stacks."""

    settings: SlotSettings
    stacks: list[Stack]
    pins: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what its probe found unusable

    @property
    def description(self) -> str:
        drivers = ", ".join(one.backend + f" ({one.driver})" * bool(one.driver_family) for one in self.stacks)
        return f"{self.settings.name}: {self.stacks[0].label} with {drivers}"


def find_slots(config: RunnerConfig) -> dict[str, OwnSlot]:
    """By name. One whose card cannot be found is left out, with a warning."""
    if config.slurm:
        return {
            slot.name: OwnSlot(slot, _remembered(config, slot) or _configured(slot)) for slot in config.slot
        }
    found: dict[str, OwnSlot] = {}
    for slot in config.slot or [SlotSettings(name="any")]:
        try:
            found |= {own.settings.name: own for own in _slots_of(config, slot)}
        except InfrastructureError as error:
            log.warning("%s%s", f"{slot.name} is not offered: " * bool(config.slot), error)
    return found


def _slots_of(config: RunnerConfig, slot: SlotSettings) -> list[OwnSlot]:
    here = _probe(config, slot)
    try:
        chosen = (
            {slot.name: choose(slot, here.cards)} if config.slot else {c.name: c for c in best(here.cards)}
        )
    except InfrastructureError as error:
        raise InfrastructureError("; ".join([str(error), *here.unusable])) from None
    no_gpu = not slot.card and all(card.stacks[0].kind != "gpu" for card in here.cards)
    notes = here.unusable + ["no GPU is usable here, so jobs will run on the processor"] * no_gpu
    return [
        OwnSlot(slot.model_copy(update={"name": name}), card.stacks, card.pins, notes)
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
        return ProbedCards.model_validate_json(
            done.stdout.strip().rpartition(b"\n")[2]
        )  # a login shell may greet
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"looking for cards took more than {PROBE_TIMEOUT_S:g} s") from None
    except ValidationError:
        said = masked(done.stderr.decode(errors="replace")).strip()[-1000:]
        raise InfrastructureError(f"looking for cards failed: {said}") from None


def best(here: list[FoundCard]) -> list[FoundCard]:
    """The GPUs. Without any, the software devices, and then the processor."""
    kinds = ([one for one in here if one.stacks[0].kind == kind] for kind in ("gpu", "software", "cpu"))
    return next(filter(None, kinds))


def choose(slot: SlotSettings, here: list[FoundCard]) -> FoundCard:
    fits = best(here)
    if wanted := (slot.card or "").lower():
        names = cards.matching(wanted, {one.stacks[0].card for one in here})
        fits = [
            one
            for one in here
            if wanted.removeprefix("gpu-") in (one.uuid, one.name.removeprefix("gpu-"), one.stacks[0].kind)
            or one.stacks[0].card in names
        ]
    if len(fits) != 1:
        choices = listed([f"{one.name} ({one.stacks[0].card})" for one in fits or here])
        raise InfrastructureError(
            f"{'several cards fit' if fits else 'its card is not here'}; card can name {choices}"
        )
    return fits[0]


def _configured(slot: SlotSettings) -> list[Stack]:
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


def _memory(config: RunnerConfig, slot: SlotSettings) -> Path:
    return Path(config.state) / "slots" / f"{slot.name}.json"


class _Remembered(Slot):
    settings: SlotSettings  # once they are edited, it may be another card


def _remembered(config: RunnerConfig, slot: SlotSettings) -> list[Stack]:
    with suppress(OSError, ValidationError):
        if (last := _Remembered.model_validate_json(_memory(config, slot).read_bytes())).settings == slot:
            return last.stacks
    return []


def remember(config: RunnerConfig, slot: SlotSettings, run: Run) -> None:
    """What a job found on its node, for later offers."""
    seen = [one.stack for one in run.devices if one.stack.kind != "cpu" and one.stack.driver_version]
    if len({stack.card for stack in seen}) > 1:
        names = cards.matching(slot.card or "", {stack.card for stack in seen})
        seen = [stack for stack in seen if stack.card in names]
    if seen:
        known = {stack.backend: stack for stack in _remembered(config, slot) or _configured(slot)}
        named = {"card": seen[0].card, "architecture": seen[0].architecture}
        known = {backend: stack.model_copy(update=named) for backend, stack in known.items()}
        known |= {one.backend: Stack(**one.model_dump(include=_OF_THE_NODE)) for one in seen[::-1]}
        last = _Remembered(name=slot.name, stacks=list(known.values())[:32], settings=slot)
        write_durably(_memory(config, slot), last.model_dump_json())
