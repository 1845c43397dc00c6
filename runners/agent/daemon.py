"""`gate runner`: offer the free cards, and attend to each lease that the server gives."""

import logging
import os
import shutil
import threading
import time
from importlib.metadata import version
from pathlib import Path

from gate.engine.errors import InfrastructureError, UsageError
from gate.engine.gating.jobs import Offer, Slot
from gate.engine.text import counted, listed
from gate.runners.agent import job_handler, slots, spool
from gate.runners.agent.client import Client, Misdirected, Revoked, pauses
from gate.runners.agent.config import RunnerConfig, read_token
from gate.runners.agent.executors import JobExecutor, LocalExecutor, SlurmExecutor
from gate.runners.agent.job_handler import JobHandler, RunnerContext
from gate.runners.agent.repository import try_sources

log = logging.getLogger(__name__)


def runner_context(config: RunnerConfig) -> RunnerContext:
    if not shutil.which("git"):
        raise UsageError("a runner needs git, which is not on the PATH")
    client, site = _client(config), _site(config)
    return RunnerContext(config=config, client=client, site=site, takes_forks=job_handler.takes_forks(config))


def leave(config: RunnerConfig) -> None:
    """End the jobs that outlived the runner, and withdraw its cards."""
    client, site, state = _client(config), _site(config), Path(config.state)
    with spool.owning(state, shared_mirrors=bool(config.sandbox.wrapper), advice="stop it first"):
        for held in spool.left_over(state):
            site.stop(held)
            held.retire()
            log.info("%s is given up", held.description)
        client.claim(_offer(config, [], takes_forks=False))
    log.info("%s plans no more jobs for this runner; %s may be deleted", config.server, state)


def _client(config: RunnerConfig) -> Client:
    token_file = Path(config.token_file)
    client = Client(config.server, read_token(token_file))
    if token_file.stat().st_mode & 0o004:
        log.warning("every user can read %s; run chmod 600 on it", token_file)
    return client


def _site(config: RunnerConfig) -> JobExecutor:
    return SlurmExecutor(config.slurm) if config.slurm else LocalExecutor()


def _offer(config: RunnerConfig, offered: list[Slot], *, takes_forks: bool) -> Offer:
    return Offer(
        gate_version=version("gpu-kernel-gate"),
        repositories=[repository.name for repository in config.repository],
        takes_forks=takes_forks,
        slots=offered,
    )


def _no_jobs_for(repositories: list[str]) -> str:
    cause = "the server does not serve it, or the token does not cover it"
    return f"no job will come for {listed(repositories)}: {cause}; name the project, and not your fork of it"


def _exposure(config: RunnerConfig, *, takes_forks: bool) -> str:
    """Whose code runs how, for an owner who has not read the manual."""
    confined = "as the wrapper's user" if config.sandbox.wrapper else "in the sandbox"
    exposed = "as this account, with all of its files and the token"
    own, forks = (confined if config.confines(fork=fork) else exposed for fork in (False, True))
    return f"its own branches run {own}; forks {f'run {forks}' if takes_forks else 'are refused'}"


