"""`gate compile`: which architectures the CUDA kernels compile for. It needs no GPU, and tests nothing."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain

from gate.engine.api.declaration import Kernel
from gate.engine.case import Case
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.records import BUILD, Compilation, Run
from gate.engine.selection import matcher
from gate.runners.backends import spec_of
from gate.runners.external.shell import run_shell
from gate.runners.job import Job, Observer, Part
from gate.runners.parsers.register_usage import most_in
from gate.runners.run.run import Recorder
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.client import Worker, WorkerDied, WorkerTimedOut
from gate.runners.worker.discovery import LOAD_TIMEOUT_S, Declarations, read_suite

DEFAULT_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")  # all in CUDA 13
MAX_WORKERS = 8

TestsWithCases = list[tuple[str, list[Case]]]  # each test, with the cases whose launches name its variants


def compile_job(job: Job, architectures: Sequence[str], context: WorkerContext, observer: Observer) -> Run:
    recorder = Recorder(job)
    settings = job.project.config.compile
    command = settings.command if job.commands and matcher(job.selection)(BUILD) else None
    declarations = read_suite(job.suite, context) if job.suite else Declarations()
    code = job.project.describe_code(declarations.files)
    tests = _selected_tests(job, declarations, observer)
    architectures = list(dict.fromkeys(architectures or settings.architectures or DEFAULT_ARCHITECTURES))

    compile_for = partial(_compile_kernels, job, tests, context=context, observer=observer)
    with ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        compilations = list(chain.from_iterable(pool.map(compile_for, architectures)))
    if command:
        with suppress(Interrupted):
            for architecture in architectures:  # one at a time: they may share a build folder
                observer.note(f"building for {architecture}")
                compilations.append(_project_build(job, command, architecture, context))
    expected = len(tests) + 1 if command else len(tests)  # for each architecture
    run = recorder.run(code, [Part(complete=len(compilations) == expected * len(architectures))])
    return run.model_copy(update={"profile": "compile", "compilations": compilations})


def _selected_tests(job: Job, declarations: Declarations, observer: Observer) -> TestsWithCases:
    selected = matcher(job.selection)
    chosen = [
        (kernel, type)
        for kernel in declarations.kernels
        for type in kernel.types
        if spec_of(kernel.backend).offline_compiler and selected(kernel.test_id(type))
    ]
    for name in dict.fromkeys(kernel.id for kernel, _ in chosen if not kernel.source):
        observer.warn(f"{name} has no source file, so it cannot be compiled without its card")
    return [(k.test_id(type), _cases(job, declarations, k, type)) for k, type in chosen if k.source]


def _cases(job: Job, declarations: Declarations, kernel: Kernel, type: str) -> list[Case]:
    vectors = VectorFactory(declarations.catalog, kernel.op, type)
    planned = plan(vectors.op, vectors.fmt, job.profile, job.seed)
    return [case for entry in planned if (case := vectors.fit(kernel, entry.case))]


def _compile_kernels(
    job: Job, tests: TestsWithCases, architecture: str, context: WorkerContext, observer: Observer
) -> list[Compilation]:
    done: list[Compilation] = []
    with suppress(Interrupted):
        while len(done) < len(tests):  # a worker that dies is replaced
            with Worker(context) as worker:
                try:
                    worker.ask("load", suite=job.suite, timeout_s=LOAD_TIMEOUT_S)
                    for test, cases in tests[len(done) :]:
                        request = {
                            "test": test,
                            "architecture": architecture,
                            "cases": list(map(vars, cases)),
                        }
                        reply = worker.ask("compile", **request, timeout_s=job.limits.compile_s)
                        reply["reason"] = context.clean(reply.get("reason", ""))
                        done.append(Compilation(test=test, architecture=architecture, **reply))
                except (InfrastructureError, UsageError) as error:  # no compiler for this architecture
                    done += [_error(test, architecture, str(error)) for test, _ in tests[len(done) :]]
                except (WorkerDied, WorkerTimedOut) as error:
                    done.append(_error(tests[len(done)][0], architecture, f"the compiler's process {error}"))
        if tests:
            observer.note(f"compiled for {architecture}")
    return done


def _error(test: str, architecture: str, reason: str) -> Compilation:
    return Compilation(test=test, architecture=architecture, status="error", reason=reason)


def _project_build(job: Job, command: str, architecture: str, context: WorkerContext) -> Compilation:
    """Run the project's own build, which shows what a single kernel cannot, such as a link error."""
    number = architecture.removeprefix("sm_")
    command = command.replace("{architecture}", architecture).replace("{number}", number)
    done = run_shell(command, context, timeout_s=job.project.config.build_timeout_s, merge_output=True)
    compilation = partial(Compilation, test=BUILD, architecture=architecture)
    if done.status == 0:
        registers, spills = most_in(done.stdout)
        return compilation(status="compiles", registers=registers, spill_bytes=spills)
    lines = done.stdout.strip().splitlines()
    errors = [line for line in lines if re.search(r"error|undefined|unresolved|fatal", line, re.I)]
    summary = f"the command {done.ending}.{done.advice}"
    reason = context.clean("\n".join([summary, *(errors[:5] or lines[-5:])]))
    return compilation(status="error" if done.machine_at_fault else "compile_error", reason=reason)
