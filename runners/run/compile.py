"""`gate compile`: which architectures the CUDA kernels compile for. It needs no GPU, and tests nothing."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gate.engine.api.declaration import Kernel
from gate.engine.case import Case
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorFactory
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.records import BUILD, Compilation, Run
from gate.engine.selection import matcher
from gate.runners.external.shell import run_shell
from gate.runners.job import Job, Observer, Part
from gate.runners.parsers.registers import most_in
from gate.runners.run.run import Recorder
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.client import Died, TimedOut, Worker
from gate.runners.worker.discovery import LOAD_TIMEOUT_S, Declarations, read_suite

DEFAULT_ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")  # all in CUDA 13
MAX_WORKERS = 8

CasesByKernel = list[tuple[str, list[Case]]]  # each test, with the cases whose launches name its variants


def compile_job(job: Job, architectures: Sequence[str], context: WorkerContext, observer: Observer) -> Run:
    recorder = Recorder(job)
    settings = job.project.config.compile
    command = settings.command if job.commands and matcher(job.selection)(BUILD) else None
    declarations = read_suite(job.suite, context) if job.suite else Declarations()
    code = job.project.describe_code(declarations.files)
    wanted = _wanted(job, declarations, observer)
    architectures = list(dict.fromkeys(architectures or settings.architectures or DEFAULT_ARCHITECTURES))

    def compile_kernels(architecture: str) -> list[Compilation]:
        return _kernels(job, wanted, architecture, context, observer)

    with ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1)) as pool:
        compilations = [one for done in pool.map(compile_kernels, architectures) for one in done]
    with suppress(Interrupted):
        for architecture in architectures if command else ():  # one at a time: they may share a build folder
            observer.note(f"building for {architecture}")
            compilations.append(_project_build(job, command or "", architecture, context))
    complete = len(compilations) == len(architectures) * (len(wanted) + bool(command))
    run = recorder.run(code, [Part(complete=complete)])
    return run.model_copy(update={"profile": "compile", "compilations": compilations})


def _wanted(job: Job, declarations: Declarations, observer: Observer) -> CasesByKernel:
    selected = matcher(job.selection)
    chosen = [
        (kernel, type)
        for kernel in declarations.kernels
        for type in kernel.types
        if kernel.backend == "cuda" and selected(kernel.test_id(type))
    ]
    for name in dict.fromkeys(kernel.id for kernel, _ in chosen if not kernel.source):
        observer.warn(f"{name} has no .cu source, so it cannot be compiled without its card")
    return [(k.test_id(type), _cases(job, declarations, k, type)) for k, type in chosen if k.source]


def _cases(job: Job, declarations: Declarations, kernel: Kernel, type: str) -> list[Case]:
    problems = VectorFactory(declarations.catalog, kernel.op, type)
    planned = plan(problems.op, problems.fmt, job.profile, job.seed)
    return [case for one in planned if (case := problems.fit(kernel, one.case))]


def _kernels(
    job: Job, wanted: CasesByKernel, architecture: str, context: WorkerContext, observer: Observer
) -> list[Compilation]:
    done: list[Compilation] = []
    with suppress(Interrupted):
        while len(done) < len(wanted):  # a worker that dies is replaced
            with Worker(context) as worker:
                try:
                    worker.ask("load", suite=job.suite, timeout_s=LOAD_TIMEOUT_S)
                    for test, cases in wanted[len(done) :]:
                        described = [vars(case) for case in cases]
                        reply = worker.ask(
                            "compile",
                            test=test,
                            architecture=architecture,
                            cases=described,
                            timeout_s=job.limits.compile_s,
                        )
                        reply["reason"] = context.clean(reply.get("reason", ""))
                        done.append(Compilation(test=test, architecture=architecture, **reply))
                except (
                    InfrastructureError,
                    UsageError,
                ) as error:  # no compiler, or none for this architecture
                    done += [_error(test, architecture, str(error)) for test, _ in wanted[len(done) :]]
                except (Died, TimedOut) as error:
                    done.append(_error(wanted[len(done)][0], architecture, f"the compiler's process {error}"))
        if wanted:
            observer.note(f"compiled for {architecture}")
    return done


def _error(test: str, architecture: str, reason: str) -> Compilation:
    return Compilation(test=test, architecture=architecture, status="error", reason=reason)


def _project_build(job: Job, command: str, architecture: str, context: WorkerContext) -> Compilation:
    """The project's own build shows what a single kernel cannot, such as a link error."""
    command = command.replace("{architecture}", architecture).replace(
        "{number}", architecture.removeprefix("sm_")
    )
    done = run_shell(command, context, timeout_s=job.project.config.build_timeout_s, merge_output=True)
    if done.status == 0:
        registers, spills = most_in(done.stdout)
        return Compilation(
            test=BUILD,
            architecture=architecture,
            status="compiles",
            registers=registers,
            spill_bytes=spills,
        )
    lines = done.stdout.strip().splitlines()
    telling = [line for line in lines if re.search(r"error|undefined|unresolved|fatal", line, re.I)][
        :5
    ] or lines[-5:]
    reason = context.clean("\n".join([f"the command {done.ending}.{done.advice}", *telling]))
    return Compilation(
        test=BUILD,
        architecture=architecture,
        status="error" if done.machine_at_fault else "compile_error",
        reason=reason,
    )
