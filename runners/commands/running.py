"""Running a project's build steps and test commands."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gate.engine import devices
from gate.engine.declaration import Route
from gate.engine.devices import Device
from gate.engine.errors import Interrupted
from gate.engine.records import Outcome, Result, Untested
from gate.runners import hardware, locks, stacks
from gate.runners.commands import early_stops, endings, registers, result_files, wrappers
from gate.runners.commands.evidence import DeviceEvidence, device_suffix, this_cpu
from gate.runners.commands.formats import READERS
from gate.runners.commands.formats.logs import Log, plain
from gate.runners.commands.judging import judge
from gate.runners.commands.settings import TestCommand
from gate.runners.commands.shell import Finished, Stopped, run_shell
from gate.runners.commands.stalls import retrying_a_timeout
from gate.runners.commands.watching import watcher_for
from gate.runners.discovery import probe
from gate.runners.git import git_fields
from gate.runners.jobs import Job, Observer, Part
from gate.runners.process import WorkerContext

_COMPILED = ("spv", "ptx", "cubin", "fatbin", "hsaco", "metallib", "o", "a", "so")
_LONG_AGO_S = 10 * 366 * 86400  # in 1980, which a zip file can still hold
# A program that is named by a path is the project's to supply, unlike one on PATH.
_SCRIPT_IS_MISSING = re.compile(
    r" [^\s/]+/\S+: (?:not found|No such file or directory|Permission denied)\s*$"
)


def build(job: Job, context: WorkerContext, observer: Observer) -> Part:
    """Run the steps in order. The Part has a result only if one of them failed."""
    config, compilations = job.project.config, []
    if config.build:
        _backdate_committed_binaries(context.root)
    for step in config.build:
        observer.note(f"build: {step}")
        try:
            with locks.holding([locks.CPU], context):
                finished = run_shell(step, context, timeout_s=config.build_timeout_s, merge_output=True)
        except Interrupted:
            return Part(complete=False)
        if finished.status != 0:
            return _failed_build(step, finished, context)
        compilations += registers.reported_in(finished.stdout)
    return Part(compilations=compilations)


def _backdate_committed_binaries(root: Path) -> None:
    """git gives files the time of the checkout, so make would take a stale one for up to date."""
    for name in git_fields(root, "ls-files", "-z", "--", *(f"*.{suffix}" for suffix in _COMPILED)):
        with suppress(OSError):
            os.utime(root / name, (_LONG_AGO_S, _LONG_AGO_S), follow_symlinks=False)


def _failed_build(step: str, finished: Finished, context: WorkerContext) -> Part:
    ours = finished.machine_at_fault and not _SCRIPT_IS_MISSING.search(finished.stdout[-300:])
    reason = f"`{step[:300]}` {finished.ending}.{finished.advice}\n{finished.last_lines(context)}"
    outcome: Outcome = "error" if ours else "fail"
    return unbuilt(outcome, reason, context, duration_s=finished.duration_s)


def unbuilt(outcome: Outcome, reason: str, context: WorkerContext, *, duration_s: float = 0.0) -> Part:
    device = stacks.identify(this_cpu("build"), extra_env=context.extra_env)
    result = Result(
        test="build",
        backend=device.stack.backend,
        device=device.id,
        outcome=outcome,
        cases=0,
        reason=context.clean(reason),
        duration_s=duration_s,
    )
    return Part([device], [result])


def reachable_from(context: WorkerContext) -> Callable[[str], list[Device]]:
    @cache
    def reachable(backend: str) -> list[Device]:
        # Drivers are loaded in a worker, never here.
        asks_vulkan = devices.api_of(backend) == "vulkan" and not context.stop.is_set()
        try:
            return hardware.reachable(backend, probe(Route("vulkan"), context).devices if asks_vulkan else [])
        except Interrupted:
            return hardware.reachable(backend, [])

    return reachable


def run_tests(job: Job, context: WorkerContext, observer: Observer) -> Part:
    reachable, parts = reachable_from(context), []
    for test in job.project.config.test:
        if _is_wanted(test, job):
            observer.note(f"{test.name}: {test.command}")
            try:
                parts.append(retrying_a_timeout(partial(_run_test, test, job, context, reachable), observer))
            except Interrupted:
                break
            counts = Counter(result.outcome for result in parts[-1].results)
            tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
            absent = [f"{one.backend} was not tested" for one in parts[-1].untested]
            summary = ", ".join(filter(None, [tally, *absent]))
            observer.note(f"{test.name}: {summary or 'no test is selected'}")
    untested: dict[str, Untested] = {}
    for one in (one for part in parts for one in part.untested):
        earlier = untested.get(one.backend)
        untested[one.backend] = (
            earlier.model_copy(update={"tests": earlier.tests + one.tests}) if earlier else one
        )
    return Part(
        [device for part in parts for device in part.devices],
        [result for part in parts for result in part.results],
        list(untested.values()),
        complete=not context.stop.is_set(),
    )


def _is_wanted(test: TestCommand, job: Job) -> bool:
    return not job.backends or any(
        (not test.owed or wanted.partition(":")[0] in test.owed)
        and (":" not in wanted or wanted.endswith(f"/{device_suffix(test)}"))
        for wanted in job.backends
    )


def _run_test(
    test: TestCommand, job: Job, context: WorkerContext, reachable: Callable[[str], list[Device]]
) -> Part:
    before = result_files.stamps(context.root, test.result_file) if test.result_file else {}
    with locks.holding(locks.keys_for(test.owed), context), closing(watcher_for(test.owed)) as watcher:
        try:
            finished = run_shell(
                test.command,
                context,
                timeout_s=test.timeout_s,
                merge_output=test.format == "cargo",  # it names each test binary on standard error
                keep_going=True,
                watch=watcher.follow,
            )
        except Stopped as stopped:
            finished = stopped.finished
    # In the CSV and SQL forms, only standard error names the devices.
    stderr = f"{finished.stderr}\n" if test.format == "test-backend-ops" else ""
    if test.result_file:
        log = result_files.read_fresh(
            context.root, test.result_file, before, format=test.format, stderr=stderr
        )
    else:
        log = READERS[test.format](stderr + finished.stdout)
    log = _completed(log, test, finished, context.root)
    wrapped = test.format == "junit" and not test.result_file
    printed = plain("\n".join([log.printed, "" if wrapped else finished.stdout, finished.stderr]))
    evidence = DeviceEvidence(
        test=test, printed=printed, seen=list(watcher.seen), reachable=reachable, card=job.card
    )
    return judge(job, context, finished, log, evidence)


def _completed(log: Log, test: TestCommand, finished: Finished, root: Path) -> Log:
    """With what only the console, the command and the sources show."""
    console, stopped_early = plain(f"{finished.stdout}\n{finished.stderr}"), log.stopped_early
    if test.format == "cargo":
        log = endings.with_panicking_statements(log, root)
    if test.format == "junit":
        log = endings.with_ctest_endings(log, console)
        stopped_early = (
            stopped_early
            or early_stops.shown_in(console, log)
            or early_stops.asked_for(test.command, root, console, log)
            or early_stops.left_to_the_cache(test.command, root, console)
        )
        if not finished.signal:
            stopped_early = stopped_early or wrappers.hidden_failure(test.command, finished.stderr)
    if log.failed:
        stopped_early = stopped_early or wrappers.hidden_behind_a_failure(
            test.command, root, console, status=finished.status
        )
    return replace(log, stopped_early=stopped_early)
