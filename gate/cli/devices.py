"""`gate devices`."""

import json as json_module
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gate.cli import options


def devices(
    json: Annotated[
        bool, typer.Option("--json", help="Print each device's stack, features and limits as JSON.")
    ] = False,
) -> None:
    """Show what is here, and why a backend or a card is unusable."""
    from gate.engine.declaration import Route
    from gate.reports import terminal
    from gate.runners import hardware
    from gate.runners.backends import BACKENDS
    from gate.runners.config import Config
    from gate.runners.discovery import probe_all
    from gate.runners.project import Project
    from gate.runners.stacks import identify
    from gate.runners.unreached import unreached

    with options.workplace_of(Project(Path.cwd(), Config())) as workplace:
        probes = probe_all(map(Route, BACKENDS), workplace)
    found = [(device, identify(device).stack) for probe in probes for device in probe.devices]
    unusable = {probe.route.module: probe.reason for probe in probes if probe.reason}
    missed = unreached(hardware.installed(), [device for device, _ in found])
    if json:
        listed = [{"id": device.id, **asdict(device), "stack": stack.model_dump()} for device, stack in found]
        print(json_module.dumps({"devices": listed, "unusable": unusable, "unreached": missed}, indent=1))
    else:
        terminal.show_devices(found, unusable | missed)
