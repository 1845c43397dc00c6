"""The stack of a reported result: what its file shows, with the gaps filled by the user."""

import re
import unicodedata
from dataclasses import dataclass

from gate.engine.errors import UsageError
from gate.engine.hardware import cards, devices
from gate.engine.hardware.devices import api_of
from gate.engine.records import Stack
from gate.runners.importer.records import ImportOptions, clean_name
from gate.runners.parsers.llama_bench import SEVERAL
from gate.runners.system.hardware import runs_on_cpu

_UNKNOWN = re.compile(r"|unknown|n/?a|#n/a|null|none|nan|\?+|[-\u2013\u2014]+", re.I)


class NeedsOption(UsageError):
    """The output lacks something that an option of `gate import` can give."""


@dataclass(frozen=True)
class Shown:
    """What a program's output shows of where it ran."""

    backend: str = ""
    device: str = ""
    architecture: str = ""
    driver: str = ""
    compiler: str = ""
    build_flags: str = ""


def known(text: str | None) -> str:
    """Empty for the ways in which people write that they do not know."""
    return "" if text is None or _UNKNOWN.fullmatch(text.strip()) else text.strip()


def stack(card: str, backend: str, driver: str, *, env: dict[str, str] | None = None, **more: str) -> Stack:
    """`more` holds further fields of a stack."""
    backend = clean_name(unicodedata.normalize("NFKC", backend)).lower().rstrip(".")
    backend = backend if backend.startswith("ggml-") else api_of(backend)
    if "," in backend:
        raise UsageError(f"{backend!r} is several backends, and each result needs one")
    on_cpu = runs_on_cpu(backend)
    found = cards.resolve(clean_name(card))
    if on_cpu and found.vendor not in ("NVIDIA", "software") and not cards.architecture_of(card):
        found = cards.Card("", cards.cpu_name(clean_name(card)))
    elif on_cpu:
        raise UsageError(
            f"the {backend} backend does not run on the {found.name}; name the processor instead"
        )
    fields = {key: clean_name(value) for key, value in more.items() if known(value)}
    fields["architecture"] = fields.get("architecture", "").lower() or cards.architecture_of(found.name)
    family, version = devices.identify(
        clean_name(known(driver)), vendor=found.vendor, backend=api_of(backend)
    )
    return Stack(
        card=found.name,
        kind="cpu" if on_cpu else "software" if found.vendor == "software" else "gpu",
        backend=backend,
        vendor=found.vendor,
        driver_family=family,
        driver_version=version,
        env=env or {},
        **fields,
    )


def settle(places: list[Shown], given: ImportOptions) -> list[Stack]:
    """A stack for each place. An option that the output contradicts is refused, never believed."""
    backends = [_backend(place, given) for place in places]
    _refuse_gaps(places, backends, given)
    names = [_card(place, backend, given) for place, backend in zip(places, backends, strict=True)]
    found = [
        _stack(place, name, backend, given.driver or "")
        for place, name, backend in zip(places, names, backends, strict=True)
    ]
    if given.backend and api_of(given.backend) not in map(api_of, backends):
        raise UsageError(f"--backend is {given.backend}, but it ran on {_listed(backends)}")
    if given.card and not cards.matching(given.card, (one.card for one in found)):
        raise UsageError(f"--card is {given.card!r}, but it ran on {_listed([one.label for one in found])}")
    makers = {one.vendor for one in found if one.kind != "cpu"}
    if given.driver and len(makers) > 1:
        raise UsageError("it ran on several makers' devices, which one --driver cannot describe")
    no_driver = {"driver_family": "", "driver_version": ""}
    return [one.model_copy(update=no_driver) if makers and one.kind == "cpu" else one for one in found]


def _stack(place: Shown, card: str, backend: str, driver: str) -> Stack:
    llvm = re.search(r"LLVM [\d.]+(?:, \d+ bits)?", place.device)
    return stack(
        card,
        backend,
        place.driver or driver,
        reported_name=place.device,
        architecture=place.architecture,
        compiler=place.compiler or (llvm[0] if llvm else ""),
        build_flags=place.build_flags,
    )


def _backend(place: Shown, given: ImportOptions) -> str:
    """Without a device's line, a table shows only what the build could use, so the user may know better."""
    offered = place.backend.split("+")
    if given.backend and (
        not place.backend
        or api_of(given.backend) in offered
        or (runs_on_cpu(given.backend) and not place.device)
    ):
        return given.backend
    return place.backend if len(offered) == 1 else ""


def _refuse_gaps(places: list[Shown], backends: list[str], given: ImportOptions) -> None:
    lacking = {}
    if unclear := [] if given.card else list(filter(None, map(_unclear, places))):
        lacking["--card NAME"] = unclear[0]
    if not all(backends):
        lacking["--backend B"] = "it does not show which backend ran"
    if lacking:
        raise NeedsOption(f"{', and '.join(lacking.values())}; give {' and '.join(lacking)}")
    if len({place.device for place in places if _unclear(place)}) > 1:
        raise UsageError("it holds several devices that need --card; import each one's part on its own")


def _unclear(place: Shown) -> str:
    card = cards.resolve(_spelling(place))
    if runs_on_cpu(place.backend):
        return "" if place.device else "it ran on a processor that it does not name"
    if not place.device:
        return "it names no card"
    if SEVERAL in place.device:
        return f"it names several cards ({clean_name(place.device)})"
    if not (card.resolved or "(" in card.name or cards.architecture_of(card.name)):
        return f"several different chips call themselves {clean_name(place.device)!r}"
    return ""


def _card(place: Shown, backend: str, given: ImportOptions) -> str:
    spelling = _spelling(place)
    own = cards.resolve(spelling)
    if not given.card or not place.device:
        return spelling or given.card or ""
    if SEVERAL in place.device:
        fits = any(cards.may_be(cards.resolve(name), given.card) for name in place.device.split(SEVERAL))
        return given.card if fits else spelling.partition(SEVERAL)[0]
    vague = not (runs_on_cpu(backend) or (own.resolved and own.vendor))
    return given.card if vague and cards.may_be(own, given.card) else spelling


def _spelling(place: Shown) -> str:
    """The chip keeps apart AMD's devices of one name."""
    vague = place.architecture.startswith("gfx") and not cards.resolve(place.device).resolved
    return f"{place.device}, {place.architecture}" if vague else place.device


def _listed(names: list[str]) -> str:
    return " and ".join(dict.fromkeys(names))
