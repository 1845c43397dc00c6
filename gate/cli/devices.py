"""`gate devices`."""

import json as json_module
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gate.cli import options
from gate.engine.errors import UsageError


def devices(
    json: Annotated[
        bool, typer.Option("--json", help="Print each device's stack, features and limits as JSON.")
    ] = False,
    ggml: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="List this libggml build's devices too. Default: gate.toml's."),
    ] = None,
) -> None:
    """Show what is here, and why a backend or a card is unusable."""
    from gate.engine.declaration import Route
    from gate.reports import terminal
    from gate.runners import hardware
    from gate.runners.backends import BACKENDS
    from gate.runners.config import Config
    from gate.runners.discovery import probe_all, read_suite
    from gate.runners.project import CONFIG_FILE, Project, ggml_suite
    from gate.runners.stacks import identify
    from gate.runners.unreached import unreached

    routes, unusable = list(map(Route, BACKENDS)), {}
    try:
        project = Project.containing(Path.cwd())
    except UsageError as error:  # the machine's devices do not depend on it
        project, unusable[CONFIG_FILE] = Project(Path.cwd(), Config()), str(error)
    with options.context_of(project) as context:
        if build := ggml or (project.config.ggml and project.root / project.config.ggml):
            try:
                routes += dict.fromkeys(one.route for one in read_suite(ggml_suite(build), context).kernels)
            except UsageError as error:
                if ggml:
                    raise
                unusable["ggml"] = str(error)
        probes = probe_all(routes, context)
    found = [(device, identify(device).stack) for probe in probes for device in probe.devices]
    unusable |= {
        (probe.route.module, *probe.route.target)[-1]: probe.reason for probe in probes if probe.reason
    }
    missed = unreached(hardware.installed(), [device for device, _ in found])
    if json:
        listed = [{"id": device.id, **asdict(device), "stack": stack.model_dump()} for device, stack in found]
        print(json_module.dumps({"devices": listed, "unusable": unusable, "unreached": missed}, indent=1))
    else:
        terminal.show_devices(found, unusable | missed)
