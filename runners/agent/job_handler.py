"""From a lease to a script that is ready to run: check the order, fetch its commits and write the files.

One lease, from its claim until the server has the result. It picks up wherever a restart left it.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.gating.jobs import JobResult
from gate.runners.agent import execute, sandbox, slots
from gate.runners.agent.client import Client, LeaseLost, Revoked, ServerRefused, pauses
from gate.runners.agent.config import RunnerConfig
from gate.runners.agent.executors import ExecutionStatus, JobExecutor
from gate.runners.agent.launch import (
    LAUNCH_FILE,
    Invocation,
    job_environment,
    passed_names,
    script_for,
    setup_of,
)
from gate.runners.agent.repository import FetchFailed, Mirror
from gate.runners.agent.slots import OwnSlot
from gate.runners.agent.spool import SpooledJob, write_durably
from gate.runners.system import locks

SUPPLIED_FILE = "supplied.json"


FETCH_ATTEMPTS = 4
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
    assets, passed = config.assets_of(order.repository), passed_names(config, settings)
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
    setup = [execute.anonymous(step) for step in setup_of(config, settings)]
    supplied = {"setup": setup, "assets": execute.asset_hashes(assets)}
    write_durably(held.folder / SUPPLIED_FILE, json.dumps(supplied))
    write_durably(held.folder / LAUNCH_FILE, json.dumps(asdict(launch)))
    write_durably(held.script, script_for(config, settings, "launch", [str(held.folder)], slot.pins))


@dataclass(frozen=True, kw_only=True)
class RunnerContext:
    """What a runner's jobs share."""

    config: RunnerConfig
    client: Client
    site: JobExecutor
    takes_forks: bool
    stop: threading.Event = field(default_factory=threading.Event)
    revoked: threading.Event = field(default_factory=threading.Event)


class JobHandler:
    def __init__(self, station: RunnerContext, held: SpooledJob, slot: slots.OwnSlot | None) -> None:
        self._station, self._held, self._slot = station, held, slot
        self._cancelled, self._over = threading.Event(), threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            if not self._held.result.exists():
                self._keep(self._result())
            self._deliver()
            log.info("%s: its log and result are in %s", self._held.description, self._held.retire())
        except Interrupted:
            self._leave()
        except Revoked:
            self._station.revoked.set()
        except OSError as error:
            log.error("%s: cannot keep its files: %s", self._held.description, error.strerror)
        finally:
            self._over.set()

    def _unwanted(self) -> bool:
        return self._cancelled.is_set() or self._station.stop.is_set()

    def _beat(self) -> None:
        lease = self._held.lease
        while True:
            try:
                if self._station.client.heartbeat(lease).cancelled:
                    return self._cancelled.set()
            except LeaseLost:
                return self._cancelled.set()
            except Revoked:
                return self._station.revoked.set()
            except InfrastructureError:  # the job goes on, and the server may be back in time
                pass
            if self._over.wait(min(max(lease.lease_s / 4, 0.01), 30)):
                return None

    def _result(self) -> JobResult:
        held, station = self._held, self._station
        try:
            if not held.output.exists() and self._must_start():
                self._start()
            self._wait()
            supplied = json.loads((held.folder / SUPPLIED_FILE).read_text())
            result = execute.with_supplies(execute.answer_of(held), supplied)
        except (InfrastructureError, OSError) as error:
            return execute.failure(error)
        if station.config.slurm and self._slot and result.run and not held.lease.order.fork:
            slots.remember(station.config, self._slot.settings, result.run)
        return result

    def _must_start(self) -> bool:
        """A new job, or one that ended with the runner. A job that Slurm lost is reported instead."""
        held, site = self._held, self._station.site
        if not held.script.exists():
            return True
        while (status := site.status(held)).state == "unknown":
            self._pause(site.poll_s)
        return status.state == "ended" and not (held.output.exists() or (held.folder / "slurm-job").exists())

    def _start(self) -> None:
        held, station = self._held, self._station
        if not self._slot:
            raise InfrastructureError(f"this runner no longer has the slot {held.lease.slot}")
        log.info("%s starts", held.description)
        for attempt, pause_s in enumerate(pauses(station.config.poll_s), 1):
            try:
                prepare(station.config, held, self._slot, forks=station.takes_forks, unwanted=self._unwanted)
                break
            except FetchFailed:
                if attempt == FETCH_ATTEMPTS:
                    raise
                self._pause(pause_s)
        self._pause(0)
        station.site.start(held, self._slot.settings)

    def _wait(self) -> None:
        """Until the job's output is there. Raises Outage if it never will be."""
        held, site = self._held, self._station.site
        while not held.output.exists():
            status = site.status(held)
            self._check_queue(status)
            self._pause(site.settle_s if status.state == "ended" else site.poll_s)
            if status.state == "ended" and not held.output.exists():
                detail = f": {status.detail}" * bool(status.detail)
                raise InfrastructureError(f"the job left no result{detail}\n{held.last_words()}")

    def _check_queue(self, status: ExecutionStatus) -> None:
        config, held = self._station.config, self._held
        if not config.slurm or status.state not in ("queued", "unknown"):
            return
        limit_s = config.slurm.queue_timeout_s + config.job_timeout_s * (status.state == "unknown")
        if time.time() > held.script.stat().st_mtime + limit_s:
            self._station.site.stop(held)
            raise InfrastructureError(
                f"the job had not left Slurm's queue after {limit_s:g} s ({status.detail})"
            )

    def _pause(self, duration_s: float) -> None:
        """It ends early if the output appears. Raises Interrupted if the job is no longer wanted."""
        deadline = time.monotonic() + duration_s
        while not self._held.output.exists():
            if self._unwanted():
                raise Interrupted
            if (left_s := deadline - time.monotonic()) <= 0:
                return
            self._station.stop.wait(min(left_s, 1.0))

    def _keep(self, result: JobResult) -> None:
        write_durably(self._held.result, result.model_dump_json())
        log.info("%s: %s", self._held.description, execute.summary(result))

    def _deliver(self) -> None:
        held, station, explained = self._held, self._station, False
        for pause_s in pauses(min(station.config.poll_s, held.lease.lease_s / 4)):
            try:
                return station.client.deliver(held.lease, held.result.read_bytes())
            except ServerRefused as error:
                log.warning("%s: the result is refused, and kept in finished/: %s", held.description, error)
                if isinstance(error, LeaseLost) or explained:
                    return None
                held.result.replace(held.folder / "refused.json")
                self._keep(execute.failure(f"the result was refused: {error}"))
                explained = True
            except InfrastructureError as error:
                log.warning("%s: the result is kept, since %s", held.description, error)
                if station.stop.wait(min(pause_s, held.lease.lease_s / 2)):
                    raise Interrupted from None
        return None

    def _leave(self) -> None:
        """A runner that stops frees its own cards, but keeps its place in a cluster's queue."""
        held, station = self._held, self._station
        cancelled = self._cancelled.is_set() and not held.result.exists()
        if cancelled or station.revoked.is_set() or not station.config.slurm:
            station.site.stop(held)
        if cancelled:
            log.info("%s is cancelled", held.description)
            with suppress(OSError):
                held.retire()
