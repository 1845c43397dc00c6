"""Handling one leased job, from the claim until the server has the result.

Each step leaves a file in the job's folder, so a restarted runner continues where it stopped.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tenacity import RetryCallState, Retrying, retry_if_exception, retry_if_exception_type, stop_after_attempt

from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.gating.jobs import JobResult
from gate.runners.agent import execute, launch, slots
from gate.runners.agent.client import Client, LeaseLost, Revoked, ServerRefused, backoff, is_temporary
from gate.runners.agent.config import RunnerConfig
from gate.runners.agent.executors import ExecutionStatus, JobExecutor
from gate.runners.agent.repository import FetchFailed, Mirror
from gate.runners.agent.sandbox import Sandbox
from gate.runners.agent.spool import SpooledJob, write_durably
from gate.runners.system import cache, locks

SUPPLIED_FILE = "supplied.json"  # the set-up commands and asset hashes that go into the run file
FETCH_ATTEMPTS = 4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunnerContext:
    """What a runner's jobs share."""

    config: RunnerConfig
    client: Client
    executor: JobExecutor
    takes_forks: bool
    stop: threading.Event = field(default_factory=threading.Event)
    revoked: threading.Event = field(default_factory=threading.Event)


def sandbox_for(config: RunnerConfig, read: Iterable[str] = (), *, fork: bool = True) -> Sandbox:
    own_branch = not (fork or config.sandbox.always)
    return Sandbox(
        token_file=config.token_file,
        locks=os.environ.get(locks.FOLDER_VARIABLE) or locks.DEFAULT_FOLDER,
        wrapper=config.sandbox.wrapper,
        network=config.sandbox.network or own_branch,
        own_toolchains=own_branch,
        read=[*config.sandbox.read, *read],
        hide=config.sandbox.hide,
    )


def takes_forks(config: RunnerConfig) -> bool:
    """Test the sandbox. Raises UsageError if the project's own branches need it and it does not work."""
    if config.sandboxes(fork=False) and (error := _sandbox_error(config, fork=False)):
        if config.sandbox.always or config.sandbox.wrapper:
            raise UsageError(f"[sandbox]: {error}")
        raise UsageError(
            f"{error}\nWithout a sandbox, a job could read this runner's token and this account's files. "
            "Make bubblewrap work, or name a wrapper under [sandbox]. To give that access to everyone "
            'who can push a branch, set branches = "unsandboxed" in the config.'
        )
    if config.forks == "never":
        return False
    if config.sandboxes(fork=True) and (error := _sandbox_error(config, fork=True)):
        if config.sandbox.wrapper:
            raise UsageError(f"[sandbox]: {error}")
        log.warning("code from forks is refused, since %s", error)
        return False
    return True


def _sandbox_error(config: RunnerConfig, *, fork: bool) -> str:
    """Why the sandbox does not work. Empty if it does."""
    try:
        sandbox_for(config, fork=fork).check(launch.job_environment([]))
    except (InfrastructureError, OSError) as error:
        return str(error)
    return ""


def prepare(
    context: RunnerContext, job: SpooledJob, slot: slots.RunnerSlot, should_stop: Callable[[], bool]
) -> None:
    """Fetch the job's commits, and write its script.

    Raises InfrastructureError for a job that the owner does not allow, whatever the server thinks.
    """
    config, spec, settings = context.config, job.lease.order, slot.settings
    if not (repository := config.allowed(spec.repository)):
        raise InfrastructureError(f"this runner's owner does not allow {spec.repository}")
    if spec.fork and not context.takes_forks:
        raise InfrastructureError("this runner does not take code from forks")
    mirror = Path(config.state, "mirrors", f"{repository.name.lower()}.git")
    fetcher = Mirror(mirror, repository, should_stop)
    fetcher.fetch(spec)
    if spec.kind == "drift" and not spec.base:
        spec = fetcher.anchored(spec)
    assets, passed = config.assets_of(spec.repository), launch.passed_names(config, settings)
    sandbox = sandbox_for(config, [str(mirror), *assets.values()], fork=spec.fork)
    kept = cache.project_cache(f"runner {spec.repository}")  # apart from what its owner builds by hand
    sandbox = replace(sandbox, project_cache=str(kept or ""), writes_cache=sandbox.own_toolchains)
    # A fork that its runner's owner lets run unconfined is given no cache, and leaves none.
    caches = {cache.PROJECT_VARIABLE: str(kept or "off")}
    if spec.fork and not config.sandboxes(fork=True):
        caches = dict.fromkeys((cache.CACHE_VARIABLE, cache.PROJECT_VARIABLE), "off")
    invocation = launch.Invocation(
        arguments=[
            *("job", "-", "--attached", f"--repository={mirror}"),
            *(f"--env={name}" for name in passed),
            *(f"--asset={path}={file}" for path, file in assets.items()),
        ],
        order=spec.model_dump_json(),
        passed=passed,
        timeout_s=config.job_timeout_s,
        confinement=sandbox if config.sandboxes(fork=spec.fork) else None,
    )
    setup = [execute.anonymous(step) for step in launch.setup_of(config, settings)]
    supplied = {"setup": setup, "assets": execute.asset_hashes(assets)}
    write_durably(job.folder / SUPPLIED_FILE, json.dumps(supplied))
    write_durably(job.folder / launch.LAUNCH_FILE, json.dumps(asdict(invocation)))
    write_durably(
        job.script, launch.script_for(config, settings, "launch", [str(job.folder)], {**slot.pins, **caches})
    )