class Runner:
    def __init__(self, station: RunnerContext) -> None:
        self._station, self._config = station, station.config
        self._slots: dict[str, slots.OwnSlot] = {}
        self._unserved: list[str] = []
        self._probed_at = -float("inf")
        self._attending: dict[Path, tuple[spool.SpooledJob, threading.Thread]] = {}

    def check(self) -> None:
        """Make sure of the token, the repositories and the cards. The server hears of no card."""
        try:
            unserved = self._station.client.check(_offer(self._config, [], takes_forks=False)).unserved
        except Misdirected as error:
            raise UsageError(str(error)) from None
        log.info("%s accepts the token", self._config.server)
        if unserved:
            raise UsageError(_no_jobs_for(unserved))
        for repository in self._config.repository:
            try_sources(repository)
            log.info("git can read %s", repository.name)
        self._begin()

    def run(self) -> None:
        """Until the station is told to stop. Raises Revoked."""
        state = Path(self._config.state)
        with spool.owning(state, shared_mirrors=bool(self._config.sandbox.wrapper)):
            try:
                self._begin()
                for held in spool.left_over(state):
                    log.info("%s is picked up again", held.description)
                    self._attend(held)
                log.info("asking %s for jobs; Ctrl-C stops", self._config.server)
                self._serve()
                if busy := sum(thread.is_alive() for _, thread in self._attending.values()):
                    log.info("stopping, with %s under way", counted(busy, "job"))
            except Revoked:
                self._station.revoked.set()
                raise
            finally:
                self._station.stop.set()
                for _, thread in self._attending.values():
                    thread.join()
        log.info("stopped; the server keeps jobs for these cards, unless you run `gate runner --leave`")

    def _begin(self) -> None:
        self._probe()
        if not (self._slots or any(spool.left_over(Path(self._config.state)))):
            raise UsageError("this runner has no card to offer")
        names = ", ".join(one.name for one in self._config.repository)
        log.info("serving %s: %s", names, _exposure(self._config, takes_forks=self._station.takes_forks))
        if os.getuid() == 0:
            log.warning("this account is root; give the runner one of its own")

    def _serve(self) -> None:
        waits, complaint = pauses(self._config.poll_s), ""
        while not self._station.stop.is_set():
            try:
                self._claim()
                if complaint:
                    log.info("the server answers again")
                waits, complaint = pauses(self._config.poll_s), ""
            except InfrastructureError as error:
                if complaint != (complaint := str(error)):
                    log.warning("%s; trying again, less and less often", error)
            self._rest(next(waits))

    def _rest(self, duration_s: float) -> None:
        """A card that comes free, or a token that is refused, ends it early."""
        deadline, station = time.monotonic() + duration_s, self._station
        while not station.stop.wait(min(duration_s, 0.2)) and time.monotonic() < deadline:
            if station.revoked.is_set() or not all(one.is_alive() for _, one in self._attending.values()):
                return

    def _claim(self) -> None:
        self._attending = {key: pair for key, pair in self._attending.items() if pair[1].is_alive()}
        # A probe opens every card, which would disturb a job that is timing one.
        if self._config.slurm or (
            not self._attending and time.monotonic() > self._probed_at + self._config.probe_s
        ):
            self._probe()
        busy = {held.lease.slot for held, _ in self._attending.values()}
        offered = [Slot(name=name, stacks=s.stacks, free=name not in busy) for name, s in self._slots.items()]
        offer = _offer(self._config, offered, takes_forks=self._station.takes_forks)
        claim = self._station.client.claim(offer)
        if claim.unserved and claim.unserved != self._unserved:
            log.warning("%s", _no_jobs_for(claim.unserved))
        self._unserved = claim.unserved
        for lease in claim.leases:
            if lease.slot in busy:
                log.warning("the server gave a second job to %s, which is left to lapse", lease.slot)
                continue
            busy.add(lease.slot)
            try:
                self._attend(spool.SpooledJob.create(Path(self._config.state), lease))
            except OSError as error:
                raise InfrastructureError(f"cannot write in {self._config.state}: {error.strerror}") from None

    def _probe(self) -> None:
        before, self._slots = self._slots, slots.find_slots(self._config)
        self._probed_at = time.monotonic()
        changed = [slot for name, slot in self._slots.items() if slot != before.get(name)]
        for note in dict.fromkeys(note for slot in changed for note in slot.notes):
            log.warning("%s", note)
        for slot in changed:
            log.info("offering %s", slot.description)

    def _attend(self, held: spool.SpooledJob) -> None:
        attendant = JobHandler(self._station, held, self._slots.get(held.lease.slot))
        thread = threading.Thread(target=attendant.run)
        self._attending[held.folder] = held, thread
        thread.start()
