"""`gate runner`'s main loop: offer the free cards, and start a handler for each job that the server gives."""

import logging
import os
import shutil
import threading
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from tenacity import RetryCallState, Retrying, retry_if_exception_type

from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.gating.jobs import Offer, Slot
from gate.engine.text import counted, listed
from gate.runners.agent import job_handler, slots, spool
from gate.runners.agent.client import Client, Misdirected, Revoked, backoff, jittered
from gate.runners.agent.config import RunnerConfig, read_token
from gate.runners.agent.executors import JobExecutor, LocalExecutor, SlurmExecutor
from gate.runners.agent.job_handler import JobHandler, RunnerContext
from gate.runners.agent.repository import check_sources

log = logging.getLogger(__name__)


def runner_context(config: RunnerConfig) -> RunnerContext:
    if not shutil.which("git"):
        raise UsageError("a runner needs git, which is not on the PATH")
    return RunnerContext(config, _client(config), _executor(config), job_handler.takes_forks(config))


def leave(config: RunnerConfig) -> None:
    """End the jobs that outlived the runner, and withdraw its cards."""
    client, executor, state = _client(config), _executor(config), Path(config.state)
    with spool.locked(state, shared_mirrors=bool(config.sandbox.wrapper), advice="stop it first"):
        for job in spool.unfinished_jobs(state):
            executor.stop(job)
            job.archive()
            log.info("%s is abandoned", job.description)
        client.claim(_offer(config, [], takes_forks=False))
    log.info("%s plans no more jobs for this runner; %s may be deleted", config.server, state)


def _client(config: RunnerConfig) -> Client:
    token_file = Path(config.token_file)
    client = Client(config.server, read_token(token_file))
    if token_file.stat().st_mode & 0o004:
        log.warning("every user can read %s; run chmod 600 on it", token_file)
    return client


def _executor(config: RunnerConfig) -> JobExecutor:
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
    return f"no job will come for {listed(repositories)}: {cause}; name the upstream project, not your fork"


def _describe_sandboxing(config: RunnerConfig, takes_forks: bool) -> str:
    """Say which code runs in the sandbox, for an owner who has not read the manual."""
    sandboxed = "as the wrapper's user" if config.sandbox.wrapper else "in the sandbox"
    exposed = "as this account, with all of its files and the token"
    branches, forks = (sandboxed if config.sandboxes(fork=fork) else exposed for fork in (False, True))
    return f"its own branches run {branches}; forks {f'run {forks}' if takes_forks else 'are refused'}"


class Runner:
    def __init__(self, context: RunnerContext) -> None:
        self._context, self._config = context, context.config
        self._slots: dict[str, slots.RunnerSlot] = {}
        self._unserved: list[str] = []
        self._last_error = ""
        self._probed_at = -float("inf")
        self._active: dict[Path, tuple[spool.SpooledJob, threading.Thread]] = {}

    def check(self) -> None:
        """Test the token, the repositories and the cards, without offering any card to the server."""
        try:
            unserved = self._context.client.check(_offer(self._config, [], takes_forks=False)).unserved
        except Misdirected as error:
            raise UsageError(str(error)) from None
        log.info("%s accepts the token", self._config.server)
        if unserved:
            raise UsageError(_no_jobs_for(unserved))
        for repository in self._config.repository:
            check_sources(repository)
            log.info("git can read %s", repository.name)
        self._start_up()

    def run(self) -> None:
        """Take jobs until `stop` is set. Raises Revoked if the server refuses the token."""
        state = Path(self._config.state)
        with spool.locked(state, shared_mirrors=bool(self._config.sandbox.wrapper)):
            try:
                self._start_up()
                for job in spool.unfinished_jobs(state):
                    log.info("%s is picked up again", job.description)
                    self._handle(job)
                log.info("asking %s for jobs; Ctrl-C stops", self._config.server)
                self._serve()
                if busy := sum(thread.is_alive() for _, thread in self._active.values()):
                    log.info("stopping, with %s under way", counted(busy, "job"))
            except Revoked:
                self._context.revoked.set()
                raise
            finally:
                self._context.stop.set()
                for _, thread in self._active.values():
                    thread.join()
        log.info("stopped; the server keeps jobs for these cards, unless you run `gate runner --leave`")

    def _start_up(self) -> None:
        self._probe()
        if not (self._slots or any(spool.unfinished_jobs(Path(self._config.state)))):
            raise UsageError("this runner has no card to offer")
        names = ", ".join(repository.name for repository in self._config.repository)
        log.info("serving %s: %s", names, _describe_sandboxing(self._config, self._context.takes_forks))
        if os.getuid() == 0:
            log.warning("this account is root; give the runner one of its own")

    def _serve(self) -> None:
        retrying = Retrying(
            retry=retry_if_exception_type(InfrastructureError),
            wait=backoff(self._config.poll_s),
            before_sleep=self._warn,
            sleep=self._sleep,
        )
        with suppress(Interrupted):
            while not self._context.stop.is_set():
                retrying(self._claim)
                if self._last_error:
                    log.info("the server answers again")
                self._last_error = ""
                self._sleep(jittered(self._config.poll_s))

    def _warn(self, state: RetryCallState) -> None:
        error = str(state.outcome and state.outcome.exception())
        if error != self._last_error:
            log.warning("%s; trying again, less and less often", error)
        self._last_error = error

    def _sleep(self, duration_s: float) -> None:
        """Wakes early if a card comes free or the token is refused. Raises Interrupted on a stop."""
        deadline = time.monotonic() + duration_s
        while not self._context.stop.wait(min(duration_s, 0.2)):
            a_job_ended = not all(thread.is_alive() for _, thread in self._active.values())
            if a_job_ended or self._context.revoked.is_set() or time.monotonic() >= deadline:
                return
        raise Interrupted

    def _claim(self) -> None:
        self._active = {key: pair for key, pair in self._active.items() if pair[1].is_alive()}
        # A probe opens every card, which would disturb a job that is timing one.
        is_due = time.monotonic() > self._probed_at + self._config.probe_s
        if self._config.slurm or (is_due and not self._active):
            self._probe()
        busy = {job.lease.slot for job, _ in self._active.values()}
        offered = [Slot(name=name, stacks=s.stacks, free=name not in busy) for name, s in self._slots.items()]
        offer = _offer(self._config, offered, takes_forks=self._context.takes_forks)
        claim = self._context.client.claim(offer)
        if claim.unserved and claim.unserved != self._unserved:
            log.warning("%s", _no_jobs_for(claim.unserved))
        self._unserved = claim.unserved
        for lease in claim.leases:
            if lease.slot in busy:
                log.warning("the server gave a second job to %s, which is ignored", lease.slot)
                continue
            busy.add(lease.slot)
            try:
                self._handle(spool.SpooledJob.create(Path(self._config.state), lease))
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

    def _handle(self, job: spool.SpooledJob) -> None:
        handler = JobHandler(self._context, job, self._slots.get(job.lease.slot))
        thread = threading.Thread(target=handler.run)
        self._active[job.folder] = job, thread
        thread.start()
