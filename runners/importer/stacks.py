"""The stack of an imported result: what its file shows, with the gaps filled in from the options."""

import re
import unicodedata
from dataclasses import dataclass

from gate.engine.errors import UsageError
from gate.engine.hardware import cards
from gate.engine.hardware.devices import api_of, identify
from gate.engine.records import Stack
from gate.runners.importer.records import ImportOptions, clean_name
from gate.runners.parsers.llama_bench import CARD_SEPARATOR
from gate.runners.system.hardware import runs_on_cpu

_UNKNOWN = re.compile(r"|unknown|n/?a|#n/a|null|none|nan|\?+|[-\u2013\u2014]+", re.I)


class NeedsOption(UsageError):
    """The output lacks something that an option of `gate import` can give."""


@dataclass(frozen=True)
class ReportedDevice:
    """What a program's output shows of where it ran."""

    backend: str = ""
    device: str = ""
    architecture: str = ""
    driver: str = ""
    compiler: str = ""
    build_flags: str = ""


def known(text: str | None) -> str:
    """The text, or "" if it is a way of writing "unknown"."""
    return "" if text is None or _UNKNOWN.fullmatch(text.strip()) else text.strip()


def make_stack(
    card: str, backend: str, driver: str, *, env: dict[str, str] | None = None, **more: str
) -> Stack:
    """`more` holds further fields of a stack."""
    backend = clean_name(unicodedata.normalize("NFKC", backend)).lower().rstrip(".")
    backend = backend if backend.startswith("ggml-") else api_of(backend)
    if "," in backend:
        raise UsageError(f"{backend!r} is several backends, and each result needs one")
    on_cpu = runs_on_cpu(backend)
    resolved = cards.resolve(clean_name(card))
    if on_cpu and resolved.vendor not in ("NVIDIA", "software") and not cards.architecture_of(card):
        resolved = cards.Card("", cards.cpu_name(clean_name(card)))
    elif on_cpu:
        raise UsageError(f"the {backend} backend does not run on the {resolved.name}; name the CPU instead")
    fields = {key: clean_name(value) for key, value in more.items() if known(value)}
    fields["architecture"] = fields.get("architecture", "").lower() or cards.architecture_of(resolved.name)
    family, version = identify(clean_name(known(driver)), vendor=resolved.vendor, backend=api_of(backend))
    return Stack(
        card=resolved.name,
        kind="cpu" if on_cpu else "software" if resolved.vendor == "software" else "gpu",
        backend=backend,
        vendor=resolved.vendor,
        driver_family=family,
        driver_version=version,
        env=env or {},
        **fields,
    )


def resolve_stacks(devices: list[ReportedDevice], options: ImportOptions) -> list[Stack]:
    """A stack for each device. An option that the output contradicts is refused."""
    backends = [_backend(reported, options) for reported in devices]
    _require_options(devices, backends, options)
    names = [_card(reported, backend, options) for reported, backend in zip(devices, backends, strict=True)]
    stacks = [
        _stack(reported, name, backend, options.driver or "")
        for reported, name, backend in zip(devices, names, backends, strict=True)
    ]
    if options.backend and api_of(options.backend) not in map(api_of, backends):
        raise UsageError(f"--backend is {options.backend}, but it ran on {_listed(backends)}")
    if options.card and not cards.matching(options.card, (stack.card for stack in stacks)):
        labels = [stack.label for stack in stacks]
        raise UsageError(f"--card is {options.card!r}, but it ran on {_listed(labels)}")
    vendors = {stack.vendor for stack in stacks if stack.kind != "cpu"}
    if options.driver and len(vendors) > 1:
        raise UsageError("it ran on several vendors' devices, which one --driver cannot describe")
    if not vendors:
        return stacks
    no_driver = {"driver_family": "", "driver_version": ""}  # --driver describes the GPU
    return [stack.model_copy(update=no_driver) if stack.kind == "cpu" else stack for stack in stacks]


def _stack(reported: ReportedDevice, card: str, backend: str, driver: str) -> Stack:
    llvm = re.search(r"LLVM [\d.]+(?:, \d+ bits)?", reported.device)
    return make_stack(
        card,
        backend,
        reported.driver or driver,
        reported_name=reported.device,
        architecture=reported.architecture,
        compiler=reported.compiler or (llvm[0] if llvm else ""),
        build_flags=reported.build_flags,
    )


def _backend(reported: ReportedDevice, options: ImportOptions) -> str:
    """Without a device's line, a table shows only what the build could use, so the user may know better."""
    offered = reported.backend.split("+")
    if options.backend and (
        not reported.backend
        or api_of(options.backend) in offered
        or (runs_on_cpu(options.backend) and not reported.device)
    ):
        return options.backend
    return reported.backend if len(offered) == 1 else ""


def _require_options(devices: list[ReportedDevice], backends: list[str], options: ImportOptions) -> None:
    missing = {}
    unclear = [reported for reported in devices if _why_card_is_needed(reported)]
    if unclear and not options.card:
        missing["--card NAME"] = _why_card_is_needed(unclear[0])
    if not all(backends):
        missing["--backend B"] = "it does not show which backend ran"
    if missing:
        raise NeedsOption(f"{', and '.join(missing.values())}; give {' and '.join(missing)}")
    if len({reported.device for reported in unclear}) > 1:
        raise UsageError("it holds several devices that need --card; import each device's part separately")


def _why_card_is_needed(reported: ReportedDevice) -> str:
    card = cards.resolve(_spelling(reported))
    if runs_on_cpu(reported.backend):
        return "" if reported.device else "it ran on a CPU that it does not name"
    if not reported.device:
        return "it names no card"
    if CARD_SEPARATOR in reported.device:
        return f"it names several cards ({clean_name(reported.device)})"
    if not (card.resolved or "(" in card.name or cards.architecture_of(card.name)):
        return f"several different chips call themselves {clean_name(reported.device)!r}"
    return ""


def _card(reported: ReportedDevice, backend: str, options: ImportOptions) -> str:
    spelling = _spelling(reported)
    card = cards.resolve(spelling)
    if not options.card or not reported.device:
        return spelling or options.card or ""
    if CARD_SEPARATOR in reported.device:
        fits = any(
            cards.may_be(cards.resolve(name), options.card) for name in reported.device.split(CARD_SEPARATOR)
        )
        return options.card if fits else spelling.partition(CARD_SEPARATOR)[0]
    vague = not (runs_on_cpu(backend) or (card.resolved and card.vendor))
    return options.card if vague and cards.may_be(card, options.card) else spelling


def _spelling(reported: ReportedDevice) -> str:
    """The device's name, with its chip where several AMD devices share that name."""
    vague = reported.architecture.startswith("gfx") and not cards.resolve(reported.device).resolved
    return f"{reported.device}, {reported.architecture}" if vague else reported.device


def _listed(names: list[str]) -> str:
    return " and ".join(dict.fromkeys(names))
