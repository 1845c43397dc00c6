"""Running a project's build steps and `[[test]]` commands, and reading their result files."""

import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from gate.engine.api.declaration import Route
from gate.engine.errors import Interrupted
from gate.engine.hardware.devices import Device, api_of
from gate.engine.records import FAILING, Outcome, Result, TestedDevice, Untested
from gate.runners.config.schema import TestCommand
from gate.runners.external import shell_script
from gate.runners.external.device_evidence import DeviceEvidence, device_suffix, this_cpu, watcher_for
from gate.runners.external.results import judge
from gate.runners.external.shell import MAX_OUTPUT_BYTES, Finished, Stopped, run_shell
from gate.runners.job import Job, Observer, Part, unaffected
from gate.runners.parsers import register_usage
from gate.runners.parsers.logs import CommandOutput, Log, plain
from gate.runners.system import hardware, locks, stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.system.git import git_fields
from gate.runners.system.text import read_source
from gate.runners.worker.discovery import probe

_COMPILED_SUFFIXES = ("spv", "ptx", "cubin", "fatbin", "hsaco", "metallib", "o", "a", "so")
LONG_AGO_S = 10 * 366 * 86400  # in 1980, which a zip file can still hold
# A program that is named by a path is the project's to supply, unlike one on PATH.
_SCRIPT_IS_MISSING = re.compile(
    r" [^\s/]+/\S+: (?:not found|No such file or directory|Permission denied)\s*$"
)
Stamps = dict[Path, tuple[int, int, int]]  # inode, time of the last write, size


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
        compilations += register_usage.reported_in(finished.stdout)
    return Part(compilations=compilations)


def _backdate_committed_binaries(root: Path) -> None:
    """git gives files the time of the checkout, so make would take a stale one for up to date."""
    for name in git_fields(root, "ls-files", "-z", "--", *(f"*.{suffix}" for suffix in _COMPILED_SUFFIXES)):
        with suppress(OSError):
            os.utime(root / name, (LONG_AGO_S, LONG_AGO_S), follow_symlinks=False)


def _failed_build(step: str, finished: Finished, context: WorkerContext) -> Part:
    is_infrastructure = finished.machine_at_fault and not _SCRIPT_IS_MISSING.search(finished.stdout[-300:])
    reason = f"`{step[:300]}` {finished.ending}.{finished.advice}\n{finished.last_lines(context)}"
    outcome: Outcome = "error" if is_infrastructure else "fail"
    return unbuilt(outcome, reason, context, duration_s=finished.duration_s)


def unbuilt(outcome: Outcome, reason: str, context: WorkerContext, *, duration_s: float = 0.0) -> Part:
    """The result of a project that could not be built."""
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
    """A cached function that lists this machine's devices for a backend."""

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
        if not (_is_selected(test, job) and job.shard.has(test.name)):
            continue
        if not job.scope.has_command(test.required_backends):
            parts.append(_unaffected(test, job, context, reachable))
        else:
            observer.note(f"{test.name}: {test.command}")
            try:
                parts.append(_retrying_a_timeout(partial(_run_test, test, job, context, reachable), observer))
            except Interrupted:
                break
            observer.note(f"{test.name}: {_tally(parts[-1])}")
    untested: dict[str, Untested] = {}
    for entry in (entry for part in parts for entry in part.untested):
        if earlier := untested.get(entry.backend):
            entry = earlier.model_copy(update={"tests": earlier.tests + entry.tests})
        untested[entry.backend] = entry
    return Part(
        [device for part in parts for device in part.devices],
        [result for part in parts for result in part.results],
        list(untested.values()),
        complete=not context.stop.is_set(),
        sites={site for part in parts for site in part.sites},
    )


def _unaffected(
    test: TestCommand, job: Job, context: WorkerContext, reachable: Callable[[str], list[Device]]
) -> Part:
    """A result on each device that the command could have used, which shows that its card was considered."""
    part = Part()
    for backend in test.required_backends:
        for found in [this_cpu("")] if hardware.runs_on_cpu(backend) else reachable(backend):
            device = replace(found, backend=backend, via=device_suffix(test))
            part.devices.append(stacks.identify(device, extra_env=context.extra_env, card_name=job.card))
            part.results.append(unaffected(f"{backend}/{test.name}", backend, device.id))
    return part


def stacks_for_commands(job: Job, context: WorkerContext) -> list[TestedDevice]:
    """All that the test commands may run on."""
    reachable, tests = reachable_from(context), job.project.config.test
    backends = dict.fromkeys(name for test in tests for name in test.required_backends or ("", "vulkan"))
    return [
        stacks.identify(device, extra_env=context.extra_env)
        for name in backends
        for device in reachable(name)
    ]


def _tally(part: Part) -> str:
    counts = Counter(result.outcome for result in part.results)
    phrases = [f"{count} {outcome}" for outcome, count in counts.items()]
    phrases += [f"{entry.backend} was not tested" for entry in part.untested]
    return ", ".join(phrases) or "no test is selected"


