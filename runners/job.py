"""`gate run` from start to end: find the tests and their devices, run them, and make the record."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Protocol

from threadpoolctl import threadpool_limits

from gate.engine.catalog import Catalog
from gate.engine.errors import UsageError, unknown
from gate.engine.profiles import Profile
from gate.engine.records import Result, Run, TestedDevice, Untested
from gate.engine.selection import matcher
from gate.runners import stacks
from gate.runners.archive import Archive
from gate.runners.backends import BACKENDS
from gate.runners.discovery import BUNDLED, probe_all, read_suite
from gate.runners.git import describe_code
from gate.runners.process import Workplace
from gate.runners.project import Project
from gate.runners.remote import Limits, RemoteBackend
from gate.runners.supervisor import Observer, Supervisor, Test


@dataclass(frozen=True, kw_only=True)
class Job:
    project: Project
    suite: str
    profile: Profile
    seed: int = 0
    backends: tuple[str, ...] = ()  # all that are usable, if empty; a name, or a device such as "cuda:1"
    selection: str = ""
    limits: Limits
    sanitizer: str = ""
    card: str | None = None


class JobObserver(Observer, Protocol):
    def planned(self, devices: Sequence[TestedDevice], tests: dict[str, int]) -> None:
        """`tests` counts them by device."""

    def warn(self, message: str) -> None: ...


def run_job(job: Job, workplace: Workplace, observer: JobObserver) -> Run:
    started_at, clock = datetime.now(UTC), time.monotonic()
    tests, untested, files = find_tests(job, workplace)
    backends = list(dict.fromkeys(test.backend for test in tests))
    devices = [stacks.identify(b.device, extra_env=workplace.extra_env, card_name=job.card) for b in backends]
    code = describe_code(job.project.root, files)
    observer.planned(devices, {b.device.id: sum(test.backend is b for test in tests) for b in backends})

    catalog = Catalog()
    archive = Archive(job.project, job.suite, observer.warn)
    supervisor = Supervisor(catalog, job.profile, job.seed, job.limits.case_s, archive, observer, workplace)
    results: list[Result] = []
    try:
        with threadpool_limits(
            1
        ):  # references are small, and idle BLAS threads would spin on the workers' cores
            results += supervisor.run(tests)
        complete = len(results) == len(tests)
    except BaseException:
        workplace.stop.set()
        raise
    finally:
        results += [late for backend in backends if (late := _late_report(backend))]
    return Run(
        **dict(code),
        format=1,
        id=str(uuid.uuid4()),
        gate_version=version("gpu-kernel-gate"),
        started_at=started_at,
        duration_s=round(time.monotonic() - clock, 2),
        suite=job.project.portable_name(job.suite),
        bundled=job.suite == BUNDLED,
        profile=job.profile.name,
        seed=job.seed,
        selection=job.selection,
        sanitizer=job.sanitizer,
        source="measured",
        complete=complete,
        devices=devices,
        untested=untested + _idle_backends(job, results, untested, complete=complete),
        results=results,
    )


def find_tests(job: Job, workplace: Workplace) -> tuple[list[Test], list[Untested], dict[str, str]]:
    selected = matcher(job.selection)
    named = {wanted.partition(":")[0] for wanted in job.backends}
    for name in named - set(BACKENDS):
        raise UsageError(unknown("backend", name, BACKENDS))
    declarations = read_suite(job.suite, workplace)
    if not declarations.kernels:
        raise UsageError(
            f"{job.project.portable_name(job.suite)} declares no kernel: decorate one with @gate.kernel(...)"
        )
    chosen = [(k, type) for k in declarations.kernels for type in k.types if selected(k.test_id(type))]

    tests: list[Test] = []
    untested: list[Untested] = []
    wanted = named or {kernel.backend for kernel, _ in chosen}
    for probe in probe_all((name for name in BACKENDS if name in wanted), workplace):
        own = [(kernel, type) for kernel, type in chosen if kernel.backend == probe.backend]
        if probe.reason:
            untested.append(
                Untested(backend=probe.backend, reason=probe.reason, tests=len(own), required=bool(named))
            )
        for device in probe.devices:
            if not named or {device.backend, device.id} & set(job.backends):
                backend = RemoteBackend(device, job.suite, workplace, job.limits, job.sanitizer)
                tests += [Test(kernel, type, backend) for kernel, type in own]
    return tests, untested, declarations.files


def _idle_backends(
    job: Job, results: list[Result], untested: list[Untested], *, complete: bool
) -> list[Untested]:
    """A backend that was asked for by name must have judged something."""
    idle = []
    for wanted in job.backends if complete else ():
        own = [result for result in results if wanted in (result.backend, result.device)]
        if any(r.outcome not in ("unsupported", "skipped") for r in own) or any(
            wanted.partition(":")[0] == u.backend for u in untested
        ):
            continue
        reason = "its device supports none of the selected tests" if own else "no selected test runs there"
        idle.append(Untested(backend=wanted, reason=reason, tests=len(own), required=True))
    return idle


def _late_report(backend: RemoteBackend) -> Result | None:
    if report := backend.finish():
        device = backend.device
        return Result(
            test=f"{device.backend}/sanitizer",
            backend=device.backend,
            device=device.id,
            outcome="fail",
            cases=0,
            reason=report,
        )
    return None
