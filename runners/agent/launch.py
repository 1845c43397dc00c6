"""Starting a job on the machine that has the card.

`script_for` writes a shell script that sets up a slot's environment and then runs this module, which becomes
the parent of `gate job`. It needs no runner, so a job survives a restart of the runner. The job reads its
spec on standard input and answers on standard output, so it needs no access to the runner's folders.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gate.engine.errors import InfrastructureError
from gate.engine.text import masked
from gate.runners.agent.config import RunnerConfig, SlotSettings, selects_cards
from gate.runners.agent.sandbox import Sandbox
from gate.runners.system import environment, hardware, locks, stacks

LAUNCH_FILE, OUTPUT_FILE = "launch.json", "output.json"
GRACE_S = 10.0
_LOGIN_NODE_VARIABLES = re.compile(r"TMPDIR|DISPLAY|XDG_RUNTIME_DIR|XDG_SESSION_\w+")


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """How to run `gate job`. It is stored in launch.json."""

    arguments: list[str]  # of gate
    order: str  # the job spec, as one line of JSON
    passed: list[str]  # the names of the variables that the job gets
    timeout_s: float
    confinement: Sandbox | None = None

    @classmethod
    def read(cls, folder: Path) -> "Invocation":
        fields = json.loads((folder / LAUNCH_FILE).read_text())
        sandbox = fields["confinement"] and Sandbox(**fields["confinement"])
        return cls(**fields | {"confinement": sandbox})


def job_environment(passed: list[str]) -> dict[str, str]:
    return environment.passed([*passed, "GATE_DEBUG", *stacks.IMAGE_VARIABLES])


def _allotted_card() -> dict[str, str]:
    """Variables that pin Vulkan to the NVIDIA card from Slurm, since it ignores CUDA_VISIBLE_DEVICES."""
    allotted = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if "SLURM_JOB_ID" not in os.environ or not allotted.isdecimal():
        return {}
    cards = list(hardware.nvidia_cards())
    if int(allotted) >= len(cards):
        return {}
    return {environment.CARD_VARIABLE: cards[int(allotted)].uuid, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def run(folder: Path, scratch: Path) -> None:
    invocation = Invocation.read(folder)
    env, prefix = job_environment(invocation.passed) | _allotted_card(), []
    if sandbox := invocation.confinement:
        # The set-up commands may have moved the locks.
        sandbox = replace(sandbox, locks=env.get(locks.FOLDER_VARIABLE) or sandbox.locks)
        sandbox.check(env)
        prefix = sandbox.prefix(scratch, env)
    command = [*prefix, sys.executable, "-P", "-m", "gate", *invocation.arguments]
    partial = folder / f"{OUTPUT_FILE}.part"
    with partial.open("wb") as output:
        job = subprocess.Popen(
            command, cwd="/", env=env, stdin=subprocess.PIPE, stdout=output, start_new_session=True
        )
        _supervise(job, invocation)
        os.fsync(output.fileno())
    if not partial.stat().st_size:
        raise InfrastructureError(f"the job ended with status {job.returncode}")
    partial.rename(folder / OUTPUT_FILE)


def _supervise(job: subprocess.Popen[bytes], invocation: Invocation) -> None:
    """Send the spec, and wait for the job. Closing its input stops it, which works across users too."""
    assert job.stdin is not None
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    deadline = time.monotonic() + invocation.timeout_s
    with suppress(BrokenPipeError), job.stdin:
        job.stdin.write(invocation.order.encode() + b"\n")
        job.stdin.flush()
        while job.poll() is None and not signals and time.monotonic() < deadline:
            time.sleep(0.05)
    cut_short = job.poll() is None
    with suppress(subprocess.TimeoutExpired):
        job.wait(GRACE_S)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(job.pid, signal.SIGKILL)
    if signals:
        raise InfrastructureError("the job was told to stop")
    if cut_short and time.monotonic() > deadline:
        raise InfrastructureError(f"the job exceeded job_timeout_s, which is {invocation.timeout_s:g} s")


def passed_names(config: RunnerConfig, slot: SlotSettings) -> list[str]:
    return [entry.partition("=")[0] for entry in (*config.env, *slot.env)]


def setup_of(config: RunnerConfig, slot: SlotSettings) -> list[str]:
    return [*config.setup, *slot.setup]


def script_for(
    config: RunnerConfig, slot: SlotSettings, module: str, arguments: Sequence[str], pins: Mapping[str, str]
) -> str:
    """A script that runs one of our modules. Set-up commands get a login shell, for `module load`."""
    inherited = {
        name: value
        for name, value in job_environment(passed_names(config, slot)).items()
        if name.isidentifier()
        and not (config.slurm and (selects_cards(name) or _LOGIN_NODE_VARIABLES.fullmatch(name)))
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
    """The command in the script's #! line. Calling it directly works on a noexec file system too."""
    return script.partition("\n")[0].removeprefix("#!").split()


def _exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def _failed(step: str) -> str:
    return shlex.quote(f"gate: the set-up command `{masked(step)}` failed")


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(prefix="gate-job-", ignore_cleanup_errors=True) as temporary:
            run(Path(sys.argv[1]), Path(temporary))
    except (InfrastructureError, OSError) as error:
        sys.exit(f"gate: {error}")
