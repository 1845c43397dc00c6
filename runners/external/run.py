"""Telling a test command that hangs from a machine that stalled while it ran.

Running a project's build steps and test commands.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gate.engine.api.declaration import Route
from gate.engine.errors import Interrupted
from gate.engine.hardware.devices import Device, api_of
from gate.engine.records import FAILING, Outcome, Result, Untested
from gate.runners.config.schema import TestCommand
from gate.runners.external import details, early_stops, result_files
from gate.runners.external.device_evidence import DeviceEvidence, device_suffix, this_cpu, watcher_for
from gate.runners.external.results import judge
from gate.runners.external.shell import Finished, Stopped, run_shell
from gate.runners.job import Job, Observer, Part
from gate.runners.parsers import registers
from gate.runners.parsers.logs import Log, plain
from gate.runners.parsers.registry import TEST_READERS
from gate.runners.system import hardware, locks, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git_fields
from gate.runners.worker.discovery import probe

_COMPILED = ("spv", "ptx", "cubin", "fatbin", "hsaco", "metallib", "o", "a", "so")
_LONG_AGO_S = 10 * 366 * 86400  # in 1980, which a zip file can still hold
# A program that is named by a path is the project's to supply, unlike one on PATH.
_SCRIPT_IS_MISSING = re.compile(
    r" [^\s/]+/\S+: (?:not found|No such file or directory|Permission denied)\s*$"
)


def retrying_a_timeout(run: Callable[[], Part], observer: Observer) -> Part:
    """A timeout that does not repeat is an error: it may be the machine's, or a rare deadlock."""
    first = run()
    if not _timed_out(first):
        return first
    observer.note("it timed out; running it again, to tell a hang from a stall of the machine")
    second = run()
    if _timed_out(second):
        return first
    results = {(one.test, one.device): one for one in second.results}
    for one in first.results:
        key = (one.test, one.device)
        if one.outcome == "timeout":
            if key not in results or results[key].outcome not in FAILING:
                results[key] = _as_a_stall(one)
        elif one.outcome in FAILING:  # a later pass erases no failure
            results[key] = one
    devices = {device.id: device for device in (*first.devices, *second.devices)}
    return replace(second, devices=list(devices.values()), results=list(results.values()))


def _timed_out(part: Part) -> bool:
    return any(result.outcome == "timeout" for result in part.results)


def _as_a_stall(timeout: Result) -> Result:
    reason = f"It timed out once, and not on a retry. {timeout.reason}"
    return timeout.model_copy(update={"outcome": "error", "cases": 0, "reason": reason})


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
        asks_vulkan = api_of(backend) == "vulkan" and not context.stop.is_set()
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
        log = TEST_READERS[test.format](stderr + finished.stdout)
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
        log = details.with_panicking_statements(log, root)
    if test.format == "junit":
        log = details.with_ctest_endings(log, console)
        log = details.with_failed_subtests(log, console)
        stopped_early = (
            stopped_early
            or early_stops.shown_in(console, log)
            or early_stops.asked_for(test.command, root, console, log)
            or early_stops.left_to_the_cache(test.command, root, console)
        )
        if not finished.signal:
            stopped_early = stopped_early or early_stops.hidden_failure(test.command, finished.stderr)
    if log.failed:
        stopped_early = stopped_early or early_stops.hidden_behind_a_failure(
            test.command, root, console, status=finished.status
        )
    return replace(details.with_skipped_files_counted(log, root), stopped_early=stopped_early)
