"""One lease, from its claim until the server has the result. It picks up wherever a restart left it."""

import json
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from gate.engine.errors import InfrastructureError, Interrupted
from gate.engine.leases import JobResult
from gate.runners.agent import provenance, slots
from gate.runners.agent.client import Client, LeaseLost, Revoked, ServerRefused, pauses
from gate.runners.agent.mirror import FetchFailed
from gate.runners.agent.preparing import SUPPLIED_FILE, prepare
from gate.runners.agent.settings import RunnerConfig
from gate.runners.agent.sites import ExecutionStatus, JobExecutor
from gate.runners.agent.spool import SpooledJob, write_durably

FETCH_ATTEMPTS = 4
log = logging.getLogger(__name__)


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
            result = provenance.with_supplies(provenance.answer_of(held), supplied)
        except (InfrastructureError, OSError) as error:
            return provenance.failure(error)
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
        log.info("%s: %s", self._held.description, provenance.summary(result))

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
                self._keep(provenance.failure(f"the result was refused: {error}"))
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
