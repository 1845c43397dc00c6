"""Putting switchable drivers in order. Versions have one only within a family."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gate.engine.declaration import Route
from gate.engine.devices import Device
from gate.engine.drivers import DriverVersion, parse_version
from gate.engine.errors import UsageError
from gate.runners import environment
from gate.runners.bisecting.switches import DriverOverride, switched
from gate.runners.discovery import probe
from gate.runners.process import WorkerContext


@dataclass(frozen=True)
class Driver:
    name: str
    variables: dict[str, str] = field(compare=False)


def ordered_drivers(switches: Sequence[DriverOverride], context: WorkerContext) -> list[list[Driver]]:
    """ICD files go by family and version. Other drivers form one line, in the order given."""
    if len(switches) < 2:
        raise UsageError("a search needs two drivers or more; give --driver again, or add a [[driver]] table")
    lines: dict[str, list[tuple[DriverVersion, Driver]]] = {}
    names: list[str] = []
    for switch, variables in [(switch, switch.variables(context.root)) for switch in switches]:
        device = _device(switch, variables, context) if switch.icd else None
        family, version = (device.driver_family, device.driver_version) if device else ("", "")
        name = switch.name or " ".join(filter(None, [family, version, *switch.env]))
        names.append(name := environment.scrub(name, context.root))
        unique = name + f" ({names.count(name)})" * (names.count(name) > 1)
        lines.setdefault(family, []).append((parse_version(version) or (), Driver(unique, variables)))
    return [[driver for _, driver in sorted(line, key=lambda pair: pair[0])] for line in lines.values()]


def _device(switch: DriverOverride, variables: dict[str, str], context: WorkerContext) -> Device:
    with switched(variables):
        found = probe(Route("vulkan"), context)
    if not found.devices:
        raise UsageError(f"the ICD file {switch.icd} gives no Vulkan device: {found.reason}")
    return found.devices[0]