def _retrying_a_timeout(run: Callable[[], Part], observer: Observer) -> Part:
    """Retry a timeout. One that does not repeat is an error: the machine stalled, or the hang is rare."""
    first = run()
    if not _timed_out(first):
        return first
    observer.note("it timed out; running it again, to tell a hang from a stall of the machine")
    second = run()
    if _timed_out(second):
        return first
    results = {(result.test, result.device): result for result in second.results}
    for result in first.results:
        key = (result.test, result.device)
        if result.outcome == "timeout":
            if key not in results or results[key].outcome not in FAILING:
                results[key] = _as_a_stall(result)
        elif result.outcome in FAILING:  # a later pass erases no failure
            results[key] = result
    devices = {device.id: device for device in (*first.devices, *second.devices)}
    return replace(second, devices=list(devices.values()), results=list(results.values()))


def _timed_out(part: Part) -> bool:
    return any(result.outcome == "timeout" for result in part.results)


def _as_a_stall(timeout: Result) -> Result:
    reason = f"It timed out once, and not on a retry. {timeout.reason}"
    return timeout.model_copy(update={"outcome": "error", "cases": 0, "reason": reason})


def _is_selected(test: TestCommand, job: Job) -> bool:
    return not job.backends or any(
        (not test.required_backends or wanted.partition(":")[0] in test.required_backends)
        and (":" not in wanted or wanted.endswith(f"/{device_suffix(test)}"))
        for wanted in job.backends
    )


def _run_test(
    test: TestCommand, job: Job, context: WorkerContext, reachable: Callable[[str], list[Device]]
) -> Part:
    before = stamps(context.root, test.result_file) if test.result_file else {}
    with (
        locks.holding(locks.keys_for(test.required_backends), context),
        closing(watcher_for(test.required_backends)) as watcher,
    ):
        try:
            finished = run_shell(
                test.command,
                context,
                timeout_s=test.timeout_s,
                merge_output=test.log_format.merges_stderr,
                keep_going=True,
                watch=watcher.follow,
            )
        except Stopped as stopped:
            finished = stopped.finished
    log = _amended(_read_log(test, finished, context.root, before), test, finished, context.root)
    stdout = "" if test.log_format.wraps_output and not test.result_file else finished.stdout
    printed = plain("\n".join([log.printed, stdout, finished.stderr]))
    evidence = DeviceEvidence(
        test=test,
        printed=printed,
        seen=list(watcher.seen),
        reachable=reachable,
        card=job.card,
        qemu=finished.programs.qemu,
    )
    return replace(judge(job, context, finished, log, evidence), sites=finished.programs.sites)


def _read_log(test: TestCommand, finished: Finished, root: Path, before: Stamps) -> Log:
    format, log = test.log_format, Log()
    stderr = f"{finished.stderr}\n" if format.device_on_stderr else ""
    if not test.result_file:
        return format.read(stderr + finished.stdout)
    try:
        for text in fresh_texts(root, test.result_file, before):
            log += format.read(stderr + text) + Log(printed="" if format.wraps_output else text)
    except MissingResultFile as missing:
        log += Log(gap=str(missing))
    return log


def _amended(log: Log, test: TestCommand, finished: Finished, root: Path) -> Log:
    """The log, with what only the console, the command and the sources show."""
    console = plain(f"{finished.stdout}\n{finished.stderr}")
    output = CommandOutput(test.command, root, console, finished.stderr, finished.signal)
    log = test.log_format.amend(log, output)
    if log.failed and not log.stopped_early:
        hidden = shell_script.hidden_behind_a_failure(test.command, root, console, status=finished.status)
        return replace(log, stopped_early=hidden)
    return log


def stamps(root: Path, pattern: str) -> Stamps:
    by_path = {}
    with suppress(OSError):
        for path in sorted({root / pattern, *root.glob(pattern)}):
            with suppress(OSError):
                if stat.S_ISREG((status := path.stat()).st_mode):
                    by_path[path] = (status.st_ino, status.st_mtime_ns, status.st_size)
    return by_path


class MissingResultFile(Exception):
    """Why there is no result to read."""


def fresh_texts(root: Path, pattern: str, before: Stamps) -> Iterator[str]:
    """The files written since `before`. An unreadable one raises MissingResultFile after the others."""
    now = stamps(root, pattern)
    fresh = [path for path in now if now[path] != before.get(path)]
    if not fresh:
        stale = "; what is there is from an earlier run" if now else ""
        raise MissingResultFile(f"it did not write {pattern}{stale}")
    if sum(now[path][2] for path in fresh) > MAX_OUTPUT_BYTES:
        raise MissingResultFile(f"{pattern} is larger than {MAX_OUTPUT_BYTES >> 20} MiB")
    unreadable = []
    for path in fresh:
        try:
            yield read_source(path)
        except OSError as error:
            unreadable.append(f"{path.relative_to(root)} cannot be read ({error.strerror})")
    if unreadable:
        raise MissingResultFile(unreadable[0])
