"""From a lease to a script that is ready to run: check the order, fetch its commits and write the files."""

import json
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.runners import locks
from gate.runners.agent import provenance, sandbox, scripts
from gate.runners.agent.launch import LAUNCH_FILE, Invocation, job_environment
from gate.runners.agent.mirror import Mirror
from gate.runners.agent.settings import RunnerConfig
from gate.runners.agent.slots import OwnSlot
from gate.runners.agent.spool import SpooledJob, write_durably

SUPPLIED_FILE = "supplied.json"
log = logging.getLogger(__name__)


def confinement_for(
    config: RunnerConfig, read: Iterable[str] = (), *, fork: bool = True
) -> sandbox.Confinement:
    own_branch = not (fork or config.sandbox.always)
    return sandbox.Confinement(
        token_file=config.token_file,
        locks=os.environ.get(locks.FOLDER_VARIABLE) or locks.DEFAULT_FOLDER,
        wrapper=config.sandbox.wrapper,
        network=config.sandbox.network or own_branch,
        own_toolchains=own_branch,
        read=[*config.sandbox.read, *read],
        hide=config.sandbox.hide,
    )


def takes_forks(config: RunnerConfig) -> bool:
    """Tries the sandbox. Raises UsageError if the project's own branches need one, and it does not work."""
    if config.confines(fork=False) and (fault := _sandbox_fault(config, fork=False)):
        if config.sandbox.always or config.sandbox.wrapper:
            raise UsageError(f"[sandbox]: {fault}")
        raise UsageError(
            f"{fault}\nWithout a sandbox, a job could read this runner's token and this account's files. "
            "Make bubblewrap work, or name a wrapper under [sandbox]. If you trust all who can push a "
            'branch with those, set branches = "unsandboxed" in the config.'
        )
    if config.forks == "never":
        return False
    if config.confines(fork=True) and (fault := _sandbox_fault(config, fork=True)):
        if config.sandbox.wrapper:
            raise UsageError(f"[sandbox]: {fault}")
        log.warning("code from forks is refused, since %s", fault)
        return False
    return True


def _sandbox_fault(config: RunnerConfig, *, fork: bool) -> str:
    """Why the sandbox does not work. Empty if it does."""
    try:
        confinement_for(config, fork=fork).check(job_environment([]))
    except (InfrastructureError, OSError) as error:
        return str(error)
    return ""


def prepare(
    config: RunnerConfig, held: SpooledJob, slot: OwnSlot, *, forks: bool, unwanted: Callable[[], bool]
) -> None:
    """Raises Outage for an order that the owner does not allow, whatever the server thinks."""
    order, settings = held.lease.order, slot.settings
    if not (repository := config.allowed(order.repository)):
        raise InfrastructureError(f"this runner's owner does not allow {order.repository}")
    if order.fork and not forks:
        raise InfrastructureError("this runner does not take code from forks")
    mirror = Path(config.state, "mirrors", f"{repository.name.lower()}.git")
    Mirror(mirror, repository, unwanted).fetch(order)
    assets, passed = config.assets_of(order.repository), scripts.passed_names(config, settings)
    confinement = confinement_for(config, [str(mirror), *assets.values()], fork=order.fork)
    launch = Invocation(
        arguments=[
            *("job", "-", "--attached", f"--repository={mirror}"),
            *(f"--env={name}" for name in passed),
            *(f"--asset={path}={file}" for path, file in assets.items()),
        ],
        order=order.model_dump_json(),
        passed=passed,
        timeout_s=config.job_timeout_s,
        confinement=confinement if config.confines(fork=order.fork) else None,
    )
    setup = [provenance.anonymous(step) for step in scripts.setup_of(config, settings)]
    supplied = {"setup": setup, "assets": provenance.asset_hashes(assets)}
    write_durably(held.folder / SUPPLIED_FILE, json.dumps(supplied))
    write_durably(held.folder / LAUNCH_FILE, json.dumps(asdict(launch)))
    write_durably(held.script, scripts.script_for(config, settings, "launch", [str(held.folder)], slot.pins))
