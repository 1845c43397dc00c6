"""The shell script that prepares a slot's environment, and then starts one of our modules."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence

from gate.engine.masking import masked
from gate.runners.agent.launch import job_environment
from gate.runners.agent.settings import RunnerConfig, SlotSettings, selects_cards

_OF_THE_LOGIN_NODE = re.compile(r"TMPDIR|DISPLAY|XDG_RUNTIME_DIR|XDG_SESSION_\w+")


def passed_names(config: RunnerConfig, slot: SlotSettings) -> list[str]:
    return [entry.partition("=")[0] for entry in (*config.env, *slot.env)]


def setup_of(config: RunnerConfig, slot: SlotSettings) -> list[str]:
    return [*config.setup, *slot.setup]


def script_for(
    config: RunnerConfig, slot: SlotSettings, module: str, arguments: Sequence[str], pins: Mapping[str, str]
) -> str:
    """`module load` is a function of the login shell, so a script with set-up commands asks for one."""
    inherited = {
        name: value
        for name, value in job_environment(passed_names(config, slot)).items()
        if name.isidentifier()
        and not (config.slurm and (selects_cards(name) or _OF_THE_LOGIN_NODE.fullmatch(name)))
    }
    assigned = dict(entry.split("=", 1) for entry in (*config.env, *slot.env) if "=" in entry)
    setup = setup_of(config, slot)
    lines = [
        f"#!{shutil.which('bash') or '/bin/sh'} -l" if setup else "#!/bin/sh",
        *_exports(inherited | assigned),
        *(f"eval {shlex.quote(step)} >&2 || {{ echo {_failed(step)} >&2; exit 1; }}" for step in setup),
        *_exports(pins),
        "exec " + shlex.join([sys.executable, "-P", "-m", f"gate.runners.agent.{module}", *arguments]),
    ]
    return "\n".join(lines) + "\n"


def interpreter_of(script: str) -> list[str]:
    """To run a script from a folder in which nothing may be executed."""
    return script.partition("\n")[0].removeprefix("#!").split()


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def _failed(step: str) -> str:
    return shlex.quote(f"gate: the set-up command `{masked(step)}` failed")
