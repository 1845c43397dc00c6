"""`gate runner`: offer the free cards, and attend to each lease that the server gives."""

import logging
import threading
import time
from importlib.metadata import version
from pathlib import Path

from gate.engine.errors import Outage, UsageError
from gate.engine.leases import Offer, Slot
from gate.runners.agent import preparing, slots, spool
from gate.runners.agent.attending import Attendant, Station
from gate.runners.agent.client import Client, Revoked, pauses
from gate.runners.agent.places import ThisMachine
from gate.runners.agent.settings import RunnerConfig, read_token
from gate.runners.agent.slurm import Cluster

log = logging.getLogger(__name__)


def station_for(config: RunnerConfig) -> Station:
    token_file = Path(config.token_file)
    client = Client(config.server, read_token(token_file))
    if token_file.stat().st_mode & 0o004:
        log.warning("every user can read %s; run chmod 600 on it", token_file)
    place = Cluster(config.slurm) if config.slurm else ThisMachine()
    return Station(config=config, client=client, place=place, takes_forks=preparing.takes_forks(config))


class Runner:
    def __init__(self, station: Station) -> None:
        self._station, self._config = station, station.config
        self._cards: dict[str, slots.Card] = {}
        self._probed_at = -float("inf")
        self._attending: dict[Path, tuple[spool.Held, threading.Thread]] = {}

    def check(self) -> None:
        """Make sure of the cards and the token, and take no job."""
        self._begin()
        self._station.client.claim(self._offer(busy=set(self._cards)))
        log.info("%s accepts the token", self._config.server)

    def run(self) -> None:
        """Until the station is told to stop. Raises Revoked."""
        state = Path(self._config.state)
        with spool.owning(state, shared_mirrors=bool(self._config.sandbox.wrapper)):
            try:
                self._begin()
                for held in spool.left_over(state):
                    log.info("%s is picked up again", held.description)
                    self._attend(held)
                self._serve()
            except Revoked:
                self._station.revoked.set()
                raise
            finally:
                self._station.stop.set()
                for _, thread in self._attending.values():
                    thread.join()

    def _begin(self) -> None:
        self._probe()
        if not (self._cards or any(spool.left_over(Path(self._config.state)))):
            raise UsageError("this runner has no card to offer")
        forks = f"taken, {self._config.forks}" if self._station.takes_forks else "refused"
        log.info("serving %s; forks are %s", ", ".join(one.name for one in self._config.repository), forks)

    def _serve(self) -> None:
        waits, complaint = pauses(self._config.poll_s), ""
        while not self._station.stop.is_set():
            try:
                self._claim()
                if complaint:
                    log.info("the server answers again")
                waits, complaint = pauses(self._config.poll_s), ""
            except Outage as error:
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
        for lease in self._station.client.claim(self._offer(busy=busy)).leases:
            if lease.slot in busy:
                log.warning("the server gave a second job to %s, which is left to lapse", lease.slot)
                continue
            busy.add(lease.slot)
            try:
                self._attend(spool.Held.create(Path(self._config.state), lease))
            except OSError as error:
                raise Outage(f"cannot write in {self._config.state}: {error.strerror}") from None

    def _probe(self) -> None:
        before, self._cards = self._cards, slots.find_cards(self._config)
        self._probed_at = time.monotonic()
        for name, card in self._cards.items():
            if name not in before or before[name].stacks != card.stacks:
                log.info("offering %s", card.description)

    def _offer(self, *, busy: set[str]) -> Offer:
        return Offer(
            gate_version=version("gpu-kernel-gate"),
            repositories=[repository.name for repository in self._config.repository],
            takes_forks=self._station.takes_forks,
            slots=[
                Slot(name=name, stacks=c.stacks, free=name not in busy) for name, c in self._cards.items()
            ],
        )

    def _attend(self, held: spool.Held) -> None:
        attendant = Attendant(self._station, held, self._cards.get(held.lease.slot))
        thread = threading.Thread(target=attendant.run)
        self._attending[held.folder] = held, thread
        thread.start()