class JobHandler:
    def __init__(self, context: RunnerContext, job: SpooledJob, slot: slots.RunnerSlot | None) -> None:
        self._context, self._job, self._slot = context, job, slot
        self._cancelled, self._done = threading.Event(), threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        try:
            if not self._job.result.exists():
                self._save(self._result())
            self._deliver()
            log.info("%s: its log and result are in %s", self._job.description, self._job.archive())
        except Interrupted:
            self._abandon()
        except Revoked:
            self._context.revoked.set()
        except OSError as error:
            log.error("%s: cannot keep its files: %s", self._job.description, error.strerror)
        finally:
            self._done.set()

    def _should_stop(self) -> bool:
        return self._cancelled.is_set() or self._context.stop.is_set()

    def _send_heartbeats(self) -> None:
        lease = self._job.lease
        while True:
            try:
                if self._context.client.heartbeat(lease).cancelled:
                    return self._cancelled.set()
            except LeaseLost:
                return self._cancelled.set()
            except Revoked:
                return self._context.revoked.set()
            except InfrastructureError:  # the job goes on, and the server may be back in time
                pass
            if self._done.wait(min(max(lease.lease_s / 4, 0.01), 30)):
                return None

    def _result(self) -> JobResult:
        job, context = self._job, self._context
        try:
            if not job.output.exists() and self._must_start():
                self._start()
            self._wait()
            supplied = json.loads((job.folder / SUPPLIED_FILE).read_text())
            result = execute.with_supplies(execute.answer_of(job), supplied)
        except (InfrastructureError, OSError) as error:
            return execute.failure(error)
        if context.config.slurm and self._slot and result.run and not job.lease.order.fork:
            slots.remember(context.config, self._slot.settings, result.run)
        return result

    def _must_start(self) -> bool:
        """True for a new job, or one that died with the runner. A job that Slurm lost is reported instead."""
        job, executor = self._job, self._context.executor
        if not job.script.exists():
            return True
        while (status := executor.status(job)).state == "unknown":
            self._sleep(executor.poll_s)
        return status.state == "ended" and not (job.output.exists() or (job.folder / "slurm-job").exists())

    def _start(self) -> None:
        job, context = self._job, self._context
        if not self._slot:
            raise InfrastructureError(f"this runner no longer has the slot {job.lease.slot}")
        log.info("%s starts", job.description)
        retrying = Retrying(
            retry=retry_if_exception_type(FetchFailed),
            stop=stop_after_attempt(FETCH_ATTEMPTS),
            wait=backoff(context.config.poll_s),
            sleep=self._sleep,
            reraise=True,
        )
        retrying(prepare, context, job, self._slot, self._should_stop)
        self._sleep(0)  # raises if it was cancelled during the fetch
        context.executor.start(job, self._slot.settings)

    def _wait(self) -> None:
        """Wait for the job's output. Raises InfrastructureError if it will never come."""
        job, executor = self._job, self._context.executor
        while not job.output.exists():
            status = executor.status(job)
            self._check_queue(status)
            self._sleep(executor.settle_s if status.state == "ended" else executor.poll_s)
            if status.state == "ended" and not job.output.exists():
                detail = f": {status.detail}" if status.detail else ""
                raise InfrastructureError(f"the job left no result{detail}\n{job.log_tail()}")

    def _check_queue(self, status: ExecutionStatus) -> None:
        config, job = self._context.config, self._job
        if not config.slurm or status.state not in ("queued", "unknown"):
            return
        limit_s = config.slurm.queue_timeout_s
        if status.state == "unknown":  # it may be running
            limit_s += config.job_timeout_s
        if time.time() > job.script.stat().st_mtime + limit_s:
            self._context.executor.stop(job)
            why = f"the job had not left Slurm's queue after {limit_s:g} s ({status.detail})"
            raise InfrastructureError(why)

    def _sleep(self, duration_s: float) -> None:
        """Wakes early if the output appears. Raises Interrupted if the job should stop."""
        deadline = time.monotonic() + duration_s
        while not self._job.output.exists():
            if self._should_stop():
                raise Interrupted
            if (left_s := deadline - time.monotonic()) <= 0:
                return
            self._context.stop.wait(min(left_s, 1.0))

    def _save(self, result: JobResult) -> None:
        write_durably(self._job.result, result.model_dump_json())
        log.info("%s: %s", self._job.description, execute.summary(result))

    def _deliver(self) -> None:
        """Send the result. If the server refuses it, send the reason instead, so that the job ends."""
        try:
            self._send()
        except ServerRefused as error:
            log.warning("%s: the result is refused, and kept in finished/: %s", self._job.description, error)
            if not isinstance(error, LeaseLost):
                self._job.result.replace(self._job.folder / "refused.json")
                self._save(execute.failure(f"the result was refused: {error}"))
                try:
                    self._send()
                except ServerRefused as again:
                    log.warning("%s: the reason is refused too: %s", self._job.description, again)

    def _send(self) -> None:
        """Retry until the server takes or refuses the result. Raises Interrupted if the runner stops."""
        job, context = self._job, self._context

        def warn(state: RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            log.warning("%s: the result is kept, since %s", job.description, error)

        def sleep(pause_s: float) -> None:
            if context.stop.wait(min(pause_s, job.lease.lease_s / 2)):
                raise Interrupted

        wait = backoff(min(context.config.poll_s, job.lease.lease_s / 4))
        retrying = Retrying(retry=retry_if_exception(is_temporary), wait=wait, before_sleep=warn, sleep=sleep)
        retrying(context.client.deliver, job.lease, job.result.read_bytes())

    def _abandon(self) -> None:
        """A runner that stops frees its own cards, but keeps its place in a cluster's queue."""
        job, context = self._job, self._context
        cancelled = self._cancelled.is_set() and not job.result.exists()
        if cancelled or context.revoked.is_set() or not context.config.slurm:
            context.executor.stop(job)
        if cancelled:
            log.info("%s is cancelled", job.description)
            with suppress(OSError):
                job.archive()
